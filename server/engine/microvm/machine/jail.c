/* A monitor parses what a hostile guest writes. It runs as PID 1 of new PID, mount, IPC and UTS namespaces,
 * under an ID that owns nothing else, with no route out, in a read-only root that holds /usr and its own
 * machine's files. It dies with the thread that started it. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/engines.h"
#include "engine/microvm/machine/monitor.h"
#include "host/cgroups/cgroups.h"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/sched.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#define JAIL_PROGRAM "/monitor"
#define FIRST_SPARE_FD 64

/* From here to jail_start runs in the child of a threaded process, so nothing allocates or takes a lock.
 * Paths in the jail are used without their first slash until it is the root. */

static int bind_path(const char *source, const char *target, uint64_t attributes, struct error *err)
{
    struct stat status;
    struct mount_attr limits = {.attr_set = MOUNT_ATTR_NOSUID | attributes};
    if (stat(source, &status) < 0 ||
        (S_ISDIR(status.st_mode) ? mkdir(target + 1, 0755) : mknod(target + 1, S_IFREG, 0)) < 0 ||
        mount(source, target + 1, NULL, MS_BIND | MS_REC, NULL) < 0 ||
        mount_setattr(AT_FDCWD, target + 1, AT_RECURSIVE, &limits, sizeof limits) < 0)
        return error_errno(err, "bind %s", source);
    return 0;
}

/* Root makes a node for the monitor. An ordinary user can only pass on the host's, and its own groups. */
static int add_device(const struct machine *machine, const char *path, struct error *err)
{
    struct stat status;
    if (stat(path, &status) == 0 && mknod(path + 1, S_IFCHR | 0600, status.st_rdev) == 0)
        return chown(path + 1, machine->user, machine->user) < 0 ? error_errno(err, "make %s", path) : 0;
    return bind_path(path, path, 0, err);
}

/* Asks nothing of the mounts' files: this process has a copy of the descriptor that answers for them. */
static int attach_disks(const struct machine *machine, struct error *err)
{
    static const char *const paths[MAX_DISKS] = {JAIL_FOLDER "/" DISK_NAME, JAIL_FOLDER "/" SECOND_DISK_NAME};
    for (size_t i = 0; i < MAX_DISKS; i++)
        if (machine->disk_mount_fds[i] >= 0 &&
            move_mount(machine->disk_mount_fds[i], "", AT_FDCWD, paths[i] + 1, MOVE_MOUNT_F_EMPTY_PATH) < 0)
            return error_errno(err, "attach its disk");
    return 0;
}

static int furnish(const struct machine *machine, const struct jail_plan *plan, struct error *err)
{
    static const char *const system_paths[] = {"/usr", "/lib", "/lib64", "/etc/ld.so.cache"};
    const char *const files[][2] = {{machine->program, JAIL_PROGRAM}, {machine->kernel, JAIL_KERNEL},
                                    {machine->initrd, JAIL_INITRD},   {machine->ram, JAIL_RAM},
                                    {machine->devices, JAIL_DEVICES}, {machine->root_disk, JAIL_ROOT_DISK}};
    if (mkdir("etc", 0755) < 0 || mkdir("dev", 0755) < 0 || mkdir("dev/net", 0755) < 0)
        return error_errno(err, "make its folders");
    for (size_t i = 0; i < ARRAY_LENGTH(system_paths); i++)
        if (access(system_paths[i], F_OK) == 0 &&
            bind_path(system_paths[i], system_paths[i], MOUNT_ATTR_RDONLY, err) < 0)
            return error_result(err);
    for (size_t i = 0; i < ARRAY_LENGTH(files); i++)
        if (files[i][0] && bind_path(files[i][0], files[i][1], MOUNT_ATTR_RDONLY, err) < 0)
            return error_result(err);
    if (add_device(machine, "/dev/null", err) < 0 || add_device(machine, "/dev/urandom", err) < 0 ||
        (machine->uses_kvm && add_device(machine, "/dev/kvm", err) < 0) ||
        (plan->network_fd >= 0 && add_device(machine, "/dev/net/tun", err) < 0))
        return error_result(err);
    return bind_path(machine->folder, JAIL_FOLDER, MOUNT_ATTR_NODEV | MOUNT_ATTR_NOEXEC, err);
}

static int enter_root(const struct machine *machine, const struct jail_plan *plan, struct error *err)
{
    /* Any folder will do as a mount point, if nothing is to be taken from below it. */
    if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) < 0 ||
        mount("jail", "/proc", "tmpfs", MS_NOSUID, "mode=755") < 0 || chdir("/proc") < 0)
        return error_errno(err, "make its root");
    if (furnish(machine, plan, err) < 0 || attach_disks(machine, err) < 0)
        return error_result(err);
    struct mount_attr read_only = {.attr_set = MOUNT_ATTR_RDONLY};
    if (syscall(SYS_pivot_root, ".", ".") < 0 || umount2(".", MNT_DETACH) < 0 || chdir("/") < 0 ||
        mount_setattr(AT_FDCWD, "/", 0, &read_only, sizeof read_only) < 0)
        return error_errno(err, "enter its root");
    return 0;
}

static int arrange_descriptors(const struct machine *machine, const struct jail_plan *plan, int *report_fd)
{
    int fds[JAIL_FIRST_FD + JAIL_MAX_FDS] = {plan->stdin_fd >= 0 ? plan->stdin_fd
                                                                 : open("/dev/null", O_RDONLY | O_CLOEXEC),
                                             machine->console_fd, machine->console_fd};
    int count = JAIL_FIRST_FD + (int)plan->fd_count;
    for (int i = JAIL_FIRST_FD; i < count; i++)
        fds[i] = plan->fds[i - JAIL_FIRST_FD];
    if ((*report_fd = fcntl(*report_fd, F_DUPFD_CLOEXEC, FIRST_SPARE_FD)) < 0)
        return -1;
    for (int i = 0; i < count; i++)
        if ((fds[i] = fcntl(fds[i], F_DUPFD_CLOEXEC, FIRST_SPARE_FD)) < 0)
            return -1;
    for (int i = 0; i < count; i++)
        if (dup2(fds[i], i) < 0)
            return -1;
    return close_range((unsigned)count, ~0U, CLOSE_RANGE_CLOEXEC);
}

/* The C library's versions of these calls would wait for the parent's threads. */
static int drop_privilege(uid_t user, const struct buffer *filter)
{
    bool is_rootless = engine_first_id() == 1;
    if (setrlimit(RLIMIT_CORE, &(struct rlimit){0}) < 0 ||
        (!is_rootless && syscall(SYS_setgroups, 0, NULL) < 0) ||
        syscall(SYS_setresgid, user, user, user) < 0 || syscall(SYS_setresuid, user, user, user) < 0 ||
        prctl(PR_SET_PDEATHSIG, SIGKILL) < 0 || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) < 0)
        return -1;
    if (!filter)
        return 0;
    struct sock_fprog program = {(unsigned short)(filter->length / sizeof(struct sock_filter)),
                                 (struct sock_filter *)(void *)filter->data};
    return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

static int become_monitor(const struct machine *machine, const struct jail_plan *plan,
                          const struct cgroup_doors *doors, int *report_fd, struct error *err)
{
    for (size_t i = 0; i < CGROUP_MAX_HIERARCHIES; i++)
        if (doors->task_fds[i] >= 0 && write(doors->task_fds[i], "0", 1) < 0)
            return error_errno(err, "enter its cgroup");
    sigset_t no_signals;
    sigemptyset(&no_signals);
    sigprocmask(SIG_SETMASK, &no_signals, NULL);
    umask(022);
    if (setsid() < 0 || (plan->network_fd >= 0 && setns(plan->network_fd, CLONE_NEWNET) < 0))
        return error_errno(err, "enter its session and network");
    if (enter_root(machine, plan, err) < 0)
        return error_result(err);
    if (arrange_descriptors(machine, plan, report_fd) < 0 || drop_privilege(machine->user, plan->filter) < 0)
        return error_errno(err, "drop its privileges");
    execve(JAIL_PROGRAM, plan->arguments, (char *[]){NULL});
    return error_errno(err, "run %s", machine->program);
}

int jail_start(struct machine *machine, const struct jail_plan *plan, struct error *err)
{
    scoped(cgroup_close_doors) struct cgroup_doors doors = CGROUP_NO_DOORS;
    if (machine->cgroups && cgroup_open_doors(machine->cgroups, machine->cgroup, &doors, err) < 0)
        return error_result(err);
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "create a pipe");
    scoped_fd int read_fd = ends[0], report_fd = ends[1];

    struct clone_args arguments = {
        .flags = CLONE_NEWPID | CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS |
                 (plan->network_fd < 0 ? CLONE_NEWNET : 0) | (doors.unified_fd < 0 ? 0 : CLONE_INTO_CGROUP),
        .exit_signal = SIGCHLD,
        .cgroup = doors.unified_fd < 0 ? 0 : (uint64_t)doors.unified_fd,
    };
    pid_t pid = (pid_t)syscall(SYS_clone3, &arguments, sizeof arguments);
    if (pid < 0)
        return error_errno(err, "create the monitor's namespaces");
    if (pid == 0) {
        become_monitor(machine, plan, &doors, &report_fd, err);
        write_all(report_fd, err, sizeof *err);
        _exit(127);
    }
    machine->pid = pid;
    close_fd(&report_fd);
    return TEMP_FAILURE_RETRY(read(read_fd, err, sizeof *err)) > 0 ? error_wrap(err, "confine the monitor")
                                                                   : 0;
}
