#include "engine/process/capture/continuations.h"
#include "engine/process/shared/kernel/processor.h"

#include "coppice/fs.h"
#include "engine/process/capture/borrow.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/socket_calls.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#define RED_ZONE_BYTES 128
#define NANOSECONDS 1000000000

/* On the thread's stack. A list of buffers takes two legs: the rest of one buffer, then those after it. */
struct frame {
    uint64_t done;
    uint64_t first_leg_bytes; /* 0 if no other leg follows */
    uint64_t next_rsi, next_rdx, number;
    uint64_t rdi, rsi, rdx, r10, flags, rip, rsp; /* the program's */

    struct timespec timeout;
    struct iovec buffer;
    struct msghdr messages[2];
};

/* Like the system call, it may change rcx and r11. */
__asm__(
    ".pushsection .rodata\n"
    "continuation_start:\n"
    "0:  syscall\n"
    "    mov (%rsp), %r11\n"
    "    test %rax, %rax; jg 1f\n"
    "    test %r11, %r11; cmovnz %r11, %rax; jmp 2f\n" /* an error is the answer only if nothing was done */
    "1:  cmp 8(%rsp), %rax; lea (%rax, %r11), %rax; jne 2f\n"
    "    mov %rax, (%rsp); movq $0, 8(%rsp)\n"
    "    mov 16(%rsp), %rsi; mov 24(%rsp), %rdx\n"
    "continuation_call:\n"
    "    mov 32(%rsp), %rax; jmp 0b\n"
    "2:  add $40, %rsp\n"
    "    pop %rdi; pop %rsi; pop %rdx; pop %r10; popf; pop %rcx; pop %rsp; jmp *%rcx\n"
    "continuation_end:\n"
    ".popsection");

extern const char continuation_start[] __attribute__((visibility("hidden")));
extern const char continuation_call[] __attribute__((visibility("hidden")));
extern const char continuation_end[] __attribute__((visibility("hidden")));
#define CONTINUATION_BYTES ((uintptr_t)continuation_end - (uintptr_t)continuation_start)

static bool is_continuation(int memory_fd, uint64_t address)
{
    char code[128];
    return address % PAGE_BYTES == 0 && pread_all(memory_fd, code, CONTINUATION_BYTES, (off_t)address) == 0 &&
           memcmp(code, continuation_start, CONTINUATION_BYTES) == 0;
}

/* The address of the code in the task's process, or 0. */
static uint64_t find_or_install(struct capture *capture, struct task *task, int memory_fd)
{
    struct error ignored;
    scoped_buffer struct buffer maps = {0};
    uint64_t vdso_address = 0;
    char *rest = procfs_read(task->tid, "maps", &maps, &ignored) < 0 ? NULL : maps.data;
    for (char *text; (text = strsep(&rest, "\n"));) {
        struct maps_line line;
        if (!maps_parse_line(text, &line))
            continue;
        if (!*line.name && line.protection == (PROT_READ | PROT_EXEC) &&
            is_continuation(memory_fd, line.start))
            return line.start;
        if (strcmp(line.name, "[vdso]") == 0)
            vdso_address = line.start;
    }
    uint64_t address;
    if (borrow_to_map(capture, task, vdso_address, PAGE_BYTES, PROT_READ | PROT_EXEC, &address, &ignored) <
            0 ||
        pwrite_all(memory_fd, continuation_start, CONTINUATION_BYTES, (off_t)address) < 0)
        return 0;
    return address;
}

/* The call for the rest, in the making. */
struct rest {
    const struct task *task;
    int memory_fd;
    struct user_regs_struct r;
    struct frame frame;
};

#define IN_FRAME(rest, field) ((rest)->r.rsp + offsetof(struct frame, field))

static int read_memory(const struct rest *rest, void *bytes, size_t size, uint64_t address)
{
    return pread_all(rest->memory_fd, bytes, size, (off_t)address);
}

/* For other reads a short count is the answer. So it is where sendfile fills a pipe. */
static bool wants_everything(const struct rest *rest)
{
    const struct user_regs_struct *r = &rest->r;
    if (r->orig_rax == SYS_recvfrom && (r->r10 & (MSG_WAITALL | MSG_PEEK)) != MSG_WAITALL)
        return false;
    scoped_fd int fd = task_borrow_fd(rest->task->tid, (int)r->rdi);
    struct stat status;
    if (fstat(fd, &status) < 0)
        return false;
    if (r->orig_rax == SYS_recvfrom)
        return int_option(fd, SOL_SOCKET, SO_TYPE) == SOCK_STREAM;
    if (r->orig_rax == SYS_sendfile)
        return !S_ISFIFO(status.st_mode);
    return S_ISCHR(status.st_mode) && major(status.st_rdev) == 1; /* zero, random */
}

/* Leaves in *list and *count the buffers that follow the first leg's. */
static bool split_list(struct rest *rest, uint64_t *list, uint64_t *count)
{
    struct iovec *buffer = &rest->frame.buffer;
    for (uint64_t skipped = rest->frame.done; *count; skipped -= buffer->iov_len) {
        if (read_memory(rest, buffer, sizeof *buffer, *list) < 0)
            return false;
        *list += sizeof *buffer;
        --*count;
        if (skipped < buffer->iov_len) {
            *buffer = (struct iovec){(char *)buffer->iov_base + skipped, buffer->iov_len - skipped};
            rest->frame.first_leg_bytes = *count ? buffer->iov_len : 0;
            return true;
        }
    }
    return false;
}

static bool advance_list(struct rest *rest)
{
    rest->frame.next_rsi = rest->r.rsi;
    rest->frame.next_rdx = rest->r.rdx;
    rest->r.rsi = IN_FRAME(rest, buffer);
    rest->r.rdx = 1;
    return split_list(rest, &rest->frame.next_rsi, &rest->frame.next_rdx);
}

/* Its address and its control messages went with the first bytes. */
static bool advance_message(struct rest *rest)
{
    struct msghdr whole, *legs = rest->frame.messages;
    if (read_memory(rest, &whole, sizeof whole, rest->r.rsi) < 0)
        return false;
    uint64_t list = (uintptr_t)whole.msg_iov, count = whole.msg_iovlen;
    if (!split_list(rest, &list, &count))
        return false;
    legs[0] = (struct msghdr){.msg_iov = (void *)IN_FRAME(rest, buffer), .msg_iovlen = 1};
    legs[1] = (struct msghdr){.msg_iov = (void *)list, .msg_iovlen = count};
    rest->r.rsi = IN_FRAME(rest, messages[0]);
    rest->frame.next_rsi = IN_FRAME(rest, messages[1]);
    rest->frame.next_rdx = rest->r.rdx;
    return true;
}

static bool advance_buffer(const struct rest *rest, unsigned long long *bytes, unsigned long long *size)
{
    if (rest->frame.done >= *size)
        return false;
    *bytes += rest->frame.done;
    *size -= rest->frame.done;
    return true;
}

/* Turns the arguments into those for what is left. False if nothing is. */
static bool advance_transfer(struct rest *rest)
{
    struct user_regs_struct *r = &rest->r;
    switch (r->orig_rax) {
    case SYS_writev:
        return advance_list(rest);
    case SYS_sendmsg:
        return advance_message(rest);
    case SYS_getrandom:
        return advance_buffer(rest, &r->rdi, &r->rsi);
    case SYS_write:
    case SYS_sendto:
        return advance_buffer(rest, &r->rsi, &r->rdx);
    case SYS_sendfile: /* which has moved its own position */
        return advance_buffer(rest, &(unsigned long long){0}, &r->r10) && wants_everything(rest);
    default:
        return advance_buffer(rest, &r->rsi, &r->rdx) && wants_everything(rest);
    }
}

static bool is_partial_transfer(const struct user_regs_struct *r)
{
    static const unsigned calls[] = {SYS_write,    SYS_sendto, SYS_writev,   SYS_sendmsg,
                                     SYS_sendfile, SYS_read,   SYS_recvfrom, SYS_getrandom};
    for (size_t i = 0; i < ARRAY_LENGTH(calls); i++)
        if (r->orig_rax == calls[i])
            return (int64_t)r->rax > 0;
    return false;
}

static struct timeout interrupted_timeout(const struct task *task)
{
    uint64_t call[7];
    registers_get_call(&task->registers, call);
    return registers_result(&task->registers) == -EINTR ? call_timeout(call) : (struct timeout){0};
}

/* The timeout is taken from the task's own registers, since the call may be a continuation already. */
static bool advance_wait(struct rest *rest, struct timeout timeout)
{
    uint64_t call[7];
    registers_get_call(&rest->task->registers, call);
    int64_t slept_ns = sleep_length_ns(rest->task->tid, rest->task->sleep);
    unsigned long long *argument = timeout.argument == 3 ? &rest->r.rdx : &rest->r.r10;
    if (timeout.kind == TIMEOUT_MILLISECONDS) {
        int64_t left_ms = (int)call[timeout.argument] - slept_ns / 1000000;
        *argument = left_ms > 0 ? (uint64_t)left_ms : 0;
        return true;
    }
    struct timespec *left = &rest->frame.timeout;
    if (read_memory(rest, left, sizeof *left, call[timeout.argument]) < 0 || left->tv_sec < 0 ||
        (uint64_t)left->tv_nsec >= NANOSECONDS)
        return false;
    bool borrows = left->tv_nsec < slept_ns % NANOSECONDS;
    left->tv_sec -= slept_ns / NANOSECONDS + borrows;
    left->tv_nsec += borrows * NANOSECONDS - slept_ns % NANOSECONDS;
    if (left->tv_sec < 0)
        *left = (struct timespec){0};
    *argument = IN_FRAME(rest, timeout);
    return true;
}

/* Returns to the program's own call, so that frames do not pile up over many captures. */
static void unwind(struct rest *rest)
{
    struct user_regs_struct *r = &rest->r;
    struct frame frame;
    if (!is_continuation(rest->memory_fd, r->rip - sizeof SYSCALL_INSTRUCTION) ||
        read_memory(rest, &frame, sizeof frame, r->rsp) < 0)
        return;
    r->rax += frame.done;
    r->rdi = frame.rdi, r->rsi = frame.rsi, r->rdx = frame.rdx, r->r10 = frame.r10;
    r->eflags = frame.flags, r->rip = frame.rip, r->rsp = frame.rsp;
}

/* *code is the process's, or 0 until it is found. */
static void continue_call(struct capture *capture, struct task *task, uint64_t *code)
{
    struct timeout timeout = interrupted_timeout(task);
    bool waits = timeout.kind > TIMEOUT_ENDLESS;
    if (!waits && !is_partial_transfer(&task->registers.general))
        return;
    scoped_fd int memory_fd = procfs_open(task->tid, "mem", O_RDWR);
    struct rest rest = {task, memory_fd, task->registers.general, {0}};
    struct user_regs_struct *r = &rest.r;
    unwind(&rest);
    rest.frame = (struct frame){.done = waits ? 0 : r->rax,
                                .number = r->orig_rax,
                                .rdi = r->rdi,
                                .rsi = r->rsi,
                                .rdx = r->rdx,
                                .r10 = r->r10,
                                .flags = r->eflags,
                                .rip = r->rip,
                                .rsp = r->rsp};
    r->rsp -= RED_ZONE_BYTES + sizeof rest.frame;
    if (!(waits ? advance_wait(&rest, timeout) : advance_transfer(&rest)))
        return;
    if ((!*code && !(*code = find_or_install(capture, task, memory_fd))) ||
        pwrite_all(memory_fd, &rest.frame, sizeof rest.frame, (off_t)r->rsp) < 0) {
        /* A wait that starts again is still better than one that fails. */
        if (waits)
            task->registers.general.rax = (uint64_t)-ERESTARTNOHAND;
        return;
    }
    /* As if the call for the rest had been interrupted at once. A signal's handler ends it, as it would have.
     */
    r->rip = *code + sizeof SYSCALL_INSTRUCTION;
    r->rax = (uint64_t)-ERESTARTNOHAND;
    /* A tracer would take the last part's count for the whole, so it sees each part as a call. */
    if (task->shows_result && !waits) {
        r->rip = *code + ((uintptr_t)continuation_call - (uintptr_t)continuation_start);
        r->rax = task->registers.general.rax;
    }
    task->registers.general = *r;
}

void continuations_begin(struct capture *capture)
{
    pid_t pid = 0;
    uint64_t code = 0;
    table_for_each (task, capture->freezer.tasks) {
        code = task->pid == pid ? code : 0;
        pid = task->pid;
        if (task->state == TASK_FROZEN && !task->job_stopped && !task->keeps_result)
            continue_call(capture, task, &code);
    }
}
