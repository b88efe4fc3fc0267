/* COPY and ADD: a step for each source. */
#include "cli/dockerfile/reading.h"
#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/template.h"
#include "coppice/text.h"

#include <string.h>

/* As they stand, from either form. NULL after a failure. */
static cJSON *split_list(const struct reading *reading, const char *rest, struct error *err)
{
    cJSON *words = parse_list(rest);
    if (!words) {
        words = cJSON_CreateArray();
        for (char *word; (word = next_word(&rest, reading->globals.escape)); free(word))
            cJSON_AddItemToArray(words, cJSON_CreateString(word));
    }
    if (cJSON_GetArraySize(words) <= BUILD_MAX_STEPS)
        return words;
    error_describe(err, E2BIG, "it names at most %d paths", BUILD_MAX_STEPS);
    cJSON_Delete(words);
    return NULL;
}

cJSON *expand_list(const struct reading *reading, const char *rest, struct error *err)
{
    scoped_json cJSON *words = split_list(reading, rest, err);
    for (cJSON *word = words ? words->child : NULL; word; word = word->next) {
        scoped_free char *expanded = expand(&reading->stage->variables, word->valuestring, EXPAND_WORD, err);
        if (!expanded)
            return NULL;
        cJSON_SetValuestring(word, expanded);
    }
    return take_pointer(&words);
}

cJSON *add_copy(struct reading *reading, const char *from, const char *source, const char *destination,
                const char *owner, const char *mode, struct error *err)
{
    int stage = from ? find_source_stage(reading, from, err) : 0;
    if (stage < 0)
        return NULL;
    const char *args[] = {*source ? source : ".", destination, owner, mode,
                          from ? COPY_FORM_OWNED : COPY_FORM_ARRANGED};
    cJSON *step = add_step(reading, "COPY", args, ARRAY_LENGTH(args));
    if (from)
        cJSON_AddNumberToObject(step, "stage", stage);
    return step;
}

struct copying {
    const struct arguments *arguments;
    const char *destination, *owner, *mode;
    size_t heredocs_used;
    bool is_add;
};

static int copy_heredoc(struct reading *reading, struct copying *copying, struct error *err)
{
    const struct heredoc *heredoc = &copying->arguments->instruction->heredocs[copying->heredocs_used++];
    scoped_free char *expanded =
        heredoc->expands ? expand(&reading->stage->variables, heredoc->body.data, EXPAND_HEREDOC, err)
                         : xstrdup(heredoc->body.data);
    if (!expanded)
        return error_result(err);
    scoped_free char *contents = for_builder(expanded);
    const char *args[] = {heredoc->name, copying->destination, copying->owner,
                          copying->mode, COPY_FORM_TEXT,       contents};
    add_step(reading, "COPY", args, ARRAY_LENGTH(args));
    return 0;
}

static void describe_add(cJSON *step, const char *source, const struct arguments *arguments)
{
    scoped_free char *address = xstrndup(source, strcspn(source, "#?"));
    const char *extension = strrchr(address, '.'), *unpack = option_of(arguments, "unpack");
    bool is_web = text_after(source, "http://") || text_after(source, "https://");
    bool is_git = text_after(source, "git@") || text_after(source, "git://") ||
                  (is_web && text_equal(extension, ".git"));
    cJSON_AddBoolToObject(step, "unpacks", unpack ? text_equal(unpack, "true") : !is_web);
    if (!is_web && !is_git)
        return;
    cJSON_AddStringToObject(step, "url", source);
    cJSON_AddBoolToObject(step, "isGit", is_git);
    cJSON_AddBoolToObject(step, "keepsGit", text_equal(option_of(arguments, "keep-git-dir"), "true"));
    if (option_of(arguments, "checksum"))
        cJSON_AddStringToObject(step, "checksum", option_of(arguments, "checksum"));
    /* The address may hold a password, and this one goes into the log. */
    cJSON_SetValuestring(cJSON_GetObjectItem(step, "args")->child, "URL");
}

static int copy_source(struct reading *reading, struct copying *copying, const char *word, struct error *err)
{
    const struct arguments *arguments = copying->arguments;
    if (text_after(word, "<<") && copying->heredocs_used < arguments->instruction->heredoc_count)
        return copy_heredoc(reading, copying, err);
    scoped_free char *source = expand(&reading->stage->variables, word, EXPAND_AT_ONCE, err);
    cJSON *step = source ? add_copy(reading, option_of(arguments, "from"), source, copying->destination,
                                    copying->owner, copying->mode, err)
                         : NULL;
    if (!step)
        return error_result(err);
    if (copying->is_add)
        describe_add(step, source, arguments);
    if (option_of(arguments, "checksum") && !cJSON_HasObjectItem(step, "url"))
        return error_set(err, EINVAL, "--checksum is for a URL");
    return 0;
}

/* --link only lets Docker reuse a layer. */
static int read_either(struct reading *reading, const struct arguments *arguments, bool is_add,
                       struct error *err)
{
    scoped_json cJSON *words = split_list(reading, arguments->rest, err);
    int count = cJSON_GetArraySize(words);
    if (count < 2)
        return words ? error_set(err, EINVAL, "it needs a source and a destination") : error_result(err);
    const cJSON *last = cJSON_GetArrayItem(words, count - 1);
    scoped_free char *expanded = expand(&reading->stage->variables, last->valuestring, EXPAND_WORD, err);
    if (!expanded)
        return error_result(err);
    const char *owner = option_of(arguments, "chown"), *mode = option_of(arguments, "chmod");
    if (mode && copy_check_mode(mode, err) < 0)
        return error_wrap(err, "--chmod");
    scoped_free char *path = xasprintf("%s%s", expanded, count > 2 ? "/" : "");
    scoped_free char *destination = for_builder(path), *whose = for_builder(owner ? owner : "");
    struct copying copying = {arguments, destination, whose, mode ? mode : "", .is_add = is_add};
    for (const cJSON *word = words->child; word != last; word = word->next)
        if (copy_source(reading, &copying, word->valuestring, err) < 0)
            return error_result(err);
    return 0;
}

int read_copy(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    return read_either(reading, arguments, false, err);
}

int read_add(struct reading *reading, const struct arguments *arguments, struct error *err)
{
    return read_either(reading, arguments, true, err);
}
