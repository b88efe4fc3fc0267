/* Passes each call to the engine of the object that it is for, or to all that are open. */
#include "engine/engines.h"

#include "coppice/memory.h"
#include "coppice/text.h"
#include "volume/format.h"

#include <fcntl.h>
#include <fts.h>
#include <string.h>

#define AS_MEMBER(call) __typeof__(process_engine_##call) *(call);
#define OF_PROCESSES(call) .call = process_engine_##call,
#define OF_MACHINES(call) .call = machines_##call,

static const struct engine_type {
    const char *folder; /* in the data folder */
    const char *image_part;
    ENGINE_CALLS(AS_MEMBER)
} types[] = {
    [ENGINE_PROCESS] = {"engine", IMAGE_SEGMENT_NAME, ENGINE_CALLS(OF_PROCESSES)},
    [ENGINE_MICROVM] = {"microvm", ROOT_DISK, ENGINE_CALLS(OF_MACHINES)},
};

static struct engine_options chosen;
static enum engine_kind default_kind;
static bool offers_both;
static char *data_folder;
static struct engine *opened[ENGINE_KINDS];

#define for_each_open(kind) \
    for (enum engine_kind kind = 0; (kind) < ENGINE_KINDS; (kind)++) \
        if (opened[kind])

static const struct engine_type *type_of(const void *object)
{
    return &types[*(const enum engine_kind *)object];
}

enum engine_kind engine_named(const char *name)
{
    enum engine_kind kind = 0;
    while (kind < ENGINE_KINDS && !text_equal(name, engine_name(kind)))
        kind++;
    return kind;
}

int engine_choose(const char *names, const struct engine_options *options, struct error *err)
{
    scoped_free char *first = xstrndup(names, strcspn(names, ","));
    const char *second = names[strlen(first)] ? names + strlen(first) + 1 : NULL;
    if (engine_named(first) == ENGINE_KINDS ||
        (second && (engine_named(second) == ENGINE_KINDS || text_equal(first, second))))
        return error_set(
            err, EINVAL,
            "the engine \"%s\" is not supported: use \"process\", \"microvm\", or both with a comma "
            "between them",
            names);
    default_kind = engine_named(first);
    offers_both = second;
    chosen = *options;
    return 0;
}

bool engine_is_offered(enum engine_kind kind)
{
    return kind == default_kind || (offers_both && kind < ENGINE_KINDS);
}

enum engine_kind engine_default(void)
{
    return default_kind;
}

const struct engine_options *engine_options(void)
{
    return &chosen;
}

struct engine *engine_of_kind(enum engine_kind kind)
{
    return opened[kind];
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

int engine_set_data_dir(const char *data_dir, struct error *err)
{
    free(data_folder);
    return (data_folder = realpath(data_dir, NULL)) ? 0 : error_errno(err, "resolve %s", data_dir);
}

const char *engine_data_dir(void)
{
    return data_folder;
}

int engines_open(const char *data_dir, const struct limits *limits, struct error *err)
{
    int r = engine_set_data_dir(data_dir, err);
    for (enum engine_kind kind = 0; r == 0 && kind < ENGINE_KINDS; kind++)
        if (!engine_is_offered(kind) && types[kind].has_survivors(data_dir))
            r = error_set(
                err, EBUSY,
                "sandboxes of the %s engine still run in %s; start and stop a server with that engine "
                "first",
                engine_name(kind), data_dir);
    for (enum engine_kind kind = 0; r == 0 && kind < ENGINE_KINDS; kind++)
        if (engine_is_offered(kind))
            r = types[kind].open(data_dir, limits, &opened[kind], err);
    if (r == 0 && chosen.cache_dir)
        images_adopt_released();
    return r;
}

void engines_close(void)
{
    for_each_open (kind)
        types[kind].close(take_pointer(&opened[kind]));
}

void engine_end_with_server(void)
{
    for (enum engine_kind kind = 0; kind < ENGINE_KINDS; kind++)
        types[kind].end_with_server();
}

const char *engine_image_part(enum engine_kind kind)
{
    return types[kind].image_part;
}

int engine_prepare_image(enum engine_kind kind, const char *image_dir, struct error *err)
{
    return types[kind].prepare_image(image_dir, err);
}

const char *engine_shortfall(void)
{
    for_each_open (kind)
        if (types[kind].shortfall(opened[kind]))
            return types[kind].shortfall(opened[kind]);
    return NULL;
}

bool engine_can_shrink(enum engine_kind kind)
{
    return opened[kind] && types[kind].can_shrink(opened[kind]);
}

static uint64_t measure_folder(enum engine_kind kind, const char *name)
{
    scoped_free char *path = xasprintf("%s/%s/%s", data_folder, types[kind].folder, name);
    FTS *walk = fts_open((char *[]){path, NULL}, FTS_PHYSICAL | FTS_NOCHDIR, NULL);
    uint64_t bytes = 0;
    for (const FTSENT *entry; walk && (entry = fts_read(walk));)
        if (entry->fts_info == FTS_F)
            bytes += (uint64_t)entry->fts_statp->st_blocks * S_BLKSIZE;
    if (walk)
        fts_close(walk);
    return bytes;
}

uint64_t engine_measure_storage(void)
{
    uint64_t bytes = 0;
    for_each_open (kind)
        bytes += measure_folder(kind, "snapshots") + measure_folder(kind, "objects");
    return bytes;
}

int engine_enable_links(struct error *err)
{
    for_each_open (kind)
        if (types[kind].enable_links(opened[kind], err) < 0)
            return error_result(err);
    return 0;
}

struct engine_sandbox *engine_take_survivor(char *id, size_t id_size, int *ret_channel_fd)
{
    struct engine_sandbox *found = NULL;
    for_each_open (kind)
        found = found ? found : types[kind].take_survivor(opened[kind], id, id_size, ret_channel_fd);
    return found;
}

int engine_boot(enum engine_kind kind, const char *image_dir, const char *id, struct engine_sandbox **ret,
                int *ret_channel_fd, struct error *err)
{
    scoped_buffer struct buffer image_id = {0};
    image_read_id(image_dir, &image_id, &(struct error){0});
    scoped_free char *located_dir = image_locate(kind, image_dir, image_id.length ? image_id.data : "");
    return types[kind].boot(opened[kind], located_dir, id, ret, ret_channel_fd, err);
}

/* The default, unless the other has something of that name. */
static enum engine_kind kind_that_stores(const char *folder, const char *id)
{
    enum engine_kind other = default_kind == ENGINE_PROCESS ? ENGINE_MICROVM : ENGINE_PROCESS;
    scoped_free char *path = xasprintf("%s/%s/%s/%s", data_folder, types[other].folder, folder, id);
    return *id && access(path, F_OK) == 0 ? other : default_kind;
}

enum engine_kind engine_of_stored(const char *snapshot_id, const char *remains_id)
{
    enum engine_kind kind = kind_that_stores("snapshots", snapshot_id);
    return kind == default_kind && remains_id ? kind_that_stores("remains", remains_id) : kind;
}

static int check_open(enum engine_kind kind, struct error *err)
{
    return opened[kind]
               ? 0
               : error_set(err, ENOTSUP, "it was made by the %s engine, and this server runs the %s engine",
                           engine_name(kind), engine_name(default_kind));
}

int engine_snapshot_open(const char *id, struct engine_snapshot **ret, struct error *err)
{
    enum engine_kind kind = engine_of_stored(id, NULL);
    return check_open(kind, err) < 0 ? error_result(err)
                                     : types[kind].snapshot_open(opened[kind], id, ret, err);
}

int engine_snapshot_open_files(const char *id, struct engine_snapshot **ret, struct error *err)
{
    enum engine_kind kind = engine_of_stored(id, NULL);
    return check_open(kind, err) < 0 ? error_result(err)
                                     : types[kind].snapshot_open_files(opened[kind], id, ret, err);
}

void engine_snapshot_discard(const char *id)
{
    for_each_open (kind)
        types[kind].snapshot_discard(opened[kind], id);
}

void engine_snapshots_keep_only(const char **ids, size_t count)
{
    for_each_open (kind)
        types[kind].snapshots_keep_only(opened[kind], ids, count);
}

void engine_remains_keep_only(name_filter *is_wanted, void *context)
{
    for_each_open (kind) {
        scoped_free char *path = xasprintf("%s/%s/remains", data_folder, types[kind].folder);
        scoped_dir DIR *dir = open_dir_at(AT_FDCWD, path);
        for (struct dirent *entry; dir && (entry = next_entry(dir));)
            if (!is_wanted(context, entry->d_name))
                types[kind].remains_discard(opened[kind], entry->d_name);
    }
}

void engine_remains_discard(const char *id)
{
    for_each_open (kind)
        types[kind].remains_discard(opened[kind], id);
}

int engine_remains_store(const char *id, const char *snapshot_id, table_editor *edit, struct error *err)
{
    enum engine_kind kind = kind_that_stores("remains", id);
    return check_open(kind, err) < 0 ? error_result(err)
                                     : types[kind].remains_store(opened[kind], id, snapshot_id, edit, err);
}

void engine_baseline_discard(const char *id)
{
    for_each_open (kind)
        types[kind].baseline_discard(opened[kind], id);
}

void engine_baselines_keep_only(name_filter *is_wanted, void *context)
{
    for_each_open (kind)
        types[kind].baselines_keep_only(opened[kind], is_wanted, context);
}

int engine_list_changes(const struct engine_comparison *comparison, change_visitor *visit, void *context,
                        bool *ret_truncated, struct error *err)
{
    return check_open(comparison->kind, err) < 0
               ? error_result(err)
               : types[comparison->kind].list_changes(comparison, visit, context, ret_truncated, err);
}

int engine_read_versions(const struct engine_comparison *comparison, const char *path, size_t max_bytes,
                         struct file_versions *out, struct error *err)
{
    return check_open(comparison->kind, err) < 0
               ? error_result(err)
               : types[comparison->kind].read_versions(comparison, path, max_bytes, out, err);
}

enum engine_kind engine_of_sandbox(const struct engine_sandbox *sandbox)
{
    return (enum engine_kind)(type_of(sandbox) - types);
}

enum engine_kind engine_of_snapshot(const struct engine_snapshot *snapshot)
{
    return (enum engine_kind)(type_of(snapshot) - types);
}

int engine_restore(struct engine_snapshot *snapshot, const char *id, struct engine_sandbox **ret,
                   int *ret_channel_fd, struct error *err)
{
    return type_of(snapshot)->restore(snapshot, id, ret, ret_channel_fd, err);
}

int engine_sandbox_shrink(struct engine_sandbox *sandbox, struct sandbox_size size, struct error *err)
{
    return type_of(sandbox)->sandbox_shrink(sandbox, size, err);
}

int engine_capture(struct engine_sandbox *sandbox, const char *snapshot_id, const struct parked_agent *agent,
                   struct engine_snapshot **ret, struct capture_report *ret_report, struct error *err)
{
    return type_of(sandbox)->capture(sandbox, snapshot_id, agent, ret, ret_report, err);
}

pid_t engine_sandbox_pid(const struct engine_sandbox *sandbox)
{
    return type_of(sandbox)->sandbox_pid(sandbox);
}

const char *engine_sandbox_fault(struct engine_sandbox *sandbox)
{
    return type_of(sandbox)->sandbox_fault(sandbox);
}

uint64_t engine_sandbox_memory_kills(const struct engine_sandbox *sandbox)
{
    return type_of(sandbox)->sandbox_memory_kills(sandbox);
}

void engine_sandbox_note_survival(struct engine_sandbox *sandbox)
{
    type_of(sandbox)->sandbox_note_survival(sandbox);
}

int engine_sandbox_link_fd(const struct engine_sandbox *sandbox)
{
    return type_of(sandbox)->sandbox_link_fd(sandbox);
}

void engine_sandbox_kill(struct engine_sandbox *sandbox)
{
    type_of(sandbox)->sandbox_kill(sandbox);
}

void engine_sandbox_abandon(struct engine_sandbox *sandbox)
{
    type_of(sandbox)->sandbox_abandon(sandbox);
}

void engine_sandbox_destroy(struct engine_sandbox *sandbox)
{
    type_of(sandbox)->sandbox_destroy(sandbox);
}

const void *engine_snapshot_agent_table(const struct engine_snapshot *snapshot, size_t *ret_size)
{
    return type_of(snapshot)->snapshot_agent_table(snapshot, ret_size);
}

int engine_snapshot_sync(struct engine_snapshot *snapshot, struct error *err)
{
    return type_of(snapshot)->snapshot_sync(snapshot, err);
}

int engine_snapshot_warm(struct engine_snapshot *snapshot, struct error *err)
{
    return type_of(snapshot)->snapshot_warm(snapshot, err);
}

void engine_snapshot_cool(struct engine_snapshot *snapshot)
{
    type_of(snapshot)->snapshot_cool(snapshot);
}

void engine_snapshot_close(struct engine_snapshot *snapshot)
{
    type_of(snapshot)->snapshot_close(snapshot);
}

void engine_snapshot_delete(struct engine_snapshot *snapshot)
{
    type_of(snapshot)->snapshot_delete(snapshot);
}

struct engine_probe *engine_probe_open(const struct engine_sandbox *sandbox)
{
    return type_of(sandbox)->probe_open(sandbox);
}

void engine_probe_close(struct engine_probe *probe)
{
    type_of(probe)->probe_close(probe);
}

int engine_measure(const struct engine_probe *probe, struct usage *usage, struct error *err)
{
    return type_of(probe)->measure(probe, usage, err);
}

int engine_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
{
    return type_of(probe)->baseline_keep(probe, id, err);
}

bool engine_sandbox_outlasts_server(const struct engine_sandbox *sandbox)
{
    return type_of(sandbox)->sandbox_outlasts_server(sandbox);
}
