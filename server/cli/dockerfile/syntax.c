/* Splits a Dockerfile into instructions: directives, comments, continued lines and heredocs. */
#include "cli/dockerfile/reading.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>

#define SHELL_OPERATORS ";|&<>()"

/* NULL at the end. A line ends in LF, CR or both. */
static char *next_line(struct lexer *lexer)
{
    char *line = lexer->rest, *end = line + strcspn(line, "\r\n");
    if (!*line)
        return NULL;
    lexer->rest = end + (text_after(end, "\r\n") ? 2 : *end != '\0');
    lexer->line++;
    *end = '\0';
    return line;
}

int lexer_open(struct lexer *lexer, char *text, struct error *err)
{
    *lexer =
        (struct lexer){.rest = text + (text_after(text, "\ufeff") ? strlen("\ufeff") : 0), .escape = '\\'};
    for (const char *c = text; *c; c++)
        if (iscntrl((unsigned char)*c) && *c < '\a')
            return error_set(err, EINVAL, "it holds the control character %d", *c);

    struct lexer ahead = {.rest = xstrdup(lexer->rest)};
    scoped_free char *copy = ahead.rest;
    char name[8], value[4];
    for (char *line; (line = next_line(&ahead)) && sscanf(line, " # %7[A-Za-z] = %3s", name, value) == 2;) {
        if (strcasecmp(name, "escape") != 0)
            continue;
        if (!text_equal(value, "\\") && !text_equal(value, "`"))
            return error_set(err, EINVAL, "line %d: the escape character must be \\ or `", ahead.line);
        lexer->escape = *value;
    }
    return 0;
}

/* The end of the word or, given SHELL_OPERATORS too, of a shell's. */
static const char *word_end(const char *text, const char *separators, char escape)
{
    for (char quote = '\0'; *text && (quote || !strchr(separators, *text)); text++) {
        if (*text == escape && text[1] && quote != '\'')
            text++;
        else if (quote ? *text == quote : *text == '"' || *text == '\'')
            quote = (char)(quote ? '\0' : *text);
    }
    return text;
}

char *next_word(const char **text, char escape)
{
    const char *start = *text + strspn(*text, BLANKS), *end = word_end(start, BLANKS, escape);
    *text = end + strspn(end, BLANKS);
    return start == end ? NULL : xstrndup(start, (size_t)(end - start));
}

cJSON *parse_list(const char *text)
{
    cJSON *list = *text == '[' ? cJSON_ParseWithOpts(text, NULL, true) : NULL;
    for (const cJSON *item = list ? list->child : NULL; item; item = item->next) {
        if (!cJSON_IsString(item) || strpbrk(item->valuestring, "\1\2")) {
            cJSON_Delete(list);
            return NULL;
        }
    }
    return list;
}

static int read_heredoc(struct lexer *lexer, const char *word, const char *end, bool strips_tabs,
                        struct heredoc *heredoc, struct error *err)
{
    char *name = heredoc->name = xcalloc((size_t)(end - word) + 1, 1);
    for (const char *c = word; c < end; c++)
        if (!strchr("\"'\\", *c))
            *name++ = *c;
    heredoc->expands = name - heredoc->name == end - word;
    buffer_append_text(&heredoc->body, "");
    int near_miss = 0;
    for (char *line; (line = next_line(lexer));) {
        buffer_printf(&heredoc->raw, "%s\n", line);
        line += strips_tabs ? strspn(line, "\t") : 0;
        if (text_equal(line, heredoc->name))
            return 0;
        buffer_printf(&heredoc->body, "%s\n", line);
        const char *rest = text_after(line + strspn(line, BLANKS), heredoc->name);
        if (!near_miss && rest && !rest[strspn(rest, BLANKS)])
            near_miss = lexer->line;
    }
    if (near_miss)
        return error_set(err, EINVAL, "the heredoc does not end: remove the blanks around %.100s in line %d",
                         heredoc->name, near_miss);
    return error_set(err, EINVAL, "no line has only %.100s, to end the heredoc", heredoc->name);
}

/* A shift in arithmetic and a here-string look alike, and are none. */
static int read_heredocs(struct lexer *lexer, struct instruction *instruction, struct error *err)
{
    bool is_arithmetic = false;
    for (const char *at = instruction->rest; *(at = word_end(at, "<()", '\\'));) {
        is_arithmetic = text_after(at, "((") || (is_arithmetic && !text_after(at, "))"));
        size_t arrows = strspn(at, "<");
        at += arrows ? arrows : 1;
        if (arrows != 2 || is_arithmetic)
            continue;
        bool strips_tabs = *at == '-';
        const char *word = at + strips_tabs + strspn(at + strips_tabs, BLANKS);
        if ((at = word_end(word, BLANKS SHELL_OPERATORS, '\\')) == word)
            continue;
        if (instruction->heredoc_count == MAX_HEREDOCS)
            return error_set(err, E2BIG, "an instruction has at most %d heredocs", MAX_HEREDOCS);
        if (read_heredoc(lexer, word, at, strips_tabs, &instruction->heredocs[instruction->heredoc_count++],
                         err) < 0)
            return error_result(err);
    }
    return 0;
}

static bool takes_heredocs(const struct instruction *instruction)
{
    static const char *const names[] = {"RUN", "COPY", "ADD", "ONBUILD"};
    scoped_json cJSON *list = parse_list(instruction->rest);
    for (size_t i = 0; !list && i < ARRAY_LENGTH(names); i++)
        if (strcasecmp(instruction->name, names[i]) == 0)
            return true;
    return false;
}

int lexer_next(struct lexer *lexer, struct instruction *instruction, struct error *err)
{
    struct buffer *text = &instruction->text;
    bool continues = true;
    for (char *line; (continues || !text->length) && (line = next_line(lexer));) {
        size_t length = strlen(line), indent = strspn(line, BLANKS);
        while (length > indent && strchr(BLANKS, line[length - 1]))
            length--;
        if (length == indent || line[indent] == '#')
            continue;
        continues = line[length - 1] == lexer->escape;
        size_t skipped = text->length ? 0 : indent;
        instruction->line = text->length ? instruction->line : lexer->line;
        buffer_append(text, line + skipped, length - skipped - continues);
    }
    if (!text->length)
        return 0;
    char *rest = text->data;
    instruction->name = strsep(&rest, BLANKS);
    instruction->rest = rest ? rest + strspn(rest, BLANKS) : "";
    return takes_heredocs(instruction) && read_heredocs(lexer, instruction, err) < 0 ? error_result(err) : 1;
}

void instruction_free(struct instruction *instruction)
{
    buffer_free(&instruction->text);
    for (size_t i = 0; i < instruction->heredoc_count; i++) {
        free(instruction->heredocs[i].name);
        buffer_free(&instruction->heredocs[i].raw);
        buffer_free(&instruction->heredocs[i].body);
    }
}
