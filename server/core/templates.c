/* Builds the stock templates at each start: boot a builder, warm it, capture it and keep that warm. Builders
 * are outside the lineage, and a template's row keeps its ID from one start to the next. */
#include "coppice/image.h"
#include "coppice/memory.h"
#include "core/state.h"

#define BUILD_DEADLINE_MS 120000
/* Python rewrites a function's code once it has run a few times. Better here than in every child. */
#define WARM_UP_RUNS 24

struct identity {
    const char *id;
    const char *name;
};

static const struct recipe {
    const char *prelude;           /* NULL leaves the interpreter to be started on first use */
    const char *warm_up[2];        /* an expression and statements, which take different paths */
    struct identity identities[2]; /* the templates that share its contents */
} recipes[] = {
    {.identities = {{"tbase", "base"}}},
    {.prelude = "import numpy",
     .warm_up = {"numpy.arange(3.0).sum()", "print(numpy.ones(2)); [0.5]"},
     .identities = {{"tpython", "python"}, {"tcodeinterpreterv1", "code-interpreter-v1"}}},
};

struct build {
    struct core *core;
    const struct recipe *recipe;
    char *image_dir;
    struct started_sandbox started;
    struct sandbox *builder;
    size_t runs;
    char last_output[200]; /* says why a warm-up failed */
    struct captured captured;
    struct error failure;
};

struct image_job {
    struct core *core;
    char *cache_dir;
    char *packages;
    char *image_dir;
    struct error failure;
};

/* Only the first outcome is reported. */
static void report(struct core *core, const struct error *failure)
{
    done_callback *on_ready = core->on_ready;
    core->on_ready = NULL;
    if (on_ready)
        on_ready(core->ready_context, failure);
}

static void list_template(struct core *core, const struct identity *identity, const struct captured *captured,
                          bool borrows_engine)
{
    struct node fields = {
        .id = identity->id,
        .name = identity->name,
        .kind = NODE_TEMPLATE,
        .state = NODE_READY,
        .pause_us = captured->report.pause_us,
        .memory_bytes = captured->report.memory_bytes,
        .stored_bytes = captured->report.stored_bytes,
    };
    struct tree_node *entry = tree_lookup(core, identity->id);
    if (entry) {
        tree_hold(core, entry);
        entry->node.pause_us = fields.pause_us;
        entry->node.memory_bytes = fields.memory_bytes;
        entry->node.stored_bytes = fields.stored_bytes;
        tree_changed(core, entry);
    } else {
        entry = tree_add(core, NULL, &fields);
    }
    struct snapshot *template = snapshot_new(core, entry, captured);
    template->borrows_engine = borrows_engine;
    snapshot_list(template);
}

static void finish(struct build *build, const struct error *failure)
{
    struct core *core = build->core;
    const struct identity *identities = build->recipe->identities;
    if (build->builder) {
        sandbox_kill(build->builder);
        sandbox_release(build->builder);
    }
    core->building--;
    if (failure) {
        core->build_failed = true;
        struct error err;
        error_describe(&err, failure->code, "build template %s: %s", identities[0].name, failure->message);
        report(core, &err);
    } else {
        for (size_t i = 0; i < ARRAY_LENGTH(build->recipe->identities) && identities[i].id; i++)
            list_template(core, &identities[i], &build->captured, i > 0);
    }
    free(build->image_dir);
    free(build);

    if (!core->building && !core->build_failed) {
        store_flush(core->store);
        core->ready = true;
        report(core, NULL);
    }
}

static void warm_in_engine(void *job)
{
    struct build *build = job;
    if (engine_snapshot_warm(build->captured.engine, &build->failure) < 0)
        engine_snapshot_delete(take_pointer(&build->captured.engine));
}

static void on_snapshot_warm(void *job)
{
    struct build *build = job;
    finish(build, build->captured.engine ? NULL : &build->failure);
}

static void on_captured(void *context, struct sandbox *source, const struct captured *captured,
                        const struct error *failure)
{
    struct build *build = context;
    if (failure) {
        finish(build, failure);
        return;
    }
    build->captured = *captured;
    workers_submit(source->core->captures, warm_in_engine, on_snapshot_warm, build);
}

static void advance(struct build *build);

static void on_run_start(void *context, int64_t execution_count)
{
    (void)execution_count;
    ((struct build *)context)->last_output[0] = '\0';
}

static void on_run_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    (void)stream;
    struct build *build = context;
    size_t kept = length < sizeof build->last_output ? length : sizeof build->last_output - 1;
    memcpy(build->last_output, bytes + length - kept, kept);
    build->last_output[kept] = '\0';
}

static void on_run_end(void *context, const struct code_outcome *outcome, const struct error *failure)
{
    struct build *build = context;
    if (failure) {
        finish(build, failure);
    } else if (outcome->exception) {
        error_describe(&build->failure, EIO, "%s: %s; its last output: %s", outcome->exception->name,
                       outcome->exception->value, build->last_output);
        finish(build, &build->failure);
    } else {
        build->runs++;
        advance(build);
    }
}

/* Takes the next step with a running builder. */
static void advance(struct build *build)
{
    static const struct code_watcher watcher = {on_run_start, on_run_output, on_run_end};
    const struct recipe *recipe = build->recipe;
    const char *code = recipe->warm_up[build->runs % ARRAY_LENGTH(recipe->warm_up)];
    bool under_way;
    if (!recipe->prelude || build->runs > WARM_UP_RUNS)
        under_way = capture_start(build->builder, 0, 0, on_captured, build, &build->failure) == 0;
    else if (build->runs == WARM_UP_RUNS)
        under_way = interpreter_settle(build->builder, &watcher, build, &build->failure);
    else
        under_way = code_run(build->builder, code, NULL, &watcher, build, &build->failure);
    if (!under_way)
        finish(build, &build->failure);
}

static void boot_in_engine(void *job)
{
    struct build *build = job;
    struct started_sandbox *started = &build->started;
    if (engine_boot(build->core->engine, build->image_dir, started->id, &started->engine,
                    &started->channel_fd, &build->failure) < 0)
        started->engine = NULL;
}

static void on_booted(void *job)
{
    struct build *build = job;
    if (build->started.engine) {
        build->core->sandbox_count++;
        build->builder = sandbox_adopt(build->core, &build->started, &build->failure);
    }
    if (!build->builder) {
        finish(build, &build->failure);
        return;
    }
    sandbox_greet(build->builder, NULL);
    sandbox_set_timeout(build->builder, BUILD_DEADLINE_MS);
    if (build->recipe->prelude)
        build->builder->interpreter.prelude = xstrdup(build->recipe->prelude);
    advance(build);
}

static void ensure_image(void *argument)
{
    struct image_job *job = argument;
    if (image_ensure(job->cache_dir, job->packages, engine_first_id(), &job->image_dir, &job->failure) < 0)
        job->image_dir = NULL;
}

static void on_image(void *argument)
{
    struct image_job *job = argument;
    struct core *core = job->core;
    core->building--;
    for (size_t i = 0; i < ARRAY_LENGTH(recipes) && job->image_dir && !core->closing; i++) {
        struct build *build = xcalloc(1, sizeof *build);
        *build = (struct build){.core = core, .recipe = &recipes[i], .image_dir = xstrdup(job->image_dir)};
        make_id('b', build->started.id);
        core->building++;
        workers_submit(core->captures, boot_in_engine, on_booted, build);
    }
    if (!job->image_dir)
        report(core, &job->failure);
    core->image_dir = job->image_dir;
    free(job->cache_dir);
    free(job->packages);
    free(job);
}

void templates_build(struct core *core, const char *cache_dir, const char *packages)
{
    struct image_job *job = xcalloc(1, sizeof *job);
    *job = (struct image_job){.core = core, .cache_dir = xstrdup(cache_dir)};
    job->packages = packages ? xstrdup(packages) : NULL;
    core->building++;
    workers_submit(core->captures, ensure_image, on_image, job);
}
