#include "api/common/callers.h"

#include "api/api.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/http/http.h"

#include <arpa/inet.h>
#include <string.h>
#include <strings.h>

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._"
#define SEPARATORS ", "

static bool is_name(const char *text)
{
    return *text && *text != '.' && !text[strspn(text, NAME_CHARACTERS)];
}

/* Moves *rest past the next entry of a list, which the caller frees. NULL at the end. */
static char *next_entry_of(const char **rest)
{
    const char *start = *rest ? *rest + strspn(*rest, SEPARATORS) : "";
    *rest = start + strcspn(start, SEPARATORS);
    return *start ? xstrndup(start, (size_t)(*rest - start)) : NULL;
}

int callers_check_host_list(const char *list, struct error *err)
{
    for (;;) {
        scoped_free char *entry = next_entry_of(&list);
        if (!entry)
            return 0;
        const char *parent = text_after(entry, "*.");
        if (!text_equal(entry, "*") && !is_name(parent ? parent : entry))
            return error_set(err, EINVAL,
                             "--hosts takes NAME, *.NAME or *, without a scheme or a port, not \"%.100s\"",
                             entry);
    }
}

static bool is_below(const char *name, const char *parent)
{
    size_t length = strlen(name), tail = strlen(parent);
    return length > tail && name[length - tail - 1] == '.' && strcasecmp(name + length - tail, parent) == 0;
}

static bool is_listed(const char *list, const char *name)
{
    for (;;) {
        scoped_free char *entry = next_entry_of(&list);
        if (!entry)
            return false;
        const char *parent = text_after(entry, "*.");
        if (parent ? is_below(name, parent) : text_equal(entry, "*") || strcasecmp(name, entry) == 0)
            return true;
    }
}

/* No site on the internet can have an address, a name without a dot or one under localhost as its name. */
static bool is_served(const struct api *api, const char *name)
{
    return inet_pton(AF_INET, name, &(struct in_addr){0}) == 1 || !strchr(name, '.') ||
           is_below(name, "localhost") || is_below(name, api->domain) || strcasecmp(name, api->domain) == 0 ||
           is_listed(api->hosts, name);
}

static size_t count_headers(const struct http_head *head, const char *name)
{
    size_t count = 0;
    for (size_t i = 0; i < head->header_count; i++)
        count += strcasecmp(head->headers[i].name, name) == 0;
    return count;
}

int callers_check_host(const struct api *api, const struct http_request *request, struct error *err)
{
    const char *host = http_header(request, "Host");
    if (count_headers(&request->head, "Host") > 1)
        return error_set(err, EINVAL, "the request has more than one Host header");
    /* Every browser sends one, and only an IPv6 address is in brackets. */
    if (!host || !*host || *host == '[')
        return 0;

    size_t length = strcspn(host, ":");
    scoped_free char *name = xstrndup(host, length - (length && host[length - 1] == '.'));
    if (!is_name(name))
        return error_set(err, EINVAL, "the Host header is neither a name nor an address");
    if (!is_served(api, name))
        return error_set(err, EACCES,
                         "this server does not answer to the name %.253s: add it to --hosts or COPPICE_HOSTS",
                         name);
    return 0;
}

int callers_check_origin(const struct http_request *request, struct error *err)
{
    const char *origin = http_header(request, "Origin"), *host = http_header(request, "Host");
    const char *authority = text_after(origin, text_after(origin, "https") ? "https://" : "http://");
    if (origin && !(authority && host && strcasecmp(authority, host) == 0))
        return error_set(err, EACCES, "the Origin header does not match Host");
    return 0;
}
