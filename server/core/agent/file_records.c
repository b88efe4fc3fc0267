/* Reads the records of coppice/wire_files.h, which are hostile. */
#include "coppice/memory.h"
#include "coppice/wire_files.h"
#include "core/agent/file_requests.h"

#include <limits.h>

static const char *get_path(struct wire_reader *in)
{
    const char *path = wire_get_text(in);
    in->failed |= *path != '/' || strlen(path) >= PATH_MAX;
    return in->failed ? "/" : path;
}

bool file_entry_decode(struct wire_reader record, struct file_entry *ret)
{
    struct wire_reader *in = &record;
    ret->path = get_path(in);
    ret->name = ret->path[1] ? strrchr(ret->path, '/') + 1 : ret->path;
    ret->mode = (mode_t)wire_get_number(in, UINT16_MAX);
    ret->target_mode = (mode_t)wire_get_number(in, UINT16_MAX);
    ret->size_bytes = wire_get_number(in, INT64_MAX);
    ret->modified_ms = (int64_t)wire_get_number(in, WIRE_MAX_MODIFIED_MS);
    ret->owner = wire_get_text(in);
    ret->group = wire_get_text(in);
    const char *link_target = wire_get_text(in);
    ret->link_target = *link_target ? link_target : NULL;
    for (size_t count = 0; in->left && !in->failed && count < WIRE_MAX_METADATA_PAIRS; count++) {
        const char *key = wire_get_text(in);
        pairs_set(&ret->metadata, key, wire_get_text(in));
    }
    return wire_is_complete(in);
}

bool file_event_decode(struct wire_reader record, struct file_event *ret, struct file_entry *ret_entry)
{
    struct wire_reader *in = &record;
    ret->change = wire_get_number(in, FILE_ATTRIBUTES_CHANGED);
    ret->is_folder = wire_get_number(in, true);
    ret->path = get_path(in);
    const char *name = ret->path + wire_get_number(in, strlen(ret->path));
    ret->name = *name ? name : ".";
    ret->entry = in->left ? ret_entry : NULL;
    return !in->failed && (!in->left || file_entry_decode(record, ret_entry));
}
