#include "engine/process/process_engine.h"

#include <link.h>
#include <string.h>
#include <sys/auxv.h>
#include <zlib.h>

static const char *vdso_bytes(size_t *ret_size)
{
    const ElfW(Ehdr) *header = (const void *)getauxval(AT_SYSINFO_EHDR);
    *ret_size = header ? header->e_shoff + (size_t)header->e_shnum * header->e_shentsize : 0;
    return header ? (const char *)header : "";
}

uint32_t vdso_checksum(void)
{
    size_t size;
    const char *bytes = vdso_bytes(&size);
    return (uint32_t)crc32_z(0, (const Bytef *)bytes, size);
}

ssize_t vdso_find(const void *bytes, size_t size)
{
    size_t vdso_size;
    const char *vdso = vdso_bytes(&vdso_size);
    const char *found = memmem(vdso, vdso_size, bytes, size);
    return found ? found - vdso : -1;
}
