/* The tree and sandboxes' output, pushed to a session. Nothing here can hold a sandbox back. */
#include "api/common/tree.h"
#include "api/ws/session.h"
#include "coppice/feed.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

struct subscription {
    struct flow flow;
    char ending[24]; /* of its output.data messages */
};

/* What a request chooses, and a name that the same choice always has. */
struct selection {
    struct feed_scope scope;
    struct buffer name;
};

static void selection_free(struct selection *selection)
{
    free((void *)selection->scope.sandbox_ids);
    buffer_free(&selection->name);
}

static void select_tree(struct fields *fields, struct selection *selection)
{
    const char *root_id = selection->scope.root_id = fields_text(fields, "root_id", OPTIONAL);
    buffer_printf(&selection->name, "tree %s", root_id ? root_id : "");
}

static void select_output(struct fields *fields, struct selection *selection)
{
    struct feed_scope *scope = &selection->scope;
    scope->output = true;
    scope->root_id = fields_text(fields, "root_id", OPTIONAL);
    const char *one = fields_text(fields, "sandbox_id", OPTIONAL);
    const char **ids = fields_texts(fields, "sandbox_ids", one != NULL, &scope->sandbox_count);
    scope->sandbox_ids = ids;
    if (one)
        ids[0] = one;
    bool has_list = fields_value(fields, "sandbox_ids");
    if ((one != NULL) + has_list + (scope->root_id != NULL) != 1)
        fields_reject(fields, "sandbox_id",
                      "or else \"sandbox_ids\" or \"root_id\" is required, and only one");
    if (has_list && (!scope->sandbox_count || scope->sandbox_count > FEED_MAX_SANDBOXES))
        fields_reject(fields, "sandbox_ids", "must have 1 to 1000 entries; \"root_id\" follows any number");

    buffer_printf(&selection->name, "output %s", scope->root_id ? scope->root_id : "");
    for (size_t i = 0; i < scope->sandbox_count; i++)
        buffer_printf(&selection->name, " %s", ids[i]);
}

static cJSON *new_params(const struct flow *flow, const struct event *event)
{
    cJSON *params = cJSON_CreateObject();
    json_add_integer(params, "subscription", flow->number);
    json_add_integer(params, "seq", (int64_t)event->sequence);
    return params;
}

static void on_tree_event(void *context, const struct event *event)
{
    struct flow *flow = context;
    cJSON *params = new_params(flow, event);
    const char *method = "tree.gap";
    if (event->node) {
        method = "tree.node";
        cJSON_AddItemToObject(params, "node", node_json(event->node));
    } else if (event->kind != EVENT_OUTPUT_TRUNCATED) {
        method = "tree.command";
        cJSON_AddItemToObject(params, "command", command_json(event));
    }
    rpc_notify(flow->session, method, params);
    flow_sent(flow);
}

static void on_activity(void *context, const struct node *const *nodes, size_t count)
{
    struct flow *flow = context;
    cJSON *params = cJSON_CreateObject();
    json_add_integer(params, "subscription", flow->number);
    cJSON *list = cJSON_AddArrayToObject(params, "nodes");
    for (size_t i = 0; i < count; i++) {
        cJSON *json = cJSON_CreateObject();
        json_add_text(json, "id", nodes[i]->id);
        json_add_text(json, "line", nodes[i]->last_line ? nodes[i]->last_line : "");
        cJSON_AddItemToArray(list, json);
    }
    rpc_notify(flow->session, "tree.activity", params);
    flow_sent(flow);
}

/* All of output.data but the subscription's number, which comes last. */
static void print_output(struct buffer *text, const struct event *event)
{
    char head[256];
    snprintf(head, sizeof head,
             "{\"jsonrpc\":\"2.0\",\"method\":\"output.data\",\"params\":{\"seq\":%" PRIu64
             ",\"time\":%" PRId64 ".%03d,\"pid\":%d,\"stream\":\"%s\",\"sandbox_id\":",
             event->sequence, event->time_ms / 1000, (int)(event->time_ms % 1000), event->command.pid,
             output_stream_name(event->output.stream));
    buffer_append_text(text, head);
    json_quote(text, event->node_id, strlen(event->node_id));
    buffer_append_text(text, ",\"data\":\"");
    base64_encode(text, event->output.bytes, event->output.length);
    buffer_append_text(text, "\",\"subscription\":");
}

/* The server's busiest message. Live subscribers get each event in a row, so it is printed once for all. */
static void send_output(struct subscription *subscription, const struct event *event)
{
    static struct {
        uint64_t sequence;
        struct buffer text;
    } latest;
    if (latest.sequence != event->sequence) {
        latest.sequence = event->sequence;
        buffer_clear(&latest.text);
        print_output(&latest.text, event);
    }
    size_t shared_length = latest.text.length;
    buffer_append_text(&latest.text, subscription->ending);
    rpc_send(subscription->flow.session, &latest.text, WEBSOCKET_SOON);
    latest.text.length = shared_length;
}

static void on_output_event(void *context, const struct event *event)
{
    struct flow *flow = context;
    if (event->kind == EVENT_OUTPUT) {
        send_output(context, event);
    } else {
        cJSON *params = new_params(flow, event);
        json_add_text(params, "sandbox_id", event->node_id);
        rpc_notify(flow->session, "output.gap", params);
    }
    flow_sent(flow);
}

static void on_output_caught_up(void *context)
{
    struct flow *flow = context;
    struct core *core = flow->session->api->core;
    const struct node *awaited = flow->awaited_id ? tree_find(core, flow->awaited_id) : NULL;
    if (awaited && !awaited->ended_at_ms)
        return;
    rpc_notify(flow->session, "output.end",
               new_params(flow, &(struct event){.sequence = events_last_sequence(core)}));
    flow_end(flow);
}

static struct flow *subscribe(struct call *call, const struct selection *selection, uint64_t after_sequence,
                              const struct feed_reader *reader, struct error *err)
{
    struct subscription *subscription =
        flow_new(sizeof *subscription, call_session(call), selection->name.data, err);
    if (!subscription)
        return NULL;
    struct flow *flow = &subscription->flow;
    snprintf(subscription->ending, sizeof subscription->ending, "%" PRId64 "}}", flow->number);
    flow->operation = feed_open(call->api->core, &selection->scope, after_sequence, reader, flow, err);
    if (flow->operation)
        return flow;
    flow_end(flow);
    return NULL;
}

/* Nodes that have left the tree can still be followed. The handler runs again once the store has found them.
 */
static bool needs_search(const struct call *call, const struct selection *selection)
{
    return !call->state && !feed_scope_is_in_tree(call->api->core, &selection->scope);
}

static void on_searched(void *context, const struct error *failure)
{
    struct call *call = context;
    call->state = call;
    if (call_settle(call, failure))
        call_run(call);
}

static int search_store(struct call *call, const struct selection *selection, struct error *err)
{
    return call_await(call, feed_check_scope(call->api->core, &selection->scope, on_searched, call), err);
}

int ws_subscribe_tree(struct call *call, struct error *err)
{
    static const struct feed_reader plain = {.on_event = on_tree_event},
                                    lively = {on_tree_event, .on_activity = on_activity};
    struct core *core = call->api->core;
    struct fields fields = call_fields(call, err);
    scoped(selection_free) struct selection selection = {0};
    select_tree(&fields, &selection);
    int64_t after = fields_integer(&fields, "after_seq", 0, EVENTS_MAX_SEQUENCE, -1);
    const struct feed_reader *reader = fields_boolean(&fields, "activity", false) ? &lively : &plain;
    if (fields_close(&fields) < 0)
        return error_result(err);

    uint64_t now = events_last_sequence(core);
    bool resumed = after >= 0 && events_can_resume(core, (uint64_t)after);
    if (!resumed && !feed_scope_is_in_tree(core, &selection.scope))
        return error_set(err, ENOENT, "node \"%.100s\" was not found in the tree", selection.scope.root_id);
    if (needs_search(call, &selection))
        return search_store(call, &selection, err);
    struct flow *earlier = flow_find(call_session(call), selection.name.data);
    struct flow *flow = subscribe(call, &selection, resumed ? (uint64_t)after : now, reader, err);
    if (!flow)
        return error_result(err);
    flow_end(earlier);

    cJSON *json = resumed ? cJSON_CreateObject() : tree_json(core, selection.scope.root_id);
    if (resumed) {
        json_add_integer(json, "seq", after);
        cJSON_AddArrayToObject(json, "nodes");
    }
    cJSON_AddBoolToObject(json, "resumed", resumed);
    json_add_integer(json, "subscription", flow->number);
    call_reply(call, 200, json);
    return 0;
}

int ws_subscribe_output(struct call *call, struct error *err)
{
    static const struct feed_reader endless = {.on_event = on_output_event},
                                    finite = {on_output_event, .on_caught_up = on_output_caught_up};
    struct fields fields = call_fields(call, err);
    scoped(selection_free) struct selection selection = {0};
    select_output(&fields, &selection);
    int64_t after = fields_integer(&fields, "after_seq", 0, EVENTS_MAX_SEQUENCE, 0);
    const char *until = fields_text(&fields, "until", OPTIONAL);
    bool awaits_end = text_equal(until, "ended") && selection.scope.sandbox_count == 1;
    if (until && !awaits_end && !text_equal(until, "caught_up"))
        fields_reject(&fields, "until", "must be \"caught_up\" or, for one sandbox, \"ended\"");
    if (fields_close(&fields) < 0)
        return error_result(err);
    struct core *core = call->api->core;
    if (needs_search(call, &selection))
        return search_store(call, &selection, err);
    if (flow_find(call_session(call), selection.name.data))
        return error_set(err, EEXIST, "already subscribed to this output");
    struct flow *flow = subscribe(call, &selection, (uint64_t)after, until ? &finite : &endless, err);
    if (!flow)
        return error_result(err);
    flow->awaited_id = awaits_end ? xstrdup(selection.scope.sandbox_ids[0]) : NULL;

    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "subscription", flow->number);
    json_add_integer(json, "seq", (int64_t)events_last_sequence(core));
    call_reply(call, 200, json);
    return 0;
}

static int unsubscribe(struct call *call, void (*choose)(struct fields *, struct selection *),
                       struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped(selection_free) struct selection selection = {0};
    choose(&fields, &selection);
    if (fields_close(&fields) < 0)
        return error_result(err);
    flow_end(flow_find(call_session(call), selection.name.data));
    call_reply(call, 200, NULL);
    return 0;
}

int ws_unsubscribe_tree(struct call *call, struct error *err)
{
    return unsubscribe(call, select_tree, err);
}

int ws_unsubscribe_output(struct call *call, struct error *err)
{
    return unsubscribe(call, select_output, err);
}
