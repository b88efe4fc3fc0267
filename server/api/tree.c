#include "api/tree.h"

/* Unix seconds with a fraction, as in the `nodes` view. */
static void add_time(cJSON *json, const char *name, int64_t unix_ms)
{
    cJSON_AddItemToObject(json, name,
                          unix_ms ? cJSON_CreateNumber((double)unix_ms / 1000) : cJSON_CreateNull());
}

cJSON *node_json(const struct node *node)
{
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "id", node->id);
    json_add_text(json, "kind", node_kind_name(node->kind));
    json_add_text(json, "parent_id", node->parent_id);
    json_add_text(json, "root_id", node->root_id);
    json_add_integer(json, "depth", node->depth);
    json_add_text(json, "name", node->name);
    json_add_text(json, "state", node_state_name(node->state));
    add_time(json, "created_at", node->created_at_ms);
    add_time(json, "ended_at", node->ended_at_ms);
    json_add_text(json, "end_reason", node->end_reason);
    cJSON_AddRawToObject(json, "metadata", node->metadata);
    if (node->kind == NODE_SANDBOX)
        json_add_milliseconds(json, "fork_ms", node->fork_us);
    else
        json_add_milliseconds(json, "pause_ms", node->pause_us);
    return json;
}

cJSON *tree_json(struct core *core)
{
    /* Each node is printed at once: as text it takes a fraction of the memory. */
    scoped_buffer struct buffer nodes = {0};
    buffer_append_text(&nodes, "[");
    for (const struct node *node = tree_first(core); node; node = tree_next(core, node)) {
        if (nodes.length > 1)
            buffer_append_text(&nodes, ",");
        json_print(&nodes, node_json(node));
    }
    buffer_append_text(&nodes, "]");

    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "seq", (int64_t)events_last_sequence(core));
    cJSON_AddRawToObject(json, "nodes", nodes.data);
    return json;
}
