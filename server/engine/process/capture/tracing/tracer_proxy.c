/* Has a frozen tracer make system calls for the capture. */
#include "coppice/fs.h"
#include "engine/process/capture/tracing/tracee.h"
#include "engine/process/shared/kernel/maps.h"

#include <string.h>
#include <sys/uio.h>

/* Room for the vector registers. */
#define BATCH_BYTES (32 * KIB)

static _Thread_local struct tracing *served;

int lender_open(struct lender *lender, struct error *err)
{
    struct subject *subject = &lender->subject;
    subject->pid = task_of(lender)->tid;
    close_fd(&subject->memory_fd);
    scoped_buffer struct buffer maps = {0};
    if (procfs_read(subject->pid, "maps", &maps, err) < 0 || !maps.length ||
        (subject->memory_fd = procfs_open(subject->pid, "mem", O_RDWR)) < 0)
        return refuse_for_now(err, "a traced process or its tracer ended during the capture");
    char *rest = maps.data;
    for (char *text; (text = strsep(&rest, "\n"));) {
        struct maps_line line;
        if (maps_parse_line(text, &line) && strcmp(line.name, "[vdso]") == 0)
            subject->vdso_address = line.start;
    }
    return subject->vdso_address ? 0 : refuse(err, "%s: it has no vDSO", process_label(subject->pid).text);
}

static void refresh(struct lender *lender)
{
    lender->task = task_of(lender);
    lender->subject.tasks.rows = &lender->task;
    lender->subject.tasks.count = 1;
}

int lender_lend(struct lender *lender, struct loan *loan, uint64_t size, struct error *err)
{
    refresh(lender);
    *loan = (struct loan){.capture = lender->capture, .subject = &lender->subject, .size = size};
    return loan_begin(loan, err);
}

int proxy_begin(struct tracer *tracer, struct error *err)
{
    if (!tracer->is_lent && lender_lend(&tracer->lender, &tracer->loan, BATCH_BYTES, err) < 0)
        return error_wrap(err, "%s", process_label(tracer->lender.subject.pid).text);
    tracer->is_lent = true;
    uint64_t base = tracer->loan.script.base;
    script_free(&tracer->loan.script);
    script_begin(&tracer->loan.script, base);
    buffer_clear(&tracer->steps);
    return 0;
}

uint64_t proxy_add(struct tracer *tracer, const uint64_t call[7])
{
    struct step step = {.check = script_add(&tracer->loan.script, NULL, sizeof(int64_t))};
    memcpy(step.call, call, sizeof step.call);
    buffer_append(&tracer->steps, &step, sizeof step);
    return step.check;
}

int64_t proxy_result(const struct tracer *tracer, uint64_t address)
{
    return *(const int64_t *)script_at(&tracer->loan.script, address);
}

int proxy_run(struct tracer *tracer, struct error *err)
{
    struct loan *loan = &tracer->loan;
    refresh(&tracer->lender);
    add_checked_step(&tracer->steps, STEP_MAY_FAIL, SYS_return_to_tracer);
    uint64_t steps = script_add(&loan->script, tracer->steps.data, tracer->steps.length);
    int r;
    if ((r = loan_install(loan, err)) < 0 || (r = loan_run(loan, tracer->lender.task, steps, err)) < 0)
        return r;
    return loan_read(loan, loan->script.base, loan->script.image.data, steps - loan->script.base, err);
}

int64_t proxy_call(struct tracer *tracer, const uint64_t call[7])
{
    struct error err;
    if (proxy_begin(tracer, &err) < 0)
        return error_result(&err);
    uint64_t result = proxy_add(tracer, call);
    return proxy_run(tracer, &err) < 0 ? error_result(&err) : proxy_result(tracer, result);
}

int proxy_end(struct tracer *tracer, struct error *err)
{
    if (!tracer->is_lent)
        return 0;
    tracer->is_lent = false;
    refresh(&tracer->lender);
    return loan_end(&tracer->loan, err);
}

void proxy_serve(struct tracing *tracing)
{
    served = tracing;
}

/* The buffer that a request reads or fills. */
static struct iovec buffer_of(enum __ptrace_request request, uintptr_t address, void *data)
{
    if (request == PTRACE_GETREGSET)
        return *(struct iovec *)data;
    if (request == PTRACE_PEEKSIGINFO)
        return (struct iovec){data,
                              (size_t)((struct __ptrace_peeksiginfo_args *)address)->nr * sizeof(siginfo_t)};
    bool is_registers = request == PTRACE_GETREGS || request == PTRACE_SETREGS;
    return (struct iovec){data, is_registers ? sizeof(struct user_regs_struct) : address};
}

static int64_t request_by_proxy(struct tracee *tracee, enum __ptrace_request request, uintptr_t address,
                                void *data)
{
    struct tracer *tracer = tracee->tracer;
    struct script *script = &tracer->loan.script;
    struct error err;
    if (proxy_begin(tracer, &err) < 0)
        return error_result(&err);
    bool sets = request == PTRACE_SETREGS || request == PTRACE_SETSIGMASK;
    struct iovec buffer = buffer_of(request, address, data);
    uint64_t copy = script_add(script, sets ? buffer.iov_base : NULL, buffer.iov_len), argument = copy;
    if (request == PTRACE_GETREGSET)
        argument = script_add(script, &(struct iovec){(void *)copy, buffer.iov_len}, sizeof buffer);
    if (request == PTRACE_PEEKSIGINFO)
        address = script_add(script, (void *)address, sizeof(struct __ptrace_peeksiginfo_args));
    uint64_t result =
        proxy_add(tracer, (uint64_t[7]){SYS_ptrace, request, (uint64_t)tracee->saved.tid, address, argument});
    if (proxy_run(tracer, &err) < 0)
        return error_result(&err);
    if (!sets)
        memcpy(buffer.iov_base, script_at(script, copy), buffer.iov_len);

    /* The answers lay in the sandbox's memory, so no size among them is trusted. */
    size_t size = request == PTRACE_GETREGSET ? ((struct iovec *)script_at(script, argument))->iov_len : 0;
    int64_t answer = proxy_result(tracer, result);
    if (size > buffer.iov_len ||
        (request == PTRACE_PEEKSIGINFO && answer > (int64_t)(buffer.iov_len / sizeof(siginfo_t))))
        return -EIO;
    if (request == PTRACE_GETREGSET)
        ((struct iovec *)data)->iov_len = size;
    return answer;
}

long trace_request(enum __ptrace_request request, pid_t tid, uintptr_t address, void *data)
{
    const struct task *task = served ? freezer_find(&served->capture->freezer, tid) : NULL;
    if (!task || !task->tracee)
        return ptrace(request, tid, address, data);
    int64_t result = request_by_proxy(task->tracee, request, address, data);
    if (result < 0)
        errno = (int)-result;
    return result < 0 ? -1 : result;
}
