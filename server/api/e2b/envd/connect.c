/* Replies in the Connect protocol, with the JSON codec that every E2B SDK uses. */
#include "api/common/envelope.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define DEFAULT_KEEPALIVE_SECONDS 90
#define STREAM_TYPE "application/connect+json"

struct connect_code {
    const char *name;
    int status;
};

static struct connect_code code_of(const struct error *failure)
{
    if (failure->code == ERROR_SANDBOX_ENDED)
        return (struct connect_code){"unavailable", 503};
    if (failure->code == EEXIST)
        return (struct connect_code){"already_exists", 409};
    if (failure->code == ENOSPC || failure->code == EDQUOT)
        return (struct connect_code){"resource_exhausted", 429};
    if (failure->code == EPIPE)
        return (struct connect_code){"failed_precondition", 400};

    int status = error_status(failure);
    switch (status) {
    case 400:
    case 405:
    case 413:
    case 415:
        return (struct connect_code){"invalid_argument", status};
    case 401:
        return (struct connect_code){"unauthenticated", status};
    case 403:
        return (struct connect_code){"permission_denied", status};
    case 404:
        return (struct connect_code){"not_found", status};
    case 429:
        return (struct connect_code){"resource_exhausted", status};
    case 501:
        return (struct connect_code){"unimplemented", status};
    case 504:
        return (struct connect_code){"deadline_exceeded", status};
    default:
        return (struct connect_code){"internal", 500};
    }
}

int connect_read_user(const struct call *call, struct buffer *user, struct error *err)
{
    const char *encoded = call_authorization(call, "Basic");
    if (!encoded)
        return 0;
    if (!base64_decode(user, encoded, strlen(encoded)) || strlen(user->data) != user->length)
        return error_set(err, EINVAL, "Basic authorization must be a user's name and a colon, in base64");
    user->data[strcspn(user->data, ":")] = '\0';
    return 0;
}

int connect_read_deadline(const struct call *call, int64_t *ret_ms, struct error *err)
{
    const char *text = http_header(call->http, "Connect-Timeout-Ms");
    if (text && !parse_integer(text, 0, INT64_MAX, ret_ms))
        return error_set(err, EINVAL, "Connect-Timeout-Ms must be a whole number of milliseconds");
    if (*ret_ms > SANDBOX_MAX_TIMEOUT_MS)
        *ret_ms = SANDBOX_MAX_TIMEOUT_MS;
    return 0;
}

static void send_frame(struct call *call, enum envelope_flag flag, cJSON *json)
{
    scoped_buffer struct buffer frame = {0};
    envelope_wrap(&frame, flag, json);
    call_write(call, frame.data, frame.length);
}

void connect_begin(struct call *call)
{
    http_begin(call->http, 200, STREAM_TYPE);
}

void connect_send(struct call *call, cJSON *message)
{
    send_frame(call, ENVELOPE_MESSAGE, message);
}

void connect_keep_alive(struct call *call, cJSON *message)
{
    int64_t seconds = DEFAULT_KEEPALIVE_SECONDS;
    const char *wanted = http_header(call->http, "Keepalive-Ping-Interval");
    if (wanted)
        parse_integer(wanted, 1, DEFAULT_KEEPALIVE_SECONDS, &seconds);
    scoped_buffer struct buffer ping = {0};
    envelope_wrap(&ping, ENVELOPE_MESSAGE, message);
    http_keep_alive(call->http, (unsigned)seconds, ping.data, ping.length);
}

void connect_end(struct call *call)
{
    send_frame(call, ENVELOPE_END, cJSON_CreateObject());
    call_end_stream(call);
}

void connect_send_error(struct call *call, const struct error *failure)
{
    struct connect_code code = code_of(failure);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "code", code.name);
    /* Programs written for E2B look for these words, which its SDKs add when a stream is cut. */
    bool is_gone = failure->code == ERROR_SANDBOX_ENDED && !sandbox_find_any(call->api->core, call->id);
    scoped_free char *message = xasprintf(
        "%s%s", failure->message, is_gone ? ". The sandbox was killed or reached its end of life" : "");
    json_add_text(json, "message", message);
    if (!call->http->streaming) {
        if (!http_has_content_type(call->http, STREAM_TYPE) || failure->code == ERROR_UNAUTHENTICATED) {
            call_reply(call, code.status, json);
            return;
        }
        connect_begin(call); /* a stream reports in its last frame, even if that is its only one */
    }
    cJSON *end = cJSON_CreateObject();
    cJSON_AddItemToObject(end, "error", json);
    send_frame(call, ENVELOPE_END, end);
    call_end_stream(call);
}
