/* The audit trail, DIR/audit.db: who asked for what, and how it went. The rules in core.h apply. */
#pragma once

#include "coppice/lineage.h"

#define AUDIT_NO_CREDENTIAL "none"
#define AUDIT_MAX_TARGET_BYTES 200

/* No text here may hold a secret. */
struct audit_entry {
    const char *address, *credential, *protocol, *action, *outcome;
    const char *target; /* may be NULL */
    const char *made;   /* a JSON array of IDs, or NULL */
    int status;         /* 0 if there was no reply */
};

/* Copies the entry, which is written a little later. `core` may be NULL, or closing. */
void audit_record(struct core *core, const struct audit_entry *entry);
/* Like lineage_query. */
struct operation *audit_query(struct core *core, const char *sql, const struct cJSON *params,
                              query_callback *done, void *context, struct error *err);
