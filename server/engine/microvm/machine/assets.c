/* What guests are made from.
 *
 *   CACHE/microvm/guest-N/    the kernel and its modules; see assets.sh
 *   IMAGE/root.ext4           an image's tree as a disk, which goes when the image does
 *
 * Each is built under a lock and renamed into place, so whatever has its name is whole. */
#include "coppice/embed.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/microvm/microvm.h"

#include <archive.h>
#include <archive_entry.h>
#include <fcntl.h>
#include <inttypes.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define GUEST_FOLDER "guest-2" /* a change to assets.sh's `guest` needs a new number */
#define MAX_MODULE_BYTES (16 * MIB)

EMBED_FILE(assets_script, "server/engine/microvm/machine/assets.sh");
EMBED_FILE(init_program, "coppice-init");

struct job {
    int folder_fd;
    char *words[3];
    int output_file_fd; /* if not -1, it is the script's stdin, and the script sees files as a sandbox does */
};

/* The child of a threaded process: only async-signal-safe calls. */
static _Noreturn void exec_script(const struct job *job, int socket_fd, char *const environment[])
{
    sigset_t no_signals;
    sigemptyset(&no_signals);
    sigprocmask(SIG_SETMASK, &no_signals, NULL);
    signal(SIGPIPE, SIG_DFL);
    bool shifts = job->output_file_fd >= 0;
    if (fchdir(job->folder_fd) == 0 && read(socket_fd, &(char){0}, 1) == 1 &&
        (!shifts || (syscall(SYS_setresgid, 0, 0, 0) == 0 && syscall(SYS_setresuid, 0, 0, 0) == 0)) &&
        dup2(shifts ? job->output_file_fd : socket_fd, STDIN_FILENO) >= 0 &&
        dup2(socket_fd, STDOUT_FILENO) >= 0 && dup2(socket_fd, STDERR_FILENO) >= 0 &&
        close_range(3, ~0U, 0) == 0 && prctl(PR_SET_PDEATHSIG, SIGKILL) == 0)
        execve("/bin/sh",
               (char *[]){"sh", "-c", (char *)assets_script, "assets", job->words[0], job->words[1],
                          job->words[2], NULL},
               environment);
    _exit(127);
}

static int map_sandbox_ids(pid_t pid, struct error *err)
{
    scoped_free char *map = xasprintf("0 %u 65536", engine_first_id());
    scoped_free char *uids = xasprintf("/proc/%d/uid_map", pid), *gids = xasprintf("/proc/%d/gid_map", pid);
    int r = write_file_at(AT_FDCWD, uids, map, strlen(map), 0, err);
    return r < 0 ? r : write_file_at(AT_FDCWD, gids, map, strlen(map), 0, err);
}

/* As PID 1 of a namespace, so that nothing of it outlives the server. */
static int run_script(const struct job *job, struct error *err)
{
    char *environment[8] = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL=C"};
    for (size_t i = 0, count = 2; environ[i] && count < ARRAY_LENGTH(environment) - 1; i++)
        if (strstr(environ[i], "_proxy="))
            environment[count++] = environ[i];
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "create a socket pair");
    bool shifts = job->output_file_fd >= 0;
    pid_t pid =
        (pid_t)syscall(SYS_clone, CLONE_NEWPID | (shifts ? CLONE_NEWUSER : 0) | SIGCHLD, NULL, NULL, NULL, 0);
    if (pid == 0)
        exec_script(job, ends[1], environment);
    int r = pid < 0 ? error_errno(err, "start a shell") : shifts ? map_sandbox_ids(pid, err) : 0;
    close(ends[1]);
    if (r == 0)
        send(ends[0], "", 1, MSG_NOSIGNAL);
    else if (pid > 0)
        kill(pid, SIGKILL);

    FILE *output = fdopen(ends[0], "r");
    char line[ERROR_MESSAGE_SIZE] = "the script could not be run";
    while (output && fgets(line, sizeof line, output)) {
        line[strcspn(line, "\n")] = '\0';
        log_info("microvm: %s", line);
    }
    if (output)
        fclose(output);
    int status = -1;
    if (pid > 0)
        TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    return r < 0 || status == 0 ? r : error_set(err, EIO, "%s", line);
}

/* Returns the folder, locked. */
static int lock_folder(const char *path, struct error *err)
{
    scoped_fd int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (fd < 0 || TEMP_FAILURE_RETRY(flock(fd, LOCK_EX)) < 0)
        return error_errno(err, "lock %s", path);
    return take_fd(&fd);
}

/* A monitor that was started meanwhile may still share the descriptor. */
static void unlock_folder(int *fd)
{
    if (*fd >= 0)
        flock(*fd, LOCK_UN);
    close_fd(fd);
}

static int build_guest(int parent_fd, struct error *err)
{
    log_info("microvm: fetching Debian's cloud kernel, once");
    if (remove_tree_at(parent_fd, "draft", err) < 0)
        return error_result(err);
    scoped_fd int draft_fd =
        mkdirat(parent_fd, "draft", 0755) < 0 ? -1 : openat(parent_fd, "draft", O_RDONLY | O_CLOEXEC);
    if (draft_fd < 0)
        return error_errno(err, "make a folder");
    if (run_script(&(struct job){draft_fd, {"guest"}, -1}, err) < 0)
        return error_result(err);
    if (syncfs(draft_fd) < 0 || renameat(parent_fd, "draft", parent_fd, GUEST_FOLDER) < 0)
        return error_errno(err, "publish it");
    return 0;
}

int assets_ensure_guest(const char *cache_dir, char **ret_dir, struct error *err)
{
    scoped_free char *parent = xasprintf("%s/microvm", cache_dir);
    scoped(unlock_folder) int parent_fd =
        make_directories(parent, 0755, err) < 0 ? -1 : lock_folder(parent, err);
    if (parent_fd < 0 || (faccessat(parent_fd, GUEST_FOLDER, F_OK, 0) < 0 && build_guest(parent_fd, err) < 0))
        return error_wrap(err, "prepare the guest's kernel");
    *ret_dir = xasprintf("%s/" GUEST_FOLDER, parent);
    return 0;
}

static int build_root(int image_fd, struct error *err)
{
    log_info("microvm: making a disk of the image, once; this takes up to a minute");
    scoped_fd int tree_fd = openat(image_fd, "root", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_fd int fd = openat(image_fd, ROOT_DISK ".new", O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    if (tree_fd < 0 || fd < 0 || fchown(fd, engine_first_id(), engine_first_id()) < 0)
        return error_errno(err, "create it");
    if (run_script(&(struct job){tree_fd, {"root", ".", "/proc/self/fd/0"}, fd}, err) < 0)
        return error_result(err);
    if (fchmod(fd, 0444) < 0 || fsync(fd) < 0 ||
        renameat(image_fd, ROOT_DISK ".new", image_fd, ROOT_DISK) < 0 || fsync(image_fd) < 0)
        return error_errno(err, "publish it");
    return 0;
}

int assets_ensure_root(const char *image_dir, char **ret_path, struct error *err)
{
    scoped_free char *path = xasprintf("%s/" ROOT_DISK, image_dir);
    if (access(path, F_OK) < 0) {
        scoped(unlock_folder) int image_fd = lock_folder(image_dir, err);
        if (image_fd < 0 || (access(path, F_OK) < 0 && build_root(image_fd, err) < 0))
            return error_wrap(err, "prepare the root disk");
    }
    *ret_path = take_pointer(&path);
    return 0;
}

int machines_prepare_image(const char *image_dir, struct error *err)
{
    scoped_free char *path = NULL;
    return assets_ensure_root(image_dir, &path, err);
}

int assets_make_blank(const char *dir, const char *name, uint64_t size_bytes, struct error *err)
{
    scoped_free char *kib = xasprintf("%" PRIu64, size_bytes / KIB);
    scoped_fd int dir_fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir_fd < 0)
        return error_errno(err, "open %s", dir);
    return run_script(&(struct job){dir_fd, {"blank", (char *)name, kib}, -1}, err);
}

static bool add_file(struct archive *archive, const char *name, const char *bytes, size_t size)
{
    struct archive_entry *entry = archive_entry_new();
    archive_entry_set_pathname(entry, name);
    archive_entry_set_mode(entry, S_IFREG | 0755);
    archive_entry_set_nlink(entry, 1);
    archive_entry_set_size(entry, (la_int64_t)size);
    bool added = archive_write_header(archive, entry) == ARCHIVE_OK &&
                 archive_write_data(archive, bytes, size) == (la_ssize_t)size;
    archive_entry_free(entry);
    return added;
}

int assets_write_initrd(const char *guest_dir, const char *path, struct error *err)
{
    scoped_free char *modules_dir = xasprintf("%s/modules", guest_dir);
    scoped_dir DIR *modules = open_dir_at(AT_FDCWD, modules_dir);
    if (!modules)
        return error_errno(err, "list %s", modules_dir);
    size_t agent_size = 0;
    const char *agent = agent_program_bytes(&agent_size);
    struct archive *archive = archive_write_new();
    bool written = archive_write_set_format_cpio_newc(archive) == ARCHIVE_OK &&
                   archive_write_open_filename(archive, path) == ARCHIVE_OK &&
                   add_file(archive, "init", init_program, EMBEDDED_SIZE(init_program)) &&
                   add_file(archive, "agent", agent, agent_size);
    scoped_buffer struct buffer module = {0};
    for (struct dirent *entry; written && (entry = next_entry(modules));)
        written = read_file_at(dirfd(modules), entry->d_name, MAX_MODULE_BYTES, &module, err) == 0 &&
                  add_file(archive, entry->d_name, module.data, module.length);
    int r = written && archive_write_close(archive) == ARCHIVE_OK && chmod(path, 0644) == 0
                ? 0
                : error_errno(err, "write %s", path);
    archive_write_free(archive);
    return r;
}
