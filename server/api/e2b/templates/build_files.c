/* The archives of COPY steps. The SDKs send no key with one, so its address is signed. */
#include "api/e2b/e2b.h"
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/template.h"
#include "coppice/text.h"

#include <inttypes.h>
#include <openssl/hmac.h>
#include <string.h>

#define LINK_LIFETIME_S 3600

static void sign(const struct call *call, int64_t expires_at, struct buffer *out)
{
    scoped_free char *claim = xasprintf("build upload %s until %" PRId64, call->id, expires_at);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    if (!HMAC(EVP_sha256(), call->api->key, (int)strlen(call->api->key), (const unsigned char *)claim,
              strlen(claim), digest, &length))
        abort();
    hex_encode(out, digest, length);
}

int e2b_offer_upload(struct call *call, struct error *err)
{
    const char *host = http_header(call->http, "Host");
    if (upload_check_hash(call->id, err) < 0)
        return error_result(err);
    if (!host)
        return error_set(err, EINVAL, "the Host header is missing");
    bool is_secure =
        http_is_encrypted(call->http) || text_equal(http_header(call->http, "X-Forwarded-Proto"), "https");
    int64_t expires_at = unix_time_ms() / 1000 + LINK_LIFETIME_S;
    scoped_buffer struct buffer url = {0};
    buffer_printf(&url,
                  "%s://%s/templates/uploads/%s?expires=%" PRId64 "&signature=", is_secure ? "https" : "http",
                  host, call->id, expires_at);
    sign(call, expires_at, &url);

    cJSON *json = cJSON_CreateObject();
    cJSON_AddBoolToObject(json, "present", upload_exists(call->api->core, call->id));
    json_add_text(json, "url", url.data);
    call_reply(call, 201, json);
    return 0;
}

static int check_link(const struct call *call, struct error *err)
{
    const char *expires = query_get(&call->http->query, "expires");
    int64_t expires_at;
    if (!expires || !parse_integer(expires, unix_time_ms() / 1000, INT64_MAX, &expires_at))
        return error_set(err, ERROR_UNAUTHENTICATED, "the upload's address has expired");
    scoped_buffer struct buffer signature = {0};
    sign(call, expires_at, &signature);
    if (!secret_equal(query_get(&call->http->query, "signature"), signature.data))
        return error_set(err, ERROR_UNAUTHENTICATED, "the upload's signature is wrong");
    return 0;
}

static void on_body(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    if (!upload_append(call->operation, bytes, length))
        http_read_body(call->http, false);
}

static void on_body_end(void *context)
{
    upload_finish(((struct call *)context)->operation);
}

static void on_drain(void *context)
{
    http_read_body(((struct call *)context)->http, true);
}

static void on_stored(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        call_reply(context, 200, NULL);
}

int e2b_receive_upload(struct call *call, struct error *err)
{
    static const struct http_events events = {.body = on_body, .body_end = on_body_end, .gone = call_on_gone};
    static const struct upload_writer writer = {on_drain, on_stored};
    if (check_link(call, err) < 0)
        return error_result(err);
    call->witness.credential = CREDENTIAL_SIGNATURE;
    if (call->http->head.content_length > UPLOAD_MAX_BYTES)
        return error_set(err, E2BIG, "the upload is larger than the limit of %" PRIu64 " GiB",
                         UPLOAD_MAX_BYTES >> 30);
    if (call_await(call, upload_start(call->api->core, call->id, &writer, call, err), err) < 0)
        return error_result(err);
    http_watch(call->http, &events, call);
    http_read_body(call->http, true);
    return 0;
}
