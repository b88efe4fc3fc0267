/* Reads the fields of a JSON object strictly. The first mistake is kept and later calls give their fallback,
 * so a handler reads everything and checks once, with fields_close. A null counts as absent. Text is borrowed
 * from the object. */
#pragma once

#include "api/common/json.h"
#include "coppice/pairs.h"

#include <stdbool.h>

#define FIELDS_MAX_KNOWN 24

struct fields {
    const cJSON *object; /* NULL if absent */
    struct error *err;
    bool ignores_unknown;
    const char *known[FIELDS_MAX_KNOWN];
    size_t known_count;
};

enum presence {
    OPTIONAL,
    REQUIRED,
};

/* `what` names the object in a message. */
struct fields fields_open(const cJSON *object, const char *what, struct error *err);
/* A nested object, which shares its parent's outcome and needs closing too. */
struct fields fields_object(struct fields *parent, const char *name, enum presence presence);
/* Fails also on a field that is given twice, or that was never asked for. Where those are ignored, another
 * spelling of a known one still fails, since it may be meant to protect something. */
int fields_close(struct fields *fields);

/* A value of any type, or NULL. */
const cJSON *fields_value(struct fields *fields, const char *name);
/* NULL if optional and absent; never NULL if required. */
const char *fields_text(struct fields *fields, const char *name, enum presence presence);
bool fields_boolean(struct fields *fields, const char *name, bool fallback);
int64_t fields_integer(struct fields *fields, const char *name, int64_t min, int64_t max, int64_t fallback);
/* Adds an object of strings to *pairs. */
void fields_pairs(struct fields *fields, const char *name, struct pairs *pairs);
/* An array of strings after `skip` empty slots, which *ret_count includes. The caller frees the array. */
const char **fields_texts(struct fields *fields, const char *name, size_t skip, size_t *ret_count);

void fields_require(struct fields *fields, const char *name);
/* An option that is not implemented. It may be absent, false, or an empty object or array. */
void fields_unsupported(struct fields *fields, const char *name);
/* Records a mistake that only the caller can see: `"NAME" PROBLEM`. */
void fields_reject(struct fields *fields, const char *name, const char *problem);
