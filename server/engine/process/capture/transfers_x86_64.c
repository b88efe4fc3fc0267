#include "engine/process/capture/transfers.h"

#include "coppice/fs.h"
#include "engine/process/capture/borrow.h"
#include "engine/process/shared/maps.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/pidfd.h>
#include <sys/socket.h>
#include <sys/sysmacros.h>
#include <sys/uio.h>

#define ERESTARTNOHAND 514
#define RED_ZONE_BYTES 128
/* What is left of a list goes on the thread's stack. */
#define MAX_VECTORS 16

/* What the code below pops. Like the system call, it may change rcx and r11. */
struct frame {
    uint64_t done, rdi, rsi, rdx, flags, rip, rsp;
    struct iovec vectors[MAX_VECTORS];
};

__asm__(".pushsection .rodata\n"
        "continuation_start:\n"
        "    syscall\n"
        "    test %rax, %rax; jns 0f; xor %eax, %eax\n" /* an error ends the transfer, as it would have */
        "0:  pop %r11; add %r11, %rax\n"
        "    pop %rdi; pop %rsi; pop %rdx; popf; pop %rcx; pop %rsp; jmp *%rcx\n"
        "continuation_end:\n"
        ".popsection");

extern const char continuation_start[] __attribute__((visibility("hidden")));
extern const char continuation_end[] __attribute__((visibility("hidden")));
#define CONTINUATION_BYTES ((uintptr_t)continuation_end - (uintptr_t)continuation_start)

static bool is_continuation(int memory_fd, uint64_t address)
{
    char code[64];
    return address % PAGE_BYTES == 0 && pread_all(memory_fd, code, CONTINUATION_BYTES, (off_t)address) == 0 &&
           memcmp(code, continuation_start, CONTINUATION_BYTES) == 0;
}

/* The address of the code in the task's process, or 0. */
static uint64_t find_or_install(struct capture *capture, struct task *task, int memory_fd)
{
    struct error ignored;
    scoped_buffer struct buffer maps = {0};
    uint64_t vdso_address = 0;
    char *rest = procfs_read(task->pid, "maps", &maps, &ignored) < 0 ? NULL : maps.data;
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

/* For other reads a short count is the answer. */
static bool read_wants_everything(const struct task *task)
{
    const struct user_regs_struct *r = &task->registers.general;
    if (r->orig_rax == SYS_recvfrom && (r->r10 & (MSG_WAITALL | MSG_PEEK)) != MSG_WAITALL)
        return false;
    scoped_fd int pidfd = pidfd_open(task->pid, 0);
    scoped_fd int fd = pidfd < 0 ? -1 : pidfd_getfd(pidfd, (int)r->rdi, 0);
    struct stat status;
    int type = 0;
    if (r->orig_rax == SYS_recvfrom)
        return getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type}) == 0 &&
               type == SOCK_STREAM;
    return fstat(fd, &status) == 0 && S_ISCHR(status.st_mode) &&
           major(status.st_rdev) == 1; /* zero, random */
}

static bool skip_vectors(int memory_fd, struct user_regs_struct *r, struct frame *frame)
{
    uint64_t skipped = r->rax, kept = 0;
    for (uint64_t i = 0; i < r->rdx; i++) {
        struct iovec vector;
        if (pread_all(memory_fd, &vector, sizeof vector, (off_t)(r->rsi + i * sizeof vector)) < 0)
            return false;
        size_t done = skipped < vector.iov_len ? skipped : vector.iov_len;
        skipped -= done;
        if (done == vector.iov_len)
            continue;
        if (kept == MAX_VECTORS)
            return false;
        frame->vectors[kept++] = (struct iovec){(char *)vector.iov_base + done, vector.iov_len - done};
    }
    r->rdx = kept;
    return kept > 0;
}

/* Turns the arguments into those for what is left. False if nothing is. */
static bool advance(const struct task *task, int memory_fd, struct user_regs_struct *r, struct frame *frame)
{
    if (r->orig_rax == SYS_writev)
        return skip_vectors(memory_fd, r, frame);
    bool random = r->orig_rax == SYS_getrandom;
    unsigned long long *bytes = random ? &r->rdi : &r->rsi, *size = random ? &r->rsi : &r->rdx;
    bool reads = r->orig_rax == SYS_read || r->orig_rax == SYS_recvfrom;
    if (r->rax >= *size || (reads && !read_wants_everything(task)))
        return false;
    *bytes += r->rax;
    *size -= r->rax;
    return true;
}

/* Does what the code would do next, so that frames do not pile up over many captures. */
static void unwind(int memory_fd, struct user_regs_struct *r)
{
    struct frame frame;
    if (!is_continuation(memory_fd, r->rip - sizeof SYSCALL_INSTRUCTION) ||
        pread_all(memory_fd, &frame, sizeof frame, (off_t)r->rsp) < 0)
        return;
    r->rax += frame.done;
    r->rdi = frame.rdi, r->rsi = frame.rsi, r->rdx = frame.rdx;
    r->eflags = frame.flags, r->rip = frame.rip, r->rsp = frame.rsp;
}

static void continue_transfer(struct capture *capture, struct task *task)
{
    scoped_fd int memory_fd = procfs_open(task->pid, "mem", O_RDWR);
    struct user_regs_struct r = task->registers.general;
    unwind(memory_fd, &r);
    struct frame frame = {r.rax, r.rdi, r.rsi, r.rdx, r.eflags, r.rip, r.rsp, {{0}}};
    uint64_t code = advance(task, memory_fd, &r, &frame) ? find_or_install(capture, task, memory_fd) : 0;
    r.rsp -= RED_ZONE_BYTES + sizeof frame;
    if (!code || pwrite_all(memory_fd, &frame, sizeof frame, (off_t)r.rsp) < 0)
        return;
    if (r.orig_rax == SYS_writev)
        r.rsi = r.rsp + offsetof(struct frame, vectors);
    /* As if the call for the rest had been interrupted at once. A signal's handler ends it, as it would have.
     */
    r.rip = code + sizeof SYSCALL_INSTRUCTION;
    r.rax = (uint64_t)-ERESTARTNOHAND;
    task->registers.general = r;
}

void transfers_continue(struct capture *capture)
{
    static const unsigned calls[] = {SYS_write, SYS_sendto,   SYS_writev,
                                     SYS_read,  SYS_recvfrom, SYS_getrandom};
    table_for_each (task, capture->freezer.tasks) {
        const struct user_regs_struct *r = &task->registers.general;
        for (size_t i = 0; i < ARRAY_LENGTH(calls); i++)
            if (task->state == TASK_FROZEN && !task->job_stopped && (int64_t)r->rax > 0 &&
                r->orig_rax == calls[i])
                continue_transfer(capture, task);
    }
}
