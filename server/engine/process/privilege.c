/* Root runs the engine as it is. An ordinary user becomes root of a user namespace in which 0 is that user
 * and the next 65,536 IDs are its subordinate ones; from there on the engine works the same way. */
#include "coppice/fs.h"
#include "coppice/host.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <fcntl.h>
#include <pwd.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/wait.h>

/* Far above the ranges that useradd gives out, and inside the one that systemd leaves to containers. */
#define ROOT_FIRST_ID 0x3c0f0000

/* Set across the exec of a restart, after which an ordinary user would pass for root. */
#define ROOTLESS_VARIABLE "COPPICE_RESTARTED_ROOTLESS"

static uid_t first_id = ROOT_FIRST_ID;

uid_t engine_first_id(void)
{
    return first_id;
}

void engine_set_first_id(uid_t id)
{
    first_id = id;
}

static int find_range(const char *path, const char *user, unsigned long *ret_start, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    scoped_free char *uid = xasprintf("%u", getuid());
    char *rest = read_file_at(AT_FDCWD, path, 16 * MIB, &text, err) == 0 ? text.data : NULL;
    for (char *line; (line = strsep(&rest, "\n"));) {
        const char *owner = strsep(&line, ":"), *start = strsep(&line, ":");
        if (line && (!strcmp(owner, user) || !strcmp(owner, uid)) &&
            strtoul(line, NULL, 10) >= SANDBOX_ID_COUNT) {
            *ret_start = strtoul(start, NULL, 10);
            return 0;
        }
    }
    return error_set(err, EPERM,
                     "%s gives %s no range of 65536 IDs; run the server as root, or add one with: "
                     "sudo usermod --add-subuids 100000-165535 --add-subgids 100000-165535 %s",
                     path, user, user);
}

/* Runs newuidmap or newgidmap on this process, from outside, once it reads a byte from the pipe. */
static pid_t start_mapper(const char *program, unsigned own_id, unsigned long range_start, const int go[2])
{
    scoped_free char *pid = xasprintf("%d", getpid()), *own = xasprintf("%u", own_id);
    scoped_free char *start = xasprintf("%lu", range_start);
    pid_t mapper = fork();
    if (mapper == 0) {
        char byte;
        close(go[1]);
        if (read(go[0], &byte, 1) == 1)
            execlp(program, program, pid, "0", own, "1", "1", start, "65536", NULL);
        _exit(127);
    }
    return mapper;
}

static bool succeeded(pid_t pid)
{
    int status;
    return pid > 0 && waitpid(pid, &status, 0) == pid && status == 0;
}

static int find_ranges(unsigned long *ret_uids, unsigned long *ret_gids, struct error *err)
{
    const struct passwd *entry = getpwuid(getuid());
    scoped_free char *user = entry ? xstrdup(entry->pw_name) : xasprintf("%u", getuid());
    int r = find_range("/etc/subuid", user, ret_uids, err);
    return r < 0 ? r : find_range("/etc/subgid", user, ret_gids, err);
}

int host_check_id_ranges(struct error *err)
{
    unsigned long uids, gids;
    return geteuid() == 0 ? 0 : find_ranges(&uids, &gids, err);
}

int host_check_id_mappers(struct error *err)
{
    const char *path = getenv("PATH");
    if (geteuid() == 0 || (is_on_path("newuidmap", path) && is_on_path("newgidmap", path)))
        return 0;
    return error_set(err, ENOENT, "newuidmap or newgidmap is missing; install the uidmap package");
}

/* Ubuntu lets the namespace be made, and then denies every capability in it, unless the program has a profile
 * that allows them. So the setting alone does not decide. */
int host_check_apparmor(struct error *err)
{
    scoped_buffer struct buffer setting = {0};
    if (geteuid() == 0 ||
        read_file_at(AT_FDCWD, "/proc/sys/kernel/apparmor_restrict_unprivileged_userns", KIB, &setting, err) <
            0 ||
        !setting.length || setting.data[0] == '0')
        return 0;
    pid_t probe = fork();
    if (probe == 0)
        _exit(unshare(CLONE_NEWUSER) < 0 || unshare(CLONE_NEWNS) < 0);
    if (succeeded(probe))
        return 0;
    return error_set(
        err, EPERM,
        "AppArmor keeps ordinary users from using user namespaces, as Ubuntu does since 23.10; run "
        "the server as root, give coppice a profile with the rule \"userns,\", or lift it for everyone "
        "with: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0");
}

static int enter_user_namespace(struct error *err)
{
    unsigned long uids = 0, gids = 0;
    int r, go[2];
    if ((r = find_ranges(&uids, &gids, err)) < 0 || (r = host_check_apparmor(err)) < 0)
        return r;
    if (pipe2(go, O_CLOEXEC) < 0)
        return error_errno(err, "create a pipe");

    pid_t uid_mapper = start_mapper("newuidmap", getuid(), uids, go);
    pid_t gid_mapper = start_mapper("newgidmap", getgid(), gids, go);
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS) < 0 || write_all(go[1], "ug", 2) < 0)
        r = error_set(err, errno,
                      "this host does not let ordinary users create user namespaces (%m); run the server as "
                      "root, or see the settings user.max_user_namespaces, "
                      "kernel.unprivileged_userns_clone and kernel.apparmor_restrict_unprivileged_userns");
    close(go[0]);
    close(go[1]);
    bool uids_mapped = succeeded(uid_mapper), gids_mapped = succeeded(gid_mapper);
    if (r == 0 && !(uids_mapped && gids_mapped))
        return error_set(err, EPERM,
                         "newuidmap or newgidmap failed or is missing; install the uidmap package");
    return r;
}

/* The mounts of the sandboxes' files then stay out of the host's namespace, and the host's later ones still
 * reach it. */
static int enter_mount_namespace(struct error *err)
{
    /* A server that may not do this cannot mount either, and engines_open says why. */
    if (unshare(CLONE_NEWNS) < 0 ? errno != EPERM : mount(NULL, "/", NULL, MS_REC | MS_SLAVE, NULL) < 0)
        return error_errno(err, "make the server's mount namespace");
    return 0;
}

int engine_enter(struct error *err)
{
    if (geteuid() == 0)
        return engine_is_offered(ENGINE_PROCESS) ? enter_mount_namespace(err) : 0;
    first_id = ROOTLESS_FIRST_ID;
    return enter_user_namespace(err);
}

void engine_prepare_exec(void)
{
    if (engine_is_rootless())
        setenv(ROOTLESS_VARIABLE, "1", true);
}

static int find_daemon(const char *data_dir, pid_t *ret_pid)
{
    scoped_free char *engine_dir = xasprintf("%s/engine", data_dir);
    return files_find_daemon(engine_dir, ret_pid, &(int){0});
}

bool process_engine_has_survivors(const char *data_dir)
{
    scoped_fd int pidfd = find_daemon(data_dir, &(pid_t){0});
    return pidfd >= 0;
}

/* Entering a mount namespace moves a process to its root. */
static bool join_daemon(const char *data_dir)
{
    pid_t pid;
    scoped_fd int pidfd = find_daemon(data_dir, &pid),
                  folder_fd = pidfd < 0 ? -1 : procfs_open(pid, ".", O_PATH);
    scoped_free char *working_dir = getcwd(NULL, 0);
    struct stat owner;
    bool is_root = geteuid() == 0;
    if (fstat(folder_fd, &owner) < 0 || owner.st_uid != geteuid() ||
        setns(pidfd, CLONE_NEWNS | (is_root ? 0 : CLONE_NEWUSER)) < 0)
        return false;
    if (working_dir && chdir(working_dir) < 0)
        log_error("return to %s: %s", working_dir, strerror(errno));
    first_id = is_root ? first_id : ROOTLESS_FIRST_ID;
    return true;
}

int engine_enter_folder(const char *data_dir, struct error *err)
{
    if (getenv(ROOTLESS_VARIABLE)) {
        first_id = ROOTLESS_FIRST_ID;
        return unsetenv(ROOTLESS_VARIABLE);
    }
    return engine_is_offered(ENGINE_PROCESS) && join_daemon(data_dir) ? 0 : engine_enter(err);
}
