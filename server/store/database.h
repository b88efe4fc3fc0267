/* The SQL of the store. Every call blocks, and only one thread may be in here at a time.
 * A failure that may pass, such as a lock or a full disk, is -EAGAIN. */
#pragma once

#include "coppice/store.h"

#include <sqlite3.h>

struct database;

int database_open(const char *path, struct database **ret, struct error *err);
void database_close(struct database *database);
sqlite3 *database_connection(const struct database *database);

/* Writes a list of event copies: all of them or none. One without a sequence changes only its node. */
int database_write(struct database *database, const struct list *events, bool durably, struct error *err);

int database_load(struct database *database, size_t recent, node_visitor *visit, void *context,
                  uint64_t *ret_last_sequence, struct error *err);

int database_load_progress(struct database *database, const char *sandbox_id, struct progress *ret,
                           struct error *err);
int database_load_open_commands(struct database *database, const char *sandbox_id, struct list *out,
                                struct error *err);

/* The SELECT of the rows that sql_read_node reads, up to its WHERE. The node points into the row. */
extern const char sql_select_nodes[];
struct node sql_read_node(sqlite3_stmt *row);

/* store.c */

typedef int store_task(sqlite3 *connection, void *context, struct error *err);
/* From the loop: has the store's thread run a task, after it has written what is recorded so far. */
void store_run(struct store *store, store_task *task, done_callback *done, void *context);
bool store_is_draining(const struct store *store);

/* history.c */

store_task history_read_page; /* of a struct history_read */

/* migrations.c */

/* Describes the connection's latest failure. */
int sql_failure(sqlite3 *connection, struct error *err);
int sql_run(sqlite3 *connection, const char *statements, struct error *err);
struct migration {
    int version; /* that it leads to; the first leads there from an empty database */
    const char *script;
};

/* Brings the schema up to date, unless it is newer than this program. */
int sql_migrate(sqlite3 *connection, struct error *err);
/* The same for another database than the lineage. */
int sql_apply_migrations(sqlite3 *connection, const struct migration *migrations, size_t count,
                         struct error *err);
