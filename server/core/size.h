/* A size, as members of the JSON that a paused sandbox's or a template's node keeps. */
#pragma once

#include "coppice/limits.h"

#include <cjson/cJSON.h>

void size_describe(cJSON *record, struct sandbox_size size);
/* A member that is missing or out of range is zero. */
struct sandbox_size size_read(const cJSON *record);
