/* JSON-RPC's envelopes, around calls. */
#include "api/ws/session.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <math.h>
#include <string.h>

#define MAX_PENDING_REQUESTS 1024
#define MAX_ID_LENGTH 256
#define MAX_EXACT_INTEGER 0x1p53

enum rpc_code {
    RPC_PARSE_ERROR = -32700,
    RPC_INVALID_REQUEST = -32600,
    RPC_UNKNOWN_METHOD = -32601,
    RPC_INVALID_PARAMS = -32602,
    RPC_FAILED = -32000,
};

struct request {
    struct call call; /* first, since finishing the call frees it */
    struct list link;
    struct session *session;
    cJSON *id; /* NULL in a notification, which gets no reply */
};

void rpc_send(struct session *session, const struct buffer *text, enum websocket_haste haste)
{
    if (websocket_queued_bytes(session->websocket) > session->protocol->max_queued_mib * MIB)
        websocket_close(session->websocket, WEBSOCKET_POLICY_VIOLATION, "the client reads too slowly");
    websocket_send(session->websocket, text->data, text->length, haste);
}

static void send_message(struct session *session, const char *key, cJSON *label, const char *kind,
                         cJSON *value)
{
    cJSON *message = cJSON_CreateObject();
    json_add_text(message, "jsonrpc", "2.0");
    cJSON_AddItemToObject(message, key, label);
    cJSON_AddItemToObject(message, kind, value);
    scoped_buffer struct buffer text = {0};
    json_print(&text, message);
    rpc_send(session, &text, WEBSOCKET_AT_ONCE);
}

void rpc_notify(struct session *session, const char *method, cJSON *params)
{
    send_message(session, "method", cJSON_CreateString(method), "params", params);
}

/* cJSON would round a large integer, and the client would not know its reply. */
static cJSON *copy_id(const cJSON *id)
{
    if (!id)
        return cJSON_CreateNull();
    double number = id->valuedouble;
    if (!cJSON_IsNumber(id) || fabs(number) > MAX_EXACT_INTEGER || number != (double)(int64_t)number)
        return cJSON_Duplicate(id, false);
    scoped_free char *digits = xasprintf("%.0f", number);
    return cJSON_CreateRaw(digits);
}

static void reply_error(struct session *session, const cJSON *id, enum rpc_code code, int status,
                        const struct error *failure)
{
    cJSON *error = cJSON_CreateObject();
    json_add_integer(error, "code", code);
    json_add_text(error, "message", failure->message);
    if (code == RPC_FAILED)
        json_add_integer(cJSON_AddObjectToObject(error, "data"), "status", status);
    send_message(session, "id", copy_id(id), "error", error);
}

static bool is_valid_id(const cJSON *id)
{
    return cJSON_IsNumber(id) || (cJSON_IsString(id) && strlen(id->valuestring) <= MAX_ID_LENGTH &&
                                  utf8_is_valid(id->valuestring, strlen(id->valuestring)));
}

/* The ID of a request that cannot be read, if it is the first or the last member, as in E2B's SDKs. Their
 * callers would otherwise wait in vain. Inside a string, the quotes of this key would be escaped. */
static cJSON *salvage_id(const char *text)
{
    static const char key[] = "\"id\":";
    const char *first = text_after(text_after(text, "{"), key), *value = first, *end = NULL;
    for (const char *at = text; !first && at && (at = strstr(at, key)); value = at)
        at += strlen(key);
    cJSON *id = value ? cJSON_ParseWithLengthOpts(value, strnlen(value, KIB), &end, false) : NULL;
    if (id && is_valid_id(id) && (first || text_equal(end, "}")))
        return id;
    cJSON_Delete(id);
    return NULL;
}

static void refuse(struct session *session, const char *text, enum rpc_code code, const struct error *failure)
{
    scoped_json cJSON *id = session->protocol->salvages_ids ? salvage_id(text) : NULL;
    reply_error(session, id, code, error_status(failure), failure);
}

void rpc_refuse_message(struct session *session, const char *cause, const char *ends)
{
    struct error err;
    error_describe(&err, EINVAL, "%s", cause);
    refuse(session, ends, RPC_INVALID_REQUEST, &err);
}

static struct request *request_of(struct call *call)
{
    return container_of(call, struct request, call);
}

struct session *call_session(struct call *call)
{
    return request_of(call)->session;
}

const struct method *call_method(const struct call *call)
{
    return container_of(call->route, struct method, route);
}

static void finish(struct request *request)
{
    list_remove(&request->link);
    request->session->request_count--;
    cJSON_Delete(request->id);
    call_hand_over(&request->call);
}

void rpc_drop_requests(struct session *session)
{
    for (struct request *request; (request = list_pop(&session->requests, struct request, link));)
        finish(request);
}

static void send_result(struct call *call, cJSON *json)
{
    struct request *request = request_of(call);
    if (request->id)
        send_message(request->session, "id", copy_id(request->id), "result",
                     json ? json : request->session->protocol->empty_result());
    else
        cJSON_Delete(json);
    finish(request);
}

static void send_part(struct call *call, const cJSON *json)
{
    struct request *request = request_of(call);
    cJSON *params = cJSON_CreateObject();
    cJSON_AddItemToObject(params, "request", copy_id(request->id));
    cJSON_AddItemToObject(params, "part", cJSON_Duplicate(json, true));
    rpc_notify(request->session, "result.part", params);
}

static void send_error(struct call *call, int status, const struct error *failure)
{
    struct request *request = request_of(call);
    bool is_invalid = status == 400 || failure->code == ERROR_UNKNOWN_USER;
    if (request->id)
        reply_error(request->session, request->id, is_invalid ? RPC_INVALID_PARAMS : RPC_FAILED, status,
                    failure);
    finish(request);
}

/* Takes the params. */
static void start(struct session *session, const struct method *method, const cJSON *id, cJSON *params)
{
    static const struct dialect dialect = {
        .send_error = send_error, .send_result = send_result, .send_part = send_part};
    struct request *request = xcalloc(1, sizeof *request);
    struct call *call = &request->call;
    *call = (struct call){.api = session->api, .dialect = &dialect, .route = &method->route, .json = params};
    call->view_only = session->view_only;
    call->witness = session->witness;
    request->session = session;
    request->id = cJSON_Duplicate(id, false);
    list_append(&session->requests, &request->link);

    struct error err;
    if (++session->request_count > MAX_PENDING_REQUESTS) {
        error_describe(&err, EAGAIN, "a connection can have at most %d requests under way",
                       MAX_PENDING_REQUESTS);
        call_fail(call, &err);
    } else if (call_check_access(call, &err) < 0 || session->protocol->prepare(call, &err) < 0) {
        call_fail(call, &err);
    } else {
        call_run(call);
    }
}

static const cJSON *read_id(struct fields *fields)
{
    const cJSON *id = fields_value(fields, "id");
    if (!id || is_valid_id(id))
        return id;
    fields_reject(fields, "id", "must be a number, or a string of at most 256 bytes");
    return NULL;
}

static const struct method *find_method(const struct protocol *protocol, const char *name)
{
    for (const struct method *method = protocol->methods; method->route.pattern; method++)
        if (text_equal(method->route.pattern, name))
            return method;
    return NULL;
}

void rpc_receive(struct session *session, const char *text, size_t length)
{
    struct error err;
    scoped_json cJSON *message = NULL;
    if (session->protocol->parse(text, length, &message, &err) < 0) {
        refuse(session, text, RPC_PARSE_ERROR, &err);
        return;
    }

    struct fields fields = fields_open(message, "a request", &err);
    const cJSON *id = read_id(&fields), *params = fields_value(&fields, "params");
    if (!text_equal(fields_text(&fields, "jsonrpc", REQUIRED), "2.0"))
        fields_reject(&fields, "jsonrpc", "must be \"2.0\"");
    const char *name = fields_text(&fields, "method", REQUIRED);
    if (fields_close(&fields) < 0) {
        reply_error(session, id, RPC_INVALID_REQUEST, 0, &err);
        return;
    }

    const struct method *method = find_method(session->protocol, name);
    if (method) {
        start(session, method, id,
              params ? cJSON_DetachItemFromObjectCaseSensitive(message, "params") : NULL);
    } else if (id) {
        error_describe(&err, ENOSYS, "unknown method \"%.100s\"", name);
        reply_error(session, id, RPC_UNKNOWN_METHOD, 0, &err);
    }
}
