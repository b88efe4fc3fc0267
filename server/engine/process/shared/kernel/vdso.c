#include "engine/process/shared/kernel/vdso.h"

#include <elf.h>
#include <stdbool.h>
#include <string.h>
#include <sys/auxv.h>
#include <zlib.h>

struct vdso vdso_of_this_kernel(void)
{
    const Elf64_Ehdr *header = (const void *)getauxval(AT_SYSINFO_EHDR);
    if (!header)
        return (struct vdso){"", 0};
    return (struct vdso){(const char *)header,
                         header->e_shoff + (size_t)header->e_shnum * header->e_shentsize};
}

uint32_t vdso_checksum(struct vdso vdso)
{
    return (uint32_t)crc32_z(0, (const Bytef *)vdso.bytes, vdso.size);
}

static bool holds(struct vdso vdso, uint64_t offset, size_t size)
{
    return offset <= vdso.size && size <= vdso.size - offset;
}

static bool read_record(struct vdso vdso, uint64_t table, uint64_t index, void *out, size_t size)
{
    return holds(vdso, table + index * size, size) && memcpy(out, vdso.bytes + (table + index * size), size);
}

size_t vdso_find_function(struct vdso vdso, const char *name)
{
    Elf64_Ehdr header;
    Elf64_Shdr symbols = {0}, names;
    if (!read_record(vdso, 0, 0, &header, sizeof header))
        return 0;
    for (unsigned i = 0; symbols.sh_type != SHT_DYNSYM; i++)
        if (!read_record(vdso, header.e_shoff, i, &symbols, sizeof symbols))
            return 0;
    if (!read_record(vdso, header.e_shoff, symbols.sh_link, &names, sizeof names))
        return 0;

    Elf64_Sym symbol;
    for (uint64_t i = 0; i < symbols.sh_size / sizeof symbol &&
                         read_record(vdso, symbols.sh_offset, i, &symbol, sizeof symbol);
         i++) {
        uint64_t at = names.sh_offset + symbol.st_name;
        if (holds(vdso, at, strlen(name) + 1) && memcmp(vdso.bytes + at, name, strlen(name) + 1) == 0)
            return symbol.st_value < header.e_shoff ? symbol.st_value : 0;
    }
    return 0;
}
