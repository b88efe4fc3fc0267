/* For scenarios that make namespaces and seccomp filters. */
#pragma once

#include "scenario.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/mount.h>
#include <sys/prctl.h>

static inline void write_file(const char *path, const char *text)
{
    int fd = open(path, O_WRONLY | O_CREAT, 0640);
    put(fd, text);
    close(fd);
}

static inline bool file_has(const char *path, const char *text)
{
    int fd = open(path, O_RDONLY);
    bool has = gives(fd, text);
    close(fd);
    return has;
}

/* Becomes root of a new user namespace, with whatever other namespaces the flags ask for. */
static inline void nest(int flags)
{
    char uid_map[32], gid_map[32];
    snprintf(uid_map, sizeof uid_map, "0 %d 1", getuid());
    snprintf(gid_map, sizeof gid_map, "0 %d 1", getgid());
    CHECK(unshare(CLONE_NEWUSER | flags) == 0);
    write_file("/proc/self/setgroups", "deny");
    write_file("/proc/self/uid_map", uid_map);
    write_file("/proc/self/gid_map", gid_map);
}

/* Returns in a child. The parent ends as that does. */
static inline void go_on_in_child(void)
{
    pid_t child = fork();
    CHECK(child >= 0);
    if (child > 0)
        _exit(!exits_well(child));
}

/* The listed calls get `action`, and the rest `otherwise`. Returns like seccomp. */
static inline long install_filter(const unsigned *calls, size_t count, unsigned action, unsigned otherwise,
                                  unsigned flags)
{
    struct sock_filter code[16] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
    for (size_t i = 0; i < count; i++)
        code[1 + i] =
            (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, calls[i], (uint8_t)(count - i), 0);
    code[1 + count] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, otherwise);
    code[2 + count] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, action);
    return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, flags,
                   &(struct sock_fprog){(unsigned short)(count + 3), code});
}

static inline void make_call_fail(unsigned call, unsigned failure, unsigned flags)
{
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(install_filter(&call, 1, SECCOMP_RET_ERRNO | failure, SECCOMP_RET_ALLOW, flags) == 0);
}
