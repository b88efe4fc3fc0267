/* The lineage tree as JSON, for GET /v1/tree and the WebSocket. */
#pragma once

#include "api/common/json.h"
#include "coppice/events.h"

cJSON *node_json(const struct node *node);
/* From an event of its start or its end. */
cJSON *command_json(const struct event *event);
/* {seq, nodes}, parents before children: a subtree or, given NULL, all. */
cJSON *tree_json(struct core *core, const char *root_id);
