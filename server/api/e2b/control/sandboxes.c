#include "api/e2b/e2b.h"
#include "coppice/events.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/text.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <string.h>

/* "endAt" is required, even of a sandbox that has no deadline. */
#define NEVER "9999-01-01T00:00:00.000Z"

/* It follows from the access token, so it lasts as long, and does not give that away. */
struct client_id e2b_client_id(const struct sandbox_info *sandbox)
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    SHA256((const unsigned char *)sandbox->access_token, SANDBOX_TOKEN_LENGTH, digest);
    scoped_buffer struct buffer digits = {0};
    hex_encode(&digits, digest, sizeof digest);
    struct client_id id;
    snprintf(id.text, sizeof id.text, "%s", digits.data);
    return id;
}

bool e2b_host_has_client_id(const struct http_request *request, uint16_t port,
                            const struct sandbox_info *sandbox)
{
    const char *host = http_header(request, "Host");
    scoped_free char *label = host ? xstrndup(host, strcspn(host, ".:")) : NULL;
    scoped_free char *expected = xasprintf("%u-%s-%s", port, sandbox->id, e2b_client_id(sandbox).text);
    return secret_equal(label, expected);
}

void e2b_add_size(cJSON *json, const struct api *api, enum engine_kind engine, struct sandbox_size asked)
{
    struct sandbox_size size = api_granted_size(api, engine, asked);
    json_add_integer(json, "cpuCount", size.cpus);
    json_add_integer(json, "memoryMB", size.memory_mib);
    json_add_integer(json, "diskSizeMB", api->disk_mib);
}

struct sandbox_size e2b_read_size(struct fields *fields, const char *cpus, const char *memory)
{
    return (struct sandbox_size){
        .memory_mib = (uint32_t)fields_integer(fields, memory, LIMIT_MIN_MEMORY_MIB, LIMIT_MAX_MEMORY_MIB, 0),
        .cpus = (uint32_t)fields_integer(fields, cpus, 1, LIMIT_MAX_CPUS, 0)};
}

static cJSON *identity_json(const struct sandbox_info *sandbox)
{
    cJSON *json = cJSON_CreateObject();
    scoped_free char *with_secret = sandbox->spec.ingress.id_holds_secret
                                        ? xasprintf("%s-%s", sandbox->id, e2b_client_id(sandbox).text)
                                        : NULL;
    json_add_text(json, "sandboxID", with_secret ? with_secret : sandbox->id);
    json_add_text(json, "templateID", sandbox->spec.template_id);
    json_add_text(json, "clientID", e2b_client_id(sandbox).text);
    json_add_text(json, "envdVersion", ENVD_VERSION);
    if (sandbox->spec.template_name)
        json_add_text(json, "alias", sandbox->spec.template_name);
    return json;
}

cJSON *e2b_access_json(const struct sandbox_info *sandbox)
{
    cJSON *json = identity_json(sandbox);
    json_add_text(json, "envdAccessToken", sandbox->access_token);
    json_add_text(json, "trafficAccessToken", sandbox->traffic_token);
    return json;
}

cJSON *e2b_detail_json(const struct api *api, const struct sandbox_info *sandbox)
{
    cJSON *json = identity_json(sandbox);
    json_add_text(json, "state", sandbox_is_paused(sandbox) ? "paused" : "running");
    json_add_text(json, "startedAt", timestamp_format(sandbox->created_at_ms).text);
    json_add_text(json, "endAt", sandbox->ends_at_ms ? timestamp_format(sandbox->ends_at_ms).text : NEVER);
    e2b_add_size(json, api, sandbox->engine, sandbox->spec.size);
    json_add_pairs(json, "metadata", &sandbox->metadata);
    cJSON_AddBoolToObject(json, "allowInternetAccess",
                          core_has_network(api->core) && !sandbox->spec.egress.no_internet);
    int64_t retention_seconds = sandbox->spec.lifecycle.retention_ms / 1000;
    cJSON_AddItemToObject(json, "pausedRetentionSeconds",
                          retention_seconds ? cJSON_CreateNumber((double)retention_seconds)
                                            : cJSON_CreateNull());
    json_add_text(json, "expiresAt",
                  sandbox->expires_at_ms ? timestamp_format(sandbox->expires_at_ms).text : NULL);
    cJSON *network = cJSON_AddObjectToObject(json, "network");
    e2b_describe_ingress(network, &sandbox->spec.ingress);
    e2b_describe_egress_lists(network, &sandbox->spec.egress);
    cJSON *lifecycle = cJSON_AddObjectToObject(json, "lifecycle");
    json_add_text(lifecycle, "onTimeout", sandbox->spec.lifecycle.auto_pause ? "pause" : "kill");
    cJSON_AddBoolToObject(lifecycle, "autoResume", sandbox->spec.lifecycle.auto_resume);
    return json;
}

struct sandbox *e2b_running_sandbox(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        err->code = ENOENT;
    return sandbox;
}

static void on_created(void *context, const struct batch_result *result, const struct error *failure)
{
    struct call *call = context;
    call->operation = NULL;
    if (failure || result->children[0].failure)
        call_fail_engine(call, failure ? failure : result->children[0].failure);
    else
        call_reply(call, 201, e2b_access_json(result->children[0].sandbox));
}

static void refuse_unsupported_options(struct fields *fields)
{
    static const char *const names[] = {"volumeMounts", "mcp", "iam"};
    for (size_t i = 0; i < ARRAY_LENGTH(names); i++)
        fields_unsupported(fields, names[i]);
}

/* The interpreter's SDKs 1.x send no token, so the secret must be in the host name. The earlier of them put
 * it there themselves. */
static bool needs_secret_in_id(const struct http_request *request)
{
    const char *version = http_header(request, "package_version");
    const char *first = text_equal(http_header(request, "lang"), "js") ? "1.9" : "1.6";
    return version && text_after(version, "1.") && strverscmp(version, first) >= 0;
}

static int create(struct call *call, int64_t default_seconds, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *template = fields_text(&fields, "templateID", REQUIRED);
    scoped_options struct sandbox_options options = {.count = 1};
    options.spec.timeout_ms =
        1000 * fields_integer(&fields, "timeout", 1, MAX_TIMEOUT_SECONDS, default_seconds);
    fields_pairs(&fields, "metadata", &options.metadata);
    fields_pairs(&fields, "envVars", &options.env);
    struct sandbox_size size = e2b_read_size(&fields, "cpuCount", "memoryMB");
    options.spec.ingress.id_holds_secret =
        !fields_boolean(&fields, "secure", false) && needs_secret_in_id(call->http);
    options.spec.egress.no_internet = !fields_boolean(&fields, "allow_internet_access", true);
    e2b_read_lifecycle(&fields, &options.spec.lifecycle);
    struct fields network = fields_object(&fields, "network", OPTIONAL);
    e2b_read_ingress(&network, &options.spec.ingress);
    e2b_read_egress_lists(&network, &options.spec.egress);
    fields_close(&network);
    refuse_unsupported_options(&fields);
    if (fields_close(&fields) < 0)
        return error_result(err);

    struct snapshot *from = call_snapshot(call, template, err);
    /* Given an empty set of MCP servers, an SDK sends only the name of this template. */
    if (!from && text_equal(template, "mcp-gateway"))
        return error_set(err, EINVAL, "the MCP gateway is not supported");
    if (!from)
        return error_result(err);
    enum engine_kind engine = snapshot_info(from)->engine;
    /* A stored machine keeps the agent that it was made with, which may not know how. */
    if (options.spec.ingress.hides_localhost && engine == ENGINE_MICROVM)
        return error_set(err, EINVAL, "\"exposeLocalhostPorts\" cannot be false under the microvm engine");
    if (engine_can_shrink(engine))
        options.spec.size = size;
    return call_await(call, sandbox_create(from, &options, on_created, call, err), err);
}

int e2b_create_v1(struct call *call, struct error *err)
{
    return create(call, E2B_DEFAULT_V1_SECONDS, err);
}

int e2b_create_v2(struct call *call, struct error *err)
{
    return create(call, E2B_DEFAULT_SECONDS, err);
}

static void on_forked(void *context, const struct batch_result *result, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle_engine(call, failure))
        return;

    cJSON *list = cJSON_CreateArray();
    for (size_t i = 0; i < result->count; i++) {
        const struct child_result *child = &result->children[i];
        cJSON *json = cJSON_CreateObject();
        if (child->sandbox) {
            cJSON_AddItemToObject(json, "sandbox", e2b_access_json(child->sandbox));
        } else {
            struct error reported = engine_failure(child->failure);
            cJSON_AddItemToObject(json, "error", e2b_error_json(error_status(&reported), &reported));
        }
        cJSON_AddItemToArray(list, json);
    }
    call_reply(call, 201, list);
}

int e2b_fork(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct sandbox_options options = {.count =
                                          (size_t)fields_integer(&fields, "count", 1, SANDBOX_MAX_BATCH, 1)};
    options.spec.timeout_ms =
        1000 * fields_integer(&fields, "timeout", 1, MAX_TIMEOUT_SECONDS, E2B_DEFAULT_SECONDS);
    if (fields_close(&fields) < 0)
        return error_result(err);

    struct sandbox *source = call_sandbox(call, err);
    return call_await(call, source ? sandbox_fork(source, &options, on_forked, call, err) : NULL, err);
}

int e2b_get(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_any_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    cJSON *json = e2b_detail_json(call->api, sandbox_info(sandbox));
    /* SDKs 1.x connect with this. */
    json_add_text(json, "envdAccessToken", sandbox_info(sandbox)->access_token);
    call_reply(call, 200, json);
    return 0;
}

/* Of a sandbox that has ended, only the lineage's facts are left. */
int e2b_get_record(struct call *call, struct error *err)
{
    const struct node *node = tree_find(call->api->core, call->id);
    if (!node || node->kind != NODE_SANDBOX)
        return error_set(err, ENOENT, "sandbox \"%.100s\" was not found", call->id);
    const struct sandbox *sandbox = sandbox_find_any(call->api->core, call->id);
    cJSON *json = sandbox ? e2b_detail_json(call->api, sandbox_info(sandbox)) : cJSON_CreateObject();
    if (!sandbox) {
        json_add_text(json, "sandboxID", node->id);
        json_add_text(json, "templateID", node->root_id);
        json_add_text(json, "startedAt", timestamp_format(node->created_at_ms).text);
        json_add_text(json, "stoppedAt", timestamp_format(node->ended_at_ms).text);
        json_add_integer(json, "cpuCount", 0);
        json_add_integer(json, "memoryMB", 0);
        json_add_integer(json, "diskSizeMB", 0);
    }
    cJSON_AddFalseToObject(json, "retentionExpired");
    cJSON_AddFalseToObject(json, "eventsRetentionExpired");
    call_reply(call, 200, json);
    return 0;
}

int e2b_set_timeout(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    fields_require(&fields, "timeout");
    int64_t seconds = fields_integer(&fields, "timeout", -MAX_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS, 0);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : e2b_running_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    sandbox_set_timeout(sandbox, seconds * 1000);
    call_reply_recorded(call, 204, NULL);
    return 0;
}
