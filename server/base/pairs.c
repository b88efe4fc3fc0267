#include "coppice/pairs.h"

#include "coppice/memory.h"

#include <string.h>

static struct pair *find(const struct pairs *pairs, const char *key)
{
    for (size_t i = 0; i < pairs->count; i++)
        if (strcmp(pairs->items[i].key, key) == 0)
            return &pairs->items[i];
    return NULL;
}

void pairs_free(struct pairs *pairs)
{
    for (size_t i = 0; i < pairs->count; i++) {
        free(pairs->items[i].key);
        free(pairs->items[i].value);
    }
    free(pairs->items);
    *pairs = (struct pairs){0};
}

void pairs_set(struct pairs *pairs, const char *key, const char *value)
{
    char *copy = xstrdup(value);
    struct pair *pair = find(pairs, key);
    if (pair) {
        free(pair->value);
        pair->value = copy;
        return;
    }
    pairs->items = xreallocarray(pairs->items, pairs->count + 1, sizeof *pairs->items);
    pairs->items[pairs->count++] = (struct pair){.key = xstrdup(key), .value = copy};
}

void pairs_merge(struct pairs *pairs, const struct pairs *from)
{
    if (pairs->count) {
        for (size_t i = 0; i < from->count; i++)
            pairs_set(pairs, from->items[i].key, from->items[i].value);
        return;
    }
    /* A plain copy, made once for each child of a fork, needs no search. */
    if (from->count)
        pairs->items = xreallocarray(pairs->items, from->count, sizeof *pairs->items);
    for (size_t i = 0; i < from->count; i++)
        pairs->items[i] = (struct pair){xstrdup(from->items[i].key), xstrdup(from->items[i].value)};
    pairs->count = from->count;
}

const char *pairs_get(const struct pairs *pairs, const char *key)
{
    const struct pair *pair = find(pairs, key);
    return pair ? pair->value : NULL;
}
