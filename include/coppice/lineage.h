/* Annotating and querying the lineage. The rules in core.h apply. */
#pragma once

#include "coppice/events.h"

struct cJSON;

/* Applies a JSON merge patch (RFC 7396) to the metadata of any node in the tree, ended or not, and announces
 * the change. Returns the node, or NULL. The members that are strings become a live sandbox's own metadata,
 * which its forks inherit; numbers, such as a score, stay with the node. */
const struct node *node_update_metadata(struct core *core, const char *id, const struct cJSON *patch,
                                        struct error *err);

typedef void query_callback(void *context, const char *json, size_t length, const struct error *failure);

/* Runs one read-only statement, which sees all that has happened so far. `params` is an array, an object or
 * NULL. query.h has the reply's form and the limits. */
struct operation *lineage_query(struct core *core, const char *sql, const struct cJSON *params,
                                query_callback *done, void *context, struct error *err);
