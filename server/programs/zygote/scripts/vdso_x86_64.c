/* The old image stays whole, since the dynamic linker reads its symbols and a stack may return into it. Its
 * data pages are zeros, which tell the functions that are left alone to make a system call instead. */
#include "engine/process/shared/kernel/vdso.h"
#include "programs/zygote/zygote.h"

#include <elf.h>
#include <string.h>

/* Not getrandom, whose state in the program's memory has another layout under each kernel. */
static const char *const REDIRECTED[] = {"__vdso_clock_gettime", "__vdso_gettimeofday", "__vdso_time",
                                         "__vdso_clock_getres"};

/* A function may be no longer than a near jump. */
struct __attribute__((packed)) near_jump {
    uint8_t code;
    int32_t distance;
};

struct __attribute__((packed)) far_jump {
    uint8_t code[6];
    uint64_t address;
};

bool vdso_redirect(char *image, size_t size, uint64_t new_address)
{
    size_t from[ARRAY_LENGTH(REDIRECTED)];
    for (size_t i = 0; i < ARRAY_LENGTH(REDIRECTED); i++)
        from[i] = vdso_find_function((struct vdso){image, size}, REDIRECTED[i]);
    if (!from[0])
        return false;

    /* The far jumps take the place of the section headers, which nothing reads at run time. */
    Elf64_Ehdr *header = (void *)image;
    size_t room = header->e_shoff;
    if (room > size || size - room < ARRAY_LENGTH(REDIRECTED) * sizeof(struct far_jump))
        return false;
    header->e_shoff = header->e_shnum = header->e_shstrndx = 0;
    for (size_t i = 0; i < ARRAY_LENGTH(REDIRECTED); i++, room += sizeof(struct far_jump)) {
        size_t to = vdso_find_function(vdso_of_this_kernel(), REDIRECTED[i]);
        if (!from[i])
            continue;
        if (!to)
            return false;
        struct near_jump near = {0xe9, (int32_t)(room - from[i] - sizeof near)};
        memcpy(image + from[i], &near, sizeof near);
        memcpy(image + room, &(struct far_jump){{0xff, 0x25}, new_address + to}, sizeof(struct far_jump));
    }
    return true;
}
