#include "engine/remains.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/engines.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#define ORIGIN_VERSION 2
#define ORIGIN_MAX_BYTES (512 * MIB)
#define ORDER_DIGITS 16
#define REMOVAL_ATTEMPTS 100
#define REMOVAL_INTERVAL_US 20000

/* A dead server's sandboxes may still be writing their last files. */
static int remove_persistently(int dir_fd, const char *path, struct error *err)
{
    int r;
    for (int i = 0; (r = remove_tree_at(dir_fd, path, err)) < 0 && i < REMOVAL_ATTEMPTS; i++) {
        if (r != -ENOTEMPTY && r != -ENOENT)
            break;
        usleep(REMOVAL_INTERVAL_US);
    }
    return r;
}

/* Each step can be repeated, in case this start is cut short too. */
static int gather(const struct remains *remains, const char *engine_dir, const char *mark, struct error *err)
{
    if (strspn(mark, "0123456789abcdef") != ORDER_DIGITS || mark[ORDER_DIGITS] != '.')
        return 0;
    const char *folder = mark + ORDER_DIGITS + 1;
    scoped_free char *id = xstrndup(folder, strcspn(folder, ".")), *origin = xasprintf("%s/origin", id);
    scoped_free char *path = xasprintf("%s/sandboxes/%s", engine_dir, folder);
    bool has_moved = access(path, F_OK) < 0;
    if (id_check(id, err) < 0 || (!has_moved && faccessat(remains->remains_fd, id, F_OK, 0) == 0))
        return 0;
    if (!has_moved && renameat(AT_FDCWD, path, remains->remains_fd, id) < 0)
        return error_errno(err, "keep the files of sandbox %s", id);
    /* A monitor could write in its folder. */
    if (remove_tree_at(remains->remains_fd, origin, err) < 0)
        return error_result(err);
    if (renameat(remains->origins_fd, mark, remains->remains_fd, origin) < 0 && errno != ENOENT)
        return error_errno(err, "keep the origin of sandbox %s", id);
    return 0;
}

static int gather_latest_first(const struct remains *remains, const char *engine_dir, name_filter *is_running,
                               void *context, struct error *err)
{
    scoped_free struct dirent **marks = NULL;
    int count = scandirat(remains->origins_fd, ".", &marks, NULL, alphasort), r = 0;
    if (count < 0)
        return error_errno(err, "list the sandboxes of the last run");
    while (count--) {
        const char *mark = marks[count]->d_name, *dot = strchr(mark, '.');
        bool stays = is_running && dot && is_running(context, dot + 1);
        if (r == 0 && !stays && (r = gather(remains, engine_dir, mark, err)) == 0)
            unlinkat(remains->origins_fd, mark, 0);
        free(marks[count]);
    }
    return r;
}

static int open_folder(const char *engine_dir, const char *name, int *ret_fd, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%s", engine_dir, name);
    if (make_directories(path, 0700, err) < 0)
        return error_result(err);
    *ret_fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    return *ret_fd < 0 ? error_errno(err, "open %s", path) : 0;
}

int remains_attach(const char *engine_dir, struct remains *out, struct error *err)
{
    return open_folder(engine_dir, "origins", &out->origins_fd, err) < 0
               ? error_result(err)
               : open_folder(engine_dir, "remains", &out->remains_fd, err);
}

int remains_open(const char *engine_dir, name_filter *is_running, void *context, struct remains *out,
                 struct error *err)
{
    scoped_free char *sandboxes = xasprintf("%s/sandboxes", engine_dir);
    if (remains_attach(engine_dir, out, err) < 0 ||
        gather_latest_first(out, engine_dir, is_running, context, err) < 0)
        return error_result(err);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, sandboxes);
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (!(is_running && is_running(context, entry->d_name)) &&
            remove_persistently(dirfd(dir), entry->d_name, err) < 0)
            return error_result(err);
    return 0;
}

void remains_close(struct remains *remains)
{
    close_fd(&remains->origins_fd);
    close_fd(&remains->remains_fd);
}

int origin_write(const struct remains *remains, const char *name, const struct origin *origin,
                 struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    wire_put_number(&bytes, ORIGIN_VERSION);
    wire_put_text(&bytes, origin->objects);
    wire_put_text(&bytes, origin->image_dir);
    wire_put_text(&bytes, origin->image_id);
    wire_put_number(&bytes, origin->is_rootless);
    wire_put_blob(&bytes, origin->table.next, origin->table.left);
    wire_put_blob(&bytes, origin->files.next, origin->files.left);
    int r = write_file_at(remains->origins_fd, name, bytes.data, bytes.length, 0600, err);
    if (r < 0)
        unlinkat(remains->origins_fd, name, 0);
    return r;
}

int origin_read(const struct remains *remains, const char *id, struct buffer *bytes, struct origin *ret,
                struct error *err)
{
    scoped_free char *path = xasprintf("%s/origin", id);
    *ret = (struct origin){.objects = ""};
    if (read_file_at(remains->remains_fd, path, ORIGIN_MAX_BYTES, bytes, err) < 0)
        return error_result(err);
    struct wire_reader in = {.next = bytes->data, .left = bytes->length};
    uint64_t version = wire_get_number(&in, UINT64_MAX);
    ret->objects = wire_get_text(&in);
    if (version > ORIGIN_VERSION)
        return error_set(err, ENOTSUP, "it was left by a newer version of Coppice");
    ret->image_dir = wire_get_text(&in);
    ret->image_id = wire_get_text(&in);
    ret->is_rootless = wire_get_number(&in, 1);
    ret->table = wire_get_blob(&in);
    if (version > 1)
        ret->files = wire_get_blob(&in);
    return wire_is_complete(&in) ? 0 : error_set(err, EBADMSG, "the record of its origin is damaged");
}

void mark_choose_name(struct mark *mark, const char *folder)
{
    snprintf(mark->name, sizeof mark->name, "%0*" PRIx64 ".%s", ORDER_DIGITS, (uint64_t)monotonic_us(),
             folder);
}

bool mark_remove(const struct remains *remains, struct mark *mark)
{
    if (mark->is_abandoned)
        return false;
    if (*mark->name)
        unlinkat(remains->origins_fd, mark->name, 0);
    *mark->name = '\0';
    return true;
}

void folder_discard(int dir_fd, const char *folder)
{
    struct error err;
    if (remove_tree_at(dir_fd, folder, &err) < 0)
        log_error("%s", err.message);
}

bool remains_remove(const struct remains *remains, const char *id)
{
    scoped_free char *origin = xasprintf("%s/origin", id);
    bool had_origin = unlinkat(remains->remains_fd, origin, 0) == 0;
    struct error err;
    if (remove_persistently(remains->remains_fd, id, &err) < 0)
        log_error("%s", err.message);
    return had_origin;
}

int remains_store(enum engine_kind kind, const struct remains *remains, const char *id,
                  const char *snapshot_id, table_editor *edit, remains_storer *store, struct error *err)
{
    scoped_buffer struct buffer bytes = {0}, table = {0};
    struct origin origin;
    struct error cause;
    int r = origin_read(remains, id, &bytes, &origin, &cause);
    if (r < 0 && r != -ENOENT)
        return error_set(err, cause.code, "%s", cause.message);
    if (r == 0) {
        if (edit(origin.table.next, origin.table.left, &table, err) < 0)
            return error_result(err);
        scoped_free char *image_dir = image_locate(kind, origin.image_dir, origin.image_id);
        origin.image_dir = image_dir;
        origin.table = (struct wire_reader){.next = table.data, .left = table.length};
        if (store(engine_of_kind(kind), id, snapshot_id, &origin, err) < 0)
            return error_result(err);
    }
    engine_remains_discard(id);
    return 0;
}
