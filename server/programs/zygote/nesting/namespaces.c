/* Makes every nested namespace but those of PIDs, which begin with their init. */
#include "coppice/fs.h"
#include "engine/process/shared/kernel/loopback.h"
#include "programs/zygote/nesting/nesting.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>

int namespace_fd(const struct zygote *zygote, enum namespace_kind kind, uint32_t ns)
{
    return zygote->nesting.namespaces[ns ? NAMESPACE_KINDS + ns - 1 : kind];
}

int namespace_switch(const struct zygote *zygote, enum namespace_kind kind, uint32_t ns)
{
    return setns(namespace_fd(zygote, kind, ns), NAMESPACE_TYPES[kind].flag);
}

static int hold_own(const struct zygote *zygote, enum namespace_kind kind, uint32_t ns)
{
    char path[32];
    snprintf(path, sizeof path, "self/%s", NAMESPACE_TYPES[kind].file);
    return move_fd(openat(zygote->nesting.proc, path, O_RDONLY | O_CLOEXEC), namespace_fd(zygote, kind, ns));
}

static int configure(const struct state *state, const struct saved_namespace *saved)
{
    if (saved->kind == NAMESPACE_NETWORK && saved->loopback_is_up)
        return loopback_bring_up();
    if (saved->kind != NAMESPACE_UTS)
        return 0;
    const char *host = state_text(state, saved->host_name), *domain = state_text(state, saved->domain_name);
    return sethostname(host, strlen(host)) < 0 ? -1
           : saved->has_own_domain_name        ? setdomainname(domain, strlen(domain))
                                               : 0;
}

/* As the first process of a user namespace: makes what that owns. */
static int furnish(const struct zygote *zygote, uint32_t user, struct error *err)
{
    const struct state *state = &zygote->state;
    int32_t limit = state_namespace(state, user)->max_user_namespaces;
    if (write_number(zygote->nesting.proc, "sys/user/max_user_namespaces", limit, err) < 0)
        return error_result(err);
    table_for_each (saved, state->namespaces) {
        uint32_t ns = table_index(state->namespaces, saved) + 1;
        bool is_owned = saved->owner == user && saved->kind != NAMESPACE_USER && saved->kind != NAMESPACE_PID;
        if ((is_owned && (unshare(NAMESPACE_TYPES[saved->kind].flag) < 0 || configure(state, saved) < 0)) ||
            ((is_owned || ns == user) && hold_own(zygote, saved->kind, ns) < 0))
            return error_errno(err, "make a nested %s namespace", NAMESPACE_TYPES[saved->kind].name);
    }
    return 0;
}

static int write_setting(const struct zygote *zygote, pid_t pid, const char *name, const char *text,
                         struct error *err)
{
    char path[48];
    snprintf(path, sizeof path, "%d/%s", pid, name);
    return *text ? write_file_at(zygote->nesting.proc, path, text, strlen(text), 0, err) : 0;
}

static pid_t fork_sharing_descriptors(unsigned long flags)
{
    return (pid_t)syscall(SYS_clone, flags | CLONE_FILES, 0, 0, 0, 0);
}

static int await_helper(pid_t pid, struct error *err)
{
    siginfo_t end = {0};
    if (pid < 0 || waitid(P_PID, (id_t)pid, &end, WEXITED | __WALL) < 0)
        return error_errno(err, "make a nested user namespace");
    return end.si_code == CLD_EXITED && !end.si_status
               ? 0
               : error_set(err, ECHILD, "a nested user namespace was not made");
}

/* As its creator, in its parent, from where alone its maps can be written. */
static int create_user_namespace(const struct zygote *zygote, uint32_t user, struct error *err)
{
    const struct state *state = &zygote->state;
    const struct saved_namespace *saved = state_namespace(state, user),
                                 *parent = state_namespace(state, saved->owner);
    uint32_t uid = saved->creator_uid;
    /* Any group will do that the parent knows. */
    gid_t gid = parent ? (gid_t)strtoul(state_text(state, parent->gid_map), NULL, 10) : 0;
    if (become_member(zygote, &(struct saved_credentials){.uid = {uid, uid, uid, uid}}, saved->owner, err) <
        0)
        return error_result(err);
    if (syscall(SYS_setresgid, gid, gid, gid) < 0 || prctl(PR_SET_DUMPABLE, 1) < 0)
        return error_errno(err, "become the creator of a nested user namespace");

    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "create a pipe");
    scoped_fd int reader = ends[0], writer = ends[1];
    pid_t pid = fork_sharing_descriptors(CLONE_NEWUSER);
    if (pid == 0) {
        if (read(reader, &(char){0}, 1) == 1 && furnish(zygote, user, err) < 0)
            report_failure(zygote, err);
        _exit(0);
    }
    if (pid > 0 && (write_setting(zygote, pid, "setgroups", saved->denies_setgroups ? "deny" : "", err) < 0 ||
                    write_setting(zygote, pid, "uid_map", state_text(state, saved->uid_map), err) < 0 ||
                    write_setting(zygote, pid, "gid_map", state_text(state, saved->gid_map), err) < 0))
        return error_result(err);
    write_all(writer, "", 1);
    return await_helper(pid, err);
}

int namespaces_create(const struct zygote *zygote, struct error *err)
{
    const struct state *state = &zygote->state;
    if (!state->namespaces.count)
        return 0;
    if (move_fd(open("/", O_PATH | O_CLOEXEC), zygote->nesting.root) < 0 ||
        move_fd(proc_create(""), zygote->nesting.proc) < 0 || hold_own(zygote, NAMESPACE_MOUNT, 0) < 0 ||
        hold_own(zygote, NAMESPACE_NETWORK, 0) < 0 || hold_own(zygote, NAMESPACE_PID, 0) < 0)
        return error_errno(err, "hold the sandbox's namespaces");

    if (dontfork_except(zygote, 0, 0, err) < 0)
        return error_result(err);
    table_for_each (saved, state->namespaces) {
        if (saved->kind != NAMESPACE_USER)
            continue;
        pid_t pid = fork_sharing_descriptors(0);
        if (pid == 0) {
            if (create_user_namespace(zygote, table_index(state->namespaces, saved) + 1, err) < 0)
                report_failure(zygote, err);
            _exit(0);
        }
        if (await_helper(pid, err) < 0)
            return error_result(err);
    }
    return 0;
}
