/* These SDKs send no credential to a sandbox, but address it as 49982-ID-CLIENTID.DOMAIN. So the client ID is
 * a secret of each sandbox. */
#include "api/dialects.h"
#include "api/e2b/e2b.h"
#include "api/legacy/legacy.h"

#include <string.h>

static int check_client_id(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    if (!e2b_host_has_client_id(call->http, E2B_LEGACY_PORT, sandbox_info(sandbox)))
        return error_set(err, ERROR_UNAUTHENTICATED,
                         "the host must be %d-ID-CLIENTID.DOMAIN, with this sandbox's clientID",
                         E2B_LEGACY_PORT);
    return 0;
}

/* The SDKs run in browsers too, and the host's name is all the proof that a page needs. */
static int admit(struct call *call, struct error *err)
{
    files_allow_any_origin(call->http);
    return check_client_id(call, err);
}

/* An upgrade cannot wait, so it is the first request that wakes a sandbox. */
static int open_socket(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox || (!sandbox_info(sandbox)->spec.lifecycle.auto_resume && !call_sandbox(call, err)))
        return error_result(err);
    return legacy_open_session(call, err);
}

/* The SDKs tell their callers that the file is there. */
static int upload(struct call *call, struct error *err)
{
    return files_upload_under(call, "/home/user/", err);
}

static void send_error(struct call *call, int status, const struct error *failure)
{
    if (call->http->streaming)
        call_abort(call);
    else if (!e2b_report_missing_sandbox(call, failure))
        call_reply_bytes(call, status, "text/plain; charset=utf-8", failure->message,
                         strlen(failure->message));
}

static const struct route routes[] = {
    {"GET", "/ws", open_socket, BODY_NONE, GUARDED},
    {"GET", "/file", files_download, BODY_NONE, WAKING},
    {"POST", "/file", upload, BODY_NONE, WAKING},
    {0},
};

const struct dialect legacy_dialect = {.routes = routes, .authenticate = admit, .send_error = send_error};
