#pragma once

#include "engine/overlay/view.h"
#include "engine/process/process_engine.h"

/* The root of a snapshot's layers and image. Returns -1 and sets errno on failure. */
int view_open(const struct engine *engine, const struct state *state, unsigned base, struct view *out);
