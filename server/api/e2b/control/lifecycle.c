/* Pausing and resuming. */
#include "api/e2b/e2b.h"
#include "coppice/clock.h"
#include "coppice/memory.h"

#define MIN_RETENTION_SECONDS 3600
#define MAX_RETENTION_SECONDS ((int64_t)36525 * 24 * 3600)

static int64_t read_retention_ms(struct fields *fields)
{
    return 1000 *
           fields_integer(fields, "pausedRetentionSeconds", MIN_RETENTION_SECONDS, MAX_RETENTION_SECONDS, 0);
}

void e2b_read_lifecycle(struct fields *fields, struct lifecycle *lifecycle)
{
    lifecycle->auto_pause = fields_boolean(fields, "autoPause", false);
    lifecycle->auto_pause_files_only = !fields_boolean(fields, "autoPauseMemory", true);
    lifecycle->retention_ms = read_retention_ms(fields);
    struct fields resume = fields_object(fields, "autoResume", OPTIONAL);
    lifecycle->auto_resume = fields_boolean(&resume, "enabled", false);
    fields_close(&resume);
    if (lifecycle->auto_pause_files_only && (!lifecycle->auto_pause || lifecycle->auto_resume))
        fields_reject(fields, "autoPauseMemory",
                      "can be false only with \"autoPause\" and without \"autoResume\"");
}

static void on_paused(void *context, const struct error *failure)
{
    struct call *call = context;
    call->operation = NULL;
    if (!failure)
        call_reply(call, 204, NULL);
    else if (failure->code == ENOTSUP)
        e2b_send_error(call, 422, failure); /* the SDKs would take the usual 409 for "already paused" */
    else
        call_fail_engine(call, failure);
}

int e2b_pause(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    bool files_only = !fields_boolean(&fields, "memory", true);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    return call_await(call, sandbox ? sandbox_pause(sandbox, files_only, on_paused, call, err) : NULL, err);
}

static void on_retention_set(void *call, const struct error *failure)
{
    if (call_settle(call, failure))
        call_reply(call, 204, NULL);
}

int e2b_set_retention(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    int64_t retention_ms = read_retention_ms(&fields);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    return call_await(
        call, sandbox ? sandbox_set_retention(sandbox, retention_ms, on_retention_set, call, err) : NULL,
        err);
}

static void reply_with_access(struct call *call, int status)
{
    struct error err;
    struct sandbox *sandbox = call_any_sandbox(call, &err);
    if (sandbox)
        call_reply_recorded(call, status, e2b_access_json(sandbox_info(sandbox)));
    else
        call_fail(call, &err);
}

static void on_resumed(void *context, const struct error *failure)
{
    struct call *call = context;
    if (call_settle_engine(call, failure))
        reply_with_access(call, 201);
}

/* Never brings the deadline nearer. */
static void extend_deadline(struct sandbox *sandbox, int64_t timeout_ms)
{
    int64_t ends_at_ms = sandbox_info(sandbox)->ends_at_ms;
    if (ends_at_ms && ends_at_ms < unix_time_ms() + timeout_ms)
        sandbox_set_timeout(sandbox, timeout_ms);
}

int e2b_refresh(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    int64_t seconds = fields_integer(&fields, "duration", 0, MAX_TIMEOUT_SECONDS, 0);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : e2b_running_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    extend_deadline(sandbox, 1000 * (seconds > E2B_DEFAULT_V1_SECONDS ? seconds : E2B_DEFAULT_V1_SECONDS));
    call_reply_recorded(call, 204, NULL);
    return 0;
}

static void on_connected(void *context, const struct error *failure)
{
    struct call *call = context;
    struct sandbox *sandbox = sandbox_find(call->api->core, call->id);
    if (!failure || failure->code != EALREADY || !sandbox) {
        on_resumed(call, failure);
        return;
    }
    call->operation = NULL;
    const struct resume_options *options = call->state;
    extend_deadline(sandbox, options->timeout_ms);
    reply_with_access(call, 200);
}

/* The result belongs to the call. */
static struct resume_options *read_options(struct call *call, struct fields *fields, int64_t default_seconds)
{
    struct resume_options *options = call->state = xcalloc(1, sizeof *options);
    call->free_state = free;
    options->timeout_ms = 1000 * fields_integer(fields, "timeout", 0, MAX_TIMEOUT_SECONDS, default_seconds);
    options->files_only = !fields_boolean(fields, "memory", true);
    options->size = e2b_read_size(fields, "cpuCount", "memoryMB");
    return options;
}

int e2b_connect(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const struct resume_options *options = read_options(call, &fields, E2B_DEFAULT_SECONDS);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    return call_await(call, sandbox ? sandbox_resume(sandbox, options, on_connected, call, err) : NULL, err);
}

int e2b_resume(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct resume_options *options = read_options(call, &fields, E2B_DEFAULT_V1_SECONDS);
    options->sets_auto_pause = fields_value(&fields, "autoPause");
    options->auto_pause = fields_boolean(&fields, "autoPause", false);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    return call_await(call, sandbox ? sandbox_resume(sandbox, options, on_resumed, call, err) : NULL, err);
}
