#include "confine.h"

#include "coppice/fs.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>

void must(bool succeeded, const char *step)
{
    if (succeeded)
        return;
    perror(step);
    abort();
}

void put_file(const char *path, const char *text)
{
    must(write_file_at(AT_FDCWD, path, text, strlen(text), 0644, &(struct error){0}) == 0, path);
}

void enter_namespaces(void)
{
    char users[32], groups[32];
    snprintf(users, sizeof users, "0 %u 1", geteuid());
    snprintf(groups, sizeof groups, "0 %u 1", getegid());
    /* Root has no need of a user namespace, and would lose its way to other users' files in one. */
    if (geteuid() != 0) {
        must(unshare(CLONE_NEWUSER) == 0, "create a user namespace");
        put_file("/proc/self/setgroups", "deny");
        put_file("/proc/self/uid_map", users);
        put_file("/proc/self/gid_map", groups);
    }
    must(unshare(CLONE_NEWNS | CLONE_NEWNET) == 0 && mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0,
         "create namespaces");
}
