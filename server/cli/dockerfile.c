/* Reads a Dockerfile of one stage. The server expands variables, so they pass through here as they are. */
#include "cli/dockerfile.h"

#include "cli/client.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>
#include <strings.h>

#define BLANKS " \t"

struct reading {
    cJSON *recipe;
    cJSON *steps; /* NULL until FROM */
    bool is_from_image, sets_user, sets_workdir;
    struct buffer entrypoint, command; /* for a shell */
    bool entrypoint_is_list;
};

typedef int instruction_reader(struct reading *reading, const char *rest, struct error *err);

static const char *word_at(const cJSON *words, int index)
{
    return cJSON_GetStringValue(cJSON_GetArrayItem(words, index));
}

/* The JSON form of an instruction, or NULL. */
static cJSON *parse_list(const char *text)
{
    cJSON *list = *text == '[' ? cJSON_ParseWithOpts(text, NULL, true) : NULL;
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next) {
        if (!cJSON_IsString(item)) {
            cJSON_Delete(list);
            return NULL;
        }
    }
    return list;
}

/* Removes quotes and backslashes, except that a dollar sign which they protected keeps a backslash. */
static int split_words(const char *text, cJSON *words, struct error *err)
{
    while (*(text += strspn(text, BLANKS))) {
        scoped_buffer struct buffer word = {0};
        char quote = '\0';
        for (; *text && (quote || !strchr(BLANKS, *text)); text++) {
            bool escaped = *text == '\\' && text[1] && quote != '\'' && (!quote || strchr("\"\\$", text[1]));
            text += escaped;
            if (!escaped && (quote ? *text == quote : *text == '"' || *text == '\''))
                quote = (char)(quote ? '\0' : *text);
            else
                buffer_printf(&word, "%s%c", *text == '$' && (escaped || quote == '\'') ? "\\" : "", *text);
        }
        if (quote)
            return error_set(err, EINVAL, "a quote is not closed");
        cJSON_AddItemToArray(words, cJSON_CreateString(word.length ? word.data : ""));
    }
    return 0;
}

/* Returns whether it was a list. */
static bool read_command(const char *rest, struct buffer *out)
{
    buffer_clear(out);
    scoped_json cJSON *list = parse_list(rest);
    if (!list)
        buffer_append_text(out, rest);
    for (const cJSON *word = list ? list->child : NULL; word; word = word->next) {
        buffer_append_text(out, out->length ? " '" : "'");
        for (const char *c = word->valuestring; *c; c++)
            buffer_append(out, *c == '\'' ? "'\\''" : c, *c == '\'' ? 4 : 1);
        buffer_append_text(out, "'");
    }
    return list != NULL;
}

static void add_step(struct reading *reading, const char *type, const char *const *args, int count)
{
    cJSON *step = cJSON_CreateObject();
    cJSON_AddStringToObject(step, "type", type);
    cJSON_AddItemToObject(step, "args", cJSON_CreateStringArray(args, count));
    cJSON_AddItemToArray(reading->steps, step);
}

/* As the SDKs do with a Dockerfile, an image's steps start as root in /. */
static int read_from(struct reading *reading, const char *rest, struct error *err)
{
    if (reading->steps)
        return error_set(err, EINVAL, "a second stage is not supported");
    scoped_free char *name = xstrndup(rest, strcspn(rest, BLANKS));
    const char *template = text_after(name, "template:");
    json_add_text(reading->recipe, template ? "fromTemplate" : "fromImage", template ? template : name);
    reading->steps = cJSON_AddArrayToObject(reading->recipe, "steps");
    reading->is_from_image = !template;
    if (reading->is_from_image) {
        add_step(reading, "USER", (const char *[]){"root"}, 1);
        add_step(reading, "WORKDIR", (const char *[]){"/"}, 1);
    }
    return 0;
}

static int read_run(struct reading *reading, const char *rest, struct error *err)
{
    (void)err;
    scoped_buffer struct buffer command = {0};
    read_command(rest, &command);
    add_step(reading, "RUN", (const char *[]){command.length ? command.data : ""}, 1);
    return 0;
}

static int read_copy(struct reading *reading, const char *rest, struct error *err)
{
    scoped_free char *owner = NULL, *mode = NULL;
    for (size_t length; text_after(rest, "--"); rest += length + strspn(rest + length, BLANKS)) {
        length = strcspn(rest, BLANKS);
        char **option = text_after(rest, "--chown=") ? &owner : NULL;
        option = text_after(rest, "--chmod=") ? &mode : option;
        if (!option)
            return error_set(err, EINVAL, "%.*s is not supported", (int)length, rest);
        free(*option);
        *option = xstrndup(rest + strlen("--chown="), length - strlen("--chown="));
    }
    scoped_json cJSON *words = parse_list(rest);
    if (!words && split_words(rest, words = cJSON_CreateArray(), err) < 0)
        return error_result(err);
    int last = cJSON_GetArraySize(words) - 1;
    if (last < 1)
        return error_set(err, EINVAL, "it needs a source and a destination");
    scoped_free char *destination = xasprintf("%s%s", word_at(words, last), last > 1 ? "/" : "");
    for (int i = 0; i < last; i++)
        add_step(reading, "COPY",
                 (const char *[]){word_at(words, i), destination, owner ? owner : "", mode ? mode : ""}, 4);
    return 0;
}

static int read_env(struct reading *reading, const char *rest, struct error *err)
{
    scoped_json cJSON *words = cJSON_CreateArray();
    if (split_words(rest, words, err) < 0)
        return error_result(err);
    int count = cJSON_GetArraySize(words);
    if (!strchr(word_at(words, 0), '=')) {
        scoped_buffer struct buffer value = {0};
        for (int i = 1; i < count; i++)
            buffer_printf(&value, "%s%s", i > 1 ? " " : "", word_at(words, i));
        add_step(reading, "ENV", (const char *[]){word_at(words, 0), value.length ? value.data : ""}, 2);
        return 0;
    }
    scoped_free const char **args = xcalloc(2 * (size_t)count, sizeof *args);
    int used = 0;
    for (const cJSON *word = words->child; word; word = word->next) {
        char *equals = strchr(word->valuestring, '=');
        if (!equals)
            return error_set(err, EINVAL, "'%.100s' is not NAME=VALUE", word->valuestring);
        *equals = '\0';
        args[used++] = word->valuestring;
        args[used++] = equals + 1;
    }
    add_step(reading, "ENV", args, used);
    return 0;
}

static int read_one_word(struct reading *reading, const char *type, const char *rest, struct error *err)
{
    scoped_json cJSON *words = cJSON_CreateArray();
    if (split_words(rest, words, err) < 0)
        return error_result(err);
    add_step(reading, type, (const char *[]){word_at(words, 1) ? rest : word_at(words, 0)}, 1);
    return 0;
}

static int read_user(struct reading *reading, const char *rest, struct error *err)
{
    reading->sets_user = true;
    return read_one_word(reading, "USER", rest, err);
}

static int read_workdir(struct reading *reading, const char *rest, struct error *err)
{
    reading->sets_workdir = true;
    return read_one_word(reading, "WORKDIR", rest, err);
}

static int read_cmd(struct reading *reading, const char *rest, struct error *err)
{
    (void)err;
    read_command(rest, &reading->command);
    return 0;
}

static int read_entrypoint(struct reading *reading, const char *rest, struct error *err)
{
    (void)err;
    reading->entrypoint_is_list = read_command(rest, &reading->entrypoint);
    return 0;
}

/* Its options say how often to check, which is the server's to decide. */
static int read_healthcheck(struct reading *reading, const char *rest, struct error *err)
{
    while (text_after(rest, "--")) {
        rest += strcspn(rest, BLANKS);
        rest += strspn(rest, BLANKS);
    }
    cJSON_DeleteItemFromObject(reading->recipe, "readyCmd");
    if (strcasecmp(rest, "NONE") == 0)
        return 0;
    if (strncasecmp(rest, "CMD ", 4) != 0)
        return error_set(err, EINVAL, "it needs CMD or NONE");
    scoped_buffer struct buffer command = {0};
    read_command(rest + 4 + strspn(rest + 4, BLANKS), &command);
    json_add_text(reading->recipe, "readyCmd", command.data);
    return 0;
}

static const struct instruction {
    const char *name;
    instruction_reader *read; /* NULL if it means nothing for a sandbox */
    bool takes_options;
} instructions[] = {
    {"FROM", read_from, false},
    {"RUN", read_run, false},
    {"COPY", read_copy, true},
    {"ENV", read_env, false},
    {"ARG", read_env, false},
    {"WORKDIR", read_workdir, false},
    {"USER", read_user, false},
    {"CMD", read_cmd, false},
    {"ENTRYPOINT", read_entrypoint, false},
    {"HEALTHCHECK", read_healthcheck, true},
    {"EXPOSE", NULL, false},
    {"LABEL", NULL, false},
    {"MAINTAINER", NULL, false},
};

static int read_instruction(struct reading *reading, char *line, struct error *err)
{
    const char *name = strsep(&line, BLANKS), *rest = line ? line + strspn(line, BLANKS) : "";
    const struct instruction *found = NULL;
    for (size_t i = 0; i < ARRAY_LENGTH(instructions); i++)
        found = strcasecmp(name, instructions[i].name) == 0 ? &instructions[i] : found;
    if (!found)
        return error_set(err, EINVAL, "%.40s is not supported", name);
    if (!reading->steps && found->read != read_from)
        return error_set(err, EINVAL, "FROM must come first");
    if (!*rest)
        return error_set(err, EINVAL, "%s needs an argument", found->name);
    if (text_after(rest, "<<") || (text_after(rest, "--") && !found->takes_options))
        return error_set(err, EINVAL, "%s %.*s is not supported", found->name, (int)strcspn(rest, BLANKS "="),
                         rest);
    if (found->read)
        return found->read(reading, rest, err) < 0 ? error_wrap(err, "%s", found->name) : 0;
    log_info("%s has no effect on a template", found->name);
    return 0;
}

static int read_lines(struct reading *reading, char *text, struct error *err)
{
    scoped_buffer struct buffer joined = {0};
    int number = 0, first_number = 0;
    for (char *line; (line = strsep(&text, "\n"));) {
        number++;
        size_t length = strlen(line), indent = strspn(line, BLANKS);
        while (length > indent && strchr(BLANKS "\r", line[length - 1]))
            length--;
        bool is_empty = length == indent || line[indent] == '#';
        bool continues = is_empty || line[length - 1] == '\\';
        size_t skipped = joined.length ? 0 : indent;
        first_number = joined.length ? first_number : number;
        if (!is_empty)
            buffer_append(&joined, line + skipped, length - skipped - continues);
        if (!joined.length || (continues && text))
            continue;
        if (read_instruction(reading, joined.data, err) < 0)
            return error_wrap(err, "line %d", first_number);
        buffer_clear(&joined);
    }
    return reading->steps ? 0 : error_set(err, EINVAL, "there is no FROM");
}

int dockerfile_read(char *text, cJSON *recipe, struct error *err)
{
    struct reading reading = {.recipe = recipe};
    const char *after_mark = text_after(text, "\xef\xbb\xbf");
    int r = read_lines(&reading, after_mark ? text + (after_mark - text) : text, err);
    if (r == 0 && reading.is_from_image && !reading.sets_user)
        add_step(&reading, "USER", (const char *[]){"user"}, 1);
    if (r == 0 && reading.is_from_image && !reading.sets_workdir)
        add_step(&reading, "WORKDIR", (const char *[]){"~"}, 1);

    struct buffer *start = &reading.entrypoint;
    if (reading.command.length && (!start->length || reading.entrypoint_is_list))
        buffer_printf(start, "%s%s", start->length ? " " : "", reading.command.data);
    if (start->length)
        json_add_text(recipe, "startCmd", start->data);
    buffer_free(&reading.entrypoint);
    buffer_free(&reading.command);
    return r;
}
