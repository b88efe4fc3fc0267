/* Idempotency-Key: a request that has succeeded is answered again instead of being done again.
 *
 * A request with a key goes on when its client leaves, since that is when the key is needed. One that fails
 * has made nothing, so it frees its key. */
#include "api/e2b/e2b.h"
#include "coppice/list.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <openssl/sha.h>
#include <search.h>
#include <string.h>

#define MAX_KEY_LENGTH 255
#define KEPT_MS ((uint64_t)24 * 3600 * 1000)
#define MAX_KEPT_BYTES (64 * MIB)

struct digest {
    unsigned char bytes[SHA256_DIGEST_LENGTH];
};

struct replay {
    char key[MAX_KEY_LENGTH + 1];
    struct digest request;
    struct list link;
    struct call *call; /* NULL once it is answered */
    uint64_t answered_at_ms;
    int status;
    char *body;
    size_t length;
};

struct replays {
    void *index; /* for tsearch, by key */
    struct list under_way;
    struct list answered; /* oldest first */
    size_t answered_bytes;
};

static int compare_keys(const void *left, const void *right)
{
    return strcmp(left, right);
}

static int compare_digests(const void *left, const void *right)
{
    return memcmp(left, right, sizeof(struct digest));
}

/* The order of an object's members does not count. */
static struct digest digest_of(const char *name, const cJSON *value)
{
    scoped_buffer struct buffer parts = {0};
    for (const cJSON *child = value ? value->child : NULL; child; child = child->next) {
        struct digest part = digest_of(child->string ? child->string : "", child);
        buffer_append(&parts, &part, sizeof part);
    }
    if (cJSON_IsObject(value) && parts.length)
        qsort(parts.data, parts.length / sizeof(struct digest), sizeof(struct digest), compare_digests);
    buffer_append(&parts, name, strlen(name) + 1);
    if (value)
        buffer_printf(&parts, "%d %a %s", value->type, value->valuedouble,
                      value->valuestring ? value->valuestring : "");
    struct digest digest;
    SHA256((const unsigned char *)parts.data, parts.length, digest.bytes);
    return digest;
}

static void forget(struct replays *replays, struct replay *replay)
{
    if (!replay->call)
        replays->answered_bytes -= sizeof *replay + replay->length;
    tdelete(replay, &replays->index, compare_keys);
    list_remove(&replay->link);
    free(replay->body);
    free(replay);
}

static void forget_old(struct replays *replays, uint64_t now_ms)
{
    list_for_each (struct replay, replay, &replays->answered, link) {
        if (replays->answered_bytes <= MAX_KEPT_BYTES && now_ms - replay->answered_at_ms < KEPT_MS)
            return;
        forget(replays, replay);
    }
}

static struct replay *find(const struct replays *replays, const char *key)
{
    struct replay **found = tfind(key, &replays->index, compare_keys);
    return found ? *found : NULL;
}

static void on_reply(struct call *call, int status, const void *body, size_t length)
{
    struct replays *replays = call->api->replays;
    struct replay *replay = find(replays, http_header(call->http, "Idempotency-Key"));
    if (status / 100 != 2) {
        forget(replays, replay);
        return;
    }
    replay->call = NULL;
    replay->answered_at_ms = uv_now(core_loop(call->api->core));
    replay->status = status;
    replay->body = length ? xstrndup(body, length) : NULL;
    replay->length = length;
    list_remove(&replay->link);
    list_append(&replays->answered, &replay->link);
    replays->answered_bytes += sizeof *replay + length;
}

static void claim(struct call *call, const char *key, const struct digest *request)
{
    struct replays *replays = call->api->replays;
    struct replay *replay = xcalloc(1, sizeof *replay);
    memcpy(replay->key, key, strlen(key) + 1);
    replay->request = *request;
    replay->call = call;
    if (!tsearch(replay, &replays->index, compare_keys))
        abort();
    list_append(&replays->under_way, &replay->link);
    call->on_reply = on_reply;
    static const struct http_events heedless = {0};
    http_watch(call->http, &heedless, call);
}

static void refuse(struct call *call, const char *error_code, const struct error *failure)
{
    int status = error_status(failure);
    cJSON *json = e2b_error_json(status, failure);
    json_add_text(json, "error_code", error_code);
    call_reply(call, status, json);
}

static void answer_again(struct call *call, const struct replay *replay, const struct digest *request)
{
    if (compare_digests(&replay->request, request) != 0)
        refuse(call, "idempotency_request_mismatch",
               &(struct error){EEXIST, "this Idempotency-Key was used for a different request"});
    else if (replay->call)
        refuse(call, "idempotency_in_progress",
               &(struct error){EALREADY, "the request with this Idempotency-Key is still under way"});
    else
        call_reply_bytes(call, replay->status, replay->length ? "application/json" : NULL, replay->body,
                         replay->length);
}

int e2b_run_once(struct call *call, struct error *err)
{
    const char *key = http_header(call->http, "Idempotency-Key"), *method = call->http->head.method;
    if (!*key || strlen(key) > MAX_KEY_LENGTH || key[strspn(key, "abcdefghijklmnopqrstuvwxyz0123456789-")])
        return error_set(err, EINVAL, "Idempotency-Key must be 1 to %d lowercase letters, digits and hyphens",
                         MAX_KEY_LENGTH);

    struct api *api = call->api;
    if (!api->replays) {
        api->replays = xcalloc(1, sizeof *api->replays);
        list_init(&api->replays->under_way);
        list_init(&api->replays->answered);
    }
    forget_old(api->replays, uv_now(core_loop(api->core)));
    scoped_free char *line = xasprintf("%s %s", method, call->http->path);
    struct digest request = digest_of(line, call->json);
    const struct replay *earlier = find(api->replays, key);
    if (earlier) {
        answer_again(call, earlier, &request);
        return 0;
    }
    claim(call, key, &request);
    return call->route->handler(call, err);
}

void api_forget_replays(struct api *api)
{
    if (!api->replays)
        return;
    list_for_each (struct replay, replay, &api->replays->under_way, link)
        call_abort(replay->call);
    list_for_each (struct replay, replay, &api->replays->answered, link)
        forget(api->replays, replay);
    free(take_pointer(&api->replays));
}
