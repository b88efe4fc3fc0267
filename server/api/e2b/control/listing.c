/* Lists of sandboxes and snapshots, with their filters. */
#include "api/e2b/control/paging.h"
#include "api/e2b/e2b.h"
#include "coppice/memory.h"
#include "coppice/snapshot.h"
#include "coppice/text.h"

#include <string.h>

struct sandbox_filter {
    struct query metadata;
    char *template;
    int64_t started_after_ms;
    bool wants_running, wants_paused;
};

static void filter_free(struct sandbox_filter *filter)
{
    query_free(&filter->metadata);
    free(filter->template);
}

static int read_states(const struct query *query, struct sandbox_filter *filter, struct error *err)
{
    if (query_get(query, "state"))
        filter->wants_running = filter->wants_paused = false;
    for (size_t i = 0; i < query->count; i++) {
        if (!text_equal(query->arguments[i].name, "state"))
            continue;
        scoped_free char *states = xstrdup(query->arguments[i].value);
        for (char *rest = states, *state; (state = strsep(&rest, ","));) {
            if (text_equal(state, "running"))
                filter->wants_running = true;
            else if (text_equal(state, "paused"))
                filter->wants_paused = true;
            else
                return error_set(err, EINVAL, "\"state\" must be running or paused, not \"%.40s\"", state);
        }
    }
    return 0;
}

/* The SDKs encode each key and value, put them in a query, and send that as one argument. */
static int read_metadata(const char *text, struct query *pairs, struct error *err)
{
    if (query_parse(text, pairs, err) < 0)
        return error_wrap(err, "\"metadata\"");
    for (size_t i = 0; i < pairs->count; i++)
        if (!url_decode(pairs->arguments[i].name, false) || !url_decode(pairs->arguments[i].value, false))
            return error_set(err, EINVAL, "\"metadata\" holds a bad percent escape");
    return 0;
}

static int read_filter(const struct query *query, struct sandbox_filter *filter, struct error *err)
{
    const char *metadata = query_get(query, "metadata"), *template = query_get(query, "template");
    const char *started_after = query_get(query, "startedAfter");
    if (template)
        filter->template = without_default_tag(template);
    if (started_after && !timestamp_parse(started_after, &filter->started_after_ms))
        return error_set(err, EINVAL, "\"startedAfter\" must be an RFC 3339 time");
    if (metadata && read_metadata(metadata, &filter->metadata, err) < 0)
        return error_result(err);
    return read_states(query, filter, err);
}

static bool passes(const struct sandbox_filter *filter, const struct sandbox_info *sandbox)
{
    if (!(sandbox_is_paused(sandbox) ? filter->wants_paused : filter->wants_running) ||
        sandbox->created_at_ms < filter->started_after_ms)
        return false;
    if (filter->template && !text_equal(sandbox->spec.template_id, filter->template) &&
        !text_equal(sandbox->spec.template_name, filter->template))
        return false;
    for (size_t i = 0; i < filter->metadata.count; i++) {
        const struct http_field *wanted = &filter->metadata.arguments[i];
        if (!text_equal(pairs_get(&sandbox->metadata, wanted->name), wanted->value))
            return false;
    }
    return true;
}

static cJSON *describe_sandbox(struct call *call, const void *info)
{
    return e2b_detail_json(call->api, info);
}

static int list_sandboxes(struct call *call, int64_t default_limit, bool with_paused, struct error *err)
{
    const struct query *query = &call->http->query;
    scoped(page_free) struct page page = {0};
    scoped(filter_free) struct sandbox_filter filter = {.wants_running = true, .wants_paused = with_paused};
    if (e2b_check_query(call, "metadata, state, template, startedAfter, order, limit, nextToken", err) < 0 ||
        page_open(&page, query, default_limit, err) < 0 || read_filter(query, &filter, err) < 0)
        return error_result(err);

    for (struct sandbox *sandbox = sandbox_first(call->api->core); sandbox; sandbox = sandbox_next(sandbox)) {
        const struct sandbox_info *info = sandbox_info(sandbox);
        if (passes(&filter, info))
            page_offer(&page, info->serial, info);
    }
    call_reply(call, 200, page_json(&page, call, describe_sandbox));
    return 0;
}

int e2b_list_v1(struct call *call, struct error *err)
{
    return list_sandboxes(call, SANDBOX_MAX_LIVE, false, err);
}

int e2b_list_v2(struct call *call, struct error *err)
{
    return list_sandboxes(call, MAX_PAGE_ITEMS, true, err);
}

static cJSON *describe_snapshot(struct call *call, const void *info)
{
    (void)call;
    return e2b_snapshot_json(info);
}

/* A name without a tag stands for all of its tags. */
static bool is_called(const struct snapshot_info *snapshot, const char *given)
{
    scoped_free char *name = without_default_tag(given);
    const char *rest = text_after(snapshot->name, given);
    return text_equal(snapshot->id, name) || text_equal(snapshot->name, name) || (rest && *rest == ':');
}

int e2b_list_snapshots(struct call *call, struct error *err)
{
    const struct query *query = &call->http->query;
    scoped(page_free) struct page page = {0};
    if (e2b_check_query(call, "sandboxID, name, order, limit, nextToken", err) < 0 ||
        page_open(&page, query, MAX_PAGE_ITEMS, err) < 0)
        return error_result(err);

    const char *source = query_get(query, "sandboxID"), *name = query_get(query, "name");
    for (struct snapshot *each = snapshot_first(call->api->core); each; each = snapshot_next(each)) {
        const struct snapshot_info *info = snapshot_info(each);
        if (!info->is_template && (!source || text_equal(info->source_id, source)) &&
            (!name || is_called(info, name)))
            page_offer(&page, info->serial, info);
    }
    call_reply(call, 200, page_json(&page, call, describe_snapshot));
    return 0;
}
