/* The lineage tree as JSON, for GET /v1/tree and the WebSocket. */
#pragma once

#include "api/json.h"
#include "coppice/events.h"

cJSON *node_json(const struct node *node);
/* {seq, nodes}, parents before children. */
cJSON *tree_json(struct core *core);
