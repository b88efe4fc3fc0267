/* baselines/ID has a line for each object, which holds a reference; then a NUL and the version. One that was
 * made of layers has only the lines. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/inspect/inspect.h"
#include "engine/process/migration/migration.h"

#include <fcntl.h>
#include <string.h>

#define MAX_BASELINE_BYTES (8 * KIB)

/* A draft that a crash leaves behind is a baseline that nobody wants. */
static int write_baseline(struct engine *engine, const char *id, const struct version *version,
                          struct error *err)
{
    for (uint32_t row = 1; row < version->segment_count; row++)
        if (object_sync(engine, segment_name(version->segments[row].id).text, &(uint32_t){0}, err) < 0)
            return error_result(err);
    scoped_buffer struct buffer bytes = {0};
    version_list(version, &bytes);
    buffer_append(&bytes, "", 1);
    buffer_append(&bytes, version, sizeof *version);
    if (fsync(engine->objects_fd) < 0)
        return error_errno(err, "make the baseline durable");
    int r = replace_file_at(engine->baselines_fd, id, bytes.data, bytes.length, err);
    if (r == 0)
        version_ref(engine, version);
    return r;
}

int process_engine_baseline_keep(const struct engine_probe *probe, const char *id, struct error *err)
{
    struct engine *engine = probe->origin->engine;
    if (faccessat(engine->baselines_fd, id, F_OK, 0) == 0)
        return 0;
    return write_baseline(engine, id, state_files(&probe->origin->state), err);
}

void process_engine_baseline_discard(struct engine *engine, const char *id)
{
    scoped_buffer struct buffer bytes = {0};
    pthread_mutex_lock(&engine->baselines_lock);
    bool is_gone =
        read_file_at(engine->baselines_fd, id, MAX_BASELINE_BYTES, &bytes, &(struct error){0}) == 0 &&
        unlinkat(engine->baselines_fd, id, 0) == 0;
    pthread_mutex_unlock(&engine->baselines_lock);
    if (is_gone)
        objects_visit_list(engine, bytes.data, object_unref);
}

int baselines_scan(struct engine *engine, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(engine->baselines_fd, ".");
    if (!dir)
        return error_errno(err, "list the baselines");
    for (struct dirent *entry; (entry = next_entry(dir));) {
        scoped_buffer struct buffer bytes = {0};
        if (read_file_at(engine->baselines_fd, entry->d_name, MAX_BASELINE_BYTES, &bytes,
                         &(struct error){0}) == 0)
            objects_visit_list(engine, bytes.data, object_ref);
    }
    return 0;
}

void process_engine_baselines_keep_only(struct engine *engine,
                                        bool (*is_wanted)(void *context, const char *id), void *context)
{
    scoped_dir DIR *dir = open_dir_at(engine->baselines_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (!is_wanted(context, entry->d_name))
            process_engine_baseline_discard(engine, entry->d_name);
}

static int migrate(struct engine *engine, const char *id, const char *image_dir, const char *layers,
                   struct version *ret, struct error *err)
{
    int r = layers_convert(engine, image_dir, layers, NULL, ret, err);
    if (r == 0 && write_baseline(engine, id, ret, &(struct error){0}) == 0)
        objects_visit_list(engine, layers, object_unref);
    return r;
}

static int read_baseline(struct engine *engine, const char *id, const char *image_dir, struct version *ret,
                         struct error *err)
{
    scoped_buffer struct buffer bytes = {0};
    int r = read_file_at(engine->baselines_fd, id, MAX_BASELINE_BYTES, &bytes, err);
    if (r < 0)
        return r == -ENOENT ? error_set(err, ENOTSUP, "the files of its parent were not kept") : r;
    const char *lines = bytes.length ? bytes.data : "";
    size_t length = strlen(lines);
    if (length == bytes.length)
        return migrate(engine, id, image_dir, lines, ret, err);
    if (bytes.length != length + 1 + sizeof *ret ||
        !version_is_valid(memcpy(ret, lines + length + 1, sizeof *ret)))
        return error_set(err, EBADMSG, "the record of its parent's files is damaged");
    version_ref(engine, ret);
    return 0;
}

int baseline_open(struct engine *engine, const char *id, const char *image_dir, struct version *ret,
                  struct error *err)
{
    pthread_mutex_lock(&engine->baselines_lock);
    int r = read_baseline(engine, id, image_dir, ret, err);
    pthread_mutex_unlock(&engine->baselines_lock);
    return r;
}
