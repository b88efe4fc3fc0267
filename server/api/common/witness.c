#include "api/common/witness.h"

#include "api/dialects.h"
#include "coppice/audit.h"
#include "coppice/json_text.h"
#include "coppice/text.h"

#include <stdio.h>
#include <string.h>

/* These come by the keystroke, or are polled. Like reads of the server's state, they are recorded only when
 * they are denied. */
static const char *const chatter[] = {
    "/process.Process/SendInput",
    "/process.Process/Update",
    "/process.Process/List",
    "/filesystem.Filesystem/GetWatcherEvents",
    "/v1/sandboxes/*/ping",
    "/v1/audit",
    "command.input",
    "command.list",
    "terminal.resize",
    "process_stdin",
    "terminal_data",
    "terminal_resize",
};

/* The GETs that hand over what a sandbox holds, or open a session. */
static const char *const weighty_reads[] = {
    "/files", "/file", "/envs", "/ws", "/v1/ws", "/v1/snapshots/*/export", "/v1/sandboxes/*/diff",
};

static bool is_among(const char *pattern, const char *const *patterns, size_t count)
{
    while (count && !text_equal(pattern, patterns[count - 1]))
        count--;
    return count > 0;
}

static bool is_routine(const struct call *call)
{
    const struct route *route = call->route;
    if (call->dialect == &e2b_proxy_dialect)
        return true;
    if (route->access == PUBLIC)
        return !call->witness.credential;
    if (route->access == VIEWING || text_equal(route->method, "GET"))
        return !is_among(route->pattern, weighty_reads, ARRAY_LENGTH(weighty_reads));
    return is_among(route->pattern, chatter, ARRAY_LENGTH(chatter));
}

/* A sandbox's own 403, as for a file that its user may not read, is a failure and no denial. */
static bool is_denied(const struct call *call, int status)
{
    return (status == 401 || status == 403) &&
           (!call->witness.credential || (call->view_only && call->route->access != VIEWING));
}

static void add_ids(struct buffer *made, const cJSON *reply)
{
    static const char *const id_names[] = {"id", "sandboxID", "snapshotID"};
    for (const cJSON *member = reply ? reply->child : NULL; member; member = member->next) {
        if (!member->string || text_equal(member->string, "sandbox")) {
            add_ids(made, member);
        } else if (is_among(member->string, id_names, ARRAY_LENGTH(id_names))) {
            buffer_append_text(made, made->length ? "," : "[");
            /* json_add_text has quoted it already. What follows a dash in a sandbox's is a secret. */
            if (text_equal(member->string, "sandboxID"))
                buffer_printf(made, "\"%.*s\"", (int)strcspn(member->valuestring + 1, "-\""),
                              member->valuestring + 1);
            else if (cJSON_IsRaw(member))
                buffer_append_text(made, member->valuestring);
            else
                json_write(made, member);
        }
    }
}

/* A stranger chooses these bytes. */
static void copy_target(char target[static AUDIT_MAX_TARGET_BYTES + 1], const char *given)
{
    size_t length = utf8_complete_length(given, strnlen(given, AUDIT_MAX_TARGET_BYTES));
    snprintf(target, AUDIT_MAX_TARGET_BYTES + 1, "%.*s", (int)length, given);
    for (size_t at = 0, size; at < length; at += size ? size : 1)
        if (!(size = utf8_character_size(target + at, length - at)))
            target[at] = '?';
}

static const char *protocol_of(const struct call *call)
{
    if (!call->http || call->dialect == &ws_dialect)
        return "websocket";
    return call->dialect == &native_dialect ? "rest" : "e2b";
}

static const char *outcome_of(const struct call *call, int status)
{
    if (is_denied(call, status))
        return "denied";
    return !status ? "abandoned" : status < 400 ? "done" : "failed";
}

void witness_outcome(struct call *call, int status, const cJSON *reply)
{
    struct witness *witness = &call->witness;
    bool was_recorded = witness->is_recorded;
    witness->is_recorded = true;
    /* What a sandbox does to itself is not recorded, or it could push everything else out of the trail. */
    if (was_recorded || call->local.sandbox || !call->route || (is_routine(call) && !is_denied(call, status)))
        return;

    char action[128], target[AUDIT_MAX_TARGET_BYTES + 1];
    const char *method = call->http ? call->http->head.method : call->route->method;
    snprintf(action, sizeof action, "%.16s%s%s", method ? method : "", method ? " " : "",
             call->route->pattern);
    const char *named = call->id ? call->id : witness->source;
    copy_target(target, named ? named : "");
    scoped_buffer struct buffer made = {0};
    add_ids(&made, status == 201 ? reply : NULL);
    if (made.length)
        buffer_append_text(&made, "]");
    audit_record(
        call->api->core,
        &(struct audit_entry){.address = witness->peer.text,
                              .credential = witness->credential ? witness->credential : AUDIT_NO_CREDENTIAL,
                              .protocol = protocol_of(call),
                              .action = action,
                              .target = named ? target : NULL,
                              .outcome = outcome_of(call, status),
                              .status = status,
                              .made = made.data});
}
