/* Builds the stock templates at each start: boot a builder, warm it, capture it and keep that warm. Builders
 * are outside the lineage, and a template's row keeps its ID from one start to the next. A template with
 * an image of its own is listed at the start and built when it is first used, as are all those of a second
 * engine, whose names end in its own. */
#include "core/snapshot/stock.h"
#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/store.h"
#include "coppice/template.h"
#include "coppice/text.h"
#include "core/code/context.h"
#include "core/deletions.h"
#include "core/hooks/hooks.h"

#define BUILD_DEADLINE_MS 600000 /* enough for an emulated machine */
/* Python rewrites a function's code once it has run a few times. Better here than in every child. */
#define WARM_UP_RUNS 24

static const struct recipe {
    const char *id;
    const char *name;
    enum stock_layer layer;
    const char *prelude;    /* NULL leaves the interpreter to be started on first use */
    const char *first_run;  /* may be NULL */
    const char *warm_up[2]; /* an expression and statements, which take different paths */
} recipes[] = {
    {.id = "tbase", .name = "base"},
    {.id = "tpython",
     .name = "python",
     .prelude = "import numpy",
     .warm_up = {"numpy.arange(3.0).sum()", "print(numpy.ones(2)); [0.5]"}},
    {.id = "tcodeinterpreterv1",
     .name = "code-interpreter-v1",
     .layer = LAYER_CODE_INTERPRETER,
     .prelude = NOTEBOOK_PRELUDE "import matplotlib.pyplot, numpy, pandas",
     /* Loads what drawing a chart and showing a table need. */
     .first_run = "matplotlib.pyplot.plot([1, 2]); pandas.DataFrame({'a': [1.5]})",
     .warm_up = {"numpy.arange(3.0).sum()", "print(numpy.ones(2)); [0.5]"}},
    {.id = "tdesktop", .name = "desktop", .layer = LAYER_DESKTOP},
};

struct build {
    struct core *core;
    const struct recipe *recipe;
    enum engine_kind engine;
    struct snapshot *listed; /* if it is built late */
    char *image_dir;
    struct started_sandbox started;
    struct sandbox *builder;
    size_t runs;
    char last_output[200]; /* says why a warm-up failed */
    struct captured captured;
    struct error failure;
};

/* Only the first outcome is reported. */
static void report(struct core *core, const struct error *failure)
{
    done_callback *on_ready = core->stock->on_ready;
    core->stock->on_ready = NULL;
    if (on_ready)
        on_ready(core->stock->ready_context, failure);
}

static void note_sizes(struct snapshot *template, const struct captured *captured)
{
    struct node *node = &template->entry->node;
    template->info.pause_us = node->pause_us = captured->report.pause_us;
    template->info.memory_bytes = node->memory_bytes = captured->report.memory_bytes;
    template->info.stored_bytes = node->stored_bytes = captured->report.stored_bytes;
    tree_changed(template->core, template->entry);
}

/* The caller frees it. */
static char *id_under(const struct recipe *recipe, enum engine_kind kind)
{
    return xasprintf("%s%.*s", recipe->id, kind != engine_default(), engine_name(kind));
}

static struct snapshot *list_template(struct core *core, const struct recipe *recipe, enum engine_kind kind)
{
    scoped_free char *id = id_under(recipe, kind),
                     *long_name = xasprintf("%s-%s", recipe->name, engine_name(kind));
    struct node fields = {.id = id,
                          .name = kind == engine_default() ? recipe->name : long_name,
                          .kind = NODE_TEMPLATE,
                          .state = NODE_READY};
    struct tree_node *entry = tree_lookup(core, id);
    if (entry)
        tree_hold(core, entry);
    else
        entry = tree_add(core, NULL, &fields);
    struct snapshot *template = snapshot_new(core, entry, NULL);
    template->info.engine = template->template->engine = kind;
    template->manifest.prelude = recipe->prelude; /* builds from it key their cache on this */
    snapshot_list(template);
    return template;
}

void stock_remove_unused_images(void *stock)
{
    const struct stock *own = stock;
    engine_remove_unused_images();
    images_sweep_cache(&(struct stock_image){own->cache_dir, own->packages, LAYER_NONE});
}

static void become_ready(struct core *core)
{
    deletion_submit(core, stock_remove_unused_images, NULL, core->stock);
    for (enum engine_kind kind = 0; kind < ENGINE_KINDS; kind++)
        for (size_t i = 0; i < ARRAY_LENGTH(recipes) && engine_is_offered(kind); i++)
            if (recipes[i].layer != LAYER_NONE || kind != engine_default())
                list_template(core, &recipes[i], kind);
    store_flush(core->store);
    core->ready = true;
    report(core, NULL);
}

static void finish(struct build *build, const struct error *failure)
{
    struct core *core = build->core;
    struct snapshot *listed = build->listed;
    if (build->builder) {
        sandbox_kill(build->builder);
        sandbox_release(build->builder);
    }
    core->stock->building--;
    struct error err;
    if (failure) {
        error_describe(&err, listed ? EIO : failure->code, "build template %s: %s", build->recipe->name,
                       failure->message);
    } else {
        struct snapshot *template = listed ? listed : list_template(core, build->recipe, build->engine);
        template->engine = build->captured.engine;
        template->manifest = build->captured.manifest;
        note_sizes(template, &build->captured);
    }
    free(build->image_dir);
    free(build);

    if (listed) {
        snapshot_opened(listed, failure ? &err : NULL);
    } else if (failure) {
        core->stock->has_failed = true;
        report(core, &err);
    } else if (!core->stock->building && !core->stock->has_failed) {
        become_ready(core);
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

static void on_captured(void *context, struct runtime *source, const struct captured *captured,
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
    static const struct code_watcher watcher = {on_run_start, on_run_output, on_run_end, NULL};
    const struct recipe *recipe = build->recipe;
    const char *code = recipe->warm_up[build->runs % ARRAY_LENGTH(recipe->warm_up)];
    if (!build->runs && recipe->first_run)
        code = recipe->first_run;
    bool under_way;
    if (build->core->closing)
        under_way = error_set(&build->failure, ECANCELED, "the server is stopping") == 0;
    else if (!recipe->prelude || build->runs > WARM_UP_RUNS)
        under_way = capture_start(build->builder, 0, 0, on_captured, build, &build->failure) == 0;
    else if (build->runs == WARM_UP_RUNS)
        under_way = interpreter_settle(build->builder, &watcher, build, &build->failure);
    else
        under_way = code_run(build->builder, code, NULL, &watcher, build, &build->failure);
    if (!under_way)
        finish(build, &build->failure);
}

static void on_hook_start(void *context, int32_t pid)
{
    on_run_start(context, pid);
}

static void on_hooked(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct build *build = context;
    if (!failure && exit->code)
        error_describe(&build->failure, EIO, "prepare its runtimes: %s", build->last_output);
    if (failure || exit->code)
        finish(build, failure ? failure : &build->failure);
    else
        advance(build);
}

static void boot_in_engine(void *job)
{
    struct build *build = job;
    struct started_sandbox *started = &build->started;
    if (engine_boot(build->engine, build->image_dir, started->id, &started->engine, &started->channel_fd,
                    &build->failure) < 0)
        started->engine = NULL;
}

static void on_booted(void *job)
{
    struct build *build = job;
    build->builder = builder_start(runtime_admit(build->core), &build->started, &build->failure);
    if (!build->builder) {
        finish(build, &build->failure);
        return;
    }
    runtime_greet(build->builder->runtime, NULL);
    sandbox_set_timeout(build->builder, BUILD_DEADLINE_MS);
    if (build->recipe->prelude)
        build->builder->runtime->prelude = xstrdup(build->recipe->prelude);
    static const struct command_watcher watcher = {on_hook_start, on_run_output, on_hooked};
    if (!hooks_install(build->builder, &watcher, build, &build->failure))
        finish(build, &build->failure);
}

static struct stock_image image_of(const struct core *core, const struct recipe *recipe)
{
    return (struct stock_image){core->stock->cache_dir, core->stock->packages, recipe->layer};
}

static void ensure_image(void *job)
{
    struct build *build = job;
    struct stock_image image = image_of(build->core, build->recipe);
    image_ensure(&image, engine_first_id(), &build->image_dir, &build->failure);
}

static void start_build(struct core *core, const struct recipe *recipe, struct snapshot *listed);

static void on_image(void *job)
{
    struct build *build = job;
    struct core *core = build->core;
    if (build->image_dir && core->closing)
        error_describe(&build->failure, ECANCELED, "the server is stopping");
    if (build->failure.code) {
        finish(build, &build->failure);
        return;
    }
    /* The first has waited for the image that the other early ones share. */
    if (build->recipe == recipes && !build->listed) {
        core->stock->image_dir = xstrdup(build->image_dir);
        for (size_t i = 1; i < ARRAY_LENGTH(recipes); i++)
            if (recipes[i].layer == LAYER_NONE)
                start_build(core, &recipes[i], NULL);
    }
    workers_submit(core->captures, boot_in_engine, on_booted, build);
}

static void start_build(struct core *core, const struct recipe *recipe, struct snapshot *listed)
{
    struct build *build = xcalloc(1, sizeof *build);
    *build = (struct build){.core = core,
                            .recipe = recipe,
                            .engine = listed ? listed->info.engine : engine_default(),
                            .listed = listed};
    make_id('b', build->started.id);
    core->stock->building++;
    workers_submit(core->stock->images, ensure_image, on_image, build);
}

static const struct recipe *find_recipe(const char *id_or_name)
{
    for (size_t i = 0; i < ARRAY_LENGTH(recipes); i++)
        if (text_equal(recipes[i].id, id_or_name) || text_equal(recipes[i].name, id_or_name))
            return &recipes[i];
    return NULL;
}

static const struct recipe *recipe_of(const struct snapshot *template)
{
    scoped_free char *id =
        xstrndup(template->info.id, strlen(template->info.id) - (template->info.engine != engine_default()));
    return find_recipe(id);
}

struct snapshot *stock_find_by_engine(struct core *core, const char *name)
{
    if (template_name_engine(name) != engine_default())
        return NULL;
    scoped_free char *short_name = xstrndup(name, (size_t)(strrchr(name, '-') - name));
    const struct recipe *recipe = find_recipe(short_name);
    return recipe ? snapshot_find(core, recipe->id) : NULL;
}

struct snapshot *snapshot_for_engine(struct snapshot *snapshot, enum engine_kind kind, struct error *err)
{
    if (kind == snapshot->info.engine)
        return snapshot;
    if (!engine_is_offered(kind)) {
        error_describe(err, EINVAL, "this server does not offer the %s engine: see --engine",
                       engine_name(kind));
        return NULL;
    }
    if (!snapshot_is_stock(snapshot)) {
        error_describe(err, EINVAL, "%s was made by the %s engine, and cannot run under the %s engine",
                       snapshot->info.name ? snapshot->info.name : snapshot->info.id,
                       engine_name(snapshot->info.engine), engine_name(kind));
        return NULL;
    }
    scoped_free char *id = id_under(recipe_of(snapshot), kind);
    return snapshot_find(snapshot->core, id);
}

void stock_build_late(struct snapshot *template)
{
    start_build(template->core, recipe_of(template), template);
}

char *stock_image_name(const struct snapshot *template)
{
    struct stock_image image = image_of(template->core, recipe_of(template));
    return image_name(&image);
}

int stock_template_layer(const char *name, enum stock_layer *ret, struct error *err)
{
    const struct recipe *recipe = find_recipe(name);
    if (!recipe)
        return error_set(err, EINVAL, "\"%.100s\" is not a stock template", name);
    *ret = recipe->layer;
    return 0;
}

void stock_open(struct core *core, const struct core_config *config)
{
    core->stock = xcalloc(1, sizeof *core->stock);
    *core->stock = (struct stock){.cache_dir = xstrdup(config->cache_dir),
                                  .packages = config->packages ? xstrdup(config->packages) : NULL,
                                  .images = workers_open(core->loop, "image", LAYER_COUNT - 1),
                                  .on_ready = config->on_ready,
                                  .ready_context = config->context};
    start_build(core, recipes, NULL);
}

void stock_stop(struct core *core)
{
    core->stock->on_ready = NULL;
    if (core->stock->building)
        image_cancel();
}

void stock_close(struct core *core)
{
    struct stock *stock = core->stock;
    workers_close(stock->images);
    free(stock->cache_dir);
    free(stock->packages);
    free(stock->image_dir);
    free(stock);
}
