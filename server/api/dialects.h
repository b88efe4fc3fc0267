#pragma once

#include "api/common/call.h"

extern const struct dialect e2b_control_dialect;
extern const struct dialect e2b_signed_dialect; /* /files, where the request names no sandbox */
extern const struct dialect e2b_proxy_dialect;
extern const struct dialect legacy_dialect;
extern const struct dialect native_dialect;
extern const struct dialect ws_dialect;
extern const struct dialect page_dialect;

/* The dialect of a request that is addressed to a port of a sandbox, whose ID the caller then owns.
 * NULL for any other request. */
const struct dialect *e2b_sandbox_dialect(const struct api *api, struct http_request *request,
                                          char **ret_sandbox_id);

/* Sends {"error": message}. */
void native_send_error(struct call *call, int status, const struct error *failure);
