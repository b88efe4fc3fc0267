/* What each step does in its builder. */
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/build/build.h"

#include <ctype.h>

static const struct build_step *current_step(const struct build *build)
{
    return &build->recipe.steps[build->info.step - 1];
}

static void on_defaults(struct build *build)
{
    const char *answer[2];
    if (!script_read_answer(build, answer, ARRAY_LENGTH(answer)))
        return;
    sandbox_set_defaults(build->builder,
                         (struct defaults){.user = answer[0], .workdir = *answer[1] ? answer[1] : NULL});
    build_keep_step(build);
}

static void on_provisioned(struct build *build)
{
    const struct pulled_image *image = &build->image;
    script_ask(build, "set_defaults", image->user ? image->user : "", image->workdir ? image->workdir : "",
               on_defaults);
}

static void set_variables(struct build *build)
{
    struct pairs *env = &build->builder->info.env;
    const char *path = NULL;
    for (size_t i = 0; i < current_step(build)->arg_count; i += 2) {
        pairs_set(env, build->args[i], build->args[i + 1]);
        if (text_equal(build->args[i], "PATH"))
            path = build->args[i + 1];
    }
    struct error err;
    if (pairs_check_env(env, &err) < 0)
        build_fail(build, &err);
    else if (path)
        script_run(build, &(struct script){.user = "root", .args = (const char *[]){"keep_path", path, NULL}},
                   build_keep_step);
    else
        build_keep_step(build);
}

static void run_command(struct build *build)
{
    const char *const *args = build->args;
    size_t count = current_step(build)->arg_count;
    scoped_pairs struct pairs env = {0};
    for (size_t i = 2; i < count; i++) {
        scoped_free char *name = xstrndup(args[i], strcspn(args[i], "="));
        pairs_set(&env, name, args[i] + strlen(name) + (args[i][strlen(name)] == '='));
    }
    const char *user = count > 1 && *args[1] ? args[1] : NULL;
    script_run(build,
               &(struct script){.user = user, .args = (const char *[]){"run", args[0], NULL}, .env = env},
               build_keep_step);
}

static void act(struct build *build)
{
    const struct build_step *step = current_step(build);
    const char *const *args = build->args, *workdir = build->builder->defaults.workdir;
    switch (step->kind) {
    case STEP_RUN:
        run_command(build);
        break;
    case STEP_COPY:
        step_copy(build);
        break;
    case STEP_ENV:
        set_variables(build);
        break;
    case STEP_WORKDIR:
        if (step->arg_count > 1 && !text_equal(workdir ? workdir : "", args[1]))
            build_keep_step(build);
        else
            script_ask(build, "set_defaults", "", args[0], on_defaults);
        break;
    case STEP_USER:
        script_ask(build, "set_defaults", args[0], "", on_defaults);
        break;
    case STEP_KINDS:
        abort();
    }
}

/* A command has a shell of its own, and a source was matched by the client. */
static size_t first_expanded(const struct build_step *step)
{
    return step->kind == STEP_RUN ? 2 : step->kind == STEP_COPY;
}

static void on_expanded(struct build *build)
{
    const struct build_step *step = current_step(build);
    if (!script_read_answer(build, build->args, step->arg_count))
        return;
    for (size_t i = 0; i < first_expanded(step) && i < step->arg_count; i++)
        build->args[i] = step->args[i];
    buffer_free(&build->expanded_args);
    build->expanded_args = build->answer;
    build->answer = (struct buffer){0};
    act(build);
}

/* As one word for a shell, in which only $NAME and ${...} have a meaning, and \$ is a dollar sign. */
static void append_word(struct buffer *out, const char *text)
{
    buffer_append_text(out, " \"");
    for (const char *c = text; *c; c++) {
        bool is_variable = *c == '$' && (isalpha((unsigned char)c[1]) || c[1] == '_' || c[1] == '{');
        if (c[0] == '\\' && c[1] == '$')
            c++;
        if (strchr("\"\\`$", *c) && !is_variable)
            buffer_append_text(out, "\\");
        buffer_append(out, c, 1);
    }
    buffer_append_text(out, "\"");
}

void step_run(struct build *build)
{
    if (build->info.step == 0) {
        const char *args[] = {"provision", pairs_get(&build->image.env, "PATH"), NULL};
        if (build->source)
            build_keep_step(build);
        else
            script_run(build, &(struct script){.user = "root", .args = args}, on_provisioned);
        return;
    }

    const struct build_step *step = current_step(build);
    build->args = xreallocarray((void *)build->args, step->arg_count, sizeof *build->args);
    scoped_buffer struct buffer words = {0};
    bool has_variables = false;
    for (size_t i = 0; i < step->arg_count; i++) {
        bool expands = i >= first_expanded(step);
        build->args[i] = step->args[i];
        has_variables |= expands && strchr(step->args[i], '$');
        append_word(&words, expands ? step->args[i] : "");
    }
    if (has_variables)
        script_run(build,
                   &(struct script){.args = (const char *[]){"expand", words.data, NULL}, .answers = true},
                   on_expanded);
    else
        act(build);
}
