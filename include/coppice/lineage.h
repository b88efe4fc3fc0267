/* Annotating and querying the lineage. The rules in core.h apply. */
#pragma once

#include "coppice/events.h"
#include "coppice/inspection.h"

struct cJSON;

/* Applies a JSON merge patch (RFC 7396) to the metadata of any node in the tree, ended or not, and announces
 * the change. Returns the node, or NULL. The members that are strings become a live sandbox's own metadata,
 * which its forks inherit; numbers, such as a score, stay with the node. */
const struct node *node_update_metadata(struct core *core, const char *id, const struct cJSON *patch,
                                        struct error *err);

typedef void query_callback(void *context, const char *json, size_t length, const struct error *failure);

/* Runs one read-only statement, which sees all that has happened so far. `params` is an array, an object or
 * NULL. query.h has the reply's form and the limits. */
struct operation *lineage_query(struct core *core, const char *sql, const struct cJSON *params,
                                query_callback *done, void *context, struct error *err);

#define DIFF_MAX_CHANGES 10000
#define DIFF_MAX_PATH_BYTES (2 * MIB) /* of all its paths */
#define DIFF_MAX_FILE_BYTES MIB
#define DIFF_MAX_SECONDS 10

struct sandbox;

struct diff {
    /* Of the whole sandbox: */
    const struct file_change *changes;
    size_t count;
    /* Of one path: */
    enum change_kind kind;
    bool binary;
    struct buffer text; /* a unified diff; empty if it is binary or truncated */

    bool truncated;
};

typedef void diff_callback(void *context, const struct diff *diff, const struct error *failure);

/* Compares the files of a running or paused sandbox with its parent's: all of them, or one path. */
struct operation *sandbox_diff(struct sandbox *sandbox, const char *path, diff_callback *done, void *context,
                               struct error *err);

typedef void usage_callback(void *context, const struct usage *usage, const struct error *failure);

/* Measures a running sandbox, and records the result in the lineage. */
struct operation *sandbox_measure(struct sandbox *sandbox, usage_callback *done, void *context,
                                  struct error *err);
