/* A shelf's index is in memory, so the loop can consult it. It is read from the names and times of the files
 * at start-up. An entry's ID is random, so a file that is being removed never has the name of a new one. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "core/build/build.h"
#include "core/deletions.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

struct shelf_name shelf_name(const char *key, const char *id)
{
    struct shelf_name name;
    snprintf(name.text, sizeof name.text, "%s.%s", key, id);
    return name;
}

static void remove_from_disk(void *job)
{
    const struct shelved *entry = job;
    unlinkat(entry->shelf->dir_fd, shelf_name(entry->key, entry->id).text, 0);
    if (entry->shelf->names_snapshots)
        engine_snapshot_discard(entry->id);
}

void shelved_release(struct shelved *entry)
{
    if (entry && !--entry->holds)
        deletion_submit(entry->shelf->core, remove_from_disk, free, entry);
}

static void drop(struct shelved *entry)
{
    list_remove(&entry->link);
    entry->shelf->count--;
    entry->shelf->bytes -= entry->bytes;
    shelved_release(entry);
}

static struct shelved *find(struct shelf *shelf, const char *key)
{
    list_for_each (struct shelved, entry, &shelf->entries, link)
        if (strcmp(entry->key, key) == 0)
            return entry;
    return NULL;
}

/* Before `next`. */
static struct shelved *insert(struct shelf *shelf, struct list *next, const char *key, const char *id,
                              uint64_t bytes)
{
    struct shelved *entry = xcalloc(1, sizeof *entry);
    *entry = (struct shelved){.shelf = shelf, .bytes = bytes, .holds = 1};
    snprintf(entry->key, sizeof entry->key, "%s", key);
    snprintf(entry->id, sizeof entry->id, "%s", id);
    list_append(next, &entry->link);
    shelf->count++;
    shelf->bytes += bytes;
    return entry;
}

struct shelved *shelf_put(struct shelf *shelf, const char *key, const char *id, uint64_t bytes)
{
    list_for_each (struct shelved, old, &shelf->entries, link)
        if (strcmp(old->key, key) == 0)
            drop(old);
    list_for_each (struct shelved, old, &shelf->entries, link)
        if (shelf->count >= shelf->max_count || shelf->bytes + bytes > shelf->max_bytes)
            drop(old);
    struct shelved *entry = insert(shelf, &shelf->entries, key, id, bytes);
    entry->holds++;
    return entry;
}

static void touch_on_disk(void *job)
{
    const struct shelved *entry = job;
    utimensat(entry->shelf->dir_fd, shelf_name(entry->key, entry->id).text, NULL, 0);
}

static void on_touched(void *job)
{
    shelved_release(job);
}

struct shelved *shelf_take(struct shelf *shelf, const char *key)
{
    struct shelved *entry = find(shelf, key);
    if (!entry)
        return NULL;
    list_remove(&entry->link);
    list_append(&shelf->entries, &entry->link);
    entry->holds += 2;
    workers_submit(shelf->core->teardowns, touch_on_disk, on_touched, entry);
    return entry;
}

static void load_entry(struct shelf *shelf, const char *name)
{
    struct stat status;
    scoped_free char *key = xstrndup(name, strcspn(name, "."));
    size_t key_length = strlen(key);
    if (!key_length || key_length > KEY_LENGTH || strlen(name) != key_length + 1 + ID_LENGTH ||
        fstatat(shelf->dir_fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0) {
        unlinkat(shelf->dir_fd, name, 0);
        return;
    }
    int64_t used_at_ms = (int64_t)status.st_mtim.tv_sec * 1000 + status.st_mtim.tv_nsec / 1000000;
    struct list *next = shelf->entries.next;
    while (next != &shelf->entries && container_of(next, struct shelved, link)->used_at_ms < used_at_ms)
        next = next->next;
    insert(shelf, next, key, name + key_length + 1, (uint64_t)status.st_size)->used_at_ms = used_at_ms;
}

int shelf_open(struct shelf *shelf, const char *dir, struct error *err)
{
    if (make_directories(dir, 0700, err) < 0)
        return error_result(err);
    shelf->dir_fd = open(dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_dir DIR *listing = shelf->dir_fd < 0 ? NULL : open_dir_at(shelf->dir_fd, ".");
    if (!listing)
        return error_errno(err, "list %s", dir);
    for (struct dirent *entry; (entry = next_entry(listing));)
        load_entry(shelf, entry->d_name);
    return 0;
}

void shelf_empty(struct shelf *shelf)
{
    list_for_each (struct shelved, entry, &shelf->entries, link)
        drop(entry);
}

void shelf_close(struct shelf *shelf)
{
    for (struct shelved *entry; (entry = list_pop(&shelf->entries, struct shelved, link));)
        free(entry);
    close_fd(&shelf->dir_fd);
}
