/* Idempotency-Key: a request that has succeeded is answered again instead of being done again.
 *
 * A request with a key goes on when its client leaves, since that is when the key is needed. One that fails
 * has made nothing, so it frees its key.
 *
 * Each reply is written to DATA/replies/KEY before it is sent. That is a small write with no sync, so it is
 * done on the loop. Replies hold tokens, which the lineage must not. */
#include "api/e2b/e2b.h"
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/list.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/table.h"
#include "coppice/text.h"
#include "coppice/wire.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <search.h>
#include <string.h>
#include <sys/param.h>

#define MAX_KEY_LENGTH 255
#define KEPT_MS ((int64_t)24 * 3600 * 1000)
#define MAX_KEPT_BYTES (64 * MIB)
/* What a reply counts for at least, so that their files number 65,536 at most. */
#define MIN_REPLY_BYTES KIB

struct digest {
    unsigned char bytes[SHA256_DIGEST_LENGTH];
};

struct replay {
    char key[MAX_KEY_LENGTH + 1];
    struct digest request;
    struct list link;
    struct call *call; /* NULL once it is answered */
    int64_t answered_at_ms;
    int status;
    char *body;
    size_t length;
};

struct replays {
    void *index; /* for tsearch, by key */
    struct list under_way;
    struct list answered; /* oldest first */
    size_t answered_bytes;
    int dir_fd;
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

static size_t cost_of(const struct replay *replay)
{
    return MAX(MIN_REPLY_BYTES, sizeof *replay + replay->length);
}

static void forget(struct replays *replays, struct replay *replay)
{
    if (!replay->call)
        replays->answered_bytes -= cost_of(replay);
    tdelete(replay, &replays->index, compare_keys);
    list_remove(&replay->link);
    free(replay->body);
    free(replay);
}

static void forget_old(struct replays *replays, int64_t now_ms)
{
    list_for_each (struct replay, replay, &replays->answered, link) {
        if (replays->answered_bytes <= MAX_KEPT_BYTES && now_ms - replay->answered_at_ms < KEPT_MS)
            return;
        unlinkat(replays->dir_fd, replay->key, 0);
        forget(replays, replay);
    }
}

static struct replay *find(const struct replays *replays, const char *key)
{
    struct replay **found = tfind(key, &replays->index, compare_keys);
    return found ? *found : NULL;
}

static void note_answer(struct replays *replays, struct replay *replay, int64_t at_ms, int status,
                        struct wire_reader body)
{
    replay->call = NULL;
    replay->answered_at_ms = at_ms;
    replay->status = status;
    replay->body = body.left ? xstrndup(body.next, body.left) : NULL;
    replay->length = body.left;
    list_remove(&replay->link);
    list_append(&replays->answered, &replay->link);
    replays->answered_bytes += cost_of(replay);
}

static void on_reply(struct call *call, int status, const void *body, size_t length)
{
    struct replays *replays = call->api->replays;
    struct replay *replay = find(replays, http_header(call->http, "Idempotency-Key"));
    if (status / 100 != 2) {
        forget(replays, replay);
        return;
    }
    note_answer(replays, replay, unix_time_ms(), status, (struct wire_reader){.next = body, .left = length});
    scoped_buffer struct buffer file = {0};
    wire_put_number(&file, (uint64_t)replay->answered_at_ms);
    wire_put_number(&file, (uint64_t)status);
    wire_put_blob(&file, &replay->request, sizeof replay->request);
    wire_put_blob(&file, body, length);
    struct error err;
    if (write_file_at(replays->dir_fd, replay->key, file.data, file.length, 0600, &err) < 0)
        log_error("an Idempotency-Key will not outlast this server: %s", err.message);
}

static struct replay *add(struct replays *replays, const char *key, const void *request)
{
    struct replay *replay = xcalloc(1, sizeof *replay);
    memcpy(replay->key, key, strlen(key) + 1);
    memcpy(&replay->request, request, sizeof replay->request);
    if (!tsearch(replay, &replays->index, compare_keys))
        abort();
    list_append(&replays->under_way, &replay->link);
    return replay;
}

static void claim(struct call *call, const char *key, const struct digest *request)
{
    add(call->api->replays, key, request)->call = call;
    call->on_reply = on_reply;
    static const struct http_events heedless = {0};
    http_watch(call->http, &heedless, call);
}

/* False if it is damaged, as a crash of the host may leave it. */
static bool load(struct replays *replays, const char *key)
{
    scoped_buffer struct buffer file = {0};
    if (read_file_at(replays->dir_fd, key, MAX_KEPT_BYTES, &file, &(struct error){0}) < 0)
        return false;
    struct wire_reader in = {.next = file.data, .left = file.length};
    int64_t at_ms = (int64_t)wire_get_number(&in, INT64_MAX);
    int status = (int)wire_get_number(&in, 299);
    struct wire_reader request = wire_get_blob(&in), body = wire_get_blob(&in);
    if (!wire_is_complete(&in) || request.left != sizeof(struct digest))
        return false;
    note_answer(replays, add(replays, key, request.next), at_ms, status, body);
    return true;
}

static int compare_ages(const void *left, const void *right)
{
    int64_t one = (*(struct replay *const *)left)->answered_at_ms;
    int64_t other = (*(struct replay *const *)right)->answered_at_ms;
    return (one > other) - (one < other);
}

static void sort_answered(struct replays *replays)
{
    TABLE(struct replay *) all = {0};
    for (struct replay *replay; (replay = list_pop(&replays->answered, struct replay, link));)
        *table_add(all) = replay;
    if (all.count)
        qsort((void *)all.rows, all.count, sizeof(void *), compare_ages);
    for (uint32_t i = 0; i < all.count; i++)
        list_append(&replays->answered, &all.rows[i]->link);
    free((void *)all.rows);
}

void api_load_replays(struct api *api, const char *data_dir)
{
    struct replays *replays = api->replays = xcalloc(1, sizeof *replays);
    list_init(&replays->under_way);
    list_init(&replays->answered);
    scoped_free char *path = xasprintf("%s/replies", data_dir);
    make_directories(path, 0700, &(struct error){0});
    replays->dir_fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_dir DIR *dir = open_dir_at(replays->dir_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (!load(replays, entry->d_name))
            unlinkat(replays->dir_fd, entry->d_name, 0);
    sort_answered(replays);
    forget_old(replays, unix_time_ms());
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
    forget_old(api->replays, unix_time_ms());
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
    close_fd(&api->replays->dir_fd);
    free(take_pointer(&api->replays));
}
