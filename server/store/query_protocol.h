/* The program that answers one query, carried inside the server. It takes the database's path as its argument
 * and the request on standard input. Its exit status says what standard output holds. */
#pragma once

#include "coppice/query.h"

#include <sqlite3.h>
#include <stdbool.h>

enum query_status {
    QUERY_ANSWERED = 0, /* the reply */
    QUERY_REFUSED = 10, /* what is wrong with the query */
    QUERY_BROKEN = 11,  /* what is wrong with the database */
};

/* guard.c: opens a connection that can only read the views. Returns SQLite's code. */
int query_connect(const char *database_path, sqlite3 **ret);
/* Whether a statement that the authorizer has passed may also be run. */
bool query_keeps_to_the_views(sqlite3_stmt *statement);
