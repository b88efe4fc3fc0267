/* The tree and sandboxes' output, pushed to a session. Nothing here can hold a sandbox back. */
#include "api/tree.h"
#include "api/ws/session.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#define MAX_OUTPUTS 1000
/* Room for the largest stored backlog, which arrives all at once. */
#define MAX_QUEUED_OUTPUT_BYTES (8 * MIB)

struct output {
    struct list link;
    struct session *session;
    struct operation *operation;
    char *sandbox_id;
    bool dropping; /* a gap has been announced, and lasts until the client has caught up */
};

static void on_tree_event(void *context, const struct event *event)
{
    if (event->kind != EVENT_NODE_ADDED && event->kind != EVENT_NODE_CHANGED)
        return;
    cJSON *params = cJSON_CreateObject();
    json_add_integer(params, "seq", (int64_t)event->sequence);
    cJSON_AddItemToObject(params, "node", node_json(event->node));
    rpc_notify(context, "tree.node", params);
}

int tree_subscribe(struct session *session, struct fields *params, cJSON **ret)
{
    int r = fields_close(params);
    if (r < 0)
        return r;
    if (!session->tree)
        session->tree = events_subscribe(session->core, on_tree_event, session);
    *ret = tree_json(session->core);
    return 0;
}

static void on_output_event(void *context, const struct event *event)
{
    struct output *output = context;
    if (output->dropping)
        return;
    output->dropping = websocket_queued_bytes(output->session->websocket) > MAX_QUEUED_OUTPUT_BYTES;

    cJSON *params = cJSON_CreateObject();
    json_add_text(params, "sandbox_id", output->sandbox_id);
    if (output->dropping || event->kind != EVENT_OUTPUT) {
        rpc_notify(output->session, "output.gap", params);
        return;
    }
    json_add_integer(params, "seq", (int64_t)event->sequence);
    json_add_text(params, "stream", output_stream_name(event->output.stream));
    json_add_base64(params, "data", event->output.bytes, event->output.length);
    rpc_notify(output->session, "output.data", params);
}

static struct output *find_output(struct session *session, const char *sandbox_id)
{
    list_for_each (struct output, output, &session->outputs, link)
        if (text_equal(output->sandbox_id, sandbox_id))
            return output;
    return NULL;
}

static void end_output(struct output *output)
{
    operation_cancel(output->operation);
    list_remove(&output->link);
    output->session->output_count--;
    free(output->sandbox_id);
    free(output);
}

int output_subscribe(struct session *session, struct fields *params, cJSON **ret)
{
    (void)ret;
    const char *id = fields_text(params, "sandbox_id", REQUIRED);
    int r = fields_close(params);
    if (r < 0)
        return r;
    const struct node *node = tree_find(session->core, id);
    if (!node || node->kind != NODE_SANDBOX)
        return error_set(params->err, ENOENT, "sandbox \"%.100s\" was not found", id);
    if (find_output(session, id))
        return error_set(params->err, EEXIST, "already subscribed to the output of %s", id);
    if (session->output_count == MAX_OUTPUTS)
        return error_set(params->err, EAGAIN, "a connection can follow at most %d sandboxes", MAX_OUTPUTS);

    struct output *output = xcalloc(1, sizeof *output);
    *output = (struct output){.session = session, .sandbox_id = xstrdup(id)};
    output->operation = output_follow(session->core, id, on_output_event, output);
    list_append(&session->outputs, &output->link);
    session->output_count++;
    return 0;
}

int output_unsubscribe(struct session *session, struct fields *params, cJSON **ret)
{
    (void)ret;
    struct output *output = find_output(session, fields_text(params, "sandbox_id", REQUIRED));
    int r = fields_close(params);
    if (r == 0 && output)
        end_output(output);
    return r;
}

void subscriptions_resume(struct session *session)
{
    list_for_each (struct output, output, &session->outputs, link)
        output->dropping = false;
}

void subscriptions_end(struct session *session)
{
    operation_cancel(session->tree);
    list_for_each (struct output, output, &session->outputs, link)
        end_output(output);
}
