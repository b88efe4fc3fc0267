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

void api_handle(struct http_request *request, void *context)
{
    char *sandbox_id = NULL;
    const struct dialect *dialect = e2b_sandbox_dialect(context, request, &sandbox_id);
    /* A sandbox's own server reads a query as it likes. */
    if (request->query_problem && dialect != &e2b_proxy_dialect) {
        free(sandbox_id);
        http_refuse(request, 400, request->query_problem);
        return;
    }
    call_start(context, dialect ? dialect : dialect_for(request->path), request, sandbox_id);
}
