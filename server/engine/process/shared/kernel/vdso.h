/* The vDSO: a small library that the kernel maps into every process, and whose addresses programs keep. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define VDSO_MAX_BYTES ((size_t)1 << 20)

/* An ELF file. A saved one may hold anything. */
struct vdso {
    const char *bytes;
    size_t size;
};

struct vdso vdso_of_this_kernel(void);
uint32_t vdso_checksum(struct vdso vdso);
/* The offset of a function, or 0. */
size_t vdso_find_function(struct vdso vdso, const char *name);
