/* Every method of /v1/ws. */
#include "api/native/native.h"
#include "api/ws/session.h"
#include "coppice/memory.h"
#include "coppice/version.h"

static int describe_session(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    if (fields_close(&fields) < 0)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "version", COPPICE_VERSION);
    json_add_text(json, "engine", engine_name(engine_default()));
    cJSON_AddBoolToObject(json, "can_act", !call->view_only);
    if (!call->view_only)
        json_add_text(json, "view_key", call->api->view_key);
    call_reply(call, 200, json);
    return 0;
}

static int kill_sandboxes(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    bool subtree = fields_boolean(&fields, "subtree", false);
    if (fields_close(&fields) < 0)
        return error_result(err);
    if (!subtree)
        return route_kill_sandbox(call, err);

    size_t count;
    if (sandbox_kill_subtree(call->api->core, call->id, &count, err) < 0)
        return error_result(err);
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "killed", (int64_t)count);
    call_reply_recorded(call, 200, json);
    return 0;
}

#define METHOD(name, id_param, handler, access) \
    { \
        {NULL, name, handler, BODY_JSON, access}, id_param, \
        { \
            0 \
        } \
    }

static const struct method methods[] = {
    METHOD("session.info", NULL, describe_session, VIEWING),

    METHOD("sandbox.create", NULL, native_create, GUARDED),
    METHOD("sandbox.fork", "sandbox_id", native_fork, GUARDED),
    METHOD("sandbox.branch", "sandbox_id", native_branch, GUARDED),
    METHOD("sandbox.pause", "sandbox_id", native_pause, GUARDED),
    METHOD("sandbox.resume", "sandbox_id", native_resume, GUARDED),
    METHOD("sandbox.rollback", "sandbox_id", native_roll_back, GUARDED),
    METHOD("sandbox.kill", "sandbox_id", kill_sandboxes, GUARDED),
    METHOD("sandbox.exec", "sandbox_id", native_exec, WAKING),
    METHOD("sandbox.eval", "sandbox_id", native_eval, WAKING),
    METHOD("snapshot.delete", "snapshot_tag", native_delete_snapshot, GUARDED),
    METHOD("node.update", "node_id", native_update_node, GUARDED),

    METHOD("command.start", "sandbox_id", ws_start_command, WAKING),
    METHOD("command.list", "sandbox_id", ws_list_commands, WAKING),
    METHOD("command.attach", "sandbox_id", ws_attach, WAKING),
    METHOD("command.detach", "sandbox_id", ws_detach, GUARDED),
    METHOD("command.input", "sandbox_id", ws_send_input, WAKING),
    METHOD("command.signal", "sandbox_id", ws_send_signal, WAKING),
    METHOD("terminal.open", "sandbox_id", ws_open_terminal, WAKING),
    METHOD("terminal.resize", "sandbox_id", ws_resize_terminal, WAKING),

    METHOD("tree.subscribe", NULL, ws_subscribe_tree, VIEWING),
    METHOD("tree.unsubscribe", NULL, ws_unsubscribe_tree, VIEWING),
    METHOD("output.subscribe", NULL, ws_subscribe_output, VIEWING),
    METHOD("output.unsubscribe", NULL, ws_unsubscribe_output, VIEWING),
    {.route = {0}},
};

/* Moves the ID out of the params. */
static int take_id_param(struct call *call, struct error *err)
{
    const char *name = call_method(call)->id_param;
    if (!name)
        return 0;
    struct fields fields = call_fields(call, err);
    call->id = xstrdup(fields_text(&fields, name, REQUIRED));
    if (err->code)
        return error_result(err);
    cJSON_DeleteItemFromObjectCaseSensitive(call->json, name);
    return 0;
}

const struct protocol native_protocol = {
    .methods = methods,
    .prepare = take_id_param,
    .parse = json_parse,
    .empty_result = cJSON_CreateObject,
    .max_message_mib = 1,
    .max_queued_mib = 64,
};
