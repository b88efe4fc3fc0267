/* Looking at sandboxes from outside. */
#pragma once

#include "engine/process/process_engine.h"

struct engine_probe {
    enum engine_kind kind;
    struct engine_snapshot *origin; /* holds a reference */
    char id[SANDBOX_FOLDER_SIZE];
    pid_t pid;
    struct volume_handle volume;
};

/* usage.c: so that what was written through mappings is in the volume. */
void probe_flush_mappings(const struct engine_probe *probe);

/* baselines.c: the caller owns a reference to *ret. */
int baseline_open(struct engine *engine, const char *id, const char *image_dir, struct version *ret,
                  struct error *err);
