/* A sandbox's samples, as E2B's metrics. */
#include "api/e2b/e2b.h"
#include "coppice/clock.h"
#include "coppice/lineage.h"
#include "coppice/memory.h"
#include "coppice/samples.h"
#include "coppice/text.h"

#include <string.h>

#define MAX_SANDBOXES 100

struct period {
    int64_t start, end; /* Unix seconds, both included */
};

static double busy_percent(const struct sample *sample, struct sandbox_size size)
{
    double percent = 100 * sample->busy_cpus / (double)size.cpus;
    return percent < 100 ? (double)(int)(percent * 100) / 100 : 100;
}

static cJSON *metric_json(const struct api *api, const struct sandbox *sandbox, const struct sample *sample)
{
    struct sandbox_size size =
        api_granted_size(api, sandbox_info(sandbox)->engine, sandbox_info(sandbox)->spec.size);
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "timestamp", timestamp_format(sample->time_ms).text);
    json_add_integer(json, "timestampUnix", sample->time_ms / 1000);
    json_add_integer(json, "cpuCount", size.cpus);
    cJSON_AddNumberToObject(json, "cpuUsedPct", busy_percent(sample, size));
    json_add_integer(json, "memUsed", (int64_t)sample->private_bytes);
    json_add_integer(json, "memCache", (int64_t)sample->shared_bytes);
    json_add_integer(json, "memTotal", size.memory_mib * (int64_t)MIB);
    json_add_integer(json, "diskUsed", (int64_t)sample->disk_bytes);
    json_add_integer(json, "diskTotal", api->disk_mib * (int64_t)MIB);
    return json;
}

static void reply_with_samples(struct call *call)
{
    struct error err;
    struct sandbox *sandbox = call_any_sandbox(call, &err);
    if (!sandbox) {
        call_fail(call, &err);
        return;
    }
    const struct period *period = call->state;
    size_t count;
    const struct sample *samples = sandbox_samples(sandbox, &count);
    cJSON *list = cJSON_CreateArray();
    for (size_t i = 0; i < count; i++)
        if (samples[i].time_ms / 1000 >= period->start && samples[i].time_ms / 1000 <= period->end)
            cJSON_AddItemToArray(list, metric_json(call->api, sandbox, &samples[i]));
    call_reply(call, 200, list);
}

static void on_measured(void *context, const struct usage *usage, const struct error *failure)
{
    (void)usage;
    /* If a pause overtook the measurement, the earlier samples still stand. */
    if (call_settle(context, failure && failure->code == ERROR_SANDBOX_ENDED ? NULL : failure))
        reply_with_samples(context);
}

int e2b_get_metrics(struct call *call, struct error *err)
{
    struct period *period = call->state = xcalloc(1, sizeof *period);
    call->free_state = free;
    period->end = INT64_MAX;
    if (e2b_check_query(call, "start, end", err) < 0 ||
        e2b_query_integer(call, "start", 0, INT64_MAX, &period->start, err) < 0 ||
        e2b_query_integer(call, "end", period->start, INT64_MAX, &period->end, err) < 0)
        return error_result(err);

    struct sandbox *sandbox = sandbox_find(call->api->core, call->id);
    if (sandbox && period->end >= unix_time_ms() / 1000)
        return call_await(call, sandbox_measure(sandbox, on_measured, call, err), err);
    reply_with_samples(call);
    return 0;
}

int e2b_list_metrics(struct call *call, struct error *err)
{
    if (e2b_check_query(call, "sandbox_ids", err) < 0)
        return error_result(err);
    const char *given = query_get(&call->http->query, "sandbox_ids");
    scoped_free char *ids = given ? xstrdup(given) : NULL;
    scoped_json cJSON *json = cJSON_CreateObject();
    cJSON *latest = cJSON_AddObjectToObject(json, "sandboxes");
    size_t named = 0;
    for (char *rest = ids, *id; (id = strsep(&rest, ",")) && ++named <= MAX_SANDBOXES;) {
        struct sandbox *sandbox = sandbox_find(call->api->core, id);
        size_t count = 0;
        const struct sample *samples = sandbox ? sandbox_samples(sandbox, &count) : NULL;
        if (count && !cJSON_HasObjectItem(latest, id))
            cJSON_AddItemToObject(latest, id, metric_json(call->api, sandbox, &samples[count - 1]));
    }
    if (!named || named > MAX_SANDBOXES)
        return error_set(err, EINVAL, "\"sandbox_ids\" must name 1 to %d sandboxes", MAX_SANDBOXES);
    call_reply(call, 200, take_pointer(&json));
    return 0;
}

static void reply_as_envd(void *context, const struct usage *usage, const struct error *failure)
{
    struct call *call = context;
    struct error err;
    struct sandbox *sandbox = failure ? NULL : call_sandbox(call, &err);
    if (!call_settle(call, sandbox ? NULL : failure ? failure : &err))
        return;
    struct sandbox_size size =
        api_granted_size(call->api, sandbox_info(sandbox)->engine, sandbox_info(sandbox)->spec.size);
    size_t count;
    const struct sample *samples = sandbox_samples(sandbox, &count);
    cJSON *json = cJSON_CreateObject();
    json_add_integer(json, "ts", unix_time_ms() / 1000);
    json_add_integer(json, "cpu_count", size.cpus);
    cJSON_AddNumberToObject(json, "cpu_used_pct", count ? busy_percent(&samples[count - 1], size) : 0);
    json_add_integer(json, "mem_total", size.memory_mib * (int64_t)MIB);
    json_add_integer(json, "mem_total_mib", size.memory_mib);
    json_add_integer(json, "mem_used", (int64_t)usage->private_bytes);
    json_add_integer(json, "mem_used_mib", (int64_t)(usage->private_bytes / MIB));
    json_add_integer(json, "mem_cache", (int64_t)usage->shared_bytes);
    json_add_integer(json, "disk_used", (int64_t)usage->disk_bytes);
    json_add_integer(json, "disk_total", call->api->disk_mib * (int64_t)MIB);
    call_reply(call, 200, json);
}

int envd_get_metrics(struct call *call, struct error *err)
{
    struct sandbox *sandbox = call_sandbox(call, err);
    return call_await(call, sandbox ? sandbox_measure(sandbox, reply_as_envd, call, err) : NULL, err);
}
