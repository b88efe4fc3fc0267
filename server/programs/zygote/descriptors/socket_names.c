/* The files of Unix sockets. Only bind ties a file to a socket, and it makes the file itself, at the name
 * that the socket reports ever after. Where that name does not lead to the file's present place, the socket
 * is bound inside a scratch root and the file moved from there. */
#include "engine/process/shared/kernel/paths.h"
#include "programs/zygote/descriptors/sockets.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#define SCRATCH ".coppice-socket"

static bool leads_to(const char *name, const struct stat *file)
{
    struct stat found;
    return lstat(name, &found) == 0 && found.st_ino == file->st_ino && found.st_dev == file->st_dev;
}

static void make_folders(char *name)
{
    for (char *slash = strchr(name + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        mkdir(name, 0700);
        *slash = '/';
    }
}

static void remove_folders(char *name)
{
    for (char *slash; (slash = strrchr(name, '/'));) {
        *slash = '\0';
        rmdir(name);
    }
}

static int bind_in_scratch(int fd, const struct address *address, int root, int folder, const char *file)
{
    struct address scratch = *address;
    char *name = scratch.local.sun_path;
    if (mkdir(SCRATCH, 0700) < 0 || chdir(SCRATCH) < 0 || chroot(".") < 0)
        return -1;
    make_folders(name);
    if (bind(fd, &address->any, address->size) < 0 ||
        (*file ? renameat(AT_FDCWD, name, folder, file) : unlink(name)) < 0)
        return -1;
    remove_folders(name);
    return fchdir(root) < 0 || chroot(".") < 0 ? -1 : unlinkat(folder, SCRATCH, AT_REMOVEDIR);
}

/* The file that bind makes is the one that was there, or in a tmpfs one like it. */
static int replace_file(int fd, const struct address *address, int root, int folder, const char *file,
                        bool is_in_tmpfs)
{
    struct stat old;
    if (lstat(file, &old) < 0)
        return -1;
    bool is_in_place = leads_to(address->local.sun_path, &old);
    if ((!is_in_tmpfs && reuse_inode(old.st_ino) < 0) || unlink(file) < 0 ||
        (is_in_place ? bind(fd, &address->any, address->size)
                     : bind_in_scratch(fd, address, root, folder, file)) < 0)
        return -1;
    if (is_in_tmpfs && fchownat(folder, file, old.st_uid, old.st_gid, AT_SYMLINK_NOFOLLOW) < 0)
        return -1;
    return is_in_tmpfs ? fchmodat(folder, file, old.st_mode & ALLPERMS, 0) : 0;
}

int unix_bind(const struct zygote *zygote, int fd, struct span name, const struct saved_socket *owner)
{
    struct address address = address_load(&zygote->state, name);
    if (!address_is_path(&address))
        return address.size ? bind(fd, &address.any, address.size) : 0;

    const char *path = owner ? state_text(&zygote->state, owner->path) : "", *slash = strrchr(path, '/');
    char folder_path[PATH_MAX];
    snprintf(folder_path, sizeof folder_path, "%.*s/", slash ? (int)(slash - path) : 0, path);
    scoped_fd int root = open("/", O_PATH | O_CLOEXEC);
    uint32_t tmpfs = owner ? owner->tmpfs : 0;
    scoped_fd int folder = open_in_root(tmpfs ? zygote->nesting.file_systems[tmpfs - 1] : root, folder_path,
                                        O_RDONLY | O_DIRECTORY);
    if (root < 0 || folder < 0 || fchdir(folder) < 0 ||
        (slash ? replace_file(fd, &address, root, folder, slash + 1, tmpfs)
               : bind_in_scratch(fd, &address, root, folder, "")) < 0)
        return -1;
    return fchdir(root);
}

int unix_locate(int fd, struct address *ret, int *ret_file)
{
    *ret = (struct address){.size = sizeof ret->room, .room = {0}};
    if (getsockname(fd, &ret->any, &ret->size) < 0)
        return -1;
    if (!address_is_path(ret))
        return 0;
    if ((*ret_file = ioctl(fd, SIOCUNIXFILE)) < 0)
        return -1;
    ret->size = sizeof ret->local;
    snprintf(ret->local.sun_path, sizeof ret->local.sun_path, "%s", fd_path(*ret_file).text);
    return 0;
}
