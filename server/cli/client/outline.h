/* The lineage drawn as text. */
#pragma once

#include "cli/client/client.h"

struct outline {
    const char *root_id; /* NULL for every tree */
    bool live_only;
    bool json;
    /* Optional: the words after a node's ID and state, in place of its metadata. */
    void (*describe)(struct buffer *out, const cJSON *node);
};

/* Fetches the tree and prints it. */
int outline_print(struct client *client, const struct outline *outline, struct error *err);
