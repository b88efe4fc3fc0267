/* A node's metadata is any JSON object. A sandbox's is the part of it that E2B's clients can read: strings.
 */
#include "coppice/json_text.h"
#include "coppice/lineage.h"
#include "coppice/memory.h"
#include "core/sandbox/record.h"

#include <cjson/cJSON.h>
#include <math.h>

void metadata_read_texts(const char *json, struct pairs *out)
{
    pairs_free(out);
    cJSON *object = cJSON_Parse(json);
    for (const cJSON *item = object ? object->child : NULL; item; item = item->next)
        if (item->string && cJSON_IsString(item))
            pairs_set(out, item->string, item->valuestring);
    cJSON_Delete(object);
}

/* Merging takes time with the square of an object's size. */
static int check_value(const cJSON *value, struct error *err)
{
    if (cJSON_IsNumber(value) && !isfinite(value->valuedouble))
        return error_set(err, EINVAL, "the metadata holds a number that is out of range");
    if (cJSON_IsObject(value) && cJSON_GetArraySize(value) > SANDBOX_MAX_PAIRS)
        return error_set(err, E2BIG, "the metadata has %d entries in one object; the limit is %d",
                         cJSON_GetArraySize(value), SANDBOX_MAX_PAIRS);
    for (const cJSON *member = value->child; member; member = member->next)
        if (check_value(member, err) < 0)
            return error_result(err);
    return 0;
}

/* Takes `target`, which may be NULL. */
static cJSON *apply_patch(cJSON *target, const cJSON *patch)
{
    if (!cJSON_IsObject(target) || !cJSON_IsObject(patch)) {
        cJSON_Delete(target);
        if (!cJSON_IsObject(patch))
            return cJSON_Duplicate(patch, true);
        target = cJSON_CreateObject();
    }
    for (const cJSON *member = patch->child; member; member = member->next) {
        cJSON *old = cJSON_DetachItemFromObjectCaseSensitive(target, member->string);
        if (cJSON_IsNull(member))
            cJSON_Delete(old);
        else
            cJSON_AddItemToObject(target, member->string, apply_patch(old, member));
    }
    return target;
}

static int merge(const char *metadata, const cJSON *patch, struct buffer *out, struct error *err)
{
    if (!cJSON_IsObject(patch))
        return error_set(err, EINVAL, "\"metadata\" must be an object");
    if (check_value(patch, err) < 0)
        return error_result(err);
    cJSON *merged = apply_patch(cJSON_Parse(metadata), patch);
    int r = check_value(merged, err);
    json_write(out, merged);
    cJSON_Delete(merged);
    if (r == 0 && out->length > SANDBOX_MAX_PAIRS_BYTES && out->length > strlen(metadata))
        return error_set(err, E2BIG, "the metadata would have %zu bytes; the limit is %zu", out->length,
                         SANDBOX_MAX_PAIRS_BYTES);
    return r;
}

static int replace(struct core *core, struct tree_node *entry, const struct buffer *json, struct error *err)
{
    size_t old_bytes = strlen(entry->node.metadata);
    if (json->length <= old_bytes)
        tree_release_metadata(core, old_bytes - json->length);
    else if (tree_reserve_metadata(core, json->length - old_bytes, err) < 0)
        return error_result(err);
    free((void *)entry->node.metadata);
    entry->node.metadata = xstrdup(json->data);
    if (entry->node.kind == NODE_SANDBOX && entry->owner)
        metadata_read_texts(json->data, &((struct sandbox *)entry->owner)->info.metadata);
    tree_changed(core, entry);
    return 0;
}

const struct node *node_update_metadata(struct core *core, const char *id, const cJSON *patch,
                                        struct error *err)
{
    struct tree_node *entry = tree_lookup(core, id);
    if (!entry) {
        error_describe(err, ENOENT, "node \"%.100s\" was not found in the tree", id);
        return NULL;
    }
    scoped_buffer struct buffer json = {0};
    if (merge(entry->node.metadata, patch, &json, err) < 0)
        return NULL;
    /* Making room must not push out the node itself. */
    tree_hold(core, entry);
    int r = replace(core, entry, &json, err);
    tree_release(core, entry);
    return r < 0 ? NULL : &entry->node;
}
