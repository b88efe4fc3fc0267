#include "host/cgroups/cgroup_tree.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "host/cgroups/systemd.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>

#define PREFIX "coppice."
/* Where the server goes, with the shell that started it, since a unified cgroup that hands controllers down
 * may hold no process. */
#define SERVER_LEAF "coppice-server"
#define DYING_WAIT_US (10 * 1000 * 1000)
#define DYING_POLL_US 5000

static const char *const NAMES[] = {"memory", "cpu", "pids"};

static bool is_listed(const char *list, const char *word)
{
    scoped_free char *padded = xasprintf(",%s,", list), *wanted = xasprintf(",%s,", word);
    return strstr(padded, wanted);
}

char *cgroup_find_own(const char *controller, bool *ret_unified)
{
    scoped_buffer struct buffer text = {0};
    read_file_at(AT_FDCWD, "/proc/self/cgroup", MIB, &text, &(struct error){0});
    const char *found = NULL;
    char *rest = text.data;
    for (char *line; (line = strsep(&rest, "\n"));) {
        strsep(&line, ":");
        const char *controllers = strsep(&line, ":");
        if (line && (is_listed(controllers, controller) || (!*controllers && !found))) {
            found = line;
            *ret_unified = !*controllers;
        }
    }
    if (!found)
        return NULL;
    /* The shell that started an earlier server has moved to the leaf with it. */
    const char *last = strrchr(found, '/');
    return last && strcmp(last + 1, SERVER_LEAF) == 0 ? xstrndup(found, (size_t)(last - found) + 1)
                                                      : xstrdup(found);
}

static int open_own_cgroup(const char *controller, bool *ret_unified, struct error *err)
{
    scoped_free char *own = cgroup_find_own(controller, ret_unified);
    scoped_buffer struct buffer mounts = {0};
    if (own && read_file_at(AT_FDCWD, "/proc/self/mountinfo", 64 * MIB, &mounts, err) < 0)
        return error_result(err);
    char *rest = mounts.data;
    for (char *line; (line = strsep(&rest, "\n"));) {
        char root[1024], point[1024], type[16], options[256];
        const char *tail = strstr(line, " - ");
        if (!tail || sscanf(line, "%*s %*s %*s %1023s %1023s", root, point) != 2 ||
            sscanf(tail, " - %15s %*s %255s", type, options) != 2 ||
            strcmp(type, *ret_unified ? "cgroup2" : "cgroup") != 0 ||
            (!*ret_unified && !is_listed(options, controller)))
            continue;
        /* A container may see only its own part of the hierarchy. */
        size_t hidden = strcmp(root, "/") == 0 ? 0 : strlen(root);
        if (strncmp(own, root, hidden) != 0)
            continue;
        scoped_free char *path = xasprintf("%s%s", point, own + hidden);
        int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        return fd < 0 ? error_errno(err, "open %s", path) : fd;
    }
    return error_set(err, ENOENT, "no cgroup file system with the %s controller is mounted", controller);
}

int cgroup_write(int dir_fd, const char *path, const char *text, struct error *err)
{
    scoped_fd int fd = openat(dir_fd, path, O_WRONLY | O_CLOEXEC);
    return fd < 0 || write(fd, text, strlen(text)) < 0 ? error_errno(err, "write %s to %s", text, path) : 0;
}

/* What still has processes at the deadline stays, for a later server to remove. The filter may be NULL. */
static void remove_children(int parent_fd, const char *name, name_filter *is_wanted, void *context,
                            int64_t deadline_us)
{
    scoped_dir DIR *dir = open_dir_at(parent_fd, name);
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        if (entry->d_type != DT_DIR || (is_wanted && is_wanted(context, entry->d_name)))
            continue;
        while (unlinkat(dirfd(dir), entry->d_name, AT_REMOVEDIR) < 0 && errno == EBUSY &&
               monotonic_us() < deadline_us)
            usleep(DYING_POLL_US);
    }
}

static void remove_with_children(int parent_fd, const char *name, int64_t deadline_us)
{
    remove_children(parent_fd, name, NULL, NULL, deadline_us);
    unlinkat(parent_fd, name, AT_REMOVEDIR);
}

void cgroup_tree_keep_only(const struct cgroup_tree *tree, name_filter *is_wanted, void *context)
{
    remove_children(tree->own_fd, tree->name, is_wanted, context, monotonic_us() + DYING_WAIT_US);
}

/* The sandboxes of a server that has just died take a moment to follow it. */
static void remove_abandoned(int own_fd)
{
    int64_t deadline_us = monotonic_us() + DYING_WAIT_US;
    scoped_dir DIR *dir = open_dir_at(own_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        if (strncmp(entry->d_name, PREFIX, strlen(PREFIX)) != 0)
            continue;
        scoped_fd int fd = openat(own_fd, entry->d_name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (fd >= 0 && flock(fd, LOCK_EX | LOCK_NB) == 0)
            remove_with_children(own_fd, entry->d_name, deadline_us);
    }
}

static int create_folder(struct cgroup_tree *tree, struct error *err)
{
    remove_abandoned(tree->own_fd);
    /* Another server that is starting may take it for abandoned before it is locked. */
    for (int attempts = 0; attempts < 8; attempts++) {
        snprintf(tree->name, sizeof tree->name, PREFIX "%08x", arc4random());
        if (mkdirat(tree->own_fd, tree->name, 0755) < 0)
            break;
        tree->fd = openat(tree->own_fd, tree->name, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
        if (tree->fd >= 0 && flock(tree->fd, LOCK_EX) == 0 &&
            faccessat(tree->own_fd, tree->name, F_OK, 0) == 0)
            return 0;
        close_fd(&tree->fd);
    }
    return error_errno(err, "create a cgroup");
}

/* Reads its PIDs, one a line. Fails if one is neither the server nor in the session, which may be 0 for none.
 */
static int read_members(int own_fd, pid_t session, struct buffer *members, struct error *err)
{
    if (read_file_at(own_fd, "cgroup.procs", 64 * MIB, members, err) < 0)
        return error_result(err);
    for (char *next = members->data; members->length && *next; next++) {
        pid_t pid = (pid_t)strtol(next, &next, 10);
        if (pid != getpid() && (!pid || !session || getsid(pid) != session))
            return error_set(err, EBUSY, "the server shares its cgroup with other processes");
    }
    return 0;
}

bool cgroup_is_own_alone(void)
{
    bool unified = false;
    struct error ignored;
    scoped_buffer struct buffer members = {0};
    scoped_fd int own_fd = open_own_cgroup(NAMES[CONTROLLER_MEMORY], &unified, &ignored);
    return own_fd >= 0 && read_members(own_fd, 0, &members, &ignored) == 0 && members.length &&
           faccessat(own_fd, "cgroup.procs", W_OK, 0) == 0;
}

/* The kernel would let a cgroup with processes hand down cpu and pids, but that makes it the root of a
 * threaded subtree, below which no process can go. The root cgroup, which has no type, is exempt. */
static int vacate(int own_fd, struct error *err)
{
    if (faccessat(own_fd, "cgroup.type", F_OK, 0) < 0)
        return 0;
    scoped_buffer struct buffer members = {0};
    /* Other sessions are not ours to move, and systemd keeps its own account of its units. */
    int r = read_members(own_fd, systemd_is_running() ? 0 : getsid(0), &members, err);
    if (r < 0 || !members.length)
        return r;
    mkdirat(own_fd, SERVER_LEAF, 0755);
    for (char *rest = members.data, *pid; (pid = strsep(&rest, "\n")) && *pid;)
        if (cgroup_write(own_fd, SERVER_LEAF "/cgroup.procs", pid, err) < 0 && err->code != ESRCH)
            return error_result(err);
    return 0;
}

static int hand_down(const struct cgroup_tree *tree, const char *controller, struct error *err)
{
    if (vacate(tree->own_fd, err) < 0)
        return error_result(err);
    scoped_free char *change = xasprintf("+%s", controller);
    int r = cgroup_write(tree->own_fd, "cgroup.subtree_control", change, err);
    if (r == -ENOENT)
        return error_set(err, ENOENT, "the server's cgroup was not given the %s controller", controller);
    return r < 0 ? r : cgroup_write(tree->fd, "cgroup.subtree_control", change, err);
}

static bool is_same_hierarchy(int one_fd, int other_fd)
{
    struct stat one, other;
    return fstat(one_fd, &one) == 0 && fstat(other_fd, &other) == 0 && one.st_dev == other.st_dev;
}

int cgroup_trees_add_controller(struct cgroup_trees *trees, enum controller controller, struct error *err)
{
    bool unified = false;
    scoped_fd int own_fd = open_own_cgroup(NAMES[controller], &unified, err);
    if (own_fd < 0)
        return own_fd;
    struct cgroup_tree *tree = trees->list;
    while (tree < trees->list + trees->count && !is_same_hierarchy(tree->own_fd, own_fd))
        tree++;

    bool is_new = tree == trees->list + trees->count;
    if (is_new)
        *tree = (struct cgroup_tree){.own_fd = take_fd(&own_fd), .fd = -1, .unified = unified};
    int r = is_new ? create_folder(tree, err) : 0;
    if (r == 0 && unified)
        r = hand_down(tree, NAMES[controller], err);
    tree->controls[controller] = r == 0;
    if (is_new && r < 0)
        cgroup_tree_close(tree);
    trees->count += is_new && r == 0;
    return r;
}

int cgroup_tree_open_unified(struct cgroup_tree *tree, struct error *err)
{
    *tree = (struct cgroup_tree){.fd = -1};
    if ((tree->own_fd = open_own_cgroup(CGROUP_NO_CONTROLLER, &tree->unified, err)) < 0)
        return tree->own_fd;
    int r = create_folder(tree, err);
    if (r < 0)
        cgroup_tree_close(tree);
    return r;
}

void cgroup_tree_close(struct cgroup_tree *tree)
{
    if (tree->fd >= 0)
        remove_with_children(tree->own_fd, tree->name, 0);
    close_fd(&tree->fd);
    close_fd(&tree->own_fd);
}

void cgroup_trees_close(struct cgroup_trees *trees)
{
    while (trees->count)
        cgroup_tree_close(&trees->list[--trees->count]);
}
