/* A sandbox's contexts. Each has a kernel: a program from kernels/, started when it is first needed, which
 * the agent runs as a command with a control socket. The manifest says which command is whose. */
#include "coppice/embed.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/code/context.h"
#include "core/sandbox/adoption.h"

#include <limits.h>
#include <signal.h>

EMBED_FILE(python_source, "server/core/code/kernels/coppice_python.py");
EMBED_FILE(notebook_source, "server/core/code/kernels/coppice_notebook.py");
EMBED_FILE(charts_source, "server/core/code/kernels/coppice_charts.py");
EMBED_FILE(bash_source, "server/core/code/kernels/coppice_bash.py");
EMBED_FILE(javascript_source, "server/core/code/kernels/javascript.js");
EMBED_FILE(driver_source, "server/core/code/kernels/coppice_driver.py");
EMBED_FILE(r_driver_source, "server/core/code/kernels/coppice_r.py");
EMBED_FILE(r_source, "server/core/code/kernels/kernel.R");
EMBED_FILE(java_driver_source, "server/core/code/kernels/coppice_java.py");
EMBED_FILE(java_source, "server/core/code/kernels/Kernel.java");

/* Sources travel in variables, to keep them out of process listings; the arguments name them. The working
 * folder is left off the path until the imports are done, since a file there could shadow one of them. */
#define PYTHON_BOOTSTRAP \
    "import os, sys; del sys.path[0]\n" \
    "for name in sys.argv[1:]: module = sys.modules[name] = type(sys)(name); " \
    "exec(compile(os.environ.pop(name), '<coppice>', 'exec'), vars(module))\n" \
    "module.Kernel().serve(os.environ.pop('COPPICE_PRELUDE', ''))"

#define MAX_MODULES 2

struct module {
    const char *name, *source;
};

static const struct {
    const char *name;
    const char *alias;
    struct module modules[MAX_MODULES]; /* what Python loads after coppice_python */
    const char *driven;                 /* the program that those drive */
    bool runs_in_node;
} languages[LANGUAGE_COUNT] = {
    [LANGUAGE_PYTHON] = {"python"},
    [LANGUAGE_JAVASCRIPT] = {"javascript", "js", .runs_in_node = true},
    [LANGUAGE_TYPESCRIPT] = {"typescript", "ts", .runs_in_node = true},
    [LANGUAGE_BASH] = {"bash", .modules = {{"coppice_bash", bash_source}}},
    [LANGUAGE_R] = {"r", .modules = {{"coppice_driver", driver_source}, {"coppice_r", r_driver_source}},
                    .driven = r_source},
    [LANGUAGE_JAVA] = {"java",
                       .modules = {{"coppice_driver", driver_source}, {"coppice_java", java_driver_source}},
                       .driven = java_source},
};

const char *language_name(enum language language)
{
    return languages[language].name;
}

int language_parse(const char *name, enum language *ret, struct error *err)
{
    for (enum language language = 0; language < LANGUAGE_COUNT; language++) {
        const char *alias = languages[language].alias;
        if (strcasecmp(name, language_name(language)) == 0 || (alias && strcasecmp(name, alias) == 0)) {
            *ret = language;
            return 0;
        }
    }
    return error_set(
        err, EINVAL,
        "the language \"%.100s\" is not supported: use python, javascript, typescript, bash, r or java",
        name);
}

static struct code_context *new_context(struct runtime *runtime, const char *id, enum language language,
                                        const char *cwd)
{
    struct code_context *context = xcalloc(1, sizeof *context);
    context->info = (struct code_context_info){xstrdup(id), language, cwd ? xstrdup(cwd) : NULL};
    context->runtime = runtime;
    list_init(&context->queue);
    list_append(&runtime->contexts, &context->link);
    return context;
}

static void free_context(void *argument)
{
    struct code_context *context = argument;
    messages_reset(&context->messages);
    free((void *)context->info.id);
    free((void *)context->info.cwd);
    free(context->loss);
    free(context);
}

static bool is_default(const struct code_context *context)
{
    return text_equal(context->info.id, language_name(context->info.language));
}

/* E2B lists these two from the start, ahead of any that are created. */
static void add_listed_defaults(struct runtime *runtime)
{
    code_context_default(runtime->sandbox, LANGUAGE_PYTHON);
    code_context_default(runtime->sandbox, LANGUAGE_JAVASCRIPT);
}

struct code_context *context_add(struct runtime *runtime, enum language language, const char *cwd,
                                 struct error *err)
{
    size_t count = 0;
    list_for_each (struct code_context, context, &runtime->contexts, link)
        count += !is_default(context);
    if (count >= CODE_MAX_CONTEXTS) {
        error_describe(err, EAGAIN, "sandbox %s has %d contexts already, beside the default ones",
                       runtime->sandbox->id, CODE_MAX_CONTEXTS);
        return NULL;
    }
    if (cwd && strlen(cwd) >= PATH_MAX) {
        error_describe(err, EINVAL, "cwd is longer than %d bytes", PATH_MAX - 1);
        return NULL;
    }
    add_listed_defaults(runtime);
    char id[ID_LENGTH + 1];
    make_id('c', id);
    return new_context(runtime, id, language, cwd && *cwd ? cwd : NULL);
}

void context_drop(struct code_context *context)
{
    if (!list_is_linked(&context->link))
        return;
    list_remove(&context->link);
    core_defer(context->runtime->core, free_context, context);
    runtime_send_memo(context->runtime);
}

struct code_context *code_context_find(struct sandbox *sandbox, const char *id)
{
    struct runtime *runtime = sandbox->runtime;
    list_for_each (struct code_context, context, &runtime->contexts, link)
        if (text_equal(context->info.id, id))
            return context;
    for (enum language language = 0; language < LANGUAGE_COUNT; language++)
        if (text_equal(id, language_name(language)))
            return new_context(runtime, id, language, NULL);
    return NULL;
}

struct code_context *code_context_default(struct sandbox *sandbox, enum language language)
{
    return code_context_find(sandbox, language_name(language));
}

struct code_context *code_context_first(struct sandbox *sandbox)
{
    struct runtime *runtime = sandbox->runtime;
    add_listed_defaults(runtime);
    return list_first(&runtime->contexts, struct code_context, link);
}

struct code_context *code_context_next(struct code_context *context)
{
    return list_after(&context->runtime->contexts, &context->link, struct code_context, link);
}

const struct code_context_info *code_context_info(const struct code_context *context)
{
    return &context->info;
}

char *code_context_folder(const struct code_context *context)
{
    const struct defaults *defaults = &context->runtime->sandbox->defaults;
    const char *cwd = context->info.cwd ? context->info.cwd : defaults->workdir;
    if (cwd)
        return xstrdup(cwd);
    const char *user = defaults->user ? defaults->user : "user";
    return text_equal(user, "root") ? xstrdup("/root") : xasprintf("/home/%s", user);
}

static bool is_notebook(const struct runtime *runtime)
{
    return runtime->prelude && text_after(runtime->prelude, NOTEBOOK_PRELUDE);
}

static void attach(struct code_context *context, struct command *kernel)
{
    context->kernel = kernel;
    context->watch = command_attach(kernel, &kernel_watcher, context);
}

void context_start_kernel(struct code_context *context)
{
    const char *prelude = context->runtime->prelude;
    const char *argv[4 + MAX_MODULES] = {"python3", "-c", PYTHON_BOOTSTRAP};
    size_t argc = 3;
    scoped_pairs struct pairs sources = {0};
    enum language language = context->info.language;
    if (languages[language].runs_in_node) {
        argv[0] = "node";
        argv[1] = "-e";
        argv[2] = "eval(process.env.coppice_javascript)";
        pairs_set(&sources, "coppice_javascript", javascript_source);
        pairs_set(&sources, "coppice_language", language_name(language));
    } else {
        pairs_set(&sources, argv[argc++] = "coppice_python", python_source);
    }
    const struct module *modules = languages[language].modules;
    for (size_t i = 0; i < MAX_MODULES && modules[i].name; i++)
        pairs_set(&sources, argv[argc++] = modules[i].name, modules[i].source);
    if (languages[language].driven)
        pairs_set(&sources, "COPPICE_DRIVEN", languages[language].driven);
    if (language == LANGUAGE_PYTHON && prelude) {
        if (is_notebook(context->runtime)) {
            pairs_set(&sources, argv[argc++] = "coppice_charts", charts_source);
            pairs_set(&sources, argv[argc++] = "coppice_notebook", notebook_source);
        }
        if (is_default(context))
            pairs_set(&sources, "COPPICE_PRELUDE", prelude);
    }
    struct command_config config = {.argv = argv, .argc = argc, .env = sources, .cwd = context->info.cwd};
    /* As on E2B: root, in the folder of the template's user. */
    scoped_free char *folder = code_context_folder(context);
    if (is_notebook(context->runtime)) {
        config.user = "root";
        config.cwd = folder;
    }
    attach(context, command_start_interpreter(context->runtime, &config));
    runtime_send_memo(context->runtime);
}

void context_forget_kernel(struct code_context *context)
{
    context->kernel = NULL;
    context->watch = NULL;
    context->knows_env = false;
    free(take_pointer(&context->loss));
    messages_reset(&context->messages);
}

int context_kill_kernel(struct code_context *context, struct error *err)
{
    if (context->kernel && !command_signal(context->kernel, SIGKILL, NULL, NULL, err))
        return error_result(err);
    operation_cancel(context->watch);
    context_forget_kernel(context);
    runtime_send_memo(context->runtime);
    return 0;
}

void contexts_encode(const struct runtime *runtime, struct buffer *out)
{
    list_for_each (struct code_context, context, &runtime->contexts, link) {
        uint64_t command_id = context->kernel ? context->kernel->exchange.id : 0;
        manifest_put_context(out, &(struct saved_context){context->info, context->loss, command_id});
    }
}

static void inherit(struct runtime *runtime, const struct saved_context *saved)
{
    struct code_context *context =
        new_context(runtime, saved->info.id, saved->info.language, saved->info.cwd);
    context->loss = saved->loss ? xstrdup(saved->loss) : NULL;
    list_for_each (struct command, command, &runtime->commands, link)
        if (saved->command_id == command->exchange.id && command->is_interpreter &&
            list_is_empty(&command->watchers))
            attach(context, command);
}

void contexts_inherit(struct runtime *runtime, const struct manifest *manifest)
{
    runtime->prelude = manifest->prelude ? xstrdup(manifest->prelude) : NULL;
    struct wire_reader in = manifest->contexts;
    for (struct saved_context saved; manifest_get_context(&in, &saved);)
        inherit(runtime, &saved);

    /* A kernel that is nobody's was being restarted or removed at the instant of the capture. */
    struct error ignored;
    list_for_each (struct command, command, &runtime->commands, link)
        if (command->is_interpreter && list_is_empty(&command->watchers))
            command_signal(command, SIGKILL, NULL, NULL, &ignored);
}

void contexts_free(struct runtime *runtime)
{
    struct list *contexts = &runtime->contexts;
    for (struct code_context *context; (context = list_pop(contexts, struct code_context, link));)
        free_context(context);
    free(runtime->prelude);
}
