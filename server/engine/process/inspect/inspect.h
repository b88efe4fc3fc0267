/* Looking at sandboxes from outside. */
#pragma once

#include "engine/process/layers/view.h"

struct engine_probe {
    struct engine_snapshot *origin; /* holds a reference */
    char id[SANDBOX_FOLDER_SIZE];
    pid_t pid;
};

/* usage.c: returns like open. */
int probe_open_upper(const struct engine_probe *probe);

/* baselines.c */
/* A snapshot with a baseline's layers over the image of `sibling`. */
int baseline_open(const struct engine_snapshot *sibling, const char *id, struct engine_snapshot **ret,
                  struct error *err);
