#include "api/common/route.h"

#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

bool route_matches(const char *pattern, const char *path, char **ret_id)
{
    const char *id = NULL;
    size_t id_length = 0;
    for (; *pattern && *pattern != '+'; pattern++) {
        if (*pattern == '*' || *pattern == '?') {
            size_t length = strcspn(path, "/");
            if (!length)
                return false;
            if (*pattern == '*') {
                id = path;
                id_length = length;
            }
            path += length;
        } else if (*pattern != *path++) {
            return false;
        }
    }
    if (!*pattern && *path)
        return false;
    if (ret_id && id)
        *ret_id = xstrndup(id, id_length);
    return true;
}

bool dialect_has_path(const struct dialect *dialect, const char *path)
{
    for (const struct route *route = dialect->routes; route->pattern; route++)
        if (route_matches(route->pattern, path, NULL))
            return true;
    return false;
}

static bool takes_method(const struct route *route, const char *method)
{
    /* HEAD is answered only where it starts no work in a sandbox. */
    return !route->method || text_equal(method, route->method) ||
           (route->access == PUBLIC && text_equal(method, "HEAD") && text_equal(route->method, "GET"));
}

int route_find(struct call *call, struct error *err)
{
    const char *method = call->http->head.method, *path = call->http->path;
    scoped_buffer struct buffer allowed = {0};
    for (const struct route *route = call->dialect->routes; route->pattern; route++) {
        scoped_free char *id = NULL;
        if (!route_matches(route->pattern, path, &id) || (!route->method && allowed.length))
            continue;
        if (!takes_method(route, method)) {
            buffer_printf(&allowed, "%s%s", allowed.length ? ", " : "", route->method);
            continue;
        }
        if (id && !url_decode(id, false))
            return error_set(err, EINVAL, "the path must be percent-encoded UTF-8 without NUL");
        if (id) {
            free(call->id);
            call->id = take_pointer(&id);
        }
        call->route = route;
        return 0;
    }

    if (!allowed.length)
        return error_set(err, ENOENT, "unknown route: %s %.200s", method, path);
    http_add_header(call->http, "Allow", allowed.data);
    return error_set(err, ERROR_WRONG_METHOD, "%.200s takes %s, not %s", path, allowed.data, method);
}

int route_not_implemented(struct call *call, struct error *err)
{
    return error_set(err, ERROR_NOT_IMPLEMENTED, "%s %.200s is not supported", call->http->head.method,
                     call->http->path);
}
