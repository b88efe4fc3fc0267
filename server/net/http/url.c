#include "net/http/url.h"

#include "coppice/memory.h"
#include "coppice/scope.h"
#include "coppice/text.h"

#include <ctype.h>
#include <string.h>

bool url_decode(char *text, bool plus_is_space)
{
    char *out = text;
    for (const char *in = text; *in; in++, out++) {
        if (*in != '%') {
            *out = (char)(plus_is_space && *in == '+' ? ' ' : *in);
            continue;
        }
        if (!isxdigit((unsigned char)in[1]) || !isxdigit((unsigned char)in[2]))
            return false;
        char digits[] = {in[1], in[2], '\0'};
        *out = (char)strtol(digits, NULL, 16);
        if (!*out)
            return false;
        in += 2;
    }
    *out = '\0';
    return utf8_is_valid(text, (size_t)(out - text));
}

int query_parse(const char *text, struct query *query, struct error *err)
{
    scoped_free char *copy = xstrdup(text);
    for (char *rest = copy, *value; (value = strsep(&rest, "&"));) {
        if (!*value)
            continue;
        if (query->count == URL_MAX_ARGUMENTS)
            return error_set(err, EINVAL, "the query has more than %d arguments", URL_MAX_ARGUMENTS);
        char *name = strsep(&value, "=");
        if (!url_decode(name, true) || (value && !url_decode(value, true)))
            return error_set(err, EINVAL, "the query must be percent-encoded UTF-8 without NUL");
        query->arguments = xreallocarray(query->arguments, query->count + 1, sizeof *query->arguments);
        query->arguments[query->count++] = (struct http_field){xstrdup(name), xstrdup(value ? value : "")};
    }
    return 0;
}

const char *query_get(const struct query *query, const char *name)
{
    for (size_t i = 0; i < query->count; i++)
        if (text_equal(query->arguments[i].name, name))
            return query->arguments[i].value;
    return NULL;
}

void query_free(struct query *query)
{
    for (size_t i = 0; i < query->count; i++) {
        free(query->arguments[i].name);
        free(query->arguments[i].value);
    }
    free(query->arguments);
    *query = (struct query){0};
}
