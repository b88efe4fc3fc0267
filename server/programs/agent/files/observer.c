/* Events of a folder, from inotify. A recursive observer watches each new folder as soon as it hears of it,
 * and reports as created whatever it already holds. Such a name may be reported twice, but none is missed. */
#include "programs/agent/files/files.h"

#include "coppice/files.h"
#include "coppice/fs.h"
#include "coppice/memory.h"

#include <search.h>
#include <stdio.h>
#include <sys/inotify.h>
#include <sys/ioctl.h>

/* IN_EXCL_UNLINK hides the writes to drafts. */
#define WATCH_MASK \
    (IN_CREATE | IN_MODIFY | IN_ATTRIB | IN_DELETE | IN_MOVE | IN_DELETE_SELF | IN_MOVE_SELF | \
     IN_EXCL_UNLINK | IN_ONLYDIR)

struct folder {
    int descriptor;
    bool gone; /* moved out of sight, unless it turns up again */
    char *path;
};

/* One call's work. */
struct pass {
    struct observer *observer;
    struct describer describer;
    struct buffer record;
    char path[PATH_MAX];
};

static int compare_folders(const void *a, const void *b)
{
    return ((const struct folder *)a)->descriptor - ((const struct folder *)b)->descriptor;
}

static struct folder *find_folder(const struct observer *observer, int descriptor)
{
    struct folder **found =
        tfind(&(struct folder){.descriptor = descriptor}, &observer->folders, compare_folders);
    return found ? *found : NULL;
}

static void free_folder(void *folder)
{
    free(((struct folder *)folder)->path);
    free(folder);
}

static int overflow(const struct observer *observer, struct error *err)
{
    return error_set(err, EOVERFLOW, "events came faster than they were taken, and some are lost: watch '%s'",
                     observer->root);
}

static int report(struct pass *pass, enum file_event_kind kind, bool is_folder, struct error *err)
{
    struct observer *observer = pass->observer;
    struct buffer *record = &pass->record;
    size_t root_length = strlen(observer->root);
    buffer_clear(record);
    wire_put_number(record, kind);
    wire_put_number(record, is_folder);
    wire_put_text(record, pass->path);
    wire_put_number(record, root_length + (pass->path[root_length] == '/'));
    if ((observer->flags & WATCH_WITH_ENTRIES) && kind != FILE_REMOVED && kind != FILE_RENAMED)
        describe_entry(&pass->describer, pass->path, record, &(mode_t){0});
    wire_put_blob(&observer->events, record->data, record->length);
    return observer->events.length > WIRE_MAX_EVENT_BYTES ? overflow(observer, err) : 0;
}

static bool is_draft(const char *name)
{
    return strncmp(name, DRAFT_PREFIX, strlen(DRAFT_PREFIX)) == 0;
}

static int descend(struct pass *pass, const char *name, struct error *err)
{
    if (!path_append(pass->path, name))
        return error_set(err, ENAMETOOLONG, "a watched path is longer than %d bytes", PATH_MAX - 1);
    return 0;
}

static int add_folder(struct pass *pass, bool is_new, struct error *err);

static int add_contents(struct pass *pass, bool is_new, struct error *err)
{
    scoped_dir DIR *dir = opendir(pass->path);
    if (!dir)
        return errno == EMFILE ? error_errno(err, "watch '%s'", pass->path) : 0;
    size_t length = strlen(pass->path);
    for (struct dirent *entry; (entry = next_entry(dir)); pass->path[length] = '\0') {
        bool is_folder = entry->d_type == DT_DIR;
        if (descend(pass, entry->d_name, err) < 0 ||
            (is_new && !is_draft(entry->d_name) && report(pass, FILE_CREATED, is_folder, err) < 0) ||
            (is_folder && add_folder(pass, is_new, err) < 0))
            return error_result(err);
    }
    return 0;
}

/* The length of a path bounds the recursion. */
static int add_folder(struct pass *pass, bool is_new, struct error *err)
{
    struct observer *observer = pass->observer;
    bool is_root = !observer->folders;
    int descriptor = inotify_add_watch(observer->fd, pass->path, WATCH_MASK | (is_root ? 0 : IN_DONT_FOLLOW));
    if (descriptor < 0 && errno == ENOSPC)
        return error_set(err, EAGAIN, "watch '%s': the host's fs.inotify.max_user_watches is used up",
                         pass->path);
    if (descriptor < 0)
        return !is_root && errno != ENOMEM ? 0 : path_error(err, "watch", pass->path);

    struct folder *folder = find_folder(observer, descriptor);
    if (folder && strcmp(folder->path, pass->path) == 0 && !folder->gone)
        return 0;
    if (!folder) {
        folder = xcalloc(1, sizeof *folder);
        folder->descriptor = descriptor;
        require(tsearch(folder, &observer->folders, compare_folders));
    }
    free(folder->path);
    folder->path = xstrdup(pass->path);
    folder->gone = false;
    return observer->flags & WATCH_RECURSIVE ? add_contents(pass, is_new, err) : 0;
}

static void mark_if_below(const void *node, VISIT visit, void *path)
{
    struct folder *folder = *(struct folder *const *)node;
    size_t length = strlen(path);
    if ((visit == postorder || visit == leaf) && strncmp(folder->path, path, length) == 0 &&
        (!folder->path[length] || folder->path[length] == '/'))
        folder->gone = true;
}

/* The kernel calls a file without a name "/" or "#INODE", and reports its attributes despite IN_EXCL_UNLINK.
 */
static bool is_unnamed(const char *name, const char *path)
{
    return name[0] == '/' || (name[0] == '#' && name[1] && !name[1 + strspn(name + 1, "0123456789")] &&
                              lstat(path, &(struct stat){0}) < 0);
}

static int take_named_event(struct pass *pass, const struct inotify_event *event, struct error *err)
{
    uint32_t mask = event->mask;
    bool is_folder = mask & IN_ISDIR, recursive = is_folder && (pass->observer->flags & WATCH_RECURSIVE);
    if (mask & (IN_CREATE | IN_MOVED_TO)) {
        if (report(pass, FILE_CREATED, is_folder, err) < 0)
            return error_result(err);
        return recursive ? add_folder(pass, true, err) : 0;
    }
    if (mask & IN_MOVED_FROM) {
        if (recursive)
            twalk_r(pass->observer->folders, mark_if_below, pass->path);
        return report(pass, FILE_RENAMED, is_folder, err);
    }
    if (mask & IN_DELETE)
        return report(pass, FILE_REMOVED, is_folder, err);
    if (is_unnamed(event->name, pass->path))
        return 0;
    return report(pass, mask & IN_MODIFY ? FILE_WRITTEN : FILE_ATTRIBUTES_CHANGED, is_folder, err);
}

static int take_event(struct pass *pass, const struct inotify_event *event, struct error *err)
{
    struct observer *observer = pass->observer;
    if (event->mask & IN_Q_OVERFLOW)
        return overflow(observer, err);
    struct folder *folder = find_folder(observer, event->wd);
    if (folder && (event->mask & IN_IGNORED)) {
        tdelete(folder, &observer->folders, compare_folders);
        free_folder(folder);
        return 0;
    }
    if (!folder || folder->gone)
        return 0;

    snprintf(pass->path, sizeof pass->path, "%s", folder->path);
    if (!event->len) {
        /* What happens to any other folder is told by the one above it. */
        if (strcmp(folder->path, observer->root) != 0 || (event->mask & IN_UNMOUNT))
            return 0;
        if (event->mask & (IN_DELETE_SELF | IN_MOVE_SELF))
            return report(pass, event->mask & IN_DELETE_SELF ? FILE_REMOVED : FILE_RENAMED, true, err);
        return report(pass, FILE_ATTRIBUTES_CHANGED, true, err);
    }
    /* An upload that replaces a file is a write to it. */
    if (is_draft(event->name)) {
        observer->draft_cookie = event->cookie;
        return 0;
    }
    if (event->cookie && event->cookie == observer->draft_cookie)
        return 0;
    return descend(pass, event->name, err) < 0 ? error_result(err) : take_named_event(pass, event, err);
}

static void pass_free(struct pass *pass)
{
    buffer_free(&pass->record);
}

int observer_start(struct observer *observer, struct error *err)
{
    if (check_folder(observer->root, err) < 0)
        return error_result(err);
    observer->fd = inotify_init1(IN_NONBLOCK | IN_CLOEXEC);
    if (observer->fd < 0)
        return errno == EMFILE ? error_set(err, EAGAIN, "the host's fs.inotify.max_user_instances is used up")
                               : error_errno(err, "watch '%s'", observer->root);
    scoped(pass_free) struct pass pass = {.observer = observer};
    snprintf(pass.path, sizeof pass.path, "%s", observer->root);
    return add_folder(&pass, false, err);
}

int observer_catch_up(struct observer *observer, struct error *err)
{
    int queued = 0;
    if (ioctl(observer->fd, FIONREAD, &queued) < 0 || !queued)
        return 0;
    scoped_free char *bytes = xreallocarray(NULL, (size_t)queued, 1);
    ssize_t length = read(observer->fd, bytes, (size_t)queued);
    scoped(pass_free) struct pass pass = {.observer = observer};
    for (ssize_t at = 0; at < length;) {
        const struct inotify_event *event = (const void *)(bytes + at);
        if (take_event(&pass, event, err) < 0)
            return error_result(err);
        at += (ssize_t)(sizeof *event + event->len);
    }
    return 0;
}

void observer_free(struct observer *observer)
{
    job_close(&observer->fd); /* which waits for a grace period in the kernel */
    tdestroy(take_pointer(&observer->folders), free_folder);
    buffer_free(&observer->events);
    free(take_pointer(&observer->root));
}
