#include "api/common/tree.h"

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
    json_add_integer(json, "seq", (int64_t)node->sequence);
    if (node->kind == NODE_SNAPSHOT)
        json_add_integer(json, "branch_seq", (int64_t)node->branch_sequence);
    json_add_text(json, "last_line", node->last_line);
    if (node->kind == NODE_SANDBOX)
        json_add_milliseconds(json, "fork_ms", node->fork_us);
    else
        json_add_milliseconds(json, "pause_ms", node->pause_us);
    return json;
}

cJSON *command_json(const struct event *event)
{
    bool ended = event->kind == EVENT_COMMAND_ENDED, exited = ended && !event->command.cut_off;
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "id", (int64_t)event->command.id);
    json_add_text(json, "sandbox_id", event->node_id);
    json_add_integer(json, "pid", event->command.pid);
    cJSON_AddRawToObject(json, "argv", event->command.argv);
    json_add_text(json, "user", event->command.user);
    cJSON_AddBoolToObject(json, "inherited", event->command.inherited);
    add_time(json, "started_at", event->command.started_at_ms);
    add_time(json, "ended_at", ended ? event->time_ms : 0);
    json_add_optional(json, "duration_ms", ended, event->time_ms - event->command.started_at_ms);
    json_add_optional(json, "exit_code", exited, event->command.exit_code);
    json_add_optional(json, "signal", exited && event->command.signal, event->command.signal);
    return json;
}

/* Each node is printed at once: as text it takes a fraction of the memory. */
static void print_node(void *context, const struct node *node)
{
    struct buffer *nodes = context;
    if (nodes->length > 1)
        buffer_append_text(nodes, ",");
    json_print(nodes, node_json(node));
}

cJSON *tree_json(struct core *core, const char *root_id)
{
    scoped_buffer struct buffer nodes = {0};
    buffer_append_text(&nodes, "[");
    tree_visit(core, root_id, print_node, &nodes);
    buffer_append_text(&nodes, "]");

    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "seq", (int64_t)events_last_sequence(core));
    cJSON_AddRawToObject(json, "nodes", nodes.data);
    return json;
}
