#include "coppice/lineage.h"
#include "api/common/tree.h"
#include "api/native/native.h"
#include "coppice/audit.h"

int native_update_node(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    fields_require(&fields, "metadata");
    const cJSON *patch = fields_value(&fields, "metadata");
    const struct node *node =
        fields_close(&fields) < 0 ? NULL : node_update_metadata(call->api->core, call->id, patch, err);
    if (!node)
        return error_result(err);
    call_reply_recorded(call, 200, node_json(node));
    return 0;
}

static void on_answer(void *context, const char *json, size_t length, const struct error *failure)
{
    if (call_settle(context, failure))
        call_reply_bytes(context, 200, "application/json", json, length);
}

static int query(struct call *call, __typeof__(lineage_query) *start, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *sql = fields_text(&fields, "sql", REQUIRED);
    const cJSON *params = fields_value(&fields, "params");
    if (params && !cJSON_IsArray(params) && !cJSON_IsObject(params))
        fields_reject(&fields, "params", "must be an array or an object");
    if (fields_close(&fields) < 0)
        return error_result(err);
    return call_await(call, start(call->api->core, sql, params, on_answer, call, err), err);
}

int native_query(struct call *call, struct error *err)
{
    return query(call, lineage_query, err);
}

int native_query_audit(struct call *call, struct error *err)
{
    return query(call, audit_query, err);
}
