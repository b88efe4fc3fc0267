/* Takes a build through its steps.
 *
 * Each step runs in a builder of its own, a sandbox outside the lineage that starts from the files of the
 * step before, and ends in a capture of files alone. So a step behaves the same whether its predecessor ran
 * or came from the cache. Its key covers the ID of that predecessor's snapshot, and a step that runs again
 * therefore invalidates all that follow. The last builder runs the start and ready commands, and is captured
 * whole.
 *
 * One thing at a time is under way for a build, and nothing has a name until the very end. */
#include "coppice/fs.h"
#include "coppice/interpreter.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/agent/command.h"
#include "core/build/build.h"
#include "core/code/context.h"
#include "core/snapshot/stock.h"

#include <cjson/cJSON.h>
#include <openssl/sha.h>

#define STEP_DEADLINE_MINUTES 60
#define READY_DEADLINE_MINUTES 10

static void advance(struct build *build);

static bool is_finalizing(const struct build *build)
{
    return build->info.step > build->info.step_count;
}

static int deadline_minutes(const struct build *build)
{
    return is_finalizing(build) && !build->recipe.pack ? READY_DEADLINE_MINUTES : STEP_DEADLINE_MINUTES;
}

static void dismiss_builder(struct build *build)
{
    operation_cancel(take_pointer(&build->start_watch));
    build_flush_output(build);
    struct sandbox *builder = take_pointer(&build->builder);
    if (!builder)
        return;
    sandbox_kill(builder);
    sandbox_release(builder);
}

struct closing {
    struct engine_snapshot *files;
    struct shelved *layer;
};

static void close_in_engine(void *job)
{
    engine_snapshot_close(((struct closing *)job)->files);
}

static void on_closed(void *job)
{
    shelved_release(((struct closing *)job)->layer);
    free(job);
}

/* Takes over both. */
static void set_layer(struct build *build, struct shelved *layer, struct engine_snapshot *files)
{
    if (build->layer_files) {
        struct closing *closing = xcalloc(1, sizeof *closing);
        *closing = (struct closing){build->layer_files, build->layer};
        workers_submit(build->core->teardowns, close_in_engine, on_closed, closing);
    } else {
        shelved_release(build->layer);
    }
    build->layer = layer;
    build->layer_files = files;
}

static void finish(struct build *build)
{
    dismiss_builder(build);
    set_layer(build, NULL, NULL);
    if (build->captured.engine)
        capture_discard(build->core, build->captured.engine);
    if (build->result)
        snapshot_release(build->result, build->info.failure.code ? build->info.failure.message : "deleted");
    if (build->source)
        snapshot_release(build->source, "deleted");
    build_end(build);
}

void build_fail(struct build *build, const struct error *failure)
{
    struct error *outcome = &build->info.failure;
    build_flush_output(build);
    if (build->builder && text_equal(build->builder->end_reason, "timed out"))
        error_describe(outcome, ETIMEDOUT, "it did not %s within %d minutes%s%s",
                       deadline_minutes(build) == READY_DEADLINE_MINUTES ? "become ready" : "end",
                       deadline_minutes(build), *build->last_line ? ": " : "", build->last_line);
    else if (!outcome->code)
        *outcome = *failure;
    scoped_buffer struct buffer step = {0};
    build_describe_step(build, &step);
    error_prefix(outcome, "%s", step.data);
    build_warn(build, outcome->message);
    finish(build);
}

/* Opens every continuation. After a failure, the build has ended and the result is false. */
static bool goes_on(struct build *build, const struct error *failure)
{
    static const struct error stopping = {ECANCELED, "the server is stopping"};
    if (!failure && !build->info.failure.code && !build->core->closing)
        return true;
    build_fail(build, failure ? failure : &stopping);
    return false;
}

static void on_published(void *context, const struct error *failure)
{
    struct build *build = context;
    /* The template is in use by now and the store tries again, but a crash would still take it. */
    if (failure) {
        build_fail(build, failure);
        return;
    }
    build_log(build, "Template %s is ready", build->info.template.name);
    finish(build);
}

static void on_recorded(void *context, const struct error *failure)
{
    struct build *build = context;
    /* A snapshot may have taken the name in the meantime. */
    if (!failure)
        template_check_free(build->core, &build->info.template, &build->info.failure);
    if (goes_on(build, failure))
        template_publish(build->result, &build->info.template, on_published, build);
}

static void record_template(struct build *build)
{
    const struct captured *captured = &build->captured;
    char *description = template_describe_untagged(&build->info.template);
    struct node node = {
        .id = captured->id,
        .kind = NODE_TEMPLATE,
        .state = NODE_READY,
        .kept = true,
        .resumption = description,
        .pause_us = captured->report.pause_us,
        .memory_bytes = captured->report.memory_bytes,
        .stored_bytes = captured->report.stored_bytes,
    };
    build->result = snapshot_new(build->core, tree_add(build->core, NULL, &node), captured);
    build->captured.engine = NULL;
    cJSON_free(description);
    store_sync(build->core->store, on_recorded, build);
}

static int save(const struct build *build, struct error *err)
{
    const struct builds *builds = build->core->builds;
    const char *id = build->captured.id;
    if (engine_snapshot_sync(build->captured.engine, err) < 0)
        return error_result(err);
    if (!is_finalizing(build))
        return write_file_at(builds->steps.dir_fd, shelf_name(build->key, id).text, "", 0, 0600, err);
    const char *root_id = build->source ? build->source->entry->node.root_id : NULL;
    return images_note_user(builds->images_dir, build->image.name, root_id, id, err);
}

static void save_in_engine(void *job)
{
    struct build *build = job;
    struct error err;
    if (save(build, &err) < 0)
        build->info.failure = err;
}

static void on_saved(void *job)
{
    struct build *build = job;
    /* Even if the server is stopping, since the step's entry is on disk by now. */
    if (!is_finalizing(build) && !build->info.failure.code) {
        struct shelved *layer = shelf_put(&build->core->builds->steps, build->key, build->captured.id, 0);
        set_layer(build, layer, take_pointer(&build->captured.engine));
    }
    if (!goes_on(build, NULL))
        return;
    if (is_finalizing(build)) {
        record_template(build);
        return;
    }
    build->manifest = build->captured.manifest;
    build->info.step++;
    advance(build);
}

static void on_captured(void *context, struct runtime *source, const struct captured *captured,
                        const struct error *failure)
{
    (void)source;
    struct build *build = context;
    if (captured)
        build->captured = *captured;
    if (!goes_on(build, failure))
        return;
    dismiss_builder(build);
    workers_submit(build->core->captures, save_in_engine, on_saved, build);
}

void build_keep_step(struct build *build)
{
    struct error err;
    if (capture_start(build->builder, is_finalizing(build) ? CAPTURE_TEMPLATE : CAPTURE_FILES_ONLY, 0,
                      on_captured, build, &err) < 0)
        build_fail(build, &err);
}

/* 0 if it has none. */
static int32_t interpreter_pid(const struct sandbox *builder)
{
    list_for_each (struct command, command, &builder->runtime->commands, link)
        if (command->is_interpreter)
            return command->info.pid;
    return 0;
}

static void start_services(struct build *build)
{
    const struct template_info *template = &build->info.template;
    const char *ready = template->ready_command;
    if (template->start_command) {
        struct error err;
        build_log(build, "[finalize] START %s", template->start_command);
        if (script_start_service(build, template->start_command, &err) < 0) {
            build_fail(build, &err);
            return;
        }
    }
    if (ready) {
        build_log(build, "[finalize] READY %s", ready);
        script_run(build, &(struct script){.args = (const char *[]){"await_ready", ready, NULL}},
                   build_keep_step);
    } else if (template->start_command) {
        build_log(build, "[finalize] READY after 20 seconds, or once nothing of it runs");
        scoped_free char *interpreter = xasprintf("%d", interpreter_pid(build->builder));
        script_run(
            build,
            &(struct script){.user = "root", .args = (const char *[]){"await_start", interpreter, NULL}},
            build_keep_step);
    } else {
        build_keep_step(build);
    }
}

static void on_interpreter_start(void *context, int64_t execution_count)
{
    (void)context;
    (void)execution_count;
}

static void on_interpreter_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    build_log_output(context, stream, bytes, length);
}

static void on_interpreter_settled(void *context, const struct code_outcome *outcome,
                                   const struct error *failure)
{
    struct build *build = context;
    if (!failure && outcome->exception)
        error_describe(&build->info.failure, EIO, "start the interpreter: %s: %s", outcome->exception->name,
                       outcome->exception->value);
    if (goes_on(build, failure))
        start_services(build);
}

/* What a template has from its parent, it starts again over its own files: the interpreter too. */
static void finalize(struct build *build)
{
    static const struct code_watcher watcher = {.on_start = on_interpreter_start,
                                                .on_output = on_interpreter_output,
                                                .on_end = on_interpreter_settled};
    const struct template_info *parent = build->source ? build->source->template : NULL;
    const char *start = build->recipe.start_command, *ready = build->recipe.ready_command;
    if (parent && !start) {
        start = parent->start_command;
        ready = ready ? ready : parent->ready_command;
    }
    build->info.template.start_command = start ? xstrdup(start) : NULL;
    build->info.template.ready_command = ready ? xstrdup(ready) : NULL;
    build->builder->info.spec.size =
        build->info.template.size; /* for its capture; it keeps the server's limits */

    struct error err;
    if (!build->builder->runtime->prelude)
        start_services(build);
    else if (!interpreter_settle(build->builder, &watcher, build, &err))
        build_fail(build, &err);
}

static void on_finished(struct build *build)
{
    script_install_hooks(build, finalize);
}

static int open_layer(struct build *build, struct error *err)
{
    struct engine_snapshot *files = NULL;
    if (engine_snapshot_open(build->layer->id, &files, err) < 0)
        return error_result(err);
    size_t size = 0;
    const void *bytes = engine_snapshot_agent_table(files, &size);
    /* A server with another default may have cached it. */
    if (engine_of_snapshot(files) != build->info.template.engine
            ? error_set(err, ENOTSUP, "they were made by the other engine")
            : manifest_decode(bytes, size, &build->manifest, err)) {
        engine_snapshot_close(files);
        return error_result(err);
    }
    build->layer_files = files;
    return 0;
}

static int start_in_engine(struct build *build, struct started_sandbox *started, struct error *err)
{
    if (build->layer && !build->layer_files && open_layer(build, err) < 0)
        return error_result(err);
    if (build->layer || build->source)
        return engine_restore(build->layer ? build->layer_files : build->source->engine, started->id,
                              &started->engine, &started->channel_fd, err);
    scoped_free char *image_dir = xasprintf("%s/%s", build->core->builds->images_dir, build->image.name);
    return engine_boot(build->info.template.engine, image_dir, started->id, &started->engine,
                       &started->channel_fd, err);
}

static void start_on_worker(void *job)
{
    struct build *build = job;
    struct error err;
    if (start_in_engine(build, &build->started, &err) == 0)
        return;
    build->started.engine = NULL;
    build->info.failure = err;
}

static void start_over(struct build *build)
{
    error_prefix(&build->info.failure, "The cached steps cannot be used, so they run again");
    build_warn(build, build->info.failure.message);
    build->info.failure = (struct error){0};
    build->info.step = 0;
    build->skips_cache = true;
    set_layer(build, NULL, NULL);
    advance(build);
}

static void greet_builder(struct build *build)
{
    struct sandbox *builder = build->builder;
    bool is_restored = build->layer || build->source;
    struct wire_reader env = build->manifest.env;
    if (is_restored)
        pairs_decode(&env, &builder->info.env);
    else
        pairs_merge(&builder->info.env, &build->image.env);
    runtime_greet(builder->runtime, is_restored ? &build->manifest : NULL);
    sandbox_set_timeout(builder, (int64_t)deadline_minutes(build) * 60 * 1000);
}

static void on_builder_started(void *job)
{
    struct build *build = job;
    build->builder = builder_start(take_pointer(&build->admitted), &build->started, &build->info.failure);
    if (build->source && !build->layer)
        snapshot_touch(build->source);
    if (build->layer && !build->layer_files) {
        start_over(build);
        return;
    }
    if (!goes_on(build, NULL))
        return;
    greet_builder(build);
    if (is_finalizing(build) && build->recipe.pack)
        pack_in_builder(build);
    else if (is_finalizing(build))
        script_run(build, &(struct script){.user = "root", .args = (const char *[]){"finish", NULL}},
                   on_finished);
    else
        step_run(build);
}

static void start_builder(void *context, const struct error *failure)
{
    struct build *build = context;
    if (!goes_on(build, failure))
        return;
    if (runtimes_check_room(build->core, &build->info.failure) < 0) {
        build_fail(build, &build->info.failure);
        return;
    }
    if (build->source && !build->layer)
        build->manifest = build->source->manifest;
    *build->last_line = '\0';
    make_id('b', build->started.id);
    build->admitted = runtime_admit(build->core);
    workers_submit(build->core->captures, start_on_worker, on_builder_started, build);
}

static void make_key(struct build *build)
{
    scoped_buffer struct buffer text = {0}, key = {0};
    if (is_finalizing(build)) {
        wire_put_text(&text, build->layer ? build->layer->id : build->image.name);
        wire_put_text(&text, build->recipe.pack);
    } else if (build->layer) {
        const struct build_step *step = &build->recipe.steps[build->info.step - 1];
        wire_put_text(&text, build->layer->id);
        wire_put_text(&text, step_kind_name(step->kind));
        wire_put_text(&text, step->files_hash);
        for (size_t i = 0; i < step->arg_count; i++)
            wire_put_text(&text, step->args[i]);
    } else {
        wire_put_text(&text, build->source ? build->source->info.id : build->image.name);
        if (build->info.template.engine != engine_default())
            wire_put_text(&text, engine_name(build->info.template.engine));
    }
    /* A stock template keeps its ID when its contents change. */
    if (!build->layer && build->source && snapshot_is_stock(build->source)) {
        scoped_free char *image = stock_image_name(build->source);
        wire_put_text(&text, build->core->stock->image_dir);
        wire_put_text(&text, image);
        wire_put_text(&text, build->source->manifest.prelude);
    }
    unsigned char digest[SHA256_DIGEST_LENGTH];
    hex_encode(&key, SHA256((const unsigned char *)text.data, text.length, digest), sizeof digest);
    memcpy(build->key, key.data, sizeof build->key);
}

void build_packed(struct build *build)
{
    memcpy(build->info.files_hash, build->key, sizeof build->info.files_hash);
    finish(build);
}

/* False if a builder must do it. */
static bool pack_without_builder(struct build *build)
{
    make_key(build);
    if (upload_exists(build->core, build->key))
        build_packed(build);
    else if (!build->layer)
        pack_from_image(build);
    else
        return false;
    return true;
}

/* Passes over the steps that are cached, and starts a builder for the next. */
static void advance(struct build *build)
{
    if (build->recipe.pack && !build->source && !build->info.step_count)
        build->info.step = 1;
    for (; !is_finalizing(build); build->info.step++) {
        size_t step = build->info.step;
        build->skips_cache |= step ? build->recipe.steps[step - 1].force : build->recipe.force;
        make_key(build);
        struct shelved *cached =
            build->skips_cache ? NULL : shelf_take(&build->core->builds->steps, build->key);
        scoped_buffer struct buffer line = {0};
        build_describe_step(build, &line);
        build_log(build, "%s%s", cached ? "CACHED " : "", line.data);
        if (!cached)
            break;
        set_layer(build, cached, NULL);
    }
    if (is_finalizing(build) && build->recipe.pack && pack_without_builder(build))
        return;
    if (build->source && !build->layer)
        snapshot_open(build->source, start_builder, build);
    else
        start_builder(build, NULL);
}

static void pull_on_worker(void *job)
{
    struct build *build = job;
    const struct builds *builds = build->core->builds;
    const struct build_recipe *recipe = &build->recipe;
    struct image_source source = {recipe->from_image, recipe->username, recipe->password,
                                  builds->archive_dir};
    struct error err;
    if (image_pull(&source, builds->images_dir, engine_first_id(), &build->image, &err) < 0 ||
        pairs_check_env(&build->image.env, &err) < 0)
        build->info.failure = err;
}

static void on_pulled(void *job)
{
    if (goes_on(job, NULL))
        advance(job);
}

void build_run(struct build *build)
{
    const struct build_recipe *recipe = &build->recipe;
    struct template_info *template = &build->info.template;
    enum engine_kind named = template_name_engine(template->name);
    if (named < ENGINE_KINDS && !engine_is_offered(named))
        build_warn(build, "This server does not offer the engine that the template's name ends in");
    if (recipe->from_image) {
        build_log(build, "Fetching %s", recipe->from_image);
        workers_submit(build->core->builds->pulls, pull_on_worker, on_pulled, build);
        return;
    }
    build->source = snapshot_find(build->core, recipe->from_template);
    if (!build->source)
        error_describe(&build->info.failure, ENOENT, "there is no such template");
    else if (engine_is_offered(named))
        build->source = snapshot_for_engine(build->source, named, &build->info.failure);
    if (build->source) {
        snapshot_hold(build->source);
        template->engine = build->source->info.engine;
    }
    if (goes_on(build, NULL))
        advance(build);
}
