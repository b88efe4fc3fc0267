/* Users' SQL. Each query runs in a process of its own, which has no key in its memory or environment, yields
 * to other work, and can be killed even in the middle of one long call of an SQL function. */
#pragma once

#include "coppice/buffer.h"

#include <stdatomic.h>
#include <stdbool.h>

#define QUERY_MAX_SECONDS 5
#define QUERY_MAX_ROWS 10000
#define QUERY_MAX_REPLY_BYTES (8 * MIB)
#define QUERY_MAX_MEMORY_BYTES (256 * MIB)

/* Answers the JSON {sql, params} with {columns, rows, truncated, elapsed_ms}. Blocks. Whatever is wrong with
 * the query, its cost included, is EINVAL. */
int query_run(const char *database_path, const struct buffer *request, const atomic_bool *cancelled,
              struct buffer *reply, struct error *err);
