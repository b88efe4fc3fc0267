/* What the rest of the core needs of built templates. build.h is for their own files. */
#pragma once

#include "core/snapshot/snapshot.h"

/* Follows tree_open. Blocks. builds_close is due even after a failure. */
int builds_open(struct core *core, const struct core_config *config, struct error *err);
void builds_stop(struct core *core);
bool builds_are_pending(const struct core *core);
void builds_close(struct core *core);
/* Drops the cached steps and the uploads, and begins to remove the pulled images that nothing stands on. No
 * build may be pending. */
void builds_empty_caches(struct core *core);
/* Blocks until that removal is over, after which other threads may add images. */
void images_await_sweep(void);
/* Appends the IDs of the cached steps' stored snapshots, as pointers. */
void builds_list_cached(const struct core *core, struct buffer *ids);

struct template_info *template_from_node(const struct node *node);
void template_free(struct template_info *template);
struct snapshot *template_find(struct core *core, const char *reference);
void templates_delete_untagged(struct core *core);
