#include "api/dialects.h"
#include "coppice/text.h"

static const struct dialect *dialect_for(const char *path)
{
    if (dialect_has_path(&ws_dialect, path))
        return &ws_dialect;
    if (text_after(path, "/v1/") || dialect_has_path(&native_dialect, path))
        return &native_dialect;
    if (dialect_has_path(&page_dialect, path))
        return &page_dialect;
    return &e2b_control_dialect;
}

void api_handle(struct http_request *request, void *context)
{
    char *sandbox_id = NULL;
    const struct dialect *dialect = e2b_sandbox_dialect(request, &sandbox_id);
    call_start(context, dialect ? dialect : dialect_for(request->path), request, sandbox_id);
}
