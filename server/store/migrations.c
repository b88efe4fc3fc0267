/* The schema's version is PRAGMA user_version: how many of the files in db/ have been applied. */
#include "store/database.h"

#include "coppice/embed.h"
#include "coppice/memory.h"
#include "coppice/scope.h"

#include <sys/stat.h>

EMBED_FILE(migration_001, "db/001_lineage.sql");
EMBED_FILE(migration_002, "db/002_pause.sql");
EMBED_FILE(migration_003, "db/003_usage_and_retention.sql");
EMBED_FILE(migration_004, "db/004_branch_point.sql");

static const char *const migrations[] = {migration_001, migration_002, migration_003, migration_004};

int sql_failure(sqlite3 *connection, struct error *err)
{
    int code = sqlite3_errcode(connection);
    bool may_pass = code == SQLITE_BUSY || code == SQLITE_FULL || code == SQLITE_IOERR;
    return error_set(err, may_pass ? EAGAIN : EIO, "%s", sqlite3_errmsg(connection));
}

int sql_run(sqlite3 *connection, const char *statements, struct error *err)
{
    return sqlite3_exec(connection, statements, NULL, NULL, NULL) == SQLITE_OK ? 0
                                                                               : sql_failure(connection, err);
}

static int read_version(sqlite3 *connection, int *ret, struct error *err)
{
    sqlite3_stmt *query = NULL;
    int result = 0;
    if (sqlite3_prepare_v2(connection, "PRAGMA user_version", -1, &query, NULL) == SQLITE_OK &&
        sqlite3_step(query) == SQLITE_ROW)
        *ret = sqlite3_column_int(query, 0);
    else
        result = sql_failure(connection, err);
    sqlite3_finalize(query);
    return result;
}

static bool has_log(sqlite3 *connection)
{
    struct stat status;
    return stat(sqlite3_filename_wal(sqlite3_db_filename(connection, "main")), &status) == 0 &&
           status.st_size;
}

int sql_apply_migrations(sqlite3 *connection, const char *const *scripts, int latest, struct error *err)
{
    int version = 0;
    if (read_version(connection, &version, err) < 0)
        return error_result(err);
    if (version < 0 || version > latest) {
        /* Closing would otherwise fold in the log that a crash has left. */
        sqlite3_db_config(connection, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log(connection), NULL);
        return error_set(err, ENOTSUP,
                         "its schema is version %d, and this program knows up to %d; use a newer Coppice",
                         version, latest);
    }
    if (sql_run(connection, "PRAGMA journal_mode = WAL", err) < 0)
        return error_result(err);

    for (; version < latest; version++) {
        scoped_free char *script =
            xasprintf("BEGIN IMMEDIATE; %s; PRAGMA user_version = %d; COMMIT", scripts[version], version + 1);
        if (sql_run(connection, script, err) < 0)
            return error_wrap(err, "migrate to version %d", version + 1);
    }
    return 0;
}

int sql_migrate(sqlite3 *connection, struct error *err)
{
    return sql_apply_migrations(connection, migrations, ARRAY_LENGTH(migrations), err);
}
