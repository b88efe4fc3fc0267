/* A proc remembers each namespace's settings under the same names, so a lookup takes longer with each one
 * that has been there. These are therefore written through a proc of their own, which is replaced now and
 * then. */
#include "engine/process/slots/namespace_limits.h"

#include "coppice/fs.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define MAX_OF_EACH_KIND "1024"
#define USES_OF_A_PROC 16
#define STACK_BYTES (32 * KIB)

/* Without root, only the proc of a new PID namespace can be mounted. */
__attribute__((no_sanitize("address"))) static int open_context(void *ret_fd)
{
    *(int *)ret_fd = (int)syscall(SYS_fsopen, "proc", FSOPEN_CLOEXEC);
    return 0;
}

/* Returns like open. */
static int create_proc(void)
{
    scoped_free char *stack = xreallocarray(NULL, 1, STACK_BYTES);
    scoped_fd int context_fd = -1;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pid_t pid = clone(open_context, stack + STACK_BYTES, CLONE_VM | CLONE_FILES | CLONE_VFORK | CLONE_NEWPID,
                      &context_fd);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (pid < 0 || TEMP_FAILURE_RETRY(waitpid(pid, NULL, __WALL)) < 0 || context_fd < 0 ||
        fsconfig(context_fd, FSCONFIG_CMD_CREATE, NULL, NULL, 0) < 0)
        return -1;
    return fsmount(context_fd, FSMOUNT_CLOEXEC, MOUNT_ATTR_NOSUID | MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC);
}

int namespace_settings_open(struct error *err)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static int proc_fd = -1;
    static unsigned uses;
    pthread_mutex_lock(&lock);
    scoped_fd int worn_fd = ++uses % USES_OF_A_PROC ? -1 : take_fd(&proc_fd);
    proc_fd = proc_fd < 0 ? create_proc() : proc_fd;
    int fd = proc_fd < 0 ? -1 : openat(proc_fd, "sys/user", O_PATH | O_CLOEXEC);
    int r = fd < 0 ? error_errno(err, "mount a proc") : fd;
    pthread_mutex_unlock(&lock);
    return r;
}

int namespaces_limit(int settings_fd, struct error *err)
{
    static const char *const kinds[] = {"user", "pid", "mnt", "net", "ipc", "uts", "cgroup", "time"};
    for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++) {
        char name[32];
        snprintf(name, sizeof name, "max_%s_namespaces", kinds[i]);
        if (write_file_at(settings_fd, name, MAX_OF_EACH_KIND, sizeof MAX_OF_EACH_KIND - 1, 0, err) < 0)
            return error_result(err);
    }
    return 0;
}
