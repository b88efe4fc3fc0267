/* The search, one stage after another:
 *
 *   plant    start the root and write the repository into it
 *   try      in each new node at once: apply its patch and run the tests, which give its score
 *   choose   take the best leaf of the whole tree, which after a dead end lies on an earlier level
 *   suggest  ask the stand-in for a model, inside that leaf, for patches
 *   expand   fork the leaf once for each patch, and go back to `try`
 *
 * People may kill or pause any node meanwhile. That node drops out, and the search goes on without it. */
#include "coppice/demo.h"

#include "coppice/command.h"
#include "coppice/embed.h"
#include "coppice/files.h"
#include "coppice/lineage.h"
#include "coppice/list.h"
#include "coppice/memory.h"
#include "coppice/sandbox.h"
#include "coppice/text.h"

#include <cjson/cJSON.h>
#include <stdio.h>
#include <string.h>

#define MAX_NODES 100
#define MAX_PATCHES 8
#define MAX_OUTPUT_BYTES (64 * KIB)
#define COMMAND_TIMEOUT_MS 60000
#define LIFETIME_MS 3600000
#define FOLDER "/home/user/bill"
#define PATCH_NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789 ()"

EMBED_FILE(bill_source, "server/demo/repository/bill.py");
EMBED_FILE(tests_source, "server/demo/repository/test_bill.py");
EMBED_FILE(model_source, "server/demo/repository/model.py");

static const struct {
    const char *path, *text;
} repository[] = {
    {FOLDER "/bill.py", bill_source},
    {FOLDER "/test_bill.py", tests_source},
    {FOLDER "/model.py", model_source},
};

struct attempt {
    struct demo *demo;
    const struct attempt *parent; /* NULL for the root */
    char *id;                     /* NULL until it is forked */
    char *patch;
    double score;
    bool is_leaf; /* scored, and not yet expanded */
    struct operation *operation;
    struct buffer output;
};

struct demo {
    struct list link;
    struct core *core;
    uv_timer_t rest;
    int64_t step_ms;
    demo_callback *started;
    void *context;
    struct attempt attempts[MAX_NODES]; /* the first is the root */
    size_t count;
    size_t files_written;
    size_t untested;
    int turn;
    const struct attempt *winner;
};

static struct list demos = {&demos, &demos};

static void choose(uv_timer_t *rest);

/* Takes the patch. A node that has no room for it still counts in the search. */
static void annotate(const struct attempt *attempt, cJSON *patch)
{
    struct error ignored;
    node_update_metadata(attempt->demo->core, attempt->id, patch, &ignored);
    cJSON_Delete(patch);
}

static void free_demo(uv_handle_t *rest)
{
    struct demo *demo = rest->data;
    for (size_t i = 0; i < MAX_NODES; i++) {
        free(demo->attempts[i].id);
        free(demo->attempts[i].patch);
        buffer_free(&demo->attempts[i].output);
    }
    free(demo);
}

void demo_cancel(struct demo *demo)
{
    for (size_t i = 0; i < demo->count; i++)
        operation_cancel(demo->attempts[i].operation);
    list_remove(&demo->link);
    uv_close((uv_handle_t *)&demo->rest, free_demo);
}

/* `problem` is NULL if there is a winner. */
static void finish(struct demo *demo, const char *problem)
{
    if (demo->attempts[0].id) {
        cJSON *patch = cJSON_CreateObject();
        cJSON_AddStringToObject(patch, "demo", problem ? "failed" : "solved");
        if (problem)
            cJSON_AddStringToObject(patch, "error", problem);
        else
            cJSON_AddStringToObject(patch, "winner", demo->winner->id);
        annotate(&demo->attempts[0], patch);
    }
    demo_cancel(demo);
}

static void rest_then_choose(struct demo *demo)
{
    uv_timer_start(&demo->rest, choose, demo->winner ? 0 : (uint64_t)demo->step_ms, 0);
}

static void ignore_pid(void *context, int32_t pid)
{
    (void)context, (void)pid;
}

static void keep_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    struct attempt *attempt = context;
    if (stream == OUTPUT_STDOUT && attempt->output.length + length <= MAX_OUTPUT_BYTES)
        buffer_append(&attempt->output, bytes, length);
}

static bool run(struct attempt *attempt, const char *script, const struct command_watcher *watcher)
{
    /* Without compiled files, a node's diff is its patch and nothing else. */
    struct pair no_bytecode = {"PYTHONDONTWRITEBYTECODE", "1"};
    const char *argv[] = {"sh", "-c", script};
    struct command_config config = {.argv = argv, .argc = ARRAY_LENGTH(argv), .env = {&no_bytecode, 1}};
    config.cwd = FOLDER;
    config.timeout_ms = COMMAND_TIMEOUT_MS;
    buffer_clear(&attempt->output);

    struct error err;
    struct sandbox *sandbox = sandbox_find(attempt->demo->core, attempt->id);
    attempt->operation = sandbox ? command_start(sandbox, &config, watcher, attempt, &err) : NULL;
    return attempt->operation != NULL;
}

/* The tests end with "7 of 20 tests pass". */
static bool read_tally(const struct buffer *output, int64_t *ret_passes, int64_t *ret_total)
{
    if (!output->length)
        return false;
    const char *newline = memrchr(output->data, '\n', output->length - 1);
    char passes[8], total[8];
    return sscanf(newline ? newline + 1 : output->data, "%7s of %7s tests pass", passes, total) == 2 &&
           parse_integer(total, 1, INT32_MAX, ret_total) && parse_integer(passes, 0, *ret_total, ret_passes);
}

static void record_score(struct attempt *attempt, bool passed)
{
    int64_t passes, total;
    if (!read_tally(&attempt->output, &passes, &total))
        return;
    attempt->score = (double)passes / (double)total;
    cJSON *patch = cJSON_CreateObject();
    cJSON_AddNumberToObject(patch, "score", attempt->score);
    cJSON_AddNumberToObject(patch, "tests_passing", (double)passes);
    cJSON_AddNumberToObject(patch, "tests", (double)total);
    cJSON_AddBoolToObject(patch, "passed", passed);
    annotate(attempt, patch);

    if (passed && !attempt->demo->winner)
        attempt->demo->winner = attempt;
    /* A patch that makes things worse is thrown away with its sandbox. There is nothing to undo. */
    attempt->is_leaf = !attempt->parent || attempt->score >= attempt->parent->score;
    struct sandbox *sandbox = sandbox_find(attempt->demo->core, attempt->id);
    if (sandbox && !attempt->is_leaf)
        sandbox_kill(sandbox);
}

static void on_tested(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct attempt *attempt = context;
    attempt->operation = NULL;
    if (!failure)
        record_score(attempt, exit->code == 0);
    if (--attempt->demo->untested == 0)
        rest_then_choose(attempt->demo);
}

static void try(struct attempt *attempt, const char *preparation)
{
    static const struct command_watcher watcher = {ignore_pid, keep_output, on_tested};
    scoped_free char *script = xasprintf("%s && python3 test_bill.py", preparation);
    attempt->demo->untested += run(attempt, script, &watcher);
}

static void label(const struct attempt *child)
{
    cJSON *patch = cJSON_CreateObject();
    cJSON_AddNullToObject(patch, "demo"); /* inherited from the root, which alone should have it */
    cJSON_AddStringToObject(patch, "patch", child->patch);
    annotate(child, patch);
}

static void on_expanded(void *context, const struct batch_result *result, const struct error *failure)
{
    struct attempt *parent = context;
    struct demo *demo = parent->demo;
    parent->operation = NULL;
    if (failure && failure->code != ERROR_SANDBOX_ENDED) {
        finish(demo, failure->message);
        return;
    }
    for (size_t i = 0; !failure && i < result->count; i++) {
        struct attempt *child = &demo->attempts[demo->count - result->count + i];
        if (!result->children[i].sandbox)
            continue;
        child->id = xstrdup(result->children[i].sandbox->id);
        label(child);
        scoped_free char *apply = xasprintf("python3 model.py apply '%s'", child->patch);
        try(child, apply);
    }
    if (!demo->untested)
        rest_then_choose(demo);
}

/* Adds an attempt for each line of the leaf's output. A name goes into a script, so it must be plain. */
static size_t read_suggestions(struct attempt *leaf)
{
    struct demo *demo = leaf->demo;
    size_t count = 0;
    char *rest = leaf->output.length ? leaf->output.data : NULL;
    for (char *name; count < MAX_PATCHES && demo->count < MAX_NODES && (name = strsep(&rest, "\n"));) {
        if (!*name || name[strspn(name, PATCH_NAME_CHARACTERS)])
            continue;
        demo->attempts[demo->count++] =
            (struct attempt){.demo = demo, .parent = leaf, .patch = xstrdup(name)};
        count++;
    }
    return count;
}

static void on_suggested(void *context, const struct command_exit *exit, const struct error *failure)
{
    (void)exit;
    struct attempt *leaf = context;
    struct demo *demo = leaf->demo;
    leaf->operation = NULL;
    struct sandbox *sandbox = failure ? NULL : sandbox_find(demo->core, leaf->id);
    struct sandbox_options options = {.count = sandbox ? read_suggestions(leaf) : 0,
                                      .spec.timeout_ms = LIFETIME_MS};
    if (!options.count) {
        rest_then_choose(demo);
        return;
    }
    struct error err;
    if (!(leaf->operation = sandbox_fork(sandbox, &options, on_expanded, leaf, &err)))
        finish(demo, err.message);
}

/* Among equals, the oldest. */
static struct attempt *best_leaf(struct demo *demo)
{
    struct attempt *best = NULL;
    for (struct attempt *each = demo->attempts; each < demo->attempts + demo->count; each++)
        if (each->is_leaf && (!best || each->score > best->score))
            best = each;
    return best;
}

static void choose(uv_timer_t *rest)
{
    static const struct command_watcher watcher = {ignore_pid, keep_output, on_suggested};
    struct demo *demo = rest->data;
    for (struct attempt *leaf; !demo->winner && (leaf = best_leaf(demo));) {
        leaf->is_leaf = false;
        if (run(leaf, "python3 model.py suggest", &watcher)) {
            cJSON *patch = cJSON_CreateObject();
            cJSON_AddNumberToObject(patch, "expanded", ++demo->turn);
            annotate(leaf, patch);
            return;
        }
    }
    finish(demo, demo->winner ? NULL : "no running leaf is left to expand");
}

static void plant(struct demo *demo);

static void ignore_drain(void *context)
{
    (void)context;
}

static void on_file_written(void *context, const char *path, const struct error *failure)
{
    (void)path;
    struct demo *demo = context;
    demo->attempts[0].operation = NULL;
    demo->files_written++;
    if (failure)
        finish(demo, failure->message);
    else
        plant(demo);
}

static void plant(struct demo *demo)
{
    static const struct file_writer writer = {ignore_drain, on_file_written};
    struct attempt *root = &demo->attempts[0];
    struct sandbox *sandbox = sandbox_find(demo->core, root->id);
    if (!sandbox || demo->files_written == ARRAY_LENGTH(repository)) {
        try(root, "git init -q && git add . && git -c user.name=demo -c user.email=demo commit -qm Start");
        if (!demo->untested)
            rest_then_choose(demo);
        return;
    }
    struct error err;
    const char *path = repository[demo->files_written].path, *text = repository[demo->files_written].text;
    if (!(root->operation = file_write(sandbox, path, NULL, &writer, demo, &err))) {
        finish(demo, err.message);
        return;
    }
    file_write_append(root->operation, text, strlen(text));
    file_write_finish(root->operation);
}

static void on_root_created(void *context, const struct batch_result *result, const struct error *failure)
{
    struct demo *demo = context;
    struct attempt *root = &demo->attempts[0];
    root->operation = NULL;
    if (failure || (failure = result->children[0].failure)) {
        demo->started(demo->context, NULL, failure);
        demo_cancel(demo);
        return;
    }
    root->id = xstrdup(result->children[0].sandbox->id);
    demo->started(demo->context, root->id, NULL);
    plant(demo);
}

struct demo *demo_start(struct core *core, struct snapshot *base, int64_t step_ms, demo_callback *started,
                        void *context, struct error *err)
{
    size_t running = 0;
    list_for_each (struct demo, other, &demos, link)
        running++;
    if (running >= DEMO_MAX_RUNNING) {
        error_describe(err, EAGAIN, "%d demos are running already", DEMO_MAX_RUNNING);
        return NULL;
    }

    struct demo *demo = xcalloc(1, sizeof *demo);
    *demo =
        (struct demo){.core = core, .step_ms = step_ms, .started = started, .context = context, .count = 1};
    struct pair state = {"demo", "running"};
    struct sandbox_options options = {.count = 1, .spec.timeout_ms = LIFETIME_MS, .metadata = {&state, 1}};
    demo->attempts[0].demo = demo;
    if (!(demo->attempts[0].operation = sandbox_create(base, &options, on_root_created, demo, err))) {
        free(demo);
        return NULL;
    }
    uv_timer_init(core_loop(core), &demo->rest);
    demo->rest.data = demo;
    list_append(&demos, &demo->link);
    return demo;
}

void demos_stop(void)
{
    list_for_each (struct demo, demo, &demos, link)
        finish(demo, "the server stopped");
}
