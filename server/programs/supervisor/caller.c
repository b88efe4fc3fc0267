#include "coppice/fs.h"
#include "engine/process/shared/kernel/procfs.h"
#include "programs/supervisor/deputy.h"

#include <fcntl.h>
#include <grp.h>
#include <linux/capability.h>
#include <linux/securebits.h>
#include <sched.h>
#include <string.h>
#include <sys/fsuid.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

int caller_open(const struct caller *caller, const char *name, int flags)
{
    return openat(caller->folder_fd, name, flags | O_CLOEXEC);
}

int caller_find(struct caller *caller)
{
    struct error err;
    if ((caller->folder_fd = procfs_open((pid_t)caller->call.pid, ".", O_PATH)) < 0 ||
        /* While its call waits, the number is still the task's. */
        ioctl(DEPUTY_LISTENER_FD, SECCOMP_IOCTL_NOTIF_ID_VALID, &caller->call.id) < 0 ||
        (caller->memory_fd = caller_open(caller, "mem", O_RDONLY)) < 0)
        return -1;
    errno = -read_file_at(caller->folder_fd, "status", MIB, &caller->status, &err);
    return errno ? -1 : 0;
}

int caller_read_text(const struct caller *caller, uint64_t address, char *text, size_t size)
{
    *text = '\0';
    ssize_t count = address ? pread(caller->memory_fd, text, size, (off_t)address) : 1;
    errno = count == (ssize_t)size ? ENAMETOOLONG : EFAULT;
    return count > 0 && memchr(text, '\0', (size_t)count) ? 0 : -1;
}

int caller_join(const struct caller *caller, const char *namespace_name)
{
    scoped_fd int fd = caller_open(caller, namespace_name, O_RDONLY);
    return fd < 0 ? -1 : setns(fd, 0);
}

/* The last of four is the one for file systems. */
static uint32_t acting_id(const struct caller *caller, const char *key)
{
    char *next = (char *)procfs_field(caller->status.data, key);
    unsigned long id = 0;
    for (int i = 0; i < 4; i++)
        id = strtoul(next, &next, 10);
    return (uint32_t)id;
}

int caller_impersonate(const struct caller *caller, int user_namespace_fd)
{
    scoped_buffer struct buffer groups = {0};
    for (char *next = (char *)procfs_field(caller->status.data, "Groups"); *next >= '0' && *next <= '9';
         next += *next == ' ')
        buffer_append(&groups, &(gid_t){(gid_t)strtoul(next, &next, 10)}, sizeof(gid_t));
    uid_t uid = acting_id(caller, "Uid");
    gid_t gid = acting_id(caller, "Gid");
    uint64_t held = procfs_number(caller->status.data, "CapEff", 16);
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct halves[2] = {{(uint32_t)held, (uint32_t)held, 0},
                                               {(uint32_t)(held >> 32), (uint32_t)(held >> 32), 0}};
    if (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) < 0 ||
        setgroups(groups.length / sizeof(gid_t), (const gid_t *)groups.data) < 0 ||
        setresgid(gid, gid, gid) < 0 || setresuid(uid, uid, uid) < 0 ||
        setns(user_namespace_fd, CLONE_NEWUSER) < 0 || syscall(SYS_capset, &header, halves) < 0)
        return -1;
    /* A change of user resets this to the host's setting. */
    return prctl(PR_SET_DUMPABLE, 0);
}

int caller_answer(const struct caller *caller, struct seccomp_notif_resp answer)
{
    answer.id = caller->call.id;
    return ioctl(DEPUTY_LISTENER_FD, SECCOMP_IOCTL_NOTIF_SEND, &answer);
}
