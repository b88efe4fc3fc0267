#include "api/common/call.h"

#include "api/common/envelope.h"
#include "api/common/route.h"
#include "coppice/events.h"
#include "coppice/json_text.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/text.h"

#include <string.h>
#include <strings.h>

/* So that a short timeout does not pause a sandbox again under the request that woke it. */
#define MIN_AUTO_RESUME_TIMEOUT_MS 300000

/* Frees the call and hands back its request, still to be finished. */
static struct http_request *call_free(struct call *call)
{
    struct http_request *request = call->http;
    int status = request && request->streaming ? 200 : 0;
    witness_outcome(call, call->held_status ? call->held_status : status, call->held_reply);
    free(call->witness.source);
    if (call->on_reply)
        call->on_reply(call, 0, NULL, 0);
    operation_cancel(call->operation);
    if (call->free_state)
        call->free_state(call->state);
    if (call->local.sandbox)
        sandbox_release(call->local.sandbox);
    cJSON_Delete(call->json);
    cJSON_Delete(call->held_reply);
    buffer_free(&call->body);
    buffer_free(&call->output[0]);
    buffer_free(&call->output[1]);
    free(call->id);
    free(call);
    return request;
}

void call_reply_bytes(struct call *call, int status, const char *type, const void *bytes, size_t length)
{
    witness_outcome(call, status, NULL);
    if (call->on_reply)
        call->on_reply(call, status, bytes, length);
    call->on_reply = NULL;
    http_respond(call_free(call), status, type, bytes, length);
}

void call_reply(struct call *call, int status, cJSON *json)
{
    witness_outcome(call, status, json);
    if (!call->http) {
        call->dialect->send_result(call, json);
        return;
    }
    scoped_buffer struct buffer text = {0};
    if (json)
        json_print(&text, json);
    call_reply_bytes(call, status, text.length ? "application/json" : NULL, text.data, text.length);
}

static void on_recorded(void *context, const struct error *failure)
{
    struct call *call = context;
    if (call_settle(call, failure))
        call_reply(call, call->held_status, take_pointer(&call->held_reply));
}

void call_reply_recorded(struct call *call, int status, cJSON *json)
{
    witness_outcome(call, status, json);
    call->held_status = status;
    call->held_reply = json;
    call->operation = events_await_store(call->api->core, on_recorded, call);
}

void call_fail(struct call *call, const struct error *failure)
{
    /* A pause or a rollback ends what was under way, and yet the sandbox is still there. */
    bool was_overtaken =
        failure->code == ERROR_SANDBOX_ENDED && call->id && sandbox_find_any(call->api->core, call->id);
    int status = was_overtaken ? 409 : error_status(failure);
    bool is_logged = status == 500 && !call->local.sandbox; /* which could flood the log */
    if (is_logged && call->http)
        log_error("%s %s: %s", call->http->head.method, call->http->path, failure->message);
    else if (is_logged)
        log_error("%s: %s", call->route->pattern, failure->message);
    /* Long enough that an SDK with its usual minute shows the message, instead of timing out in a retry. */
    if (failure->code == ERROR_NOT_READY && call->http)
        http_add_header(call->http, "Retry-After", "10");
    witness_outcome(call, status, NULL);
    call->dialect->send_error(call, status, failure);
}

void call_fail_engine(struct call *call, const struct error *failure)
{
    struct error reported = engine_failure(failure);
    call_fail(call, &reported);
}

void call_end_stream(struct call *call)
{
    http_end(call_free(call));
}

void call_abort(struct call *call)
{
    http_abort(call_free(call));
}

void call_hand_over(struct call *call)
{
    call->http = NULL; /* which may be gone */
    call_free(call);
}

int call_await(struct call *call, struct operation *operation, struct error *err)
{
    call->operation = operation;
    return operation ? 0 : error_result(err);
}

bool call_settle(struct call *call, const struct error *failure)
{
    call->operation = NULL;
    if (failure)
        call_fail(call, failure);
    return !failure;
}

bool call_settle_engine(struct call *call, const struct error *failure)
{
    call->operation = NULL;
    if (failure)
        call_fail_engine(call, failure);
    return !failure;
}

void call_write(struct call *call, const void *bytes, size_t length)
{
    witness_outcome(call, 200, NULL); /* a stream may last for days */
    http_write(call->http, bytes, length);
    if (call->operation && http_is_congested(call->http))
        operation_pause(call->operation);
}

void call_send_part(struct call *call, int status, cJSON *json)
{
    if (!call->held_reply) {
        call->held_status = status;
        call->held_reply = cJSON_CreateArray();
        if (call->http)
            http_begin(call->http, status, "application/x-ndjson");
    }
    cJSON_AddItemToArray(call->held_reply, json);
    if (!call->http) {
        call->dialect->send_part(call, json);
        return;
    }
    scoped_buffer struct buffer line = {0};
    json_write(&line, json);
    buffer_append_text(&line, "\n");
    http_write(call->http, line.data, line.length);
}

void call_end_parts(struct call *call)
{
    if (call->http)
        call_end_stream(call);
    else
        call->dialect->send_result(call, NULL);
}

static int check_body_size(const struct call *call, uint64_t size, struct error *err)
{
    size_t limit =
        call->route->body == BODY_JSON || call->local.sandbox ? SMALL_BODY_BYTES : LARGE_BODY_BYTES;
    if (size > limit)
        return error_set(err, E2BIG, "the request's body is larger than the limit of %zu MiB", limit / MIB);
    return 0;
}

static int parse_body(struct call *call, struct error *err)
{
    struct buffer *body = &call->body;
    if (call->route->body == BODY_ENVELOPE && envelope_unwrap(body, err) < 0)
        return error_result(err);
    int r = body->length ? json_parse(body->data, body->length, &call->json, err) : 0;
    buffer_free(body);
    return r;
}

static void on_woken(void *context, const struct error *failure)
{
    struct call *call = context;
    struct error err;
    call->operation = NULL;
    if (failure && failure->code != EALREADY)
        call_fail_engine(call, failure);
    else if (call->route->handler(call, &err) < 0)
        call_fail(call, &err);
}

static int run_handler(struct call *call, struct error *err)
{
    /* A sandbox must not undo its own pause. */
    bool wakes = call->route->access == WAKING && !call->local.sandbox;
    struct sandbox *sandbox = wakes ? sandbox_find_any(call->api->core, call->id) : NULL;
    const struct sandbox_info *info = sandbox ? sandbox_info(sandbox) : NULL;
    if (!info ||
        !(sandbox_is_changing(sandbox) || (sandbox_is_paused(info) && info->spec.lifecycle.auto_resume)))
        return (call->around ? call->around : call->route->handler)(call, err);
    if (!info->spec.lifecycle.auto_resume)
        return call_await(call, sandbox_await_changes(sandbox, on_woken, call, err), err);

    struct resume_options options = {0};
    if (info->spec.timeout_ms && info->spec.timeout_ms < MIN_AUTO_RESUME_TIMEOUT_MS)
        options.timeout_ms = MIN_AUTO_RESUME_TIMEOUT_MS;
    return call_await(call, sandbox_resume(sandbox, &options, on_woken, call, err), err);
}

void call_run(struct call *call)
{
    struct error err;
    if (run_handler(call, &err) < 0)
        call_fail(call, &err);
}

static void on_body(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    struct error err;
    if (check_body_size(call, call->body.length + length, &err) < 0)
        call_fail(call, &err);
    else
        buffer_append(&call->body, bytes, length);
}

static void on_body_end(void *context)
{
    struct call *call = context;
    struct error err;
    if (parse_body(call, &err) < 0 || run_handler(call, &err) < 0)
        call_fail(call, &err);
}

static void on_drained(void *context)
{
    struct call *call = context;
    if (call->operation)
        operation_resume(call->operation);
}

void call_on_gone(void *context)
{
    call_abort(context);
}

int refuse_content_encoding(const struct http_request *request, struct error *err)
{
    const char *encoding = http_header(request, "Content-Encoding");
    if (encoding && !text_equal(encoding, "identity"))
        return error_set(err, ERROR_WRONG_MEDIA_TYPE, "Content-Encoding %.40s is not supported", encoding);
    return 0;
}

static int dispatch(struct call *call, struct error *err)
{
    int r = route_find(call, err);
    if (r < 0)
        return r;
    if (call->route->access != PUBLIC && call->dialect->authenticate(call, err) < 0)
        return error_result(err);
    /* Whatever gets in without a key has shown one of a sandbox's secrets. */
    if (call->route->access != PUBLIC && !call->witness.credential)
        call->witness.credential = CREDENTIAL_TOKEN;
    if (call->route->body == BODY_NONE)
        return run_handler(call, err);

    if (refuse_content_encoding(call->http, err) < 0 ||
        check_body_size(call, call->http->head.content_length, err) < 0)
        return error_result(err);
    http_read_body(call->http, true);
    return 0;
}

static void start(struct api *api, const struct dialect *dialect, struct http_request *request, char *id,
                  struct port_client local)
{
    static const struct http_events events = {on_body, on_body_end, on_drained, call_on_gone};
    struct call *call = xcalloc(1, sizeof *call);
    call->api = api;
    call->dialect = dialect;
    call->http = request;
    call->id = id;
    call->local = local;
    call->witness.peer = request->peer;
    http_watch(request, &events, call);

    struct error err;
    if (dispatch(call, &err) < 0)
        call_fail(call, &err);
}

void call_start(struct api *api, const struct dialect *dialect, struct http_request *request, char *id)
{
    start(api, dialect, request, id, (struct port_client){0});
}

void call_start_local(struct api *api, const struct dialect *dialect, struct http_request *request,
                      const struct port_client *client)
{
    sandbox_hold(client->sandbox);
    start(api, dialect, request, xstrdup(sandbox_info(client->sandbox)->id), *client);
}

struct fields call_fields(struct call *call, struct error *err)
{
    struct fields fields = fields_open(call->json, call->http ? "the request's body" : "\"params\"", err);
    fields.ignores_unknown = call->dialect->ignores_unknown_fields;
    return fields;
}

struct sandbox *call_any_sandbox(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call->local.sandbox;
    if (!sandbox)
        sandbox = sandbox_find_any(call->api->core, call->id);
    else if (sandbox_info(sandbox)->epoch != call->local.epoch)
        sandbox = NULL;
    if (!sandbox)
        error_describe(err, ERROR_SANDBOX_ENDED, "sandbox \"%.100s\" was not found", call->id);
    return sandbox;
}

struct sandbox *call_sandbox(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox || !sandbox_is_paused(sandbox_info(sandbox)))
        return sandbox;
    error_describe(err, ERROR_SANDBOX_PAUSED, "sandbox %s is paused", call->id);
    return NULL;
}

int route_kill_sandbox(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    sandbox_kill(sandbox);
    call_reply_recorded(call, 204, NULL);
    return 0;
}

int call_check_ready(const struct call *call, struct error *err)
{
    if (!core_is_ready(call->api->core))
        return error_set(err, ERROR_NOT_READY, "the templates are still being prepared");
    return 0;
}

char *without_default_tag(const char *name)
{
    const char *tag = strrchr(name, ':');
    return text_equal(tag, DEFAULT_TAG) ? xstrndup(name, (size_t)(tag - name)) : xstrdup(name);
}

struct snapshot *call_snapshot(struct call *call, const char *name, struct error *err)
{
    if (call_check_ready(call, err) < 0)
        return NULL;
    free(call->witness.source);
    call->witness.source = xstrdup(name);
    scoped_free char *untagged = without_default_tag(name);
    struct snapshot *snapshot = snapshot_find(call->api->core, untagged);
    if (!snapshot)
        error_describe(err, ENOENT, "template or snapshot \"%.200s\" was not found", name);
    return snapshot;
}

const char *call_authorization(const struct call *call, const char *scheme)
{
    const char *header = http_header(call->http, "Authorization");
    size_t length = strlen(scheme);
    if (!header || strncasecmp(header, scheme, length) != 0 || header[length] != ' ')
        return NULL;
    return header + length + strspn(header + length, " ");
}

int call_check_access(const struct call *call, struct error *err)
{
    if (call->view_only && call->route->access != VIEWING)
        return error_set(err, EACCES, "this key is view-only");
    return 0;
}

/* What a key picks up from the file that it was kept in. */
static const char *key_blemish(const char *given)
{
    if (strstr(given, "\ufeff"))
        return ": it holds a byte-order mark";
    return strpbrk(given, " \t\r\n\"'") ? ": it holds a space, a line end or a quote" : "";
}

int call_check_key(struct call *call, const char *given, const char *where, struct error *err)
{
    if (!given)
        return error_set(err, ERROR_UNAUTHENTICATED, "the API key is missing: send it %s", where);
    call->view_only = secret_equal(given, call->api->view_key);
    if (!call->view_only && !secret_equal(given, call->api->key))
        return error_set(err, ERROR_UNAUTHENTICATED, "the API key is wrong%s", key_blemish(given));
    call->witness.credential = call->view_only ? CREDENTIAL_VIEW_KEY : CREDENTIAL_KEY;
    return call_check_access(call, err);
}
