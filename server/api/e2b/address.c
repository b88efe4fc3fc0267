/* Which sandbox and port a request is for. A sandbox's host name always wins, so no page of the dashboard is
 * ever served on an origin where a sandbox's own pages run. */
#include "api/dialects.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <ctype.h>
#include <string.h>
#include <strings.h>

#define SANDBOX_ID_LENGTH 21

/* Where the ID starts in a host of the form PORT-ID.DOMAIN, or NULL. Under any domain but ours, where a
 * machine may well be named 10-0-0-1, it must look like an ID. */
static const char *id_in_host(const struct api *api, const char *host)
{
    size_t digits = host ? strspn(host, "0123456789") : 0;
    if (!digits || host[digits] != '-')
        return NULL;
    const char *id = host + digits + 1, *dot = strchr(id, '.');
    size_t length = strlen(api->domain);
    bool is_ours = dot && strcspn(dot + 1, ":") == length && strncasecmp(dot + 1, api->domain, length) == 0;
    bool looks_like_id = tolower((unsigned char)*id) == 'i' && strcspn(id, "-.:") == SANDBOX_ID_LENGTH;
    return is_ours || looks_like_id ? id : NULL;
}

uint16_t e2b_addressed_port(const struct api *api, const struct http_request *request)
{
    const char *host = http_header(request, "Host");
    scoped_free char *in_host = id_in_host(api, host) ? xstrndup(host, strcspn(host, "-")) : NULL;
    const char *text = in_host ? in_host : http_header(request, "E2b-Sandbox-Port");
    int64_t port = E2B_ENVD_PORT;
    return !text || parse_integer(text, 1, UINT16_MAX, &port) ? (uint16_t)port : 0;
}

const struct dialect *e2b_sandbox_dialect(const struct api *api, struct http_request *request,
                                          char **ret_sandbox_id)
{
    const char *in_host = id_in_host(api, http_header(request, "Host"));
    const char *in_header = http_header(request, "E2b-Sandbox-Id");
    if (in_host) {
        *ret_sandbox_id = xstrndup(in_host, strcspn(in_host, "-.:"));
        for (char *c = *ret_sandbox_id; *c; c++)
            *c = (char)tolower((unsigned char)*c);
    } else if (in_header) {
        *ret_sandbox_id = xstrndup(in_header, strcspn(in_header, "-"));
        /* On the dashboard's origin, no cache may mistake the reply for its files, nor a browser run it. */
        http_add_header(request, "Vary", "E2b-Sandbox-Id, E2b-Sandbox-Port");
        http_add_header(request, "Content-Security-Policy", "sandbox");
    } else {
        return NULL;
    }
    return e2b_dialect_of_port(e2b_addressed_port(api, request));
}
