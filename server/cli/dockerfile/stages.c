/* Reads a Dockerfile's instructions into stages of steps. */
#include "cli/dockerfile/reading.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/template.h"
#include "coppice/text.h"

#include <string.h>
#include <strings.h>

#define PLATFORM "linux/amd64"
#define MAX_OPTIONS 64

cJSON *add_step(struct reading *reading, const char *type, const char *const *args, int count)
{
    cJSON *step = cJSON_CreateObject();
    cJSON_AddStringToObject(step, "type", type);
    cJSON_AddNumberToObject(step, "serial", ++reading->serial);
    cJSON_AddItemToObject(step, "args", cJSON_CreateStringArray(args, count));
    cJSON_AddItemToArray(reading->stage->steps, step);
    return step;
}

const char *option_of(const struct arguments *arguments, const char *name)
{
    return cJSON_GetStringValue(cJSON_GetObjectItem(arguments->options, name));
}

static struct stage *stage_named(struct reading *reading, const char *name)
{
    for (struct stage *stage = reading->stages; stage < reading->stages + reading->stage_count; stage++)
        if (stage->name && strcasecmp(stage->name, name) == 0)
            return stage;
    return NULL;
}

static char *copy_or_null(const char *text)
{
    return text ? xstrdup(text) : NULL;
}

static void inherit(struct stage *stage, const struct stage *parent)
{
    *stage = *parent;
    stage->name = NULL;
    stage->json = cJSON_Duplicate(parent->json, true);
    stage->steps = cJSON_GetObjectItem(stage->json, "steps");
    stage->variables = (struct variables){0};
    variables_copy(&stage->variables, &parent->variables);
    stage->shell = copy_or_null(parent->shell);
    stage->entrypoint = copy_or_null(parent->entrypoint);
    stage->command = copy_or_null(parent->command);
    stage->has_own_command = false;
}

static void set_problem(struct stage *stage, const char *problem)
{
    cJSON_DeleteItemFromObject(stage->json, "problem");
    cJSON_AddStringToObject(stage->json, "problem", problem);
}

/* NULL after a failure. */
static struct stage *add_stage(struct reading *reading, const char *base, struct error *err)
{
    if (reading->stage_count == DOCKERFILE_MAX_STAGES) {
        error_describe(err, E2BIG, "there are at most %d stages and images", DOCKERFILE_MAX_STAGES);
        return NULL;
    }
    const struct stage *parent = stage_named(reading, base);
    struct stage *stage = &reading->stages[reading->stage_count++];
    const char *template = text_after(base, "template:");
    if (parent) {
        inherit(stage, parent);
    } else {
        stage->json = cJSON_CreateObject();
        cJSON_AddStringToObject(stage->json, template ? "fromTemplate" : "fromImage",
                                template ? template : base);
        stage->steps = cJSON_AddArrayToObject(stage->json, "steps");
        stage->is_from_image = !template;
    }
    if (text_equal(base, "scratch"))
        set_problem(stage, "FROM scratch is not supported: a stage needs /bin/sh");
    stage->variables.escape = reading->globals.escape;
    cJSON_AddItemToArray(reading->json, stage->json);
    return stage;
}

int find_source_stage(struct reading *reading, const char *name, struct error *err)
{
    struct stage *found = stage_named(reading, name);
    int64_t number = -1;
    bool is_number = parse_integer(name, 0, INT32_MAX, &number);
    for (struct stage *stage = reading->stages; is_number && stage < reading->stage; stage++)
        found = !stage->is_hidden && number-- == 0 ? stage : found;
    if (found == reading->stage || (is_number && !found))
        return error_set(err, EINVAL, "%.100s is no earlier stage", name);
    if (!found && !(found = add_stage(reading, name, err)))
        return error_result(err);
    if (found > reading->stage && !found->name) {
        found->name = xstrdup(name);
        found->is_hidden = true;
    }
    return (int)(found - reading->stages);
}

static int read_from(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    const char *rest = arguments->rest, *platform = option_of(arguments, "platform");
    char escape = reading->globals.escape;
    scoped_free char *given = next_word(&rest, escape), *as = next_word(&rest, escape),
                     *name = next_word(&rest, escape);
    if (*rest || (as && (!name || strcasecmp(as, "AS") != 0)))
        return error_set(err, EINVAL, "it takes an image, and optionally AS and a name");
    scoped_free char *base = expand(&reading->globals, given, EXPAND_AT_ONCE, err);
    if (!base)
        return error_result(err);
    if (!*base)
        return error_set(err, EINVAL, "%.100s is empty: give it with --build-arg", given);
    const struct stage *namesake = name ? stage_named(reading, name) : NULL;
    if (namesake)
        return error_set(err, EINVAL,
                         namesake->is_hidden ? "stage %.100s must come before its use"
                                             : "there is a stage %.100s already",
                         name);
    if (!(reading->stage = add_stage(reading, base, err)))
        return error_result(err);
    reading->stage->name = take_pointer(&name);
    reading->stage->is_hidden = false;
    if (platform && *platform && !text_after(platform, PLATFORM) && !text_equal(platform, "linux/x86_64") &&
        !text_equal(platform, "amd64"))
        set_problem(reading->stage, "FROM --platform can only be " PLATFORM);
    return 0;
}

/* As in the SDKs, an image's steps start as root. An image with no steps needs no shell.
 */
static void begin_steps(struct reading *reading)
{
    if (!reading->stage->is_from_image || reading->stage->steps->child)
        return;
    add_step(reading, "USER", (const char *[]){"root"}, 1);
    add_step(reading, "WORKDIR", (const char *[]){"/", ""}, 2);
}

static int read_arg(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    struct variables *variables = reading->stage ? &reading->stage->variables : &reading->globals;
    for (const char *rest = arguments->rest; *rest;) {
        scoped_free char *word = next_word(&rest, variables->escape), *usual = NULL;
        char *given = word;
        const char *name = strsep(&given, "="), *value = pairs_get(reading->build_args, name);
        if (!value && given && !(value = usual = expand(variables, given, EXPAND_WORD, err)))
            return error_result(err);
        if (variables_set_arg(variables, name, value ? value : pairs_get(&reading->globals.args, name), err) <
            0)
            return error_result(err);
    }
    return 0;
}

static int add_assignment(struct reading *reading, const char *name, const char *value,
                          struct pairs *assigned, struct error *err)
{
    const struct variables *variables = &reading->stage->variables;
    scoped_free char *plain_name = expand(variables, name, EXPAND_AT_ONCE, err);
    scoped_free char *expanded = plain_name ? expand(variables, value, EXPAND_WORD, err) : NULL;
    if (!expanded)
        return error_result(err);
    if (assigned->count == BUILD_MAX_STEPS)
        return error_set(err, E2BIG, "it sets at most %d variables", BUILD_MAX_STEPS);
    pairs_set(assigned, plain_name, expanded);
    return 0;
}

/* Every value is expanded before any is set. */
static int read_env(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    struct variables *variables = &reading->stage->variables;
    scoped_pairs struct pairs assigned = {0};
    for (const char *rest = arguments->rest; *rest;) {
        scoped_free char *word = next_word(&rest, variables->escape);
        char *value = word;
        const char *name = strsep(&value, "=");
        if (!value && (assigned.count || !*rest))
            return error_set(err, EINVAL, "'%.100s' is not NAME=VALUE", name);
        if (add_assignment(reading, name, value ? value : rest, &assigned, err) < 0)
            return error_result(err);
        rest = value ? rest : "";
    }
    cJSON *args = cJSON_GetObjectItem(add_step(reading, "ENV", (const char *[]){""}, 0), "args");
    for (const struct pair *pair = assigned.items; pair < assigned.items + assigned.count; pair++) {
        scoped_free char *value = for_builder(pair->value);
        cJSON_AddItemToArray(args, cJSON_CreateString(pair->key));
        cJSON_AddItemToArray(args, cJSON_CreateString(value));
        if (variables_set_env(variables, pair->key, pair->value, err) < 0)
            return error_result(err);
    }
    return 0;
}

static int read_one_word(struct reading *reading, const char *type, const char *rest, struct error *err)
{
    scoped_free char *expanded = expand(&reading->stage->variables, rest, EXPAND_WORD, err);
    if (!expanded)
        return error_result(err);
    scoped_free char *word = for_builder(expanded);
    add_step(reading, type, (const char *[]){word}, 1);
    return *word ? 0 : error_set(err, EINVAL, "%.100s is empty", rest);
}

static int read_user(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    reading->stage->sets_user = true;
    return read_one_word(reading, "USER", arguments->rest, err);
}

static int read_workdir(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    reading->stage->sets_workdir = true;
    return read_one_word(reading, "WORKDIR", arguments->rest, err);
}

static const struct kind {
    const char *name;
    instruction_reader *read; /* NULL if it means nothing for a sandbox */
    bool makes_steps;
    const char *options; /* with a space before and after each */
} kinds[] = {
    {"FROM", read_from, false, " platform "},
    {"ARG", read_arg, false, ""},
    {"RUN", read_run, true, " mount network "},
    {"COPY", read_copy, true, " from chown chmod link "},
    {"ADD", read_add, true, " chown chmod link checksum keep-git-dir unpack "},
    {"ENV", read_env, true, ""},
    {"WORKDIR", read_workdir, true, ""},
    {"USER", read_user, true, ""},
    {"VOLUME", read_volume, true, ""},
    {"SHELL", read_shell, false, ""},
    {"CMD", read_cmd, false, ""},
    {"ENTRYPOINT", read_entrypoint, false, ""},
    /* Its options say how often to check, which is the server's to decide. */
    {"HEALTHCHECK", read_healthcheck, false, " interval timeout start-period start-interval retries "},
    {.name = "EXPOSE"},
    {.name = "LABEL"},
    {.name = "MAINTAINER"},
    {.name = "ONBUILD"},
    {.name = "STOPSIGNAL"},
};

static int read_options(struct reading *reading, const struct kind *kind, struct arguments *arguments,
                        struct error *err)
{
    const struct variables *variables =
        kind->read == read_from || !reading->stage ? &reading->globals : &reading->stage->variables;
    for (int count = 0; text_after(arguments->rest, "--"); count++) {
        scoped_free char *word = next_word(&arguments->rest, variables->escape);
        char *given = word + strlen("--");
        const char *name = strsep(&given, "=");
        scoped_free char *spaced = xasprintf(" %s ", name);
        if (!strstr(kind->options, spaced))
            return error_set(err, EINVAL, "--%.40s is not supported", name);
        if (count == MAX_OPTIONS)
            return error_set(err, E2BIG, "it has at most %d options", MAX_OPTIONS);
        bool is_for_builder = text_equal(name, "chown");
        scoped_free char *value =
            expand(variables, given ? given : "true", is_for_builder ? EXPAND_WORD : EXPAND_AT_ONCE, err);
        if (!value)
            return error_result(err);
        cJSON_AddStringToObject(arguments->options, name, value);
    }
    return *arguments->rest ? 0 : error_set(err, EINVAL, "it needs an argument");
}

static int read_instruction(struct reading *reading, const struct instruction *instruction, struct error *err)
{
    const struct kind *kind = NULL;
    for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++)
        kind = strcasecmp(instruction->name, kinds[i].name) == 0 ? &kinds[i] : kind;
    if (!kind)
        return error_set(err, EINVAL, "'%.40s' is no instruction%s", instruction->name,
                         strstr(instruction->name, "\u00a0") ? ": it holds a no-break space" : "");
    if (!reading->stage && kind->read != read_from && kind->read != read_arg)
        return error_set(err, EINVAL, "FROM must come first");
    if (!kind->read) {
        log_info("%s has no effect on a template", kind->name);
        return 0;
    }
    if (kind->makes_steps)
        begin_steps(reading);
    scoped_json cJSON *options = cJSON_CreateObject();
    struct arguments arguments = {options, instruction->rest, instruction};
    if (read_options(reading, kind, &arguments, err) < 0 || kind->read(reading, &arguments, err) < 0)
        return error_wrap(err, "%s", kind->name);
    if (reading->stage && cJSON_GetArraySize(reading->stage->steps) > BUILD_MAX_STEPS)
        return error_set(err, E2BIG, "a stage has at most %d steps", BUILD_MAX_STEPS);
    return 0;
}

static void define_platform(struct reading *reading)
{
    static const char *const values[][2] = {
        {"PLATFORM", PLATFORM}, {"OS", "linux"}, {"ARCH", "amd64"}, {"VARIANT", ""}};
    for (size_t i = 0; i < 2 * ARRAY_LENGTH(values); i++) {
        scoped_free char *name = xasprintf("%s%s", i % 2 ? "BUILD" : "TARGET", values[i / 2][0]);
        pairs_set(&reading->globals.args, name, values[i / 2][1]);
    }
}

static void reading_free(struct reading **slot)
{
    scoped_free struct reading *reading = *slot;
    variables_free(&reading->globals);
    for (struct stage *stage = reading->stages; stage < reading->stages + reading->stage_count; stage++) {
        variables_free(&stage->variables);
        free(stage->name);
        free(stage->shell);
        free(stage->entrypoint);
        free(stage->command);
    }
}

static int read_all(struct reading *reading, char *text, struct error *err)
{
    struct lexer lexer;
    int r = lexer_open(&lexer, text, err);
    reading->globals.escape = lexer.escape;
    for (bool more = r == 0; more;) {
        scoped(instruction_free) struct instruction instruction = {0};
        more = (r = lexer_next(&lexer, &instruction, err)) > 0;
        if (r < 0 || (more && read_instruction(reading, &instruction, err) < 0))
            return error_wrap(err, "line %d", instruction.line);
    }
    return r < 0 || reading->stage ? r : error_set(err, EINVAL, "there is no FROM");
}

int dockerfile_read(char *text, const struct pairs *build_args, const char *target, cJSON *stages,
                    int *ret_target, struct error *err)
{
    scoped(reading_free) struct reading *reading = xcalloc(1, sizeof *reading);
    reading->build_args = build_args;
    reading->json = stages;
    reading->globals.is_global = true;
    define_platform(reading);
    for (size_t i = 0; i < build_args->count; i++)
        if (strpbrk(build_args->items[i].value, "\1\2"))
            return error_set(err, EINVAL, "the value of %.100s holds a control character",
                             build_args->items[i].key);
    if (read_all(reading, text, err) < 0)
        return error_result(err);
    if (target && !(reading->stage = stage_named(reading, target)))
        return error_set(err, EINVAL, "there is no stage %.100s", target);

    const struct stage *stage = reading->stage;
    begin_steps(reading);
    commands_finish(reading);
    if (stage->is_from_image && !stage->sets_user)
        add_step(reading, "USER", (const char *[]){"user"}, 1);
    if (stage->is_from_image && !stage->sets_workdir)
        add_step(reading, "WORKDIR", (const char *[]){"~", "/"}, 2);
    *ret_target = (int)(stage - reading->stages);
    return 0;
}
