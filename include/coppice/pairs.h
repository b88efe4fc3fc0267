/* Text keys with text values, in the order given: metadata and environments. A zeroed struct is empty. */
#pragma once

#include "coppice/scope.h"

#include <stddef.h>

struct pair {
    char *key;
    char *value;
};

struct pairs {
    struct pair *items;
    size_t count;
};

#define scoped_pairs scoped(pairs_free)

void pairs_free(struct pairs *pairs);

/* Copies both, replacing an earlier value. Takes linear time, so bound the count first. */
void pairs_set(struct pairs *pairs, const char *key, const char *value);
/* Sets every pair of `from`. */
void pairs_merge(struct pairs *pairs, const struct pairs *from);
/* NULL if the key is absent. */
const char *pairs_get(const struct pairs *pairs, const char *key);
