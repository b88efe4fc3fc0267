/* Saves inotify watches. The kernel knows a watch by its inode, and makes one only by a path, so each is
 * given one: that of a file that is open, the one that it had in the latest snapshot if that still holds, or
 * else one found by a search. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/paths.h"

#include <string.h>
#include <sys/ioctl.h>
#include <sys/sysmacros.h>

#define MAX_FOLDER_DEPTH 256

struct search {
    struct capture *capture;
    uint32_t missing;
    struct buffer path;
};

static void search_done(struct search *search)
{
    buffer_free(&search->path);
}

static bool is_placed(const struct saved_watch *watch)
{
    return watch->path.size || watch->file != NO_ROW;
}

static void offer(struct search *search, ino_t inode, const char *path, uint32_t file)
{
    struct state *state = &search->capture->state;
    index_for_each (entry, &search->capture->watches_by_inode, inode) {
        struct saved_watch *watch = &state->watches.rows[entry->row];
        if (is_placed(watch))
            continue;
        watch->path = path ? state_keep_text(state, path) : (struct span){0};
        watch->file = file;
        search->missing--;
    }
}

static void offer_open_files(struct search *search)
{
    const struct state *state = &search->capture->state;
    table_for_each (file, state->files) {
        const struct saved_node *node = file->kind == FILE_NODE ? &state->nodes.rows[file->object] : NULL;
        scoped_free char *path = node ? xstrdup(state_text(state, node->path)) : NULL;
        if (node && node->inode)
            offer(search, node->inode, node->kind == NODE_PATH ? path : NULL,
                  table_index(state->files, file));
    }
}

static void offer_path(struct search *search, const char *path)
{
    scoped_fd int fd =
        search->missing ? open_in_root(search->capture->root_fd, path, O_PATH | O_NOFOLLOW) : -1;
    struct stat status;
    if (fd >= 0 && fstat(fd, &status) == 0)
        offer(search, status.st_ino, path, NO_ROW);
}

static void search_folder(struct search *search, int parent_fd, const char *name, unsigned depth)
{
    scoped_dir DIR *dir = search->missing && depth < MAX_FOLDER_DEPTH ? open_dir_at(parent_fd, name) : NULL;
    size_t length = search->path.length;
    for (struct dirent *entry; dir && search->missing && (entry = next_entry(dir));
         search->path.length = length) {
        struct statx status;
        if (statx(dirfd(dir), entry->d_name, AT_SYMLINK_NOFOLLOW, STATX_INO, &status) < 0 ||
            status.stx_attributes & STATX_ATTR_MOUNT_ROOT)
            continue;
        buffer_printf(&search->path, "/%s", entry->d_name);
        offer(search, status.stx_ino, search->path.data, NO_ROW);
        if (entry->d_type == DT_DIR)
            search_folder(search, dirfd(dir), entry->d_name, depth + 1);
    }
}

static void find_paths(struct search *search)
{
    const struct state *latest = &search->capture->sandbox->latest->state;
    offer_open_files(search);
    offer_path(search, "/");
    table_for_each (watch, latest->watches)
        offer_path(search, state_text(latest, watch->path));

    static const char *const likely_first[] = {"/home", "/tmp", "/etc", "/run", "/dev", ""};
    for (size_t i = 0; i < ARRAY_LENGTH(likely_first); i++) {
        buffer_clear(&search->path);
        buffer_append_text(&search->path, likely_first[i]);
        search_folder(search, search->capture->root_fd, *likely_first[i] ? likely_first[i] + 1 : ".", 0);
    }
}

int inotify_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                 struct error *err)
{
    struct state *state = &capture->state;
    int unread = 0;
    if (ioctl(descriptor->fd, FIONREAD, &unread) == 0 && unread)
        return error_set(err, EAGAIN, "inotify events that are left unread cannot be captured");

    uint32_t first = state->watches.count;
    scoped_free char *info = xstrdup(descriptor->info);
    for (char *rest = info, *line; (line = strsep(&rest, "\n"));) {
        if (!text_after(line, "inotify wd:"))
            continue;
        /* As the kernel writes device numbers for itself. */
        uint64_t device = procfs_inline_number(line, " sdev:", 16);
        if (makedev(device >> 20, device & 0xfffff) != state->sandbox.rows->device)
            return refuse(err, "a watch outside the sandbox's files cannot be captured");
        index_add(&capture->watches_by_inode, procfs_inline_number(line, " ino:", 16), state->watches.count);
        *table_add(state->watches) =
            (struct saved_watch){.number = (int32_t)procfs_inline_number(line, " wd:", 16),
                                 .mask = (uint32_t)procfs_inline_number(line, " mask:", 16),
                                 .file = NO_ROW};
    }
    struct range watches = table_since(state->watches, first);
    file->details = state_keep(state, &watches, sizeof watches);
    return 0;
}

int watches_finish(struct capture *capture, struct error *err)
{
    const struct state *state = &capture->state;
    scoped(search_done) struct search search = {.capture = capture, .missing = state->watches.count};
    if (search.missing)
        find_paths(&search);
    table_for_each (file, state->files) {
        const struct identity *zygote = &capture->files.rows[table_index(state->files, file)];
        if (!search.missing || file->kind != FILE_INOTIFY)
            continue;
        struct range watches = *(const struct range *)state_bytes(state, file->details);
        range_for_each (watch, state->watches, watches)
            if (!is_placed(watch))
                return refuse(err,
                              "%s: descriptor %d: a watch on a deleted file that no process has open cannot "
                              "be captured",
                              process_label(zygote->pid).text, zygote->fd);
    }
    return 0;
}
