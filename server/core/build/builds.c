/* The builds that the server remembers, and their logs.
 *
 * WAITING -> RUNNING -> READY or FAILED */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/build/build.h"

#include <stdarg.h>
#include <stdio.h>

#define MAX_CACHED_STEPS 512
#define MAX_UPLOADS 2048
#define MAX_UPLOADED_BYTES ((uint64_t)16 << 30)
#define MAX_LINE_BYTES (4 * KIB)
#define LINE_OVERHEAD_BYTES 64

/* What the SDKs start from unless they are told otherwise. */
static const char *const names_of_base[] = {"e2bdev/base", "e2bdev/base:latest", "docker.io/e2bdev/base",
                                            "docker.io/e2bdev/base:latest"};

static void add_line(struct build *build, bool is_warning, char *text)
{
    struct build_info *info = &build->info;
    if (!(info->line_count & (info->line_count - 1)))
        info->lines =
            xreallocarray(info->lines, info->line_count ? 2 * info->line_count : 1, sizeof *info->lines);
    info->lines[info->line_count++] = (struct build_line){unix_time_ms(), info->step, is_warning, text};
}

void build_warn(struct build *build, const char *text)
{
    add_line(build, true, xstrdup(text));
}

void build_log(struct build *build, const char *format, ...)
{
    char text[KIB];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    add_line(build, false, xstrdup(text));
}

static void end_line(struct build *build, struct buffer *line)
{
    if (!line->length)
        return;
    snprintf(build->last_line, sizeof build->last_line, "%s", line->data);
    if (build->log_bytes <= BUILD_MAX_LOG_BYTES) {
        build->log_bytes += line->length + LINE_OVERHEAD_BYTES;
        add_line(build, false, xstrdup(line->data));
        if (build->log_bytes > BUILD_MAX_LOG_BYTES)
            build_warn(build, "The log is full, so further output is left out");
    }
    buffer_clear(line);
}

void build_log_output(struct build *build, enum output_stream stream, const char *bytes, size_t length)
{
    struct buffer *line = &build->unfinished_lines[stream == OUTPUT_STDERR];
    for (size_t i = 0; i < length; i++) {
        bool starts_character = ((unsigned char)bytes[i] & 0xc0) != 0x80;
        if (line->length >= MAX_LINE_BYTES + (starts_character ? 0 : 3))
            end_line(build, line);
        if (bytes[i] == '\n' || bytes[i] == '\r')
            end_line(build, line);
        else if (bytes[i])
            buffer_append(line, &bytes[i], 1);
    }
}

void build_flush_output(struct build *build)
{
    for (size_t i = 0; i < ARRAY_LENGTH(build->unfinished_lines); i++) {
        end_line(build, &build->unfinished_lines[i]);
        buffer_free(&build->unfinished_lines[i]);
    }
}

static void free_build(struct build *build)
{
    for (size_t i = 0; i < build->info.line_count; i++)
        free(build->info.lines[i].text);
    free(build->info.lines);
    template_info_release(&build->info.template);
    free(build);
}

static void forget_oldest(struct builds *builds)
{
    list_for_each (struct build, build, &builds->all, link) {
        if (builds->count - builds->running < BUILD_MAX_REMEMBERED)
            return;
        if (build->info.status == BUILD_RUNNING)
            continue;
        list_remove(&build->link);
        builds->count--;
        free_build(build);
    }
}

static void make_uuid(char out[static BUILD_ID_LENGTH + 1])
{
    uint16_t parts[8];
    arc4random_buf(parts, sizeof parts);
    snprintf(out, BUILD_ID_LENGTH + 1, "%04x%04x-%04x-4%03x-%04x-%04x%04x%04x", parts[0], parts[1], parts[2],
             parts[3] & 0xfffU, (parts[4] & 0x3fffU) | 0x8000U, parts[5], parts[6], parts[7]);
}

struct build *build_request(struct core *core, const char *name, const char *const *tags, size_t tag_count,
                            struct sandbox_size size, struct sandbox_size max_size, struct error *err)
{
    struct build *build = xcalloc(1, sizeof *build);
    if (template_parse_name(core, name, tags, tag_count, &build->info.template, err) < 0) {
        free_build(build);
        return NULL;
    }
    build->core = core;
    build->info.serial = ++core->last_serial;
    build->info.created_at_ms = unix_time_ms();
    enum engine_kind named = template_name_engine(build->info.template.name);
    build->info.template.engine = engine_is_offered(named) ? named : engine_default();
    build->info.template.size = size;
    build->info.template.max_size = max_size;
    make_uuid(build->info.template.build_id);
    forget_oldest(core->builds);
    list_append(&core->builds->all, &build->link);
    core->builds->count++;
    return build;
}

struct build *build_find(struct core *core, const char *build_id)
{
    list_for_each (struct build, build, &core->builds->all, link)
        if (text_equal(build->info.template.build_id, build_id))
            return build;
    return NULL;
}

struct build *build_next(struct core *core, struct build *after)
{
    struct list *all = &core->builds->all;
    return after ? list_after(all, &after->link, struct build, link) : list_first(all, struct build, link);
}

const struct build_info *build_info(const struct build *build)
{
    return &build->info;
}

static int check_room(const struct build *build, struct error *err)
{
    const struct core *core = build->core;
    if (build->info.status != BUILD_WAITING)
        return error_set(err, EALREADY, "build %s has already been started", build->info.template.build_id);
    if (!core_is_ready(core))
        return error_set(err, EAGAIN, "the server is %s", core->closing ? "stopping" : "still starting");
    if (core->builds->running >= BUILD_MAX_RUNNING)
        return error_set(err, EAGAIN, "%d builds are already running", BUILD_MAX_RUNNING);
    if (core->snapshots->kept_count >= SNAPSHOT_MAX_KEPT)
        return error_set(err, EAGAIN, "%d snapshots and templates are already kept; delete some",
                         SNAPSHOT_MAX_KEPT);
    return 0;
}

static void run_deferred(void *build)
{
    build_run(build);
}

int build_start(struct build *build, const struct build_recipe *recipe, struct error *err)
{
    if (check_room(build, err) < 0 || recipe_check(recipe, err) < 0)
        return error_result(err);
    struct build_recipe resolved = *recipe;
    for (size_t i = 0; i < ARRAY_LENGTH(names_of_base); i++)
        if (text_equal(recipe->from_image, names_of_base[i]))
            resolved.from_image = NULL;
    if (!resolved.from_image && !resolved.from_template)
        resolved.from_template = "base";
    recipe_copy(&resolved, &build->recipe);
    build->info.status = BUILD_RUNNING;
    build->info.step_count = recipe->step_count;
    build->core->builds->running++;
    core_defer(build->core, run_deferred, build);
    return 0;
}

void build_end(struct build *build)
{
    build->info.status = build->info.failure.code ? BUILD_FAILED : BUILD_READY;
    build->core->builds->running--;
    recipe_release(&build->recipe);
    pulled_image_free(&build->image);
    buffer_free(&build->answer);
    buffer_free(&build->expanded_args);
    free((void *)build->args);
}

int builds_open(struct core *core, const struct core_config *config, struct error *err)
{
    struct builds *builds = core->builds = xcalloc(1, sizeof *builds);
    builds->steps = (struct shelf){core, -1, true, .max_count = MAX_CACHED_STEPS, .max_bytes = UINT64_MAX};
    builds->uploads =
        (struct shelf){core, -1, false, .max_count = MAX_UPLOADS, .max_bytes = MAX_UPLOADED_BYTES};
    list_init(&builds->all);
    list_init(&builds->steps.entries);
    list_init(&builds->uploads.entries);
    builds->archive_dir = config->archive_dir ? xstrdup(config->archive_dir) : NULL;
    builds->images_dir = xasprintf("%s/builds/images", config->data_dir);
    builds->pulls = workers_open(core->loop, "pull", 1);
    scoped_free char *steps = xasprintf("%s/builds/steps", config->data_dir);
    scoped_free char *uploads = xasprintf("%s/builds/uploads", config->data_dir);
    if (make_directories(builds->images_dir, 0700, err) < 0 || shelf_open(&builds->steps, steps, err) < 0 ||
        shelf_open(&builds->uploads, uploads, err) < 0)
        return error_result(err);
    images_sweep(core);
    return 0;
}

void builds_list_cached(const struct core *core, struct buffer *ids)
{
    list_for_each (struct shelved, entry, &core->builds->steps.entries, link)
        buffer_append(ids, &(const char *){entry->id}, sizeof(char *));
}

void builds_empty_caches(struct core *core)
{
    shelf_empty(&core->builds->steps);
    shelf_empty(&core->builds->uploads);
    images_sweep(core);
}

void builds_stop(struct core *core)
{
    if (core->builds->running)
        image_cancel();
    list_for_each (struct build, build, &core->builds->all, link)
        if (build->builder)
            sandbox_end(build->builder, NODE_ENDED, "the server stopped");
}

bool builds_are_pending(const struct core *core)
{
    return core->builds->running || workers_pending(core->builds->pulls);
}

void builds_close(struct core *core)
{
    struct builds *builds = core->builds;
    if (!builds)
        return;
    for (struct build *build; (build = list_pop(&builds->all, struct build, link));)
        free_build(build);
    workers_close(builds->pulls);
    shelf_close(&builds->steps);
    shelf_close(&builds->uploads);
    free(builds->images_dir);
    free(builds->archive_dir);
    free(builds);
}
