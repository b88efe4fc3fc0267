/* Users and their paths. A static program has no NSS, so this reads the sandbox's own files. */
#include "programs/agent/agent.h"

#include "coppice/memory.h"

#include <grp.h>
#include <pwd.h>
#include <stdio.h>

static const char *default_user = "user";
static const char *default_workdir = "";

void user_set_defaults(struct wire_reader *hello)
{
    const char *user = wire_get_text(hello), *workdir = wire_get_text(hello);
    if (*user)
        default_user = xstrdup(user);
    if (*workdir)
        default_workdir = xstrdup(workdir);
}

int user_find(const char *name, struct user *ret, struct error *err)
{
    if (!*name)
        name = default_user;
    FILE *file = fopen("/etc/passwd", "re");
    if (!file)
        return error_set(err, EUSERS, "unknown user '%s': /etc/passwd cannot be read", name);
    const struct passwd *entry = fgetpwent(file);
    while (entry && strcmp(entry->pw_name, name) != 0)
        entry = fgetpwent(file);
    fclose(file);
    if (!entry)
        return error_set(err, EUSERS, "unknown user '%s'", name);

    ret->uid = entry->pw_uid;
    ret->gid = entry->pw_gid;
    snprintf(ret->name, sizeof ret->name, "%s", name);
    snprintf(ret->home, sizeof ret->home, "%s", entry->pw_dir ? entry->pw_dir : "/");
    return 0;
}

size_t user_groups(const struct user *user, gid_t groups[static USER_MAX_GROUPS])
{
    size_t count = 0;
    groups[count++] = user->gid;
    FILE *file = fopen("/etc/group", "re");
    if (!file)
        return count;
    for (const struct group *group; (group = fgetgrent(file));)
        for (char **member = group->gr_mem; member && *member && count < USER_MAX_GROUPS; member++)
            if (group->gr_gid != user->gid && strcmp(*member, user->name) == 0)
                groups[count++] = group->gr_gid;
    fclose(file);
    return count;
}

/* Adds the components of `path` to the `*length` bytes of `out`, resolving "." and ".." as text. */
static bool append_components(char out[static PATH_MAX], size_t *length, const char *path)
{
    for (path += strspn(path, "/"); *path; path += strspn(path, "/")) {
        size_t size = strcspn(path, "/");
        if (size == 2 && strncmp(path, "..", 2) == 0) {
            const char *slash = memrchr(out, '/', *length);
            *length = slash ? (size_t)(slash - out) : 0;
        } else if (size != 1 || *path != '.') {
            if (*length + 1 + size >= PATH_MAX)
                return false;
            out[(*length)++] = '/';
            memcpy(out + *length, path, size);
            *length += size;
        }
        path += size;
    }
    return true;
}

int user_resolve_path(const struct user *user, const char *path, char ret[static PATH_MAX], struct error *err)
{
    if (!*path)
        path = default_workdir;
    if (path[0] == '~' && path[1] && path[1] != '/')
        return error_set(err, EINVAL, "cannot expand '%s': only ~ and ~/ are understood", path);
    size_t length = 0;
    if (!append_components(ret, &length, path[0] == '/' ? "" : user->home) ||
        !append_components(ret, &length, path[0] == '~' ? path + 1 : path))
        return error_set(err, EINVAL, "the path is longer than %d bytes", PATH_MAX - 1);
    if (!length)
        ret[length++] = '/';
    ret[length] = '\0';
    return 0;
}
