#pragma once

#include "engine/process/shared/state.h"

/* snapshot_store.c: whether this processor and this kernel can run the saved processes, if there are any. */
int state_check_processes_fit(const struct state *state, struct error *err);
