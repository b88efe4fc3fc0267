/* A sandbox's record is stored as JSON in its node. That holds no secret: its environment is in its stored
 * pause or with its agent, and its tokens follow from its ID. */
#include "coppice/engine.h"
#include "coppice/memory.h"
#include "coppice/store.h"
#include "core/sandbox/record.h"
#include "core/sandbox/spec.h"

char *sandbox_describe(const struct sandbox *sandbox, const struct stored_pause *pause)
{
    cJSON *record = cJSON_CreateObject();
    spec_describe(record, &sandbox->info.spec);
    if (pause) {
        record_add_text(record, "saved_id", pause->saved_id);
        cJSON_AddNumberToObject(record, "paused_at_ms", (double)pause->paused_at_ms);
        cJSON_AddNumberToObject(record, "expires_at_ms", (double)pause->expires_at_ms);
        record_add_text(record, "pause_error", pause->error);
    } else {
        cJSON_AddNumberToObject(record, "ends_at_ms", (double)sandbox->info.ends_at_ms);
        cJSON_AddBoolToObject(record, "has_changed", sandbox->last_change != NULL);
    }
    char *text = cJSON_PrintUnformatted(record);
    if (!text)
        abort();
    cJSON_Delete(record);
    return text;
}

static void describe_in_node(struct sandbox *sandbox, const struct stored_pause *pause)
{
    struct node *node = &sandbox->entry->node;
    free((void *)node->resumption);
    node->resumption = sandbox_describe(sandbox, pause);
    node->state = pause ? NODE_PAUSED : NODE_RUNNING;
}

void sandbox_announce(struct sandbox *sandbox, const struct stored_pause *pause)
{
    describe_in_node(sandbox, pause);
    tree_changed(sandbox->core, sandbox->entry);
}

/* A pause that is being committed has written it down already, and does so again if it fails. */
void sandbox_store(struct sandbox *sandbox)
{
    if (!sandbox->entry || sandbox->entry->node.state != NODE_RUNNING)
        return;
    describe_in_node(sandbox, NULL);
    store_record_node(sandbox->core->store, &sandbox->entry->node);
}

void sandbox_become_paused(struct sandbox *sandbox, const struct stored_pause *pause)
{
    struct sandbox_info *info = &sandbox->info;
    sandbox_become(sandbox, SANDBOX_PAUSED);
    snprintf(sandbox->saved_id, sizeof sandbox->saved_id, "%s", pause->saved_id);
    info->ends_at_ms = pause->paused_at_ms;
    info->expires_at_ms = pause->expires_at_ms;
    info->pause_error = pause->error ? xstrdup(pause->error) : NULL;
    pairs_free(&info->env);
}

static struct sandbox *load(struct core *core, struct tree_node *entry, const cJSON *record)
{
    struct sandbox_spec spec = spec_read(record);
    struct stored_pause pause = {
        .saved_id = record_text(record, "saved_id"),
        .paused_at_ms = record_number(record, "paused_at_ms", RECORD_MAX_MS),
        /* The last release also wrote this for the pauses of a stop, which nobody asked to expire. */
        .expires_at_ms =
            spec.lifecycle.retention_ms ? record_number(record, "expires_at_ms", RECORD_MAX_MS) : 0,
        .error = record_text(record, "pause_error"),
    };
    bool is_paused = entry->node.state == NODE_PAUSED;
    if (!spec.template_id || strlen(entry->node.id) != ID_LENGTH ||
        (is_paused && (!pause.saved_id || strlen(pause.saved_id) != ID_LENGTH)))
        return NULL;

    struct sandbox *sandbox = sandbox_new(core, entry->node.id);
    tree_hold(core, entry);
    sandbox_list(sandbox, entry);
    spec_copy(&sandbox->info.spec, &spec);
    metadata_read_texts(entry->node.metadata, &sandbox->info.metadata);
    sandbox->info.ends_at_ms = record_number(record, "ends_at_ms", RECORD_MAX_MS);
    if (is_paused || record_flag(record, "has_changed"))
        sandbox->last_change = is_paused ? "paused" : "resumed";
    if (is_paused) {
        sandbox->info.engine = engine_of_stored(pause.saved_id, NULL);
        sandbox_become_paused(sandbox, &pause);
    }
    sandbox_release(sandbox);
    return sandbox;
}

struct sandbox *sandbox_load(struct core *core, struct tree_node *entry)
{
    cJSON *record = cJSON_Parse(entry->node.resumption);
    struct sandbox *sandbox = load(core, entry, record);
    cJSON_Delete(record);
    return sandbox;
}
