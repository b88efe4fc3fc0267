/* The seccomp filters that a thread has added to the sandbox's. */
#include "engine/process/shared/seccomp.h"

#include "engine/process/capture/capture.h"

#include <string.h>
#include <sys/ptrace.h>

static unsigned count_filters(const char *status)
{
    return (unsigned)procfs_number(status, "Seccomp_filters", 10);
}

bool has_own_filters(struct capture *capture, const char *status)
{
    scoped_buffer struct buffer agents = {0};
    if (!capture->given_filters &&
        procfs_read(capture->sandbox->pid, "status", &agents, &(struct error){0}) == 0)
        capture->given_filters = count_filters(agents.data);
    return count_filters(status) > capture->given_filters;
}

static int explain_failure(struct error *err)
{
    if (errno != EACCES && errno != EPERM)
        return error_errno(err, "reach its seccomp filters");
    return refuse(err,
                  "it has a seccomp filter, which the kernel shows only to a server that runs as root, and "
                  "under no filter itself");
}

int filters_suspend(pid_t tid, struct error *err)
{
    long options = PTRACE_O_TRACESYSGOOD | PTRACE_O_TRACESECCOMP | PTRACE_O_SUSPEND_SECCOMP;
    return ptrace(PTRACE_SETOPTIONS, tid, 0, options) < 0 ? explain_failure(err) : 0;
}

static int read_filter(pid_t tid, unsigned index, struct buffer *filters, struct error *err)
{
    struct sock_filter code[BPF_MAXINSNS];
    long length = ptrace(PTRACE_SECCOMP_GET_FILTER, tid, (unsigned long)index, code);
    if (length < 0)
        return explain_failure(err);
    uint32_t skipped = code->code == (BPF_LD | BPF_IMM) ? code->k - PRELUDE_MARK : 0;
    if (skipped > MAX_PRELUDE_LENGTH || skipped >= length)
        skipped = 0;
    struct sock_filter heading = {.k = (uint32_t)length - skipped};
    if (heading.k > BPF_MAXINSNS - MAX_PRELUDE_LENGTH)
        return refuse(err, "a seccomp filter of over %d instructions cannot be captured",
                      BPF_MAXINSNS - MAX_PRELUDE_LENGTH);
    buffer_append(filters, &heading, sizeof heading);
    buffer_append(filters, code + skipped, heading.k * sizeof *code);
    return 0;
}

int filters_save(struct capture *capture, pid_t tid, const char *status, const struct saved_thread *previous,
                 struct span *ret, struct error *err)
{
    /* A restore installs them last, when it has no capability left to do it with. */
    if (!procfs_number(status, "NoNewPrivs", 10))
        return refuse(err, "a seccomp filter without no_new_privs cannot be captured");
    scoped_buffer struct buffer filters = {0};
    for (unsigned index = capture->given_filters; index < count_filters(status); index++)
        if (read_filter(tid, index, &filters, err) < 0)
            return error_result(err);
    const void *same =
        previous ? state_record(&capture->state, previous->seccomp_filters, filters.length) : NULL;
    *ret = same && filters.length && memcmp(same, filters.data, filters.length) == 0
               ? previous->seccomp_filters
               : state_keep(&capture->state, filters.data, filters.length);
    return 0;
}
