/* Making layers. Both calls run after the sandbox has thawed, and read only what can no longer change. */
#pragma once

#include "engine/process/layers/scan.h"

/* Making a file costs about as much as copying this many bytes. */
#define ENTRY_WEIGHT (32 * KIB)

struct new_layer {
    char name[OBJECT_NAME_SIZE]; /* holds a reference; empty if there is no layer */
    uint64_t data_bytes, entries;
};

/* Returns its root folder, open. */
int new_layer_create(struct engine *engine, struct new_layer *layer);
void new_layer_release(struct engine *engine, struct new_layer *layer);
void new_layer_count(struct new_layer *layer, const struct stat *status);

/* Fills state->layers: a layer with what changed, unless nothing did, over those of an earlier snapshot. */
int stack_add_changes(const struct engine_sandbox *sandbox, struct scan *scan, struct state *state,
                      struct new_layer *layer, struct error *err);

/* Merges the topmost of state->layers if they have piled up. `top` is the first of them and not yet in use;
 * the merged layer takes its place. */
int stack_compact(struct engine *engine, struct state *state, int scratch_fd, struct new_layer *top,
                  struct error *err);

static inline struct saved_layer new_layer_saved(const struct new_layer *layer, struct state *state)
{
    return (struct saved_layer){state_keep_text(state, layer->name),
                                layer->data_bytes + layer->entries * ENTRY_WEIGHT};
}

/* Whether a folder is half read, so that a child should list it in the same order. */
static inline bool listings_are_midway(const struct state *state)
{
    table_for_each (file, state->files)
        if (file->is_listing && file->details.size)
            return true;
    return false;
}
