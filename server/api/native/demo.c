#include "coppice/demo.h"
#include "api/native/native.h"

static void on_started(void *context, const char *root_id, const struct error *failure)
{
    struct call *call = context;
    call->state = NULL;
    if (failure) {
        call_fail_engine(call, failure);
        return;
    }
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "root_id", root_id);
    call_reply(call, 202, json);
}

static void give_up(void *demo)
{
    if (demo)
        demo_cancel(demo);
}

int native_start_demo(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    int64_t step_ms = fields_integer(&fields, "step_ms", 0, DEMO_MAX_STEP_MS, DEMO_DEFAULT_STEP_MS);
    struct snapshot *base = fields_close(&fields) < 0 ? NULL : call_snapshot(call, "base", err);
    call->state = base ? demo_start(call->api->core, base, step_ms, on_started, call, err) : NULL;
    call->free_state = give_up;
    return call->state ? 0 : error_result(err);
}
