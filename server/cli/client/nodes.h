/* What the client subcommands share about nodes. */
#pragma once

#include "cli/client/client.h"

/* The ID that a user means by an ID, a unique beginning of one, or the name of a template or snapshot. The
 * caller frees it. It is safe in a path. */
int node_resolve(struct client *client, const char *name, char **ret_id, struct error *err);
bool id_is_sandbox(const char *id);

/* Starts children of any node, and gives the server's list of them. */
int children_start(struct client *client, const char *id, const struct settings *settings,
                   int64_t timeout_secs, cJSON **ret, struct error *err);

/* Its tag, or with --json all of it. */
void print_snapshot(const struct settings *settings, const cJSON *snapshot);

/* Appends key=value for each member, separated by spaces. The result is not yet fit to print. */
void append_metadata(struct buffer *out, const cJSON *metadata);
