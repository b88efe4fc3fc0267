/* The steps that install a thread's seccomp filters. See shared/seccomp.h. */
#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/seccomp.h"
#include "programs/zygote/zygote.h"

#include <linux/seccomp.h>
#include <sys/param.h>

/* All that a script does from then on. The last is only for a process that was stopped. */
static const unsigned LATER_CALLS[] = {SYS_seccomp,      SYS_futex, SYS_ppoll,      SYS_write,
                                       SYS_read,         SYS_close, SYS_arch_prctl, SYS_rseq,
                                       SYS_rt_sigreturn, SYS_exit,  SYS_kill};

#define add_instruction(code, ...) \
    buffer_append(code, &(struct sock_filter)__VA_ARGS__, sizeof(struct sock_filter))
#define LOAD(field, extra) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field) + (extra))

static void add_prelude(const struct compiler *compiler, struct buffer *code)
{
    uint64_t address = compiler->script.base + processor_script_call_end();
    uint8_t count = ARRAY_LENGTH(LATER_CALLS) - (compiler->process->state != PROCESS_STOPPED);
    add_instruction(code, BPF_STMT(BPF_LD | BPF_IMM, PRELUDE_MARK + count + 9U));
    add_instruction(code, LOAD(instruction_pointer, 0));
    add_instruction(code, BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (uint32_t)address, 0, (uint8_t)(count + 5)));
    add_instruction(code, LOAD(instruction_pointer, sizeof(uint32_t)));
    add_instruction(code,
                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, (uint32_t)(address >> 32), 0, (uint8_t)(count + 3)));
    add_instruction(code, LOAD(nr, 0));
    for (uint8_t i = 0; i < count; i++)
        add_instruction(code, BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, LATER_CALLS[i], (uint8_t)(count - i), 0));
    add_instruction(code, BPF_STMT(BPF_JMP | BPF_JA, 1));
    add_instruction(code, BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW));
    add_instruction(code, BPF_STMT(BPF_LD | BPF_IMM, 0));
}

/* Then they are one chain, as they were, and a thread can add to it for all. */
bool filters_are_common(const struct compiler *compiler)
{
    const struct state *state = compiler->state;
    range_for_each (thread, state->threads, compiler->process->threads)
        if (compiler->process->leader_has_exited ||
            !state_spans_equal(state, thread->seccomp_filters,
                               state->threads.rows[compiler->process->threads.first].seccomp_filters))
            return false;
    return true;
}

void compile_filters(struct compiler *compiler, const struct saved_thread *thread, struct buffer *steps)
{
    const struct sock_filter *heading = state_bytes(compiler->state, thread->seccomp_filters);
    for (size_t left = heading ? thread->seccomp_filters.size / sizeof *heading : 0; left;) {
        size_t length = MIN(heading->k, left - 1);
        scoped_buffer struct buffer code = {0};
        add_prelude(compiler, &code);
        buffer_append(&code, heading + 1, length * sizeof *heading);
        struct sock_fprog program = {(unsigned short)(code.length / sizeof *heading),
                                     (void *)script_add(&compiler->script, code.data, code.length)};
        add_step(steps, SYS_seccomp, SECCOMP_SET_MODE_FILTER,
                 compiler->has_common_filters ? SECCOMP_FILTER_FLAG_TSYNC | SECCOMP_FILTER_FLAG_TSYNC_ESRCH
                                              : 0,
                 script_add(&compiler->script, &program, sizeof program));
        heading += 1 + length;
        left -= 1 + length;
    }
}
