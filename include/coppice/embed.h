/* Puts a file inside the program. The path is looked up from the repository's top, then the build folder.
 * The Makefile must list the file as a prerequisite of the object that embeds it. */
#pragma once

#include "coppice/error.h"

#include <stddef.h>

/* Defines `name`, the file's bytes followed by a NUL. */
#define EMBED_FILE(name, path) \
    __asm__(".pushsection .rodata\n.balign 16\n" #name ":\n.incbin \"" path "\"\n" #name "_end:\n" \
            ".byte 0\n.popsection"); \
    extern const char name[] __attribute__((visibility("hidden"))); \
    extern const char name##_end[] __attribute__((visibility("hidden")))

#define EMBEDDED_SIZE(name) ((size_t)((__UINTPTR_TYPE__)name##_end - (__UINTPTR_TYPE__)(name)))

/* Returns a sealed memfd from which an embedded program can be run. */
int program_open(const char *name, const char *bytes, size_t size, struct error *err);
/* Runs this program again, as a helper in a session of its own. It has stderr, and `fd` as descriptor 3.
 * Returns its PID, or -1 with errno. */
int program_spawn_self(char *const argv[], char *const envp[], int fd);
