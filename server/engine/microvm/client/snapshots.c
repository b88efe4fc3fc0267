/* What is stored: snapshots, baselines and remains. */
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/microvm/client/client.h"

#include <fcntl.h>
#include <stdio.h>

struct engine_snapshot *machines_take_snapshot(struct wire_reader *in, const char *id)
{
    struct engine_snapshot *snapshot = xcalloc(1, sizeof *snapshot);
    snapshot->kind = ENGINE_MICROVM;
    snprintf(snapshot->id, sizeof snapshot->id, "%s", id);
    snapshot->handle = wire_get_number(in, UINT64_MAX);
    snapshot->ram_bytes = wire_get_number(in, UINT64_MAX);
    snapshot->image_dir = xstrdup(wire_get_text(in));
    struct wire_reader table = wire_get_blob(in);
    buffer_append(&snapshot->table, table.next, table.left);
    return snapshot;
}

static int open_stored(const char *id, bool files_only, struct engine_snapshot **ret, struct error *err)
{
    scoped_letter struct letter letter = machines_request(CALL_OPEN, 0, id);
    wire_put_number(&letter.bytes, files_only);
    if (machines_ask(&letter, NULL, err) < 0)
        return error_result(err);
    *ret = machines_take_snapshot(&letter.in, id);
    return 0;
}

int machines_snapshot_open(struct engine *engine, const char *id, struct engine_snapshot **ret,
                           struct error *err)
{
    (void)engine;
    return open_stored(id, false, ret, err);
}

int machines_snapshot_open_files(struct engine *engine, const char *id, struct engine_snapshot **ret,
                                 struct error *err)
{
    (void)engine;
    return open_stored(id, true, ret, err);
}

int machines_snapshot_sync(struct engine_snapshot *snapshot, struct error *err)
{
    scoped_letter struct letter letter = machines_request(CALL_SYNC, snapshot->handle, NULL);
    return machines_ask(&letter, NULL, err);
}

const void *machines_snapshot_agent_table(const struct engine_snapshot *snapshot, size_t *ret_size)
{
    *ret_size = snapshot->table.length;
    return snapshot->table.data;
}

/* The host's page cache is what keeps a RAM file warm. */
int machines_snapshot_warm(struct engine_snapshot *snapshot, struct error *err)
{
    (void)snapshot, (void)err;
    return 0;
}

void machines_snapshot_cool(struct engine_snapshot *snapshot)
{
    (void)snapshot;
}

static void let_go(struct engine_snapshot *snapshot, bool deletes)
{
    machines_tell(CALL_CLOSE, snapshot->handle, NULL, deletes);
    free(snapshot->image_dir);
    buffer_free(&snapshot->table);
    free(snapshot);
}

void machines_snapshot_close(struct engine_snapshot *snapshot)
{
    let_go(snapshot, false);
}

void machines_snapshot_delete(struct engine_snapshot *snapshot)
{
    let_go(snapshot, true);
}

void machines_snapshot_discard(struct engine *engine, const char *id)
{
    (void)engine;
    machines_tell(CALL_DISCARD_SNAPSHOT, 0, id, false);
}

static DIR *open_folder(const struct engine *engine, const char *name)
{
    scoped_free char *path = xasprintf("%s/%s", engine->dir, name);
    return open_dir_at(AT_FDCWD, path);
}

void machines_snapshots_keep_only(struct engine *engine, const char **ids, size_t count)
{
    scoped_dir DIR *dir = open_folder(engine, "snapshots");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        size_t i = 0;
        while (i < count && !text_equal(ids[i], entry->d_name))
            i++;
        if (i == count)
            machines_snapshot_discard(engine, entry->d_name);
    }
}

int machines_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
{
    scoped_letter struct letter letter = machines_request(CALL_KEEP_BASELINE, probe->handle, id);
    return machines_ask(&letter, NULL, err);
}

void machines_baseline_discard(struct engine *engine, const char *id)
{
    (void)engine;
    machines_tell(CALL_DISCARD_BASELINE, 0, id, false);
}

void machines_baselines_keep_only(struct engine *engine, name_filter *is_wanted, void *context)
{
    scoped_dir DIR *dir = open_folder(engine, "baselines");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        scoped_free char *id = xstrndup(entry->d_name, strcspn(entry->d_name, "."));
        if (is_wanted(context, id))
            continue;
        machines_baseline_discard(engine, id);
        unlinkat(dirfd(dir), entry->d_name, 0); /* a draft */
    }
}

void machines_remains_discard(struct engine *engine, const char *id)
{
    (void)engine;
    machines_tell(CALL_DISCARD_REMAINS, 0, id, false);
}

static int store(struct engine *engine, const char *id, const char *snapshot_id, const struct origin *origin,
                 struct error *err)
{
    (void)engine;
    scoped_letter struct letter letter = machines_request(CALL_STORE_REMAINS, 0, id);
    wire_put_text(&letter.bytes, snapshot_id);
    wire_put_text(&letter.bytes, origin->image_dir);
    wire_put_text(&letter.bytes, origin->image_id);
    wire_put_blob(&letter.bytes, origin->table.next, origin->table.left);
    return machines_ask(&letter, NULL, err);
}

int machines_remains_store(struct engine *engine, const char *id, const char *snapshot_id, table_editor *edit,
                           struct error *err)
{
    return remains_store(ENGINE_MICROVM, &engine->remains, id, snapshot_id, edit, store, err);
}
