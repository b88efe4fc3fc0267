/* Sizes that are asked for, and that the JSON of a paused sandbox's or a template's node keeps. */
#pragma once

#include "coppice/limits.h"

#include <cjson/cJSON.h>

/* Each member of `asked`, unless it is zero. */
struct sandbox_size size_with(struct sandbox_size usual, struct sandbox_size asked);
void size_describe(cJSON *record, struct sandbox_size size);
/* A member that is missing or out of range is zero. */
struct sandbox_size size_read(const cJSON *record);
