#include "api/ws/session.h"
#include "coppice/text.h"

/* Output is dropped long before this. Replies and tree changes cannot be, so their reader is. */
#define MAX_QUEUED_BYTES (32 * MIB)

enum rpc_code {
    RPC_PARSE_ERROR = -32700,
    RPC_INVALID_REQUEST = -32600,
    RPC_UNKNOWN_METHOD = -32601,
    RPC_INVALID_PARAMS = -32602,
    RPC_FAILED = -32000,
};

static rpc_method *find_method(const char *name)
{
    static const struct {
        const char *name;
        rpc_method *run;
    } methods[] = {
        {"tree.subscribe", tree_subscribe},
        {"output.subscribe", output_subscribe},
        {"output.unsubscribe", output_unsubscribe},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(methods); i++)
        if (text_equal(methods[i].name, name))
            return methods[i].run;
    return NULL;
}

static cJSON *new_message(void)
{
    cJSON *message = cJSON_CreateObject();
    json_add_text(message, "jsonrpc", "2.0");
    return message;
}

static void send_message(struct session *session, cJSON *message)
{
    if (websocket_queued_bytes(session->websocket) > MAX_QUEUED_BYTES)
        websocket_close(session->websocket, WEBSOCKET_POLICY_VIOLATION, "the client reads too slowly");
    scoped_buffer struct buffer text = {0};
    json_print(&text, message);
    websocket_send(session->websocket, text.data, text.length);
}

void rpc_notify(struct session *session, const char *method, cJSON *params)
{
    cJSON *message = new_message();
    json_add_text(message, "method", method);
    cJSON_AddItemToObject(message, "params", params);
    send_message(session, message);
}

static void reply(struct session *session, const cJSON *id, const char *kind, cJSON *value)
{
    cJSON *message = new_message();
    cJSON_AddItemToObject(message, "id", id ? cJSON_Duplicate(id, false) : cJSON_CreateNull());
    cJSON_AddItemToObject(message, kind, value);
    send_message(session, message);
}

static void reply_error(struct session *session, const cJSON *id, enum rpc_code code,
                        const struct error *failure)
{
    cJSON *error = cJSON_CreateObject();
    json_add_integer(error, "code", code);
    json_add_text(error, "message", failure->message);
    reply(session, id, "error", error);
}

/* Returns 0, or the code of the failure. */
static enum rpc_code run(struct session *session, const char *name, const cJSON *params, cJSON **ret,
                         struct error *err)
{
    rpc_method *method = find_method(name);
    if (!method) {
        error_describe(err, ENOSYS, "unknown method \"%.100s\"", name);
        return RPC_UNKNOWN_METHOD;
    }
    struct fields fields = fields_open(params, "\"params\"", err);
    int r = method(session, &fields, ret);
    if (r == -EINVAL)
        return RPC_INVALID_PARAMS;
    return r < 0 ? RPC_FAILED : 0;
}

void rpc_receive(struct session *session, const char *text, size_t length)
{
    struct error err;
    scoped_json cJSON *request = NULL;
    if (json_parse(text, length, &request, &err) < 0) {
        reply_error(session, NULL, RPC_PARSE_ERROR, &err);
        return;
    }

    struct fields fields = fields_open(request, "a request", &err);
    const cJSON *id = fields_value(&fields, "id"), *params = fields_value(&fields, "params");
    if (id && !cJSON_IsString(id) && !cJSON_IsNumber(id)) {
        fields_reject(&fields, "id", "must be a string or a number");
        id = NULL;
    }
    if (!text_equal(fields_text(&fields, "jsonrpc", REQUIRED), "2.0"))
        fields_reject(&fields, "jsonrpc", "must be \"2.0\"");
    const char *method = fields_text(&fields, "method", REQUIRED);
    if (fields_close(&fields) < 0) {
        reply_error(session, id, RPC_INVALID_REQUEST, &err);
        return;
    }

    scoped_json cJSON *result = NULL;
    enum rpc_code code = run(session, method, params, &result, &err);
    if (id && code)
        reply_error(session, id, code, &err);
    else if (id)
        reply(session, id, "result", result ? take_pointer(&result) : cJSON_CreateObject());
}
