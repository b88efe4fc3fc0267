#include "coppice/embed.h"

#include "coppice/fs.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>

#ifndef MFD_EXEC
#define MFD_EXEC 0x10U
#endif

int program_open(const char *name, const char *bytes, size_t size, struct error *err)
{
    unsigned flags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
    scoped_fd int fd = memfd_create(name, flags | MFD_EXEC);
    if (fd < 0 && errno == EINVAL)
        fd = memfd_create(name, flags);
    if (fd < 0 && errno == EACCES)
        return error_set(err, EACCES,
                         "this host forbids running programs from memory; set vm.memfd_noexec to 1");

    /* Sandboxes can reach the agent's file through /proc, and must not be able to change it. */
    if (fd < 0 || write_all(fd, bytes, size) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) < 0)
        return error_errno(err, "load %s", name);
    scoped_free char *path = xasprintf("/proc/thread-self/fd/%d", fd);
    int read_only_fd = open(path, O_RDONLY | O_CLOEXEC);
    return read_only_fd < 0 ? error_errno(err, "load %s", name) : read_only_fd;
}

int program_spawn_self(char *const argv[], char *const envp[], int fd)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fd, STDERR_FILENO + 1);
    posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDWR, 0);
    posix_spawn_file_actions_adddup2(&actions, STDIN_FILENO, STDOUT_FILENO);
    posix_spawn_file_actions_addclosefrom_np(&actions, STDERR_FILENO + 2);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    pid_t pid = -1;
    int failure = posix_spawn(&pid, "/proc/self/exe", &actions, &attributes, argv, envp);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    errno = failure;
    return failure ? -1 : pid;
}
