/* coppice backup: copies a data folder, whether or not a server is using it.
 *
 * The databases are copied first, as of one instant. All that they name is on the disk by then, and stays
 * while the folder is locked: see core/deletions.h. Whatever else comes along is removed by the copy's first
 * start.
 */
#include "cli/cli.h"
#include "coppice/engine.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <fcntl.h>
#include <spawn.h>
#include <sqlite3.h>
#include <stdio.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define COPY_ATTEMPTS 3
#define DATABASE_WAIT_MS 10000

static const char *const files[] = {"api-key", "token-secret", "sequence", "tls"};
/* In this order, since remains become snapshots, and snapshots have objects. */
static const char *const folders[] = {
    "engine/remains",  "engine/snapshots",  "engine/baselines",  "engine/objects",
    "microvm/remains", "microvm/snapshots", "microvm/baselines", "microvm/objects",
    "builds/steps",    "builds/uploads",    "builds/images",     "images",
    "replies"};

static int copy_database(const char *data_dir, const char *name, const char *path, struct error *err)
{
    scoped_free char *source = xasprintf("%s/%s", data_dir, name);
    if (write_file_at(AT_FDCWD, path, "", 0, 0600, err) < 0)
        return error_result(err);
    sqlite3 *database = NULL;
    char *vacuum = sqlite3_mprintf("VACUUM INTO %Q", path);
    bool is_copied = sqlite3_open_v2(source, &database, SQLITE_OPEN_READWRITE, NULL) == SQLITE_OK &&
                     sqlite3_busy_timeout(database, DATABASE_WAIT_MS) == SQLITE_OK &&
                     sqlite3_exec(database, vacuum, NULL, NULL, NULL) == SQLITE_OK;
    int r = is_copied ? 0 : error_set(err, EIO, "copy %s: %s", source, sqlite3_errmsg(database));
    sqlite3_close(database);
    sqlite3_free(vacuum);
    return r;
}

static bool run_cp(const char *source, const char *target, bool is_quiet)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (is_quiet)
        posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    char *argv[] = {"cp", "--archive",    "--reflink=auto", "--no-target-directory",
                    "--", (char *)source, (char *)target,   NULL};
    pid_t pid;
    int status = -1;
    if (posix_spawnp(&pid, argv[0], &actions, NULL, argv, environ) == 0)
        TEMP_FAILURE_RETRY(waitpid(pid, &status, 0));
    posix_spawn_file_actions_destroy(&actions);
    return status == 0;
}

/* What the lineage does not name may change or go under the copy. */
static int copy_entry(const char *from_dir, const char *to_dir, const char *name, struct error *err)
{
    scoped_free char *source = xasprintf("%s/%s", from_dir, name), *target = xasprintf("%s/%s", to_dir, name);
    for (int attempt = 1; lstat(source, &(struct stat){0}) == 0 || errno != ENOENT; attempt++) {
        if (attempt > COPY_ATTEMPTS)
            return error_set(err, EIO, "%s could not be copied", source);
        if (run_cp(source, target, attempt < COPY_ATTEMPTS))
            return 0;
        if (remove_tree_at(AT_FDCWD, target, err) < 0)
            return error_result(err);
    }
    return 0;
}

static int copy_folder(const char *data_dir, const char *copy_dir, const char *folder, struct error *err)
{
    scoped_free char *from_dir = xasprintf("%s/%s", data_dir, folder),
                     *to_dir = xasprintf("%s/%s", copy_dir, folder);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, from_dir);
    if (!dir)
        return errno == ENOENT ? 0 : error_errno(err, "list %s", from_dir);
    int r = make_directories(to_dir, 0700, err);
    for (struct dirent *entry; r == 0 && (entry = next_entry(dir));)
        r = copy_entry(from_dir, to_dir, entry->d_name, err);
    return r;
}

static int open_empty_folder(const char *path, struct error *err)
{
    if (make_directories(path, 0700, err) < 0)
        return error_result(err);
    scoped_fd int fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    scoped_dir DIR *dir = fd < 0 ? NULL : open_dir_at(fd, ".");
    for (const struct dirent *entry; dir && (entry = next_entry(dir));)
        if (!text_equal(entry->d_name, "lost+found"))
            return error_set(err, EEXIST, "%s is not empty; give a new folder", path);
    return !dir || fchmod(fd, 0700) < 0 ? error_errno(err, "open %s", path) : take_fd(&fd);
}

int cli_backup(const struct settings *settings, struct client *client, struct error *err)
{
    (void)client;
    const char *data_dir = settings->data_dir, *copy_dir = settings->operands[0];
    scoped_fd int data_fd = open(data_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (data_fd < 0 || faccessat(data_fd, "lineage.db", F_OK, 0) < 0)
        return error_errno(err, "%s is no data folder: open its lineage.db", data_dir);
    /* Images and recovered files belong to the sandboxes' users. */
    scoped_fd int copy_fd = engine_enter(err) < 0 ? -1 : open_empty_folder(copy_dir, err);
    if (copy_fd < 0)
        return error_result(err);
    if (TEMP_FAILURE_RETRY(flock(data_fd, LOCK_EX)) < 0)
        return error_errno(err, "lock %s", data_dir);

    scoped_free char *lineage = xasprintf("%s/lineage.draft", copy_dir),
                     *audit = xasprintf("%s/audit.db", copy_dir);
    int r = copy_database(data_dir, "lineage.db", lineage, err);
    if (r == 0 && faccessat(data_fd, "audit.db", F_OK, 0) == 0)
        r = copy_database(data_dir, "audit.db", audit, err);
    for (size_t i = 0; r == 0 && i < ARRAY_LENGTH(files); i++)
        r = copy_entry(data_dir, copy_dir, files[i], err);
    for (size_t i = 0; r == 0 && i < ARRAY_LENGTH(folders); i++)
        r = copy_folder(data_dir, copy_dir, folders[i], err);
    /* A copy is whole exactly when it has its lineage. */
    if (r == 0 && (syncfs(copy_fd) < 0 || renameat(copy_fd, "lineage.draft", copy_fd, "lineage.db") < 0 ||
                   fsync(copy_fd) < 0))
        r = error_errno(err, "sync %s", copy_dir);
    return r < 0 ? error_wrap(err, "the backup in %s is incomplete", copy_dir) : 0;
}
