/* What the audit trail says of a call. It is told routes and IDs, and never a header, a query or a body. */
#pragma once

#include "net/http/http.h"

#include <stdbool.h>

struct call;
struct cJSON;

struct witness {
    struct peer peer;
    const char *credential; /* static; NULL until one has been accepted */
    char *source;           /* the template or snapshot that it named in its body */
    bool is_recorded;
};

#define CREDENTIAL_KEY "key"
#define CREDENTIAL_VIEW_KEY "view-only key"
#define CREDENTIAL_TOKEN "sandbox token"
#define CREDENTIAL_SIGNATURE "signed URL"

/* Only the first for each call counts. `status` is 0 if it ended without a reply; `reply` may be NULL. */
void witness_outcome(struct call *call, int status, const struct cJSON *reply);
