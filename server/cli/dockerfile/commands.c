/* The instructions that hold a command. Each becomes one for bash. */
#include "cli/dockerfile/reading.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>
#include <strings.h>

#define SCRIPT_PATH "/tmp/coppice-heredoc"
/* Where the contents of mounts lie between steps. */
#define MOUNTS_FOLDER "/.coppice-mounts"
#define MAX_MOUNTS 16

/* A builder cannot mount, so a mount's contents change places with the target for one step. */
#define SWAP_IN \
    "mkdir -p \"$OWN.\" \"${TARGET%/*}/\"; [ -e \"$OWN\" ] || mkdir -m 1777 \"$OWN\"; " \
    "{ [ ! -e \"$TARGET\" ] || mv \"$TARGET\" \"$OWN./hidden\"; } && mv \"$OWN\" \"$TARGET\""
#define SWAP_OUT \
    "mv \"$TARGET\" \"$OWN\" && { [ ! -e \"$OWN./hidden\" ] || mv \"$OWN./hidden\" \"$TARGET\"; }"

struct mounts {
    struct pair list[MAX_MOUNTS]; /* where each one's contents lie, and its target */
    size_t count;
};

static void mounts_free(struct mounts *mounts)
{
    for (size_t i = 0; i < mounts->count; i++) {
        free(mounts->list[i].key);
        free(mounts->list[i].value);
    }
}

static void append_quoted(struct buffer *out, const char *word)
{
    buffer_append_text(out, out->length ? " '" : "'");
    for (const char *c = word; *c; c++)
        buffer_append(out, *c == '\'' ? "'\\''" : c, *c == '\'' ? 4 : 1);
    buffer_append_text(out, "'");
}

static char *quote_list(const cJSON *list)
{
    struct buffer words = {0};
    for (const cJSON *word = list->child; word; word = word->next)
        append_quoted(&words, word->valuestring);
    return words.data;
}

/* `shell` may be NULL. */
static char *in_shell(const char *shell, const char *script)
{
    struct buffer command = {0};
    buffer_append_text(&command, shell ? shell : script);
    if (shell)
        append_quoted(&command, script);
    return command.data;
}

/* NULL for an empty list. */
static char *read_command(const struct stage *stage, const char *rest, bool *ret_is_list)
{
    scoped_json cJSON *list = parse_list(rest);
    *ret_is_list = list || stage->shell;
    return list ? quote_list(list) : in_shell(stage->shell, rest);
}

static char *command_with_heredocs(const struct stage *stage, const struct arguments *arguments)
{
    const struct instruction *instruction = arguments->instruction;
    const char *rest = arguments->rest, *body = instruction->heredocs->body.data;
    scoped_buffer struct buffer script = {0};
    const char *after_name = rest + strspn(rest, "<-" BLANKS);
    bool is_script = text_after(rest, "<<") && !after_name[strcspn(after_name, BLANKS "<>|;&")];
    if (is_script && text_after(body, "#!")) {
        buffer_append_text(&script, "printf %s");
        append_quoted(&script, body);
        return xasprintf("%s >" SCRIPT_PATH " && chmod +x " SCRIPT_PATH " && " SCRIPT_PATH
                         " && rm -f " SCRIPT_PATH,
                         script.data);
    }
    buffer_printf(&script, "%s\n", rest);
    for (size_t i = 0; i < instruction->heredoc_count; i++)
        buffer_append_text(&script, instruction->heredocs[i].raw.data);
    return in_shell(stage->shell, is_script ? body : script.data);
}

static void add_variable(cJSON *step, const char *name, const char *expanded)
{
    scoped_free char *assignment = xasprintf("%s=%s", name, expanded), *argument = for_builder(assignment);
    cJSON_AddItemToArray(cJSON_GetObjectItem(step, "args"), cJSON_CreateString(argument));
}

static cJSON *add_root_step(struct reading *reading, const char *script)
{
    return add_step(reading, "RUN", (const char *[]){script, "root"}, 2);
}

/* The target may be the working folder, so it is made absolute before anything moves. */
static void add_swap(struct reading *reading, const char *comment, const char *script,
                     const struct pair *mount)
{
    scoped_free char *text =
        xasprintf(": %s; PATH=/usr/bin:/bin; case $TARGET in /*) ;; *) TARGET=$PWD/$TARGET ;; esac; "
                  "while case $TARGET in */ | */.) ;; *) false ;; esac; do TARGET=${TARGET%%/*}; done; %s",
                  comment, script);
    cJSON *step = add_root_step(reading, text);
    add_variable(step, "OWN", mount->key);
    add_variable(step, "TARGET", mount->value);
}

static const char *either(const struct pairs *settings, const char *name, const char *other_name)
{
    const char *value = pairs_get(settings, name);
    return value ? value : pairs_get(settings, other_name);
}

static int read_mount(struct reading *reading, char *text, struct mounts *mounts, struct error *err)
{
    scoped_pairs struct pairs settings = {0};
    for (char *setting; settings.count < MAX_MOUNTS && (setting = strsep(&text, ","));) {
        const char *name = strsep(&setting, "=");
        pairs_set(&settings, name, setting ? setting : "true");
    }
    const char *type = pairs_get(&settings, "type"), *source = either(&settings, "source", "src");
    const char *target = either(&settings, "target", "dst"), *from = pairs_get(&settings, "from");
    target = target ? target : pairs_get(&settings, "destination");
    /* As under Docker, one that is not given is not mounted. */
    if (text_equal(type, "secret") || text_equal(type, "ssh"))
        return text_equal(pairs_get(&settings, "required"), "true")
                   ? error_set(err, EINVAL, "a required %s mount cannot be given", type)
                   : 0;
    bool is_bind = !type || text_equal(type, "bind"), is_cache = text_equal(type, "cache");
    if (!is_bind && !is_cache && !text_equal(type, "tmpfs"))
        return error_set(err, EINVAL, "a mount's type is bind, cache, tmpfs, secret or ssh");
    if (!target || !*target || text_equal(target, "/"))
        return error_set(err, EINVAL, "a mount needs a target below /");
    if (mounts->count == MAX_MOUNTS)
        return error_set(err, E2BIG, "it has at most %d mounts", MAX_MOUNTS);

    const char *id = pairs_get(&settings, "id") ? pairs_get(&settings, "id") : target;
    scoped_buffer struct buffer own = {0};
    buffer_append_text(&own, MOUNTS_FOLDER "/");
    if (is_cache && !from)
        hex_encode(&own, id, strlen(id));
    else
        buffer_printf(&own, "step-%d",
                      cJSON_GetArraySize(reading->stage->steps) * MAX_MOUNTS + (int)mounts->count);
    mounts->list[mounts->count++] = (struct pair){xstrdup(own.data), xstrdup(target)};
    reading->stage->has_mounts = true;
    if (!is_bind && !from)
        return 0;
    return add_copy(reading, from, source ? source : ".", own.data, "", "", err) ? 0 : error_result(err);
}

/* These hold in every RUN, with no ARG. */
static bool is_proxy(const char *name)
{
    static const char *const names[] = {"HTTP_PROXY", "HTTPS_PROXY", "FTP_PROXY", "NO_PROXY", "ALL_PROXY"};
    for (size_t i = 0; i < ARRAY_LENGTH(names); i++)
        if (strcasecmp(name, names[i]) == 0)
            return true;
    return false;
}

static void add_build_args(const struct reading *reading, cJSON *step)
{
    const struct variables *variables = &reading->stage->variables;
    scoped_pairs struct pairs args = {0};
    for (size_t i = 0; i < reading->build_args->count; i++)
        if (is_proxy(reading->build_args->items[i].key))
            pairs_set(&args, reading->build_args->items[i].key, reading->build_args->items[i].value);
    pairs_merge(&args, &variables->args);
    for (size_t i = 0; i < args.count; i++)
        if (!pairs_get(&variables->env, args.items[i].key))
            add_variable(step, args.items[i].key, args.items[i].value);
}

int read_run(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    const char *network = option_of(arguments, "network");
    if (network && !text_equal(network, "default") && !text_equal(network, "host"))
        return error_set(err, EINVAL, "--network=%.40s is not supported", network);
    scoped(mounts_free) struct mounts mounts = {0};
    for (cJSON *option = arguments->options->child; option; option = option->next)
        if (text_equal(option->string, "mount") && read_mount(reading, option->valuestring, &mounts, err) < 0)
            return error_result(err);

    scoped_free char *command = arguments->instruction->heredoc_count
                                    ? command_with_heredocs(reading->stage, arguments)
                                    : read_command(reading->stage, arguments->rest, &(bool){false});
    for (size_t i = 0; i < mounts.count; i++)
        add_swap(reading, "mount", SWAP_IN, &mounts.list[i]);
    add_build_args(reading,
                   add_step(reading, "RUN", (const char *[]){command && *command ? command : ":", ""}, 2));
    for (size_t i = mounts.count; i--;)
        add_swap(reading, "unmount", SWAP_OUT, &mounts.list[i]);
    return 0;
}

/* A sandbox's files are all kept, so a volume is only a folder. */
int read_volume(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    scoped_json cJSON *paths = expand_list(reading, arguments->rest, err);
    if (!paths)
        return error_result(err);
    for (const cJSON *path = paths->child; path; path = path->next)
        add_variable(add_root_step(reading, "mkdir -p -- \"$VOLUME\""), "VOLUME", path->valuestring);
    return 0;
}

int read_shell(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    scoped_json cJSON *list = parse_list(arguments->rest);
    if (!list || !list->child)
        return error_set(err, EINVAL, "it takes a JSON array, as in [\"/bin/sh\", \"-c\"]");
    free(reading->stage->shell);
    reading->stage->shell = quote_list(list);
    return 0;
}

int read_cmd(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    (void)err;
    struct stage *stage = reading->stage;
    free(stage->command);
    stage->command = read_command(stage, arguments->rest, &stage->command_is_list);
    stage->has_own_command = true;
    return 0;
}

int read_entrypoint(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    (void)err;
    struct stage *stage = reading->stage;
    free(stage->entrypoint);
    stage->entrypoint = read_command(stage, arguments->rest, &stage->entrypoint_is_list);
    if (!stage->has_own_command)
        free(take_pointer(&stage->command));
    return 0;
}

int read_healthcheck(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    const char *rest = arguments->rest;
    scoped_free char *kind = next_word(&rest, '\0');
    cJSON_DeleteItemFromObject(reading->stage->json, "readyCmd");
    if (strcasecmp(kind, "NONE") == 0 && !*rest)
        return 0;
    scoped_free char *command = read_command(reading->stage, rest, &(bool){false});
    if (strcasecmp(kind, "CMD") != 0 || !command || !*rest)
        return error_set(err, EINVAL, "it needs CMD and a command, or NONE");
    cJSON_AddStringToObject(reading->stage->json, "readyCmd", command);
    return 0;
}

void commands_finish(struct reading *reading)
{
    const struct stage *stage = reading->stage;
    if (stage->has_mounts)
        add_root_step(reading, "rm -rf " MOUNTS_FOLDER);
    scoped_free char *both = NULL;
    if (stage->entrypoint && stage->entrypoint_is_list && stage->command) {
        scoped_free char *words = in_shell(stage->command_is_list ? NULL : "/bin/sh -c", stage->command);
        both = xasprintf("%s %s", stage->entrypoint, words);
    }
    const char *start = both ? both : stage->entrypoint ? stage->entrypoint : stage->command;
    if (start)
        cJSON_AddStringToObject(stage->json, "startCmd", start);
}
