#include "engine/process/capture/registers.h"
#include "engine/process/shared/kernel/processor.h"

#include "coppice/fs.h"
#include "engine/process/capture/tracing/tracing.h"

#include <elf.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#define CODE_SEGMENT_64_BIT 0x33
#define TRAP_AND_DIRECTION_FLAGS 0x500
#define XSAVE_MAX_BYTES (16 * KIB)
#define XSAVE_HEADER_OFFSET 512
#define AMX_TILE_DATA ((uint64_t)1 << 18)

const uint8_t SYSCALL_INSTRUCTION[2] = {0x0f, 0x05};

int registers_get(pid_t tid, struct registers *ret)
{
    return (int)trace_request(PTRACE_GETREGS, tid, 0, &ret->general);
}

int registers_set(pid_t tid, const struct registers *registers)
{
    return (int)trace_request(PTRACE_SETREGS, tid, 0, (void *)&registers->general);
}

uint64_t *registers_program_counter(struct registers *registers)
{
    return (uint64_t *)&registers->general.rip;
}

int64_t registers_result(const struct registers *registers)
{
    return (int64_t)registers->general.rax;
}

bool registers_are_in_call(const struct registers *registers)
{
    return (int64_t)registers->general.orig_rax >= 0;
}

bool registers_will_restart(const struct registers *registers)
{
    int64_t code = -registers_result(registers);
    return registers_are_in_call(registers) && (code == ERESTARTSYS || code == ERESTARTNOINTR ||
                                                code == ERESTARTNOHAND || code == ERESTART_RESTARTBLOCK);
}

void registers_get_call(const struct registers *registers, uint64_t ret_call[7])
{
    const struct user_regs_struct *r = &registers->general;
    memcpy(ret_call, (uint64_t[]){r->orig_rax, r->rdi, r->rsi, r->rdx, r->r10, r->r8, r->r9},
           sizeof(uint64_t[7]));
}

struct timeout call_timeout(const uint64_t call[7])
{
    switch (call[0]) {
    case SYS_epoll_wait:
    case SYS_epoll_pwait:
        return (struct timeout){(int)call[4] < 0 ? TIMEOUT_ENDLESS : TIMEOUT_MILLISECONDS, 4};
    case SYS_epoll_pwait2:
    case SYS_semtimedop:
        return (struct timeout){call[4] ? TIMEOUT_TIMESPEC : TIMEOUT_ENDLESS, 4};
    case SYS_rt_sigtimedwait:
        return (struct timeout){call[3] ? TIMEOUT_TIMESPEC : TIMEOUT_ENDLESS, 3};
    case SYS_semop:
        return (struct timeout){.kind = TIMEOUT_ENDLESS};
    default:
        return (struct timeout){.kind = TIMEOUT_OTHER_CALL};
    }
}

/* On a socket with SO_RCVTIMEO or SO_SNDTIMEO, where the timeout guards against a hang and may as well
 * restart. */
static bool transfers_data(const struct user_regs_struct *r)
{
    static const unsigned calls[] = {SYS_read,     SYS_readv,  SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg,
                                     SYS_write,    SYS_writev, SYS_sendto,   SYS_sendmsg, SYS_sendmmsg,
                                     SYS_sendfile, SYS_splice, SYS_accept,   SYS_accept4};
    for (size_t i = 0; i < ARRAY_LENGTH(calls); i++)
        if (r->orig_rax == calls[i])
            return true;
    return false;
}

void registers_hide_interruption(struct registers *registers)
{
    struct user_regs_struct *r = &registers->general;
    uint64_t call[7];
    registers_get_call(registers, call);
    if ((int64_t)r->rax == -EINTR && (call_timeout(call).kind == TIMEOUT_ENDLESS || transfers_data(r)))
        r->rax = (uint64_t)-ERESTARTNOHAND;
    /* The capture may have been the tracer that was in the way. */
    bool attaches = call[1] == PTRACE_TRACEME || call[1] == PTRACE_ATTACH || call[1] == PTRACE_SEIZE;
    if ((int64_t)r->rax == -EPERM && call[0] == SYS_ptrace && attaches)
        r->rax = (uint64_t)-ERESTARTNOINTR;
}

void registers_replace_call(struct registers *registers, const uint64_t call[7])
{
    struct user_regs_struct *r = &registers->general;
    r->orig_rax = r->rax = call[0];
    r->rdi = call[1], r->rsi = call[2], r->rdx = call[3], r->r10 = call[4], r->r8 = call[5], r->r9 = call[6];
}

static void jump(struct user_regs_struct *r, uint64_t address)
{
    r->rip = address;
    r->orig_rax = (uint64_t)-1; /* or the kernel would restart the interrupted call here */
    r->eflags &= ~(uint64_t)TRAP_AND_DIRECTION_FLAGS;
}

void registers_prepare_call(struct registers *registers, uint64_t instruction, const uint64_t call[7])
{
    registers_replace_call(registers, call);
    jump(&registers->general, instruction);
}

void registers_prepare_script(struct registers *registers, uint64_t interpreter, uint64_t steps)
{
    jump(&registers->general, interpreter);
    registers->general.rsp = steps;
}

/* A sleep that was interrupted before goes on as restart_syscall, whose state a child lacks. The arguments
 * are still in place, and the number is known from the last capture or from the instruction that loaded it.
 * Failing both, the child sees EINTR. */
static uint64_t restarted_call(int memory_fd, const struct user_regs_struct *r,
                               const struct registers *earlier)
{
    const struct user_regs_struct *e = earlier ? &earlier->general : NULL;
    if (e && e->rip == r->rip && e->rsp == r->rsp && e->rdi == r->rdi && e->rsi == r->rsi &&
        e->rdx == r->rdx && e->r10 == r->r10 && (int64_t)e->orig_rax >= 0)
        return e->orig_rax;

    uint8_t code[7]; /* mov $number, %eax; syscall */
    uint32_t number;
    if (pread_all(memory_fd, code, sizeof code, (off_t)(r->rip - sizeof code)) < 0 || code[0] != 0xb8)
        return SYS_restart_syscall;
    memcpy(&number, code + 1, sizeof number);
    bool sleeps =
        number == SYS_nanosleep || number == SYS_clock_nanosleep || number == SYS_poll || number == SYS_futex;
    return sleeps ? number : SYS_restart_syscall;
}

bool registers_may_hide_call(const struct registers *registers)
{
    return (int64_t)registers->general.orig_rax >= 0 &&
           (int64_t)registers->general.rax == -ERESTART_RESTARTBLOCK;
}

int registers_save(pid_t tid, int memory_fd, const struct registers *registers,
                   const struct registers *earlier, struct state *state, struct saved_thread *thread,
                   struct error *err)
{
    struct user_regs_struct general = registers->general;
    if (general.cs != CODE_SEGMENT_64_BIT)
        return error_set(err, ENOTSUP, "it runs 32-bit code");
    if (general.orig_rax == SYS_restart_syscall)
        general.orig_rax = restarted_call(memory_fd, &general, earlier);
    thread->registers = state_keep(state, &general, sizeof general);

    uint64_t extended[XSAVE_MAX_BYTES / sizeof(uint64_t)];
    struct iovec area = {extended, sizeof extended};
    if (trace_request(PTRACE_GETREGSET, tid, NT_X86_XSTATE, &area) < 0)
        return error_errno(err, "read its vector registers");
    if (extended[XSAVE_HEADER_OFFSET / sizeof(uint64_t)] & AMX_TILE_DATA)
        return error_set(err, ENOTSUP, "it holds data in the AMX tile registers");
    thread->extended_registers = state_keep(state, extended, area.iov_len);
    return 0;
}
