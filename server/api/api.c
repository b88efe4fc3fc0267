#include "api/common/callers.h"
#include "api/dialects.h"
#include "coppice/text.h"

#include <openssl/hmac.h>
#include <stdio.h>
#include <string.h>

void api_set_key(struct api *api, const char *key)
{
    static const unsigned char purpose[] = "coppice view-only key";
    unsigned char digest[EVP_MAX_MD_SIZE];
    if (!HMAC(EVP_sha256(), key, (int)strlen(key), purpose, sizeof purpose - 1, digest, NULL))
        abort();
    api->key = key;
    char *next = stpcpy(api->view_key, "view_");
    for (const unsigned char *byte = digest; next < api->view_key + VIEW_KEY_LENGTH; byte++)
        next += snprintf(next, 3, "%02x", *byte);
}

static const struct dialect *dialect_for(const char *path)
{
    if (dialect_has_path(&ws_dialect, path))
        return &ws_dialect;
    if (text_after(path, "/v1/") || dialect_has_path(&native_dialect, path))
        return &native_dialect;
    if (dialect_has_path(&page_dialect, path))
        return &page_dialect;
    return text_equal(path, "/files") ? &e2b_signed_dialect : &e2b_control_dialect;
}

/* A sandbox's own server judges origins itself. On the other routes here, the address holds the secret. */
static bool takes_any_origin(const struct dialect *dialect, const struct http_request *request)
{
    return dialect == &e2b_proxy_dialect || dialect == &legacy_dialect || text_equal(request->path, "/files");
}

static int check_head(const struct api *api, const struct dialect *dialect,
                      const struct http_request *request, struct error *err)
{
    if (callers_check_host(api, request, err) < 0 ||
        (!takes_any_origin(dialect, request) && callers_check_origin(request, err) < 0))
        return error_result(err);
    /* A sandbox's own server reads a query as it likes. */
    if (request->query_problem && dialect != &e2b_proxy_dialect)
        return error_set(err, EINVAL, "%s", request->query_problem);
    return 0;
}

void api_handle(struct http_request *request, void *context)
{
    char *sandbox_id = NULL;
    const struct dialect *dialect = e2b_sandbox_dialect(context, request, &sandbox_id);
    struct error err;
    if (check_head(context, dialect, request, &err) < 0) {
        free(sandbox_id);
        http_refuse(request, error_status(&err), err.message);
        return;
    }
    call_start(context, dialect ? dialect : dialect_for(request->path), request, sandbox_id);
}

static uint32_t granted(uint32_t asked, int64_t most)
{
    return asked && asked < most ? asked : (uint32_t)most;
}

struct sandbox_size api_granted_size(const struct api *api, enum engine_kind engine,
                                     struct sandbox_size asked)
{
    if (!engine_can_shrink(engine))
        asked = (struct sandbox_size){0};
    return (struct sandbox_size){granted(asked.memory_mib, api->memory_mib),
                                 granted(asked.cpus, engine == ENGINE_MICROVM ? 1 : api->cpu_count)};
}
