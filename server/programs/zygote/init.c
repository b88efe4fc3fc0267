/* PID 1 of a new sandbox, from the clone until it becomes the agent. It has every capability within the new
 * namespaces and none outside them. */
#include "coppice/fs.h"
#include "programs/zygote/sys_mounts.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <linux/capability.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#define HOSTNAME "coppice"
#define KERNEL_SETTINGS "/proc/sys/kernel"
#define EVERY_GROUP "0 65535"
#define BIT(capability) ((uint64_t)1 << (capability))

/* A container's usual set, less those that make state which cannot be captured. */
const uint64_t SANDBOX_CAPABILITIES = BIT(CAP_CHOWN) | BIT(CAP_DAC_OVERRIDE) | BIT(CAP_FOWNER) |
                                      BIT(CAP_FSETID) | BIT(CAP_KILL) | BIT(CAP_SETGID) | BIT(CAP_SETUID) |
                                      BIT(CAP_SETPCAP) | BIT(CAP_NET_BIND_SERVICE) | BIT(CAP_SYS_CHROOT) |
                                      BIT(CAP_AUDIT_WRITE) | BIT(CAP_SETFCAP);

_Noreturn void report_failure(const struct zygote *zygote, const struct error *err)
{
    struct failure_report report = {.step.position = FAILED_BEFORE_SCRIPT, .error = *err};
    write_all(zygote->report_fd, &report, sizeof report);
    _exit(127);
}

/* A link in the place of a mount point would lead out of the root. */
static int check_folder(const char *name, struct error *err)
{
    struct stat status;
    if (lstat(name, &status) < 0 || !S_ISDIR(status.st_mode))
        return error_set(err, ENOTDIR, "/%s is not a folder", name);
    return 0;
}

static int enter_root(const struct init_arguments *arguments, struct error *err)
{
    if (move_mount(arguments->root_mount_fd, "", AT_FDCWD, "/", MOVE_MOUNT_F_EMPTY_PATH) < 0 ||
        fchdir(arguments->root_mount_fd) < 0)
        return error_errno(err, "attach the root");
    if (check_folder("proc", err) < 0)
        return error_result(err);
    if (mount("proc", "proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) < 0)
        return error_errno(err, "mount /proc");
    int r = check_folder("dev", err);
    if (r < 0 || (arguments->zygote->rootless && (r = bare_mounts_bind_devices(err)) < 0))
        return r;
    if (chroot(".") < 0)
        return error_errno(err, "enter the root");
    if (mount("devpts", "/dev/pts", "devpts", MS_NOSUID | MS_NOEXEC, "ptmxmode=666,mode=620,gid=5,max=256") <
        0)
        return error_errno(err, "mount /dev/pts");
    return sys_mounts_attach(arguments->sys_mount_fd, arguments->has_unified_cgroup, err);
}

int write_number(int dir_fd, const char *path, int value, struct error *err)
{
    char text[16];
    return write_file_at(dir_fd, path, text, (size_t)snprintf(text, sizeof text, "%d", value), 0, err);
}

/* These settings belong to the sandbox's own namespaces. */
static int configure_kernel(const struct init_arguments *arguments, struct error *err)
{
    /* A filter cannot see clone3's flags, and a user namespace would hand out every capability again. */
    int r = arguments->zygote->allows_nesting
                ? 0
                : write_number(AT_FDCWD, "/proc/sys/user/max_user_namespaces", 0, err);
    int last_pid = arguments->zygote->state.sandbox.rows->last_pid;
    if (r < 0 ||
        (last_pid > 1 && (r = write_number(AT_FDCWD, "/proc/sys/kernel/ns_last_pid", last_pid, err)) < 0))
        return r;

    /* Here and not ahead, since in the host's /proc a lookup takes longer with each network namespace. */
    if (write_file_at(AT_FDCWD, "/proc/sys/net/ipv4/ping_group_range", EVERY_GROUP, strlen(EVERY_GROUP), 0,
                      err) < 0)
        return error_result(err);

    /* These are the only ones that root may change without a capability, and none is captured. */
    struct mount_attr read_only = {.attr_set = MOUNT_ATTR_RDONLY};
    if (mount(KERNEL_SETTINGS, KERNEL_SETTINGS, NULL, MS_BIND, NULL) < 0 ||
        mount_setattr(AT_FDCWD, KERNEL_SETTINGS, 0, &read_only, sizeof read_only) < 0)
        return error_errno(err, "make " KERNEL_SETTINGS " read-only");
    if (boot_id_show(&arguments->zygote->state.sandbox.rows->boot_id, err) < 0)
        return error_result(err);

    /* The image links /run/coppice/sandbox-id to the domain name, which spares each child a write. */
    if (sethostname(HOSTNAME, strlen(HOSTNAME)) < 0 ||
        setdomainname(arguments->sandbox_id, strcspn(arguments->sandbox_id, ".")) < 0)
        return error_errno(err, "set the host name");
    return 0;
}

/* What is held now stays until each script or the agent's exec gives it up. */
static int limit_capabilities(struct error *err)
{
    for (unsigned capability = 0; capability < 64; capability++)
        if (!(SANDBOX_CAPABILITIES & BIT(capability)) && prctl(PR_CAPBSET_DROP, capability) < 0)
            return errno == EINVAL ? 0 : error_errno(err, "drop capability %u", capability);
    return 0;
}

static int become_sandbox_root(struct error *err)
{
    if (syscall(SYS_setgroups, 0, NULL) < 0 || syscall(SYS_setresgid, 0, 0, 0) < 0 ||
        syscall(SYS_setresuid, 0, 0, 0) < 0)
        return error_errno(err, "become the sandbox's root");
    return 0;
}

static int keep_only_needed_fds(const struct init_arguments *arguments, struct error *err)
{
    const struct zygote *zygote = arguments->zygote;
    if (move_fd(arguments->release_fd, zygote->release_fd) < 0 ||
        move_fd(arguments->channel_fd, zygote->channel_fd) < 0 ||
        move_fd(ZYGOTE_AGENT_FD, zygote->agent_fd) < 0 || close_range(0, FIRST_SPARE_FD - 1, 0) < 0)
        return error_errno(err, "arrange the descriptors");
    return 0;
}

static int exec_agent(const struct zygote *zygote, struct error *err)
{
    /* The sandbox may have replaced /dev/null, with something that would block. */
    int null_fd = open_saved_path("/dev/null", O_RDWR | O_NONBLOCK | O_NOCTTY);
    if (null_fd < 0)
        null_fd = open("/", O_PATH);
    if (null_fd != STDIN_FILENO || fcntl(null_fd, F_SETFD, 0) < 0 || dup(null_fd) < 0 || dup(null_fd) < 0 ||
        dup2(zygote->channel_fd, ENGINE_AGENT_CHANNEL_FD) < 0)
        return error_errno(err, "give the agent its channel");
    range_for_each (descriptor, zygote->state.descriptors, zygote->state.processes.rows->descriptors)
        if (dup2(zygote->file_fds[descriptor->file], descriptor->fd) < 0 ||
            fcntl(descriptor->fd, F_SETFD, 0) < 0)
            return error_errno(err, "give the agent descriptor %d", descriptor->fd);

    umask(022);
    write_all(zygote->report_fd, &(struct step_report){0}, sizeof(struct step_report));
    fexecve(zygote->agent_fd, (char *[]){"coppice-agent", NULL}, (char *[]){NULL});
    return error_errno(err, "start the agent");
}

int init_main(void *opaque)
{
    const struct init_arguments *arguments = opaque;
    const struct zygote *zygote = arguments->zygote;
    struct error err;
    if (move_fd(arguments->report_fd, zygote->report_fd) < 0)
        _exit(127);
    if (become_sandbox_root(&err) == 0 && enter_root(arguments, &err) == 0 &&
        keep_only_needed_fds(arguments, &err) == 0 && ipc_create(zygote, &err) == 0 &&
        configure_kernel(arguments, &err) == 0 && limit_capabilities(&err) == 0 &&
        files_open(zygote, arguments->serial, &err) == 0 && tree_create(zygote, &err) == 0)
        exec_agent(zygote, &err);
    report_failure(zygote, &err);
}
