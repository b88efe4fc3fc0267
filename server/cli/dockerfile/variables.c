/* Quotes, escapes and variables, as Docker reads them. In an expanded text, a reference that is left for the
 * builder's shell stands between two control characters, which no Dockerfile may hold. */
#include "cli/dockerfile/reading.h"
#include "coppice/memory.h"
#include "coppice/sandbox.h"
#include "coppice/text.h"

#include <ctype.h>
#include <fnmatch.h>
#include <string.h>

#define OPEN "\1"
#define CLOSE "\2"
#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_"
#define MAX_EXPANDED_BYTES (100 * KIB)
#define MAX_MATCHED_BYTES 512
#define MAX_NESTING 32

struct expander {
    const struct variables *variables;
    enum expansion how;
    const char *at;
    unsigned depth;
    struct error *err;
};

/* ${NAME MODIFIER WORD / REPLACEMENT} */
struct reference {
    char *name;
    char modifier[3];
    struct buffer word, replacement;
};

static void reference_free(struct reference *reference)
{
    free(reference->name);
    buffer_free(&reference->word);
    buffer_free(&reference->replacement);
}

char *for_builder(const char *expanded)
{
    struct buffer out = {0};
    buffer_append_text(&out, "");
    for (const char *c = expanded; *c; c++) {
        if (*c == *OPEN) {
            size_t length = strcspn(++c, CLOSE);
            buffer_append(&out, c, length);
            c += length;
        } else if (*c == '\\' && c[1] == *OPEN) {
            buffer_append_text(&out, "${COPPICE_UNSET-\\}"); /* or it would escape the reference */
        } else {
            buffer_printf(&out, "%s%c", *c == '$' ? "\\" : "", *c);
        }
    }
    return out.data;
}

static int expand_until(struct expander *expander, const char *stops, struct buffer *out);

static int read_braces(struct expander *expander, struct reference *reference)
{
    static const char *const modifiers[] = {":-", ":+", ":?", "##", "%%", "//", "-", "+", "?", "#", "%", "/"};
    for (size_t i = 0; i < ARRAY_LENGTH(modifiers) && !*reference->modifier; i++)
        if (text_after(expander->at, modifiers[i]))
            memcpy(reference->modifier, modifiers[i], strlen(modifiers[i]));
    expander->at += strlen(reference->modifier);
    bool replaces = *reference->modifier == '/';
    if (*reference->modifier && expand_until(expander, replaces ? "/}" : "}", &reference->word) < 0)
        return error_result(expander->err);
    expander->at += replaces && *expander->at == '/';
    if (replaces && expand_until(expander, "}", &reference->replacement) < 0)
        return error_result(expander->err);
    if (!*reference->name || *expander->at != '}')
        return error_set(expander->err, EINVAL, "${%.100s%s is not closed, or has an unknown modifier",
                         reference->name, reference->modifier);
    expander->at++;
    return 0;
}

static bool matches(const char *pattern, const char *text, size_t length)
{
    scoped_free char *part = xstrndup(text, length);
    return fnmatch(pattern, part, 0) == 0;
}

static void append_trimmed(struct buffer *out, const char *value, const struct reference *reference)
{
    size_t length = strlen(value);
    bool is_prefix = *reference->modifier == '#';
    for (size_t i = 0; i <= length; i++) {
        size_t cut = reference->modifier[1] ? length - i : i;
        if (matches(reference->word.data, is_prefix ? value : value + length - cut, cut)) {
            buffer_append(out, is_prefix ? value + cut : value, length - cut);
            return;
        }
    }
    buffer_append_text(out, value);
}

static void append_replaced(struct buffer *out, const char *value, const struct reference *reference)
{
    for (bool is_done = false; *value && out->length <= MAX_EXPANDED_BYTES;) {
        size_t length = is_done ? 0 : strlen(value);
        while (length && !matches(reference->word.data, value, length))
            length--;
        buffer_append(out, length ? reference->replacement.data : value,
                      length ? reference->replacement.length : 1);
        is_done |= length && !reference->modifier[1];
        value += length ? length : 1;
    }
}

/* `value` is NULL if it is unset. */
static int append_modified(struct buffer *out, const char *value, const struct reference *reference,
                           struct error *err)
{
    const char *modifier = reference->modifier;
    bool is_set = value && (*value || *modifier != ':');
    char kind = modifier[*modifier == ':'];
    value = value ? value : "";
    if (kind == '?' && !is_set)
        return error_set(err, EINVAL, "%.100s is not set: %.200s", reference->name, reference->word.data);
    if (!kind || strchr("-+?", kind)) {
        buffer_append_text(out, (kind == '-' && !is_set) || (kind == '+' && is_set) ? reference->word.data
                                                                                    : value);
        return 0;
    }
    if (strlen(value) > MAX_MATCHED_BYTES || reference->word.length > MAX_MATCHED_BYTES)
        return error_set(err, E2BIG, "a pattern, and %.100s that it is matched with, have at most %d bytes",
                         reference->name, MAX_MATCHED_BYTES);
    (kind == '/' ? append_replaced : append_trimmed)(out, value, reference);
    return 0;
}

static int append_value(struct expander *expander, const struct reference *reference, struct buffer *out)
{
    const struct variables *variables = expander->variables;
    const char *name = reference->name, *value = pairs_get(&variables->env, name);
    value = value ? value : pairs_get(&variables->args, name);
    bool at_once = expander->how == EXPAND_AT_ONCE, replaces = *reference->modifier == '/';
    bool is_unset = !value && (variables->is_global || !(isalpha((unsigned char)*name) || *name == '_') ||
                               ((at_once || replaces) && pairs_get(&variables->declared, name)));
    bool is_known = is_unset || (value && !strchr(value, *OPEN));
    bool matches_unknown = strpbrk(reference->modifier, "#%/") && strchr(reference->word.data, *OPEN);
    if ((is_known && !matches_unknown) || (value && !*reference->modifier && !at_once))
        return append_modified(out, value, reference, expander->err);
    if (at_once || replaces || (value && !pairs_get(&variables->env, name)))
        return error_set(
            expander->err, EINVAL,
            "$%.100s depends on the base image, which is not known here: give it a value with ARG or ENV",
            name);
    scoped_free char *word = for_builder(reference->word.data);
    buffer_printf(out, OPEN "${%s%s%s}" CLOSE, name, reference->modifier, word);
    return 0;
}

/* From just after the dollar sign. */
static int expand_reference(struct expander *expander, struct buffer *out)
{
    bool has_braces = *expander->at == '{';
    const char *name = expander->at + has_braces;
    size_t length =
        isdigit((unsigned char)*name) ? strspn(name, "0123456789") : strspn(name, NAME_CHARACTERS);
    length += !length && *name && strchr("@*#?-$!", *name);
    if (!length && !has_braces) {
        buffer_append_text(out, "$");
        return 0;
    }
    scoped(reference_free) struct reference reference = {.name = xstrndup(name, length)};
    buffer_append_text(&reference.word, "");
    expander->at = name + length;
    return has_braces && read_braces(expander, &reference) < 0 ? error_result(expander->err)
                                                               : append_value(expander, &reference, out);
}

static bool is_escaped(const struct expander *expander, char quote)
{
    const char *at = expander->at;
    if (expander->how == EXPAND_HEREDOC)
        return *at == '\\' && at[1] && strchr("$\\`\n", at[1]);
    return *at == expander->variables->escape && at[1] && quote != '\'' &&
           (!quote || at[1] == *at || strchr("\"$", at[1]));
}

static int expand_until(struct expander *expander, const char *stops, struct buffer *out)
{
    if (++expander->depth > MAX_NESTING)
        return error_set(expander->err, E2BIG, "variables nest at most %d deep", MAX_NESTING);
    buffer_append_text(out, "");
    char quote = '\0';
    while (*expander->at && (quote || !strchr(stops, *expander->at))) {
        bool escaped = is_escaped(expander, quote);
        char c = *(expander->at += escaped);
        expander->at++;
        bool is_quote = quote ? c == quote : (c == '"' || c == '\'') && expander->how != EXPAND_HEREDOC;
        if (escaped)
            buffer_append(out, &c, c != '\n');
        else if (is_quote)
            quote = (char)(quote ? '\0' : c);
        else if (c != '$' || quote == '\'')
            buffer_append(out, &c, 1);
        else if (expand_reference(expander, out) < 0)
            return error_result(expander->err);
        if (out->length > MAX_EXPANDED_BYTES)
            return error_set(expander->err, E2BIG, "a text is longer than %zu KiB", MAX_EXPANDED_BYTES / KIB);
    }
    expander->depth--;
    return quote ? error_set(expander->err, EINVAL, "a quote is not closed") : 0;
}

char *expand(const struct variables *variables, const char *text, enum expansion how, struct error *err)
{
    scoped_buffer struct buffer out = {0};
    struct expander expander = {.variables = variables, .how = how, .at = text, .err = err};
    return expand_until(&expander, "", &out) < 0 ? NULL : take_pointer(&out.data);
}

static int set_variable(struct pairs *pairs, const char *name, const char *value, struct error *err)
{
    if (!*name || strchr(name, *OPEN))
        return error_set(err, EINVAL, "a variable needs a name");
    if (pairs->count >= SANDBOX_MAX_PAIRS)
        return error_set(err, E2BIG, "there are at most %d variables", SANDBOX_MAX_PAIRS);
    pairs_set(pairs, name, value);
    return 0;
}

int variables_set_env(struct variables *variables, const char *name, const char *expanded, struct error *err)
{
    /* What it refers to may change, and the builder will have the value itself. */
    scoped_free char *itself = xasprintf(OPEN "${%s}" CLOSE, name);
    return set_variable(&variables->env, name, strchr(expanded, *OPEN) ? itself : expanded, err);
}

int variables_set_arg(struct variables *variables, const char *name, const char *expanded, struct error *err)
{
    int r = set_variable(&variables->declared, name, "", err);
    return r < 0 || !expanded ? r : set_variable(&variables->args, name, expanded, err);
}

void variables_copy(struct variables *to, const struct variables *from)
{
    pairs_merge(&to->env, &from->env);
    pairs_merge(&to->args, &from->args);
    pairs_merge(&to->declared, &from->declared);
}

void variables_free(struct variables *variables)
{
    pairs_free(&variables->env);
    pairs_free(&variables->args);
    pairs_free(&variables->declared);
}
