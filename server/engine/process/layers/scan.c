#include "engine/process/layers/scan.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/layers/copy.h"
#include "engine/process/shared/paths.h"

#include <linux/magic.h>
#include <stdio.h>
#include <string.h>
#include <sys/vfs.h>
#include <time.h>

#define MAX_ENTRIES 4000000
#define MAX_PENDING_CHANGES 262144
#define VISITS_PER_JOURNAL_READ 128
/* A file that keeps changing is left for the pause. */
#define MAX_COPIES_AHEAD 2
#define LARGE_FILE_BYTES ((off_t)MIB)
#define LONGEST_TICK_MS 10

struct staged_name staged_name(const struct inode *inode)
{
    struct staged_name name;
    snprintf(name.text, sizeof name.text, "%u", inode->serial);
    return name;
}

static void changes_free(struct changes *changes)
{
    table_for_each (change, changes->list)
        free(change->name);
    free(changes->list.rows);
    *changes = (struct changes){0};
}

/* These move the change time on the first write to a clean page of a mapping. tmpfs, for one, never does. */
static bool keeps_strict_times(int fd)
{
    struct statfs system;
    return fstatfs(fd, &system) == 0 &&
           (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
            system.f_type == BTRFS_SUPER_MAGIC);
}

void scan_begin(struct scan *scan, const struct inventory *earlier, int upper_fd, int staging_fd, pid_t agent)
{
    *scan = (struct scan){.earlier = earlier,
                          .inventory = xcalloc(1, sizeof *scan->inventory),
                          .upper_fd = upper_fd,
                          .staging_fd = staging_fd,
                          .journal_fd = journal_open(),
                          .trusts_times = keeps_strict_times(upper_fd),
                          .writers.agent = agent,
                          .lost_track = true,
                          .index_changed = true};
}

void scan_end(struct scan *scan)
{
    journal_close(scan->journal_fd);
    close_fd(&scan->upper_fd);
    close_fd(&scan->staging_fd);
    inventory_free(scan->inventory);
    writers_free(&scan->writers);
    changes_free(&scan->changes);
    free(scan->restless.rows);
}

static void add_change(struct scan *scan, struct dir_entry *folder, const char *name, bool deep)
{
    if (scan->changes.list.count < MAX_PENDING_CHANGES)
        *table_add(scan->changes.list) = (struct change){folder, xstrdup(name), deep};
    else
        scan->lost_track = true;
}

static void suspect(struct scan *scan, struct inode *inode)
{
    inode->suspect = true;
    for (const struct dir_entry *entry = inode->names; entry; entry = entry->next_name)
        if (entry_is_live(entry))
            add_change(scan, entry->parent, entry->name, false);
}

static void on_change(void *context, struct file_key key, const char *name)
{
    struct scan *scan = context;
    struct inode *inode = inventory_find(scan->inventory, key);
    if (!inode) {
        scan->index_changed |= file_key_compare(&key, &scan->index_key) == 0;
        return;
    }
    if (!inode->suspect)
        suspect(scan, inode);
    for (struct dir_entry *entry = inode->names; name && entry; entry = entry->next_name)
        if (entry_is_live(entry))
            add_change(scan, entry, name, true);
}

void scan_watch_index(struct scan *scan, int index_fd)
{
    scan->index_watched =
        file_key_read(index_fd, &scan->index_key) == 0 && journal_watch(scan->journal_fd, index_fd, true);
}

void scan_read_journal(struct scan *scan)
{
    scan->index_changed |= !scan->index_watched;
    if (journal_drain(scan->journal_fd, on_change, scan))
        return;
    scan->lost_track = scan->index_changed = true;
    table_for_each (entry, scan->inventory->entries)
        if ((*entry)->inode)
            (*entry)->inode->suspect = true;
}

static struct timespec file_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    return now;
}

/* Whether any change after `now` gets another time. A round one may come from a file system that counts in
 * seconds. */
static bool has_settled(struct timespec changed, struct timespec now)
{
    return changed.tv_sec < now.tv_sec ||
           (changed.tv_sec == now.tv_sec && changed.tv_nsec && changed.tv_nsec < now.tv_nsec);
}

/* Writing a file back cleans its pages, so that the next write through a mapping moves the change time. That
 * spares every pause the reading of an idle database. */
static bool seal(int handle, struct timespec changed, bool worth_a_wait)
{
    for (int waited_ms = 0; !has_settled(changed, file_clock()); waited_ms++) {
        if (!worth_a_wait || waited_ms > LONGEST_TICK_MS)
            return false;
        usleep(1000);
    }
    scoped_fd int fd = reopen(handle, O_RDONLY | O_NOATIME | O_NONBLOCK);
    return fd >= 0 && sync_file_range(fd, 0, 0,
                                      SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE |
                                          SYNC_FILE_RANGE_WAIT_AFTER) == 0;
}

static bool try_to_seal(struct scan *scan, const struct dir_entry *entry, int handle,
                        const struct stat *status)
{
    if (scan->frozen || !scan->trusts_times || !S_ISREG(status->st_mode))
        return false;
    if (status->st_size >= LARGE_FILE_BYTES) {
        scoped_free char *path = entry_path(entry);
        return writers_include(&scan->writers, path) && seal(handle, status->st_ctim, true);
    }
    const struct inode *earlier = inventory_find(scan->earlier, entry->inode->key);
    return earlier && earlier->writable && times_equal(earlier->changed, status->st_ctim) &&
           seal(handle, status->st_ctim, false);
}

static bool is_current(const struct scan *scan, const struct inode *inode, const struct stat *status)
{
    return inode->known && times_equal(inode->changed, status->st_ctim) &&
           (inode->provable || (inode->watched && !inode->suspect) ||
            (scan->frozen && inode->read_in_freeze == scan->freezes));
}

static int read_file(struct scan *scan, const struct dir_entry *entry, int handle, const struct stat *status)
{
    struct inode *inode = entry->inode;
    const struct inode *earlier = inode->known ? NULL : inventory_find(scan->earlier, inode->key);
    if (earlier && earlier->provable) {
        inode->known = inode->provable = true;
        inode->changed = earlier->changed;
    }
    if (is_current(scan, inode, status)) {
        inode->suspect = false;
        return 0;
    }
    if (!scan->frozen && inode->copies >= MAX_COPIES_AHEAD) {
        if (inode->copies == MAX_COPIES_AHEAD)
            *table_add(scan->restless) = inode;
        inode->copies = MAX_COPIES_AHEAD + 1;
        inode->suspect = true;
        return 0;
    }

    inode->copies += !scan->frozen;
    inode->read_in_freeze = scan->frozen ? scan->freezes : 0;
    inode->changed = status->st_ctim;
    inode->provable = try_to_seal(scan, entry, handle, status);
    inode->suspect = false;
    if ((inode->staged ? copy_update : copy_create)(handle, scan->staging_fd, staged_name(inode).text) < 0)
        return -1;
    inode->known = inode->staged = true;
    return 0;
}

static int visit(struct scan *scan, int dir_fd, struct change change, struct error *err);

static int visit_children(struct scan *scan, struct dir_entry *folder, int *fd, struct error *err)
{
    if (entry_depth(folder) > MAX_FOLDER_DEPTH)
        return error_set(err, ENOTSUP, "folders are nested more than %d deep", MAX_FOLDER_DEPTH);
    scoped_dir DIR *dir = fdopendir(*fd);
    if (!dir)
        return error_errno(err, "list %s", folder->name);
    take_fd(fd);

    uint32_t visits_before = scan->visits;
    for (struct dirent *found; (found = next_entry(dir));) {
        int r = visit(scan, dirfd(dir), (struct change){folder, found->d_name, true}, err);
        if (r < 0)
            return r;
    }
    if (errno && errno != ENOENT)
        return error_errno(err, "list %s", folder->name);

    scoped(listing_free) struct listing children = entry_list(folder);
    table_for_each (child, children.entries)
        if ((*child)->last_visit <= visits_before)
            entry_remove(*child);
    return 0;
}

static int read_folder(struct scan *scan, struct dir_entry *entry, int handle, bool deep, struct error *err)
{
    struct folder_details *details = entry->inode->folder;
    entry->inode->suspect = false;
    scoped_fd int fd = reopen(handle, O_RDONLY | O_DIRECTORY | O_NOATIME);
    if (fd < 0 || attributes_read(fd, engine_is_rootless(), &details->attributes) < 0 ||
        marks_read(fd, &details->marks) < 0)
        return error_errno(err, "read folder %s", entry->name);
    return deep ? visit_children(scan, entry, &fd, err) : 0;
}

/* Updates *status once the watch is set, so that no change falls between the two. */
static struct inode *watch_inode(struct scan *scan, int handle, struct stat *status)
{
    struct file_key key;
    if (file_key_read(handle, &key) < 0)
        return NULL;
    struct inode *inode = inventory_find(scan->inventory, key);
    if (!inode) {
        inode = inventory_add_inode(scan->inventory, key, S_ISDIR(status->st_mode));
        inode->watched = journal_watch(scan->journal_fd, handle, S_ISDIR(status->st_mode));
        scan->has_unwatched |= !inode->watched;
    }
    return fstat(handle, status) < 0 ? NULL : inode;
}

static int visit(struct scan *scan, int dir_fd, struct change change, struct error *err)
{
    if (++scan->visits % VISITS_PER_JOURNAL_READ == 0 && !scan->frozen)
        scan_read_journal(scan);
    struct dir_entry *entry = change.folder ? entry_find(change.folder, change.name) : scan->inventory->root;
    scoped_fd int handle = openat(dir_fd, change.name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (handle < 0 && errno == ENOENT) {
        if (entry)
            entry_remove(entry);
        return 0;
    }

    struct stat status;
    struct inode *inode = NULL;
    if (handle < 0 || fstat(handle, &status) < 0 ||
        (!is_whiteout(&status) && !(inode = watch_inode(scan, handle, &status))))
        return error_errno(err, "examine %s", change.name);
    if (!entry || entry->inode != inode) {
        if (scan->inventory->entries.count == MAX_ENTRIES)
            return error_set(err, ENOTSUP, "it has changed more than %d files", MAX_ENTRIES);
        entry = inventory_add_entry(scan->inventory, change.folder, change.name, inode);
        change.deep = true;
    }
    entry->last_visit = scan->visits;

    if (entry_is_folder(entry))
        return read_folder(scan, entry, handle, change.deep, err);
    return inode && read_file(scan, entry, handle, &status) < 0 ? error_errno(err, "copy %s", change.name)
                                                                : 0;
}

/* Step by step, since the path may be longer than the kernel takes. */
static int open_folder(const struct scan *scan, const struct dir_entry *folder)
{
    if (!folder || !folder->parent)
        return fcntl(scan->upper_fd, F_DUPFD_CLOEXEC, 0);
    scoped_fd int parent_fd = open_folder(scan, folder->parent);
    return parent_fd < 0 ? -1
                         : openat(parent_fd, folder->name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

static int visit_change(struct scan *scan, struct change change, struct error *err)
{
    if (!entry_is_live(change.folder))
        return 0;
    /* If the folder has moved, that is a change too, and has everything in it looked at. */
    scoped_fd int dir_fd = open_folder(scan, change.folder);
    if (dir_fd < 0)
        return errno == ENOENT || errno == ENOTDIR ? 0
                                                   : error_errno(err, "open the folder of %s", change.name);
    return visit(scan, dir_fd, change, err);
}

int scan_catch_up(struct scan *scan, struct error *err)
{
    scan_read_journal(scan);
    scoped(changes_free) struct changes changes = scan->changes;
    scan->changes = (struct changes){0};
    bool from_scratch = scan->lost_track;
    scan->lost_track = false;
    int r = from_scratch ? visit_change(scan, (struct change){NULL, ".", true}, err) : 0;
    table_for_each (change, changes.list)
        if (r == 0 && !from_scratch)
            r = visit_change(scan, *change, err);
    scan->lost_track |= r < 0; /* in case the capture is tried again */
    return r;
}

void scan_freeze(struct scan *scan)
{
    scan->frozen = true;
    scan->freezes++;
    scan->frozen_at = file_clock();
    scan->lost_track |= scan->has_unwatched;
    table_for_each (inode, scan->restless)
        suspect(scan, *inode);
}

static void note_writable(struct scan *scan, struct inode *inode)
{
    inode->writable = true;
    suspect(scan, inode);
}

void scan_note_writable(struct scan *scan, const char *path)
{
    const struct dir_entry *entry = inventory_resolve(scan->inventory, path);
    if (entry && entry->inode)
        note_writable(scan, entry->inode);
}

/* The kernel grants a read lease only on a file that nobody has open for writing. Where it grants none at
 * all, every file counts as writable. A running sandbox could notice the lease. */
static bool may_be_writable(const struct scan *scan, const struct dir_entry *entry)
{
    struct stat status;
    scoped_fd int dir_fd = open_folder(scan, entry->parent);
    scoped_fd int handle = dir_fd < 0 ? -1 : openat(dir_fd, entry->name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (handle >= 0 && fstat(handle, &status) == 0 && !S_ISREG(status.st_mode))
        return false;
    scoped_fd int fd = handle < 0 ? -1 : reopen(handle, O_RDONLY | O_NOATIME | O_NONBLOCK);
    return fd < 0 || fcntl(fd, F_SETLEASE, F_RDLCK) < 0 || fcntl(fd, F_SETLEASE, F_UNLCK) < 0;
}

void scan_find_writable(struct scan *scan)
{
    table_for_each (entry, scan->inventory->entries) {
        struct inode *inode = (*entry)->inode;
        if (inode && !inode->folder && !inode->provable && entry_is_live(*entry) &&
            may_be_writable(scan, *entry))
            note_writable(scan, inode);
    }
}

struct inventory *scan_take_inventory(struct scan *scan)
{
    /* A file that nobody could write when frozen has no writable page in any mapping. One that had lost its
     * names is in no snapshot. */
    table_for_each (entry, scan->inventory->entries) {
        struct inode *inode = (*entry)->inode;
        if (inode)
            inode->provable =
                inode->name_count && (inode->provable || (scan->trusts_times && !inode->writable &&
                                                          has_settled(inode->changed, scan->frozen_at)));
    }
    return take_pointer(&scan->inventory);
}
