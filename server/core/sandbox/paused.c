/* A paused sandbox is a stored snapshot, which has its environment, and a row of the lineage, which has the
 * rest. It has no process, no channel and nothing open in the engine. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "core/sandbox/size.h"
#include "core/state.h"

#include <cjson/cJSON.h>
#include <stdio.h>

struct sandbox *paused_new(struct core *core, const char *saved_id, int64_t paused_at_ms)
{
    struct sandbox *sandbox = xcalloc(1, sizeof *sandbox);
    sandbox->core = core;
    sandbox->holds = 1;
    sandbox->is_successor = true;
    sandbox->info = (struct sandbox_info){.id = sandbox->id, .ends_at_ms = paused_at_ms, .paused = true};
    memcpy(sandbox->saved_id, saved_id, sizeof sandbox->saved_id);
    list_init(&sandbox->commands);
    list_init(&sandbox->ended_commands);
    list_init(&sandbox->interpreter.contexts);
    core->paused_count++;
    return sandbox;
}

static void describe_ingress(cJSON *json, const struct ingress *ingress)
{
    cJSON_AddBoolToObject(json, "needs_token", ingress->needs_token);
    cJSON_AddBoolToObject(json, "hides_localhost", ingress->hides_localhost);
    cJSON_AddBoolToObject(json, "id_holds_secret", ingress->id_holds_secret);
    cJSON_AddStringToObject(json, "host_mask", ingress->host_mask);
    cJSON *ports = cJSON_AddArrayToObject(json, "tls_ports");
    for (size_t i = 0; i < ingress->tls_port_count; i++)
        cJSON_AddItemToArray(ports, cJSON_CreateNumber(ingress->tls_ports[i]));
}

char *paused_describe(const struct sandbox_info *info, const char *saved_id, int64_t paused_at_ms,
                      int64_t expires_at_ms, const char *pause_error)
{
    cJSON *json = cJSON_CreateObject();
    cJSON_AddStringToObject(json, "saved_id", saved_id);
    cJSON_AddNumberToObject(json, "paused_at_ms", (double)paused_at_ms);
    cJSON_AddNumberToObject(json, "expires_at_ms", (double)expires_at_ms);
    if (pause_error)
        cJSON_AddStringToObject(json, "pause_error", pause_error);
    cJSON_AddNumberToObject(json, "timeout_ms", (double)info->timeout_ms);
    cJSON_AddStringToObject(json, "template_id", info->template_id);
    if (info->template_name)
        cJSON_AddStringToObject(json, "template_name", info->template_name);
    size_describe(json, info->size);
    cJSON_AddBoolToObject(json, "auto_pause", info->lifecycle.auto_pause);
    cJSON_AddBoolToObject(json, "auto_pause_files_only", info->lifecycle.auto_pause_files_only);
    cJSON_AddBoolToObject(json, "auto_resume", info->lifecycle.auto_resume);
    cJSON_AddNumberToObject(json, "retention_ms", (double)info->lifecycle.retention_ms);
    describe_ingress(cJSON_AddObjectToObject(json, "ingress"), &info->ingress);
    cJSON_AddBoolToObject(json, "no_internet", info->egress.no_internet);
    if (info->egress.allow)
        cJSON_AddStringToObject(json, "allow_out", info->egress.allow);
    if (info->egress.deny)
        cJSON_AddStringToObject(json, "deny_out", info->egress.deny);
    char *text = cJSON_PrintUnformatted(json);
    if (!text)
        abort();
    cJSON_Delete(json);
    return text;
}

static const char *get_text(const cJSON *json, const char *name)
{
    return cJSON_GetStringValue(cJSON_GetObjectItem(json, name));
}

static int64_t get_milliseconds(const cJSON *json, const char *name)
{
    double value = cJSON_GetNumberValue(cJSON_GetObjectItem(json, name));
    return value > 0 && value < 0x1p53 ? (int64_t)value : 0;
}

static void read_ingress(const cJSON *json, struct ingress *ingress)
{
    const char *mask = get_text(json, "host_mask");
    snprintf(ingress->host_mask, sizeof ingress->host_mask, "%s", mask ? mask : "");
    ingress->needs_token = cJSON_IsTrue(cJSON_GetObjectItem(json, "needs_token"));
    ingress->hides_localhost = cJSON_IsTrue(cJSON_GetObjectItem(json, "hides_localhost"));
    ingress->id_holds_secret = cJSON_IsTrue(cJSON_GetObjectItem(json, "id_holds_secret"));
    const cJSON *port = cJSON_GetArrayItem(cJSON_GetObjectItem(json, "tls_ports"), 0);
    for (; port && ingress->tls_port_count < INGRESS_MAX_TLS_PORTS; port = port->next)
        ingress->tls_ports[ingress->tls_port_count++] = (uint16_t)port->valueint;
}

/* Takes over a hold on the node, unless its record is damaged. */
static bool list_paused(struct core *core, struct tree_node *entry, const cJSON *record)
{
    const char *saved_id = get_text(record, "saved_id"), *template_id = get_text(record, "template_id");
    const char *template_name = get_text(record, "template_name"),
               *pause_error = get_text(record, "pause_error");
    if (!saved_id || !template_id || strlen(saved_id) != ID_LENGTH || strlen(entry->node.id) != ID_LENGTH)
        return false;

    struct sandbox *sandbox = paused_new(core, saved_id, get_milliseconds(record, "paused_at_ms"));
    memcpy(sandbox->id, entry->node.id, sizeof sandbox->id);
    sandbox->entry = entry;
    entry->owner = sandbox;
    list_append(&core->sandboxes, &sandbox->link);

    struct sandbox_info *info = &sandbox->info;
    info->parent_id = entry->node.parent_id;
    info->template_id = xstrdup(template_id);
    info->template_name = template_name ? xstrdup(template_name) : NULL;
    info->pause_error = pause_error ? xstrdup(pause_error) : NULL;
    info->serial = ++core->last_serial;
    info->created_at_ms = entry->node.created_at_ms;
    info->timeout_ms = get_milliseconds(record, "timeout_ms");
    info->size = size_read(record);
    info->lifecycle = (struct lifecycle){
        .auto_pause = cJSON_IsTrue(cJSON_GetObjectItem(record, "auto_pause")),
        .auto_pause_files_only = cJSON_IsTrue(cJSON_GetObjectItem(record, "auto_pause_files_only")),
        .auto_resume = cJSON_IsTrue(cJSON_GetObjectItem(record, "auto_resume")),
        .retention_ms = get_milliseconds(record, "retention_ms"),
    };
    /* The last release also wrote this for the pauses of a stop, which nobody asked to expire. */
    info->expires_at_ms = info->lifecycle.retention_ms ? get_milliseconds(record, "expires_at_ms") : 0;
    read_ingress(cJSON_GetObjectItem(record, "ingress"), &info->ingress);
    egress_rules_copy(&info->egress,
                      &(struct egress_rules){cJSON_IsTrue(cJSON_GetObjectItem(record, "no_internet")),
                                             (char *)get_text(record, "allow_out"),
                                             (char *)get_text(record, "deny_out")});
    metadata_read_texts(entry->node.metadata, &info->metadata);
    tokens_derive(core, info);
    return true;
}

void paused_load(struct core *core)
{
    list_for_each (struct tree_node, entry, &core->tree.nodes, link) {
        if (entry->node.state != NODE_PAUSED)
            continue;
        tree_hold(core, entry);
        cJSON *record = cJSON_Parse(entry->node.resumption);
        if (!list_paused(core, entry, record)) {
            tree_end(core, entry, NODE_FAILED, "the record of its pause is damaged");
            tree_release(core, entry);
        }
        cJSON_Delete(record);
    }
}

struct discard {
    struct list link; /* while it is put off */
    struct core *core;
    bool has_ended, needs_tombstone;
    char sandbox_id[ID_LENGTH + 1], saved_id[ID_LENGTH + 1];
};

static void discard_in_engine(void *job)
{
    const struct discard *discard = job;
    if (discard->needs_tombstone)
        tombstone_leave(discard->core, discard->sandbox_id);
    engine_snapshot_discard(discard->core->engine, discard->saved_id);
}

/* While the row may still say "paused", a crash would bring the pause back, so its files must stay. Those of
 * a sandbox that has ended go all the same, since a full disk needs the space before it can take the row. */
static void on_recorded(void *context, const struct error *failure)
{
    struct discard *discard = context;
    discard->needs_tombstone = failure;
    if (!failure || discard->has_ended)
        workers_submit(discard->core->teardowns, discard_in_engine, free, discard);
    else
        list_append(&discard->core->put_off_discards, &discard->link);
}

void paused_discard(struct core *core, const struct tree_node *entry, const char *saved_id)
{
    struct discard *discard = xcalloc(1, sizeof *discard);
    *discard = (struct discard){.core = core, .has_ended = entry->node.ended_at_ms};
    snprintf(discard->sandbox_id, sizeof discard->sandbox_id, "%s", entry->node.id);
    memcpy(discard->saved_id, saved_id, sizeof discard->saved_id);
    store_sync(core->store, on_recorded, discard);
}

void paused_keep_up(struct core *core)
{
    for (struct discard *discard; (discard = list_pop(&core->put_off_discards, struct discard, link));)
        store_sync(core->store, on_recorded, discard);
    int64_t now_ms = unix_time_ms();
    list_for_each (struct sandbox, sandbox, &core->sandboxes, link)
        if (sandbox->info.expires_at_ms && sandbox->info.expires_at_ms <= now_ms &&
            !sandbox_is_changing(sandbox))
            sandbox_end(sandbox, NODE_ENDED, "timed out");
}

void paused_close(struct core *core)
{
    for (struct discard *discard; (discard = list_pop(&core->put_off_discards, struct discard, link));)
        free(discard);
    for (struct sandbox *paused; (paused = list_pop(&core->sandboxes, struct sandbox, link));)
        sandbox_release(paused);
}
