/* A user namespace shows its settings only to a process inside, and may have none. Only a process with one
 * thread can go in. */
#include "engine/process/capture/capture.h"

#include <fcntl.h>
#include <linux/nsfs.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum setting {
    UID_MAP,
    GID_MAP,
    SETGROUPS,
    LIMIT,
    SETTING_COUNT
};

struct settings {
    char texts[SETTING_COUNT][12 * KIB]; /* a map has up to 340 lines */
};

/* Returns an errno. It shares the server's descriptors, and must not take any of its locks. */
static int read_inside(int fd, struct settings *settings)
{
    static const char *const paths[] = {[UID_MAP] = "/proc/self/uid_map",
                                        [GID_MAP] = "/proc/self/gid_map",
                                        [SETGROUPS] = "/proc/self/setgroups",
                                        [LIMIT] = "/proc/sys/user/max_user_namespaces"};
    if (setns(fd, CLONE_NEWUSER) < 0)
        return errno;
    for (size_t i = 0; i < SETTING_COUNT; i++) {
        scoped_fd int file = open(paths[i], O_RDONLY | O_CLOEXEC);
        ssize_t count;
        for (size_t done = 0;
             (count = read(file, settings->texts[i] + done, sizeof *settings->texts - 1 - done)) > 0;)
            done += (size_t)count;
        if (count < 0)
            return errno;
    }
    return 0;
}

/* Without its padding, since the kernel takes back at most a page. */
static struct span keep_map(struct state *state, const char *text)
{
    scoped_buffer struct buffer map = {0};
    for (const char *next = text; *next; next++)
        if (*next != ' ' || (next[1] != ' ' && map.length && map.data[map.length - 1] != '\n'))
            buffer_append(&map, next, 1);
    return state_keep(state, map.data, map.length);
}

int user_namespace_describe(struct state *state, int fd, struct saved_namespace *saved, struct error *err)
{
    uid_t creator;
    if (ioctl(fd, NS_GET_OWNER_UID, &creator) < 0)
        return error_errno(err, "find its creator");
    struct settings *settings =
        mmap(NULL, sizeof *settings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (settings == MAP_FAILED)
        return error_errno(err, "make room for its settings");

    pid_t pid = (pid_t)syscall(SYS_clone, CLONE_FILES, 0, 0, 0, 0);
    if (pid == 0)
        syscall(SYS_exit, read_inside(fd, settings));
    int status = -1;
    if (pid > 0 && TEMP_FAILURE_RETRY(waitpid(pid, &status, __WALL)) == pid)
        errno = WIFEXITED(status) ? WEXITSTATUS(status) : ECHILD;
    int r = status == 0 ? 0 : error_errno(err, "read its settings");

    saved->creator_uid = inner_id(creator);
    saved->uid_map = keep_map(state, settings->texts[UID_MAP]);
    saved->gid_map = keep_map(state, settings->texts[GID_MAP]);
    saved->denies_setgroups = strcmp(settings->texts[SETGROUPS], "deny\n") == 0;
    saved->max_user_namespaces = (int32_t)strtol(settings->texts[LIMIT], NULL, 10);
    munmap(settings, sizeof *settings);
    return r;
}
