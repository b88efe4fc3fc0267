/* Annotating and querying the lineage. The rules in core.h apply. */
#pragma once

#include "coppice/events.h"

struct cJSON;

/* Applies a JSON merge patch (RFC 7396) to the metadata of any node in the tree, ended or not, and announces
 * the change. Returns the node, or NULL. The members that are strings become a live sandbox's own metadata,
 * which its forks inherit; numbers, such as a score, stay with the node. */
const struct node *node_update_metadata(struct core *core, const char *id, const struct cJSON *patch,
                                        struct error *err);
