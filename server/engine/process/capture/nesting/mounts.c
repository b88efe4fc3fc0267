/* Saves the mounts of nested namespaces. Each is a bind: of something that the sandbox's own mounts show, or
 * of a file system that a restore makes anew. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/paths.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>

#define MAX_MOUNT_DEPTH 256

/* Opens the root of a file system, through any mount that shows it. Returns like open. */
static int open_file_system(const struct capture *capture, dev_t device)
{
    table_for_each (mount, capture->nesting.mounts) {
        int fd = mount->device == device && strcmp(mount->root, "/") == 0 ? mount_open(capture, mount) : -1;
        if (fd >= 0)
            return fd;
    }
    return -1;
}

static int describe_proc(const struct capture *capture, dev_t device, struct saved_file_system *system,
                         struct error *err)
{
    scoped_fd int fd = open_file_system(capture, device);
    struct open_how how = {.flags = O_PATH | O_CLOEXEC, .resolve = RESOLVE_NO_XDEV | RESOLVE_NO_SYMLINKS};
    scoped_fd int links_fd = (int)syscall(SYS_openat2, fd, "1/ns", &how, sizeof how);
    struct stat status;
    if (fstatat(links_fd, "pid", &status, 0) == 0)
        system->pid_namespace = namespace_by_inode(capture, status.st_ino);
    const struct saved_namespace *shown = state_namespace(&capture->state, system->pid_namespace);
    return shown && shown->kind == NAMESPACE_PID
               ? 0
               : refuse_for_now(err, "a proc that is hidden, or whose init has gone, cannot be captured");
}

static int check_no_terminals(const struct capture *capture, dev_t device, struct error *err)
{
    scoped_fd int fd = open_file_system(capture, device);
    scoped_dir DIR *dir = fd < 0 ? NULL : open_dir_at(fd, ".");
    unsigned count = 0;
    while (dir && next_entry(dir))
        count++;
    return count == 1 ? 0 : refuse(err, "a devpts that is hidden, or has terminals, cannot be captured");
}

/* Owners are shown as the server knows them. That of a tmpfs is saved with its root. */
static struct span keep_options(struct state *state, const struct known_mount *mount)
{
    scoped_buffer struct buffer kept = {0};
    scoped_free char *settings = xstrdup(mount->settings);
    for (char *rest = settings, *option; (option = strsep(&rest, ","));) {
        if (!text_after(option, "uid=") && !text_after(option, "gid="))
            buffer_printf(&kept, "%s,", option);
        else if (strcmp(mount->type, "tmpfs") != 0)
            buffer_printf(&kept, "%.4s%u,", option, inner_id(strtoul(option + strlen("uid="), NULL, 10)));
    }
    return state_keep(state, kept.data, kept.length);
}

static int save_file_system(struct capture *capture, const struct known_mount *mount, uint32_t *ret_row,
                            struct error *err)
{
    const struct index_entry *known =
        index_next(&capture->nesting.file_systems_by_device, mount->device, NULL);
    *ret_row = known ? known->row : capture->state.file_systems.count;
    if (known)
        return 0;

    struct saved_file_system system = {.options = keep_options(&capture->state, mount)};
    int r;
    if (!text_after(mount->settings, "rw")) {
        r = refuse(err, "a file system that is read-only as a whole cannot be captured");
    } else if (strcmp(mount->type, "tmpfs") == 0) {
        system.kind = FILE_SYSTEM_TMPFS;
        r = tmpfs_save(capture, mount->device, &system.entries, err);
    } else if (strcmp(mount->type, "proc") == 0) {
        system.kind = FILE_SYSTEM_PROC;
        r = describe_proc(capture, mount->device, &system, err);
    } else if (strcmp(mount->type, "devpts") == 0) {
        system.kind = FILE_SYSTEM_DEVPTS;
        r = check_no_terminals(capture, mount->device, err);
    } else {
        r = refuse(err, "a file system of type %s cannot be captured", mount->type);
    }
    index_add(&capture->nesting.file_systems_by_device, mount->device, *ret_row);
    *table_add(capture->state.file_systems) = system;
    return r;
}

static int read_attributes(const struct known_mount *mount, uint32_t *ret, struct error *err)
{
    static const struct {
        const char *name;
        uint32_t attribute;
    } known[] = {{"rw", 0},
                 {"ro", MOUNT_ATTR_RDONLY},
                 {"nosuid", MOUNT_ATTR_NOSUID},
                 {"nodev", MOUNT_ATTR_NODEV},
                 {"noexec", MOUNT_ATTR_NOEXEC},
                 {"relatime", MOUNT_ATTR_RELATIME},
                 {"noatime", MOUNT_ATTR_NOATIME},
                 {"nodiratime", MOUNT_ATTR_NODIRATIME},
                 {"nosymfollow", MOUNT_ATTR_NOSYMFOLLOW}};
    *ret =
        strstr(mount->options, "relatime") || strstr(mount->options, "noatime") ? 0 : MOUNT_ATTR_STRICTATIME;
    scoped_free char *options = xstrdup(mount->options);
    for (char *rest = options, *option; (option = strsep(&rest, ","));) {
        size_t i = 0;
        while (i < ARRAY_LENGTH(known) && strcmp(known[i].name, option) != 0)
            i++;
        if (i == ARRAY_LENGTH(known))
            return refuse(err, "its option %s cannot be captured", option);
        *ret |= known[i].attribute;
    }
    return mount->propagates ? refuse(err, "a mount that is shared, a slave or unbindable cannot be captured")
                             : 0;
}

static int save_mount(struct capture *capture, const struct known_mount *mount, struct saved_mount *saved,
                      struct error *err)
{
    struct state *state = &capture->state;
    const char *source = mount->own_source ? mount->own_source : mount->root;
    const char *mark = strstr(source, DELETED_ROOT_MARK);
    if (mark && mount->tree_fd < 0)
        return refuse(err, "a bind of a file that has been deleted cannot be captured");
    saved->source = state_keep(state, source, mark ? (size_t)(mark - source) : strlen(source));
    saved->target = state_keep_text(state, mount->point);
    int r = read_attributes(mount, &saved->attributes, err);
    if (r < 0 || mount->own_source || (r = save_file_system(capture, mount, &saved->file_system, err)) < 0)
        return r;
    saved->is_late |= state->file_systems.rows[saved->file_system].kind == FILE_SYSTEM_PROC;
    return 0;
}

/* A mount that another hides has the longer path, and must be made first. */
static int longest_path_first(const void *left, const void *right)
{
    const struct known_mount *a = *(const struct known_mount *const *)left,
                             *b = *(const struct known_mount *const *)right;
    int difference = (int)strlen(b->point) - (int)strlen(a->point);
    return difference ? difference : (a > b) - (a < b);
}

static int save_tree(struct capture *capture, const struct known_mount *mount, bool is_late, unsigned depth,
                     struct error *err)
{
    if (depth > MAX_MOUNT_DEPTH)
        return refuse(err, "its mounts are more than %d deep", MAX_MOUNT_DEPTH);
    struct saved_mount saved = {.file_system = NO_ROW, .is_late = is_late};
    if (save_mount(capture, mount, &saved, err) < 0)
        return error_wrap(err, "its mount at %s", mount->point);
    *table_add(capture->state.mounts) = saved;

    TABLE(const struct known_mount *) children = {0};
    table_for_each (child, capture->nesting.mounts)
        if (child->parent_id == mount->id && child != mount)
            *table_add(children) = child;
    if (children.count)
        qsort(children.rows, children.count, sizeof(const struct known_mount *), longest_path_first);
    int r = 0;
    table_for_each (child, children)
        r = r < 0 ? r : save_tree(capture, *child, saved.is_late, depth + 1, err);
    free(children.rows);
    return r;
}

/* Late mounts are made last, so none may lie beneath one that is not. */
static int check_late_mounts(const struct state *state, struct range mounts, struct error *err)
{
    range_for_each (late, state->mounts, mounts)
        range_for_each (cover, state->mounts, late->is_late ? mounts : (struct range){0})
            if (cover > late && !cover->is_late &&
                path_below(state_text(state, late->target), state_text(state, cover->target)))
                return refuse(err, "its mount at %s hides a proc, which cannot be captured",
                              state_text(state, cover->target));
    return 0;
}

static int save_namespace(struct capture *capture, uint32_t ns, struct error *err)
{
    struct state *state = &capture->state;
    const struct known_mount *root = mount_of_file(capture, namespace_root_fd(capture, ns));
    uint32_t first = state->mounts.count;
    int r = root ? save_tree(capture, root, false, 0, err) : refuse(err, "its mount namespace has no root");
    state->namespaces.rows[ns - 1].mounts = table_since(state->mounts, first);
    return r < 0 ? r : check_late_mounts(state, table_since(state->mounts, first), err);
}

static int blame_a_member(const struct capture *capture, uint32_t ns, struct error *err)
{
    table_for_each (membership, capture->nesting.memberships)
        if (membership->namespaces[NAMESPACE_MOUNT] == ns) {
            pid_t pid =
                capture->freezer.processes.rows[table_index(capture->nesting.memberships, membership)].pid;
            return error_wrap(err, "%s", process_label(pid).text);
        }
    return error_result(err);
}

int mounts_save(struct capture *capture, struct error *err)
{
    const struct state *state = &capture->state;
    for (uint32_t ns = 1; ns <= state->namespaces.count; ns++)
        if (state_namespace(state, ns)->kind == NAMESPACE_MOUNT &&
            ((!capture->nesting.mounts.count && mount_table_read(capture, 0, err) < 0) ||
             mount_table_read(capture, ns, err) < 0))
            return blame_a_member(capture, ns, err);

    /* A file system that one namespace hides, another may show. */
    for (uint32_t ns = 1; ns <= state->namespaces.count; ns++)
        if (state_namespace(state, ns)->kind == NAMESPACE_MOUNT && save_namespace(capture, ns, err) < 0)
            return blame_a_member(capture, ns, err);
    return 0;
}
