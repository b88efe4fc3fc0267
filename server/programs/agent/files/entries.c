/* Describes files, and holds the checks of paths that all file work shares. Safe on any thread. */
#include "programs/agent/files/files.h"

#include <stdio.h>
#include <sys/xattr.h>

#define MAX_NAME_LIST_BYTES (64 * KIB) /* Linux's own limit */
#define MAX_VALUE_BYTES 4096

int path_error(struct error *err, const char *action, const char *path)
{
    if (errno == ENOENT)
        return error_set(err, ENOENT, "path '%s' does not exist", path);
    return error_errno(err, "%s '%s'", action, path);
}

int check_folder(const char *path, struct error *err)
{
    struct stat status;
    if (stat(path, &status) < 0)
        return path_error(err, "examine", path);
    return S_ISDIR(status.st_mode) ? 0 : error_set(err, ENOTDIR, "path '%s' is not a directory", path);
}

int check_regular(mode_t mode, const char *path, struct error *err)
{
    if (S_ISDIR(mode))
        return error_set(err, EISDIR, "path '%s' is a directory", path);
    return S_ISREG(mode) ? 0 : error_set(err, EINVAL, "path '%s' is not a regular file", path);
}

int make_parents(const char *path, const struct user *user, struct error *err)
{
    char parent[PATH_MAX];
    for (const char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
        if (mkdir(parent, 0755) == 0 ? lchown(parent, user->uid, user->gid) < 0 : errno != EEXIST)
            return error_errno(err, "create directory '%s'", parent);
    }
    return 0;
}

bool path_append(char path[static PATH_MAX], const char *name)
{
    size_t length = strcmp(path, "/") == 0 ? 0 : strlen(path);
    if (length + 1 + strlen(name) >= PATH_MAX)
        return false;
    snprintf(path + length, PATH_MAX - length, "/%s", name);
    return true;
}

int64_t modified_ms(const struct stat *status)
{
    const int64_t last_second = WIRE_MAX_MODIFIED_MS / 1000;
    int64_t seconds = status->st_mtim.tv_sec;
    if (seconds < 0 || seconds > last_second)
        return seconds < 0 ? 0 : last_second * 1000;
    return seconds * 1000 + status->st_mtim.tv_nsec / 1000000;
}

/* The lines of /etc/passwd and /etc/group both begin NAME:PASSWORD:ID. */
static const char *name_of(struct known_name *known, unsigned id, const char *table)
{
    if (*known->name && known->id == id)
        return known->name;
    known->id = id;
    snprintf(known->name, sizeof known->name, "%u", id);
    FILE *file = fopen(table, "re");
    if (!file)
        return known->name;
    scoped_free char *line = NULL;
    for (size_t size = 0; getline(&line, &size, file) > 0;) {
        char *rest = line;
        const char *name = strsep(&rest, ":");
        strsep(&rest, ":");
        if (rest && *name && strcmp(strsep(&rest, ":"), known->name) == 0) {
            snprintf(known->name, sizeof known->name, "%s", name);
            break;
        }
    }
    fclose(file);
    return known->name;
}

static void put_metadata(struct buffer *out, const char *path)
{
    char names[MAX_NAME_LIST_BYTES], value[MAX_VALUE_BYTES + 1];
    ssize_t names_length = listxattr(path, names, sizeof names);
    size_t count = 0;
    for (char *name = names; name < names + names_length && count < WIRE_MAX_METADATA_PAIRS;
         name += strlen(name) + 1) {
        if (strncmp(name, METADATA_PREFIX, strlen(METADATA_PREFIX)) != 0)
            continue;
        ssize_t length = getxattr(path, name, value, MAX_VALUE_BYTES);
        if (length < 0)
            continue;
        value[length] = '\0';
        wire_put_text(out, name + strlen(METADATA_PREFIX));
        wire_put_text(out, value);
        count++;
    }
}

int describe_entry(struct describer *describer, const char *path, struct buffer *out, mode_t *ret_mode)
{
    struct stat status;
    if (lstat(path, &status) < 0)
        return -1;
    struct stat target = status;
    char target_path[PATH_MAX] = "";
    if (S_ISLNK(status.st_mode) && (stat(path, &target) < 0 || !realpath(path, target_path))) {
        target.st_mode = 0;
        ssize_t length = readlink(path, target_path, sizeof target_path - 1);
        target_path[length > 0 ? length : 0] = '\0';
    }
    wire_put_text(out, path);
    wire_put_number(out, status.st_mode);
    wire_put_number(out, target.st_mode);
    wire_put_number(out, (uint64_t)status.st_size);
    wire_put_number(out, (uint64_t)modified_ms(&status));
    wire_put_text(out, name_of(&describer->owner, status.st_uid, "/etc/passwd"));
    wire_put_text(out, name_of(&describer->group, status.st_gid, "/etc/group"));
    wire_put_text(out, target_path);
    put_metadata(out, path);
    *ret_mode = status.st_mode;
    return 0;
}
