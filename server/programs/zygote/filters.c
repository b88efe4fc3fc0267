/* Loading a filter is slow, so the zygote does it once and every sandbox inherits it. Doing it while
 * privileged spares no_new_privs, which would break sudo.
 *
 * A restore makes file systems, and should not wait for the supervisor. So its calls carry a secret cookie in
 * an argument that the kernel ignores. That is never in a script, and goes with the zygote's memory. */
#include "programs/zygote/zygote.h"

#include <linux/filter.h>
#include <linux/seccomp.h>

static uint64_t own_cookie;

/* These two replace the C library's. */
int mount(const char *source, const char *target, const char *type, unsigned long flags, const void *options);
int fsopen(const char *type, unsigned flags);

int mount(const char *source, const char *target, const char *type, unsigned long flags, const void *options)
{
    return (int)syscall(SYS_mount, source, target, type, flags, options, own_cookie);
}

int fsopen(const char *type, unsigned flags)
{
    return (int)syscall(SYS_fsopen, type, flags, 0, 0, 0, own_cookie);
}

/* Returns a listener, if the flags ask for one. */
static int load(int fd, unsigned flags, struct error *err)
{
    scoped_buffer struct buffer code = {0};
    if (read_input(fd, &code, err) < 0)
        return error_result(err);
    struct sock_fprog program = {(unsigned short)(code.length / sizeof(struct sock_filter)),
                                 (struct sock_filter *)code.data};
    long r = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags, &program);
    return r < 0 ? error_errno(err, "load the seccomp filter") : (int)r;
}

int filters_load(const struct zygote *zygote, uint64_t cookie, int *ret_listener_fd, struct error *err)
{
    own_cookie = cookie;
    if (!zygote->allows_nesting)
        close(ZYGOTE_NESTING_FILTER_FD);
    /* No signal may end the wait for a call that is being carried out, or a restart would do it again. */
    else if ((*ret_listener_fd =
                  load(ZYGOTE_NESTING_FILTER_FD,
                       SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, err)) < 0)
        return error_result(err);
    return load(ZYGOTE_FILTER_FD, 0, err);
}
