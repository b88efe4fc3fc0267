/* The schema's version is PRAGMA user_version: the number of the last file in db/ that was applied. */
#include "store/database.h"

#include "coppice/embed.h"
#include "coppice/memory.h"
#include "coppice/scope.h"

#include <sys/stat.h>

EMBED_FILE(migration_004, "db/004_lineage.sql");
EMBED_FILE(migration_005, "db/005_ordinals.sql");

static const struct migration lineage_migrations[] = {{4, migration_004}, {5, migration_005}};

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

int sql_apply_migrations(sqlite3 *connection, const struct migration *migrations, size_t count,
                         struct error *err)
{
    int version = 0, latest = migrations[count - 1].version;
    if (read_version(connection, &version, err) < 0)
        return error_result(err);
    if (version < 0 || version > latest) {
        /* Closing would otherwise fold in the log that a crash has left. */
        sqlite3_db_config(connection, SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, has_log(connection), NULL);
        return error_set(err, ENOTSUP,
                         "its schema is version %d, and this program knows up to %d; use a newer Coppice",
                         version, latest);
    }
    if (version && version < migrations->version)
        return error_set(err, ENOTSUP, "its schema is version %d, which no release has had", version);
    if (sql_run(connection, "PRAGMA journal_mode = WAL", err) < 0)
        return error_result(err);

    for (const struct migration *next = migrations; next < migrations + count; next++) {
        scoped_free char *script =
            xasprintf("BEGIN IMMEDIATE; %s; PRAGMA user_version = %d; COMMIT", next->script, next->version);
        if (next->version > version && sql_run(connection, script, err) < 0)
            return error_wrap(err, "migrate to version %d", next->version);
    }
    return 0;
}

int sql_migrate(sqlite3 *connection, struct error *err)
{
    return sql_apply_migrations(connection, lineage_migrations, ARRAY_LENGTH(lineage_migrations), err);
}
