#include "coppice/lineage.h"
#include "api/native/native.h"
#include "api/tree.h"

int native_update_node(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    fields_require(&fields, "metadata");
    const cJSON *patch = fields_value(&fields, "metadata");
    const struct node *node =
        fields_close(&fields) < 0 ? NULL : node_update_metadata(call->api->core, call->id, patch, err);
    if (!node)
        return error_result(err);
    call_reply(call, 200, node_json(node));
    return 0;
}
