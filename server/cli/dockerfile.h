/* From a Dockerfile and its folder to a build's request. */
#pragma once

#include "api/json.h"

#define CONTEXT_MAX_PACKED_BYTES (1024 * MIB)

/* Fills `recipe` with the members that start a build. A COPY step lacks its hash. Changes `text`. */
int dockerfile_read(char *text, cJSON *recipe, struct error *err);

/* Packs what `pattern` matches in the current folder, less what its .dockerignore names. The hash covers
 * names, modes and contents, and not times. */
int context_pack(const char *pattern, struct buffer *archive, struct buffer *hash, struct error *err);
