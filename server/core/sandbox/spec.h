/* A sandbox's spec, and how it is written in the lineage. */
#pragma once

#include "coppice/sandbox.h"

#include <cjson/cJSON.h>

/* Replaces what *to held. */
void spec_copy(struct sandbox_spec *to, const struct sandbox_spec *from);
void spec_free(struct sandbox_spec *spec);
int spec_check(const struct sandbox_spec *spec, struct error *err);
/* Adds its members to a record. */
void spec_describe(cJSON *record, const struct sandbox_spec *spec);
/* The result points into the record. */
struct sandbox_spec spec_read(const cJSON *record);

/* What was asked for, and the usual where nothing was. */
struct sandbox_size size_with(struct sandbox_size usual, struct sandbox_size asked);
void size_describe(cJSON *record, struct sandbox_size size);
struct sandbox_size size_read(const cJSON *record);

/* Does nothing given NULL. */
void record_add_text(cJSON *record, const char *name, const char *text);
/* A member that is missing or out of range is NULL or 0. */
char *record_text(const cJSON *record, const char *name);
bool record_flag(const cJSON *record, const char *name);
int64_t record_number(const cJSON *record, const char *name, int64_t max);
#define RECORD_MAX_MS ((int64_t)1 << 53)
