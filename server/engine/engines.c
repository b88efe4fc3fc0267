/* Passes each call to the engine that was chosen. */
#include "engine/engines.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "volume/format.h"

#include <fcntl.h>
#include <fts.h>
#include <string.h>

#define AS_MEMBER(call) __typeof__(engine_##call) *(call);
#define OF_PROCESS(call) .call = process_engine_##call,
#define OF_MICROVM(call) .call = microvm_##call,

static const struct engine_type {
    const char *name;
    const char *folder; /* in the data folder; a stored snapshot is its snapshots/ID */
    const char *image_part;
    bool runs_machines;
    ENGINE_CALLS(AS_MEMBER)
} types[] = {
    {"process", "engine", IMAGE_SEGMENT_NAME, false, ENGINE_CALLS(OF_PROCESS)},
    {"microvm", "microvm", ROOT_DISK, true, ENGINE_CALLS(OF_MICROVM)},
};

static const struct engine_type *chosen = types;
static struct engine_options chosen_options;
static char *data_folder;

int engine_choose(const struct engine_options *options, struct error *err)
{
    for (const struct engine_type *type = types; type < types + ARRAY_LENGTH(types); type++)
        if (text_equal(options->name, type->name)) {
            chosen = type;
            chosen_options = *options;
            return 0;
        }
    return error_set(err, EINVAL, "the engine \"%s\" is not supported: use \"process\" or \"microvm\"",
                     options->name);
}

const struct engine_options *engine_options(void)
{
    return &chosen_options;
}

int id_check(const char *id, struct error *err)
{
    size_t length = strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789");
    if (!length || id[length] || length > ENGINE_MAX_ID_LENGTH)
        return error_set(err, EINVAL, "\"%s\" is not a valid ID", id);
    return 0;
}

int image_read_id(const char *image_dir, struct buffer *id, struct error *err)
{
    scoped_free char *path = xasprintf("%s/id", image_dir);
    return read_file_at(AT_FDCWD, path, KIB, id, err);
}

static int refuse_foreign(const char *id, struct error *err)
{
    for (const struct engine_type *type = types; type < types + ARRAY_LENGTH(types); type++) {
        scoped_free char *path = xasprintf("%s/%s/snapshots/%s", data_folder, type->folder, id);
        if (type != chosen && access(path, F_OK) == 0)
            return error_set(err, ENOTSUP, "it was made by the %s engine, and this server runs the %s engine",
                             type->name, chosen->name);
    }
    return 0;
}

int engine_open(const char *data_dir, const struct limits *limits, struct engine **ret, struct error *err)
{
    free(data_folder);
    if (!(data_folder = realpath(data_dir, NULL)))
        return error_errno(err, "resolve %s", data_dir);
    int r = chosen->open(data_dir, limits, ret, err);
    if (r == 0 && chosen_options.cache_dir)
        images_adopt_released();
    return r;
}

const char *engine_data_dir(void)
{
    return data_folder;
}

const char *engine_image_part(void)
{
    return chosen->image_part;
}

int engine_prepare_image(const char *image_dir, struct error *err)
{
    return chosen->prepare_image(image_dir, err);
}

const char *engine_shortfall(const struct engine *engine)
{
    return chosen->shortfall(engine);
}

uint64_t engine_measure_storage(void)
{
    scoped_free char *snapshots = xasprintf("%s/%s/snapshots", data_folder, chosen->folder);
    scoped_free char *objects = xasprintf("%s/%s/objects", data_folder, chosen->folder);
    FTS *walk = fts_open((char *[]){snapshots, objects, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    uint64_t bytes = 0;
    for (const FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F)
            bytes += (uint64_t)entry->fts_statp->st_blocks * S_BLKSIZE;
    if (walk)
        fts_close(walk);
    return bytes;
}

int engine_enable_links(struct engine *engine, struct error *err)
{
    return chosen->enable_links(engine, err);
}

bool engine_outlasts_server(void)
{
    return !chosen->runs_machines;
}

struct engine_sandbox *engine_take_survivor(struct engine *engine, char *id, size_t id_size,
                                            int *ret_channel_fd)
{
    return chosen->take_survivor(engine, id, id_size, ret_channel_fd);
}

void engine_close(struct engine *engine)
{
    chosen->close(engine);
}

int engine_boot(struct engine *engine, const char *image_dir, const char *id, struct engine_sandbox **ret,
                int *ret_channel_fd, struct error *err)
{
    scoped_buffer struct buffer image_id = {0};
    image_read_id(image_dir, &image_id, &(struct error){0});
    scoped_free char *located_dir = image_locate(image_dir, image_id.length ? image_id.data : "");
    return chosen->boot(engine, located_dir, id, ret, ret_channel_fd, err);
}

int engine_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                   int *ret_channel_fd, struct error *err)
{
    return chosen->restore(snapshot, id, ret, ret_channel_fd, err);
}

bool engine_can_shrink(const struct engine *engine)
{
    return chosen->can_shrink(engine);
}

int engine_sandbox_shrink(struct engine_sandbox *sandbox, struct sandbox_size size, struct error *err)
{
    return chosen->sandbox_shrink(sandbox, size, err);
}

int engine_capture(struct engine_sandbox *sandbox, const char *snapshot_id, const struct parked_agent *agent,
                   struct engine_snapshot **ret, struct capture_report *ret_report, struct error *err)
{
    return chosen->capture(sandbox, snapshot_id, agent, ret, ret_report, err);
}

pid_t engine_sandbox_pid(const struct engine_sandbox *sandbox)
{
    return chosen->sandbox_pid(sandbox);
}

const char *engine_sandbox_fault(const struct engine_sandbox *sandbox)
{
    return chosen->sandbox_fault(sandbox);
}

uint64_t engine_sandbox_memory_kills(const struct engine_sandbox *sandbox)
{
    return chosen->sandbox_memory_kills(sandbox);
}

void engine_sandbox_note_survival(struct engine_sandbox *sandbox)
{
    chosen->sandbox_note_survival(sandbox);
}

int engine_sandbox_link_fd(const struct engine_sandbox *sandbox)
{
    return chosen->sandbox_link_fd(sandbox);
}

void engine_sandbox_kill(struct engine_sandbox *sandbox)
{
    chosen->sandbox_kill(sandbox);
}

void engine_sandbox_destroy(struct engine_sandbox *sandbox)
{
    chosen->sandbox_destroy(sandbox);
}

const void *engine_snapshot_agent_table(const struct engine_snapshot *snapshot, size_t *ret_size)
{
    return chosen->snapshot_agent_table(snapshot, ret_size);
}

int engine_snapshot_sync(struct engine_snapshot *snapshot, struct error *err)
{
    return chosen->snapshot_sync(snapshot, err);
}

int engine_snapshot_open(struct engine *engine, const char *id, struct engine_snapshot **ret,
                         struct error *err)
{
    return refuse_foreign(id, err) < 0 ? error_result(err) : chosen->snapshot_open(engine, id, ret, err);
}

int engine_snapshot_open_files(struct engine *engine, const char *id, struct engine_snapshot **ret,
                               struct error *err)
{
    return refuse_foreign(id, err) < 0 ? error_result(err)
                                       : chosen->snapshot_open_files(engine, id, ret, err);
}

int engine_snapshot_warm(struct engine_snapshot *snapshot, struct error *err)
{
    return chosen->snapshot_warm(snapshot, err);
}

void engine_snapshot_cool(struct engine_snapshot *snapshot)
{
    chosen->snapshot_cool(snapshot);
}

void engine_snapshot_close(struct engine_snapshot *snapshot)
{
    chosen->snapshot_close(snapshot);
}

void engine_snapshot_delete(struct engine_snapshot *snapshot)
{
    chosen->snapshot_delete(snapshot);
}

void engine_snapshot_discard(struct engine *engine, const char *id)
{
    chosen->snapshot_discard(engine, id);
}

void engine_snapshots_keep_only(struct engine *engine, const char **ids, size_t count)
{
    chosen->snapshots_keep_only(engine, ids, count);
}

void engine_sandbox_abandon(struct engine_sandbox *sandbox)
{
    chosen->sandbox_abandon(sandbox);
}

void engine_remains_keep_only(struct engine *engine, bool (*is_wanted)(void *context, const char *id),
                              void *context)
{
    scoped_free char *path = xasprintf("%s/%s/remains", data_folder, chosen->folder);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (!is_wanted(context, entry->d_name))
            engine_remains_discard(engine, entry->d_name);
}

void engine_remains_discard(struct engine *engine, const char *id)
{
    chosen->remains_discard(engine, id);
}

int engine_remains_store(struct engine *engine, const char *id, const char *snapshot_id, table_editor *edit,
                         struct error *err)
{
    return chosen->remains_store(engine, id, snapshot_id, edit, err);
}

struct engine_probe *engine_probe_open(const struct engine_sandbox *sandbox)
{
    return chosen->probe_open(sandbox);
}

void engine_probe_close(struct engine_probe *probe)
{
    chosen->probe_close(probe);
}

int engine_measure(const struct engine_probe *probe, struct usage *usage, struct error *err)
{
    return chosen->measure(probe, usage, err);
}

int engine_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
{
    return chosen->baseline_keep(probe, id, err);
}

void engine_baseline_discard(struct engine *engine, const char *id)
{
    chosen->baseline_discard(engine, id);
}

void engine_baselines_keep_only(struct engine *engine, bool (*is_wanted)(void *context, const char *id),
                                void *context)
{
    chosen->baselines_keep_only(engine, is_wanted, context);
}

bool engine_shows_host_processors(void)
{
    return !chosen->runs_machines;
}

bool engine_compares_captures(void)
{
    return chosen->runs_machines;
}

int engine_list_changes(const struct engine_comparison *comparison, change_visitor *visit, void *context,
                        bool *ret_truncated, struct error *err)
{
    return chosen->list_changes(comparison, visit, context, ret_truncated, err);
}

int engine_read_versions(const struct engine_comparison *comparison, const char *path, size_t max_bytes,
                         struct file_versions *out, struct error *err)
{
    return chosen->read_versions(comparison, path, max_bytes, out, err);
}
