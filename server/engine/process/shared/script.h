/* A script is a list of system calls that a few instructions carry out, with no C library and no stack. A
 * capture runs one inside each process to ask what only it can know. A restore runs one to turn a fork of the
 * zygote into the saved process.
 *
 * The stack pointer is the script's program counter. So a clone whose stack is a list of steps runs that
 * list, and rt_sigreturn finds its frame right after its own step. Every signal must be blocked meanwhile. */
#pragma once

#include "coppice/buffer.h"

#include <stdint.h>
#include <sys/syscall.h>

/* A call that no kernel implements. The seccomp filter hands it to the tracer, which ends a capture's script
 * without raising a signal that the process could notice. */
#define SYS_return_to_tracer SYS_tuxcall

/* What to do with a step's result. Any other value is an address to store it at. */
enum step_check {
    STEP_MUST_SUCCEED, /* or write a step_report and exit */
    STEP_MAY_FAIL,
    STEP_REPEAT_UNTIL_IT_FAILS,
};

struct step {
    uint64_t call[7]; /* the number, then the arguments */
    uint64_t check;
};

struct step_report {
    uint64_t position; /* within the step that failed */
    int64_t result;
};

/* The image of a script as it will lie at `base`: the interpreter, then whatever is added. */
struct script {
    uint64_t base;
    struct buffer image;
};

void script_begin(struct script *script, uint64_t base);
void script_free(struct script *script);

/* Adds bytes, or zeros if `bytes` is NULL, and returns the address that they will have. */
uint64_t script_add(struct script *script, const void *bytes, size_t size);
/* Where an address lies in the image, until the next addition. */
void *script_at(const struct script *script, uint64_t address);

/* Steps are gathered in a buffer, which script_add then places. */
#define add_checked_step(steps, check, ...) \
    buffer_append(steps, &(struct step){{__VA_ARGS__}, check}, sizeof(struct step))
#define add_step(steps, ...) add_checked_step(steps, STEP_MUST_SUCCEED, __VA_ARGS__)
