/* An upload gathers in a file that has no name, so one that breaks off leaves nothing, and no capture sees
 * it. When it is whole it is published in one of three ways:
 *
 * LINK: the target does not exist, and the draft gets its name.
 * OVERWRITE: it is copied into the target, which stays the same file to its other names, to programs that
 *     have it open and to their watches. Room is reserved first.
 * REPLACE: for large files with one name, where a copy would be slow. The draft takes the target's
 *     attributes and is renamed over it. */
#include "programs/agent/files/files.h"

#include "coppice/memory.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/sendfile.h>
#include <sys/vfs.h>
#include <sys/xattr.h>

#define MAX_LINKS 40
#define TURN_COUNT 61
#define REPLACE_FROM_BYTES ((off_t)(16 * MIB))
#define MAX_ATTRIBUTE_BYTES (64 * KIB) /* Linux's own limit, for a value and for the list of names */

static void strip_name(char path[static PATH_MAX])
{
    char *slash = strrchr(path, '/');
    slash[slash == path] = '\0';
}

static bool append_draft_name(char path[static PATH_MAX])
{
    char name[sizeof DRAFT_PREFIX + 16];
    snprintf(name, sizeof name, DRAFT_PREFIX "%08x%08x", arc4random(), arc4random());
    return path_append(path, name);
}

/* Unlike realpath, this accepts a link that leads nowhere yet. */
static int follow_links(const char *path, char target[static PATH_MAX], struct error *err)
{
    snprintf(target, PATH_MAX, "%s", path);
    for (int hops = 0; hops < MAX_LINKS; hops++) {
        char text[PATH_MAX] = "";
        if (readlink(target, text, sizeof text - 1) < 0)
            return 0;
        strip_name(target);
        if (*text == '/')
            memcpy(target, text, sizeof text);
        else if (!path_append(target, text))
            return error_set(err, ENAMETOOLONG, "the link '%s' leads to too long a path", path);
    }
    return error_set(err, ELOOP, "path '%s' leads through too many links", path);
}

/* FUSE has O_TMPFILE from Linux 6.1, and a machine's overlay from 6.10. A draft made the other way can only
 * be copied. */
static int open_unnamed(char folder[static PATH_MAX])
{
    int fd = open(folder, O_TMPFILE | O_RDWR | O_CLOEXEC, 0644);
    if (fd >= 0 || errno != EOPNOTSUPP || !append_draft_name(folder))
        return fd;
    fd = open(folder, O_CREAT | O_EXCL | O_RDWR | O_CLOEXEC, 0600);
    if (fd >= 0)
        unlink(folder);
    else if (errno == ENOENT) /* as /proc answers */
        errno = EPERM;
    return fd;
}

/* On a volume, the page cache would only add a copy, and split each write that ends within a page. Unlike
 * other file systems, FUSE takes direct writes of any size. */
static void bypass_cache(int fd)
{
    struct statfs system;
    if (fstatfs(fd, &system) == 0 && system.f_type == FUSE_SUPER_MAGIC)
        fcntl(fd, F_SETFL, O_DIRECT);
}

int draft_open(struct draft *draft, const char *path, struct error *err)
{
    if (follow_links(path, draft->target, err) < 0)
        return error_result(err);
    struct stat status = {.st_mode = S_IFREG};
    if (stat(draft->target, &status) < 0 && errno != ENOENT)
        return error_errno(err, "open '%s'", path);
    if (check_regular(status.st_mode, path, err) < 0)
        return error_result(err);

    char folder[PATH_MAX];
    memcpy(folder, draft->target, sizeof folder);
    strip_name(folder);
    while (access(folder, F_OK) < 0 && folder[1]) {
        if (draft->needs_folder)
            return path_error(err, "open", folder);
        strip_name(folder);
    }
    draft->fd = open_unnamed(folder);
    if (draft->fd < 0)
        return error_errno(err, "write '%s'", path);
    bypass_cache(draft->fd);
    return 0;
}

static bool is_metadata(const char *name)
{
    return strncmp(name, METADATA_PREFIX, strlen(METADATA_PREFIX)) == 0;
}

static int set_metadata(int fd, const struct pairs *metadata)
{
    char names[MAX_ATTRIBUTE_BYTES];
    ssize_t length = flistxattr(fd, names, sizeof names);
    for (char *name = names; name < names + length; name += strlen(name) + 1)
        if (is_metadata(name) && fremovexattr(fd, name) < 0)
            return -1;
    for (size_t i = 0; i < metadata->count; i++) {
        const struct pair *pair = &metadata->items[i];
        scoped_free char *name = xasprintf(METADATA_PREFIX "%s", pair->key);
        if (fsetxattr(fd, name, pair->value, strlen(pair->value), 0) < 0)
            return -1;
    }
    return 0;
}

/* File capabilities are left out, as any write drops them. */
static int copy_attributes(const char *from, int to_fd)
{
    char names[MAX_ATTRIBUTE_BYTES], value[MAX_ATTRIBUTE_BYTES];
    fremovexattr(to_fd, "system.posix_acl_access"); /* from its folder's default */
    ssize_t length = listxattr(from, names, sizeof names);
    for (char *name = names; name < names + length; name += strlen(name) + 1) {
        if (is_metadata(name) || strncmp(name, "security.", strlen("security.")) == 0)
            continue;
        ssize_t size = getxattr(from, name, value, sizeof value);
        if (size < 0 || fsetxattr(to_fd, name, value, (size_t)size, 0) < 0)
            return -1;
    }
    return 0;
}

static int give_name(const struct draft *draft, const char *path)
{
    char handle[32];
    snprintf(handle, sizeof handle, "/proc/self/fd/%d", draft->fd);
    return linkat(AT_FDCWD, handle, AT_FDCWD, path, AT_SYMLINK_FOLLOW);
}

/* E2B sets a file's owner before it writes, and watchers expect the event. */
static int announce_attributes(int fd)
{
    struct stat status;
    return fstat(fd, &status) < 0 ? -1 : fchmod(fd, status.st_mode & ALLPERMS);
}

/* Raises the events that watchers expect of a file that was written. */
static void announce(const char *path)
{
    scoped_fd int fd = open(path, O_WRONLY | O_NOFOLLOW | OPEN_FLAGS);
    if (fd >= 0 && announce_attributes(fd) == 0)
        futimens(fd, (struct timespec[]){{.tv_nsec = UTIME_OMIT}, {.tv_nsec = UTIME_NOW}});
}

static int give_to_user(const struct draft *draft, int fd)
{
    return fchown(fd, draft->user.uid, draft->user.gid) < 0 || (draft->mode && fchmod(fd, draft->mode) < 0)
               ? -1
               : 0;
}

static bool replace(const struct draft *draft, const struct stat *old)
{
    char path[PATH_MAX];
    memcpy(path, draft->target, sizeof path);
    strip_name(path);
    if (!append_draft_name(path) || fchown(draft->fd, old->st_uid, old->st_gid) < 0 ||
        copy_attributes(draft->target, draft->fd) < 0 || fchmod(draft->fd, old->st_mode & ALLPERMS) < 0 ||
        give_name(draft, path) < 0)
        return false;
    if (rename(path, draft->target) == 0)
        return true;
    unlink(path);
    return false;
}

static int copy_contents(int from, int to, off_t size)
{
    if (size && fallocate(to, FALLOC_FL_KEEP_SIZE, 0, size) < 0 && errno != EOPNOTSUPP)
        return -1;
    for (off_t done = 0; done < size;)
        if (sendfile(to, from, &done, (size_t)(size - done)) <= 0)
            return -1;
    return 0;
}

static int copy_into(const struct draft *draft, int fd, off_t size)
{
    struct stat old;
    /* Writing drops the set-ID bits. */
    bool failed = fstat(fd, &old) < 0 || copy_contents(draft->fd, fd, size) < 0 ||
                  (size <= old.st_size && ftruncate(fd, size) < 0) ||
                  set_metadata(fd, &draft->metadata) < 0 ||
                  ((old.st_mode & (S_ISUID | S_ISGID)) && fchmod(fd, old.st_mode & ALLPERMS) < 0);
    return failed ? -1 : 0;
}

/* Uploads to one file take turns, or it would end as a mixture of them. */
static int overwrite(const struct draft *draft, off_t size, bool create, struct error *err)
{
    static pthread_mutex_t turns[TURN_COUNT]; /* by inode number */
    const char *path = draft->target;
    scoped_fd int fd = open(path, O_WRONLY | OPEN_FLAGS | (create ? O_CREAT : 0), 0644);
    struct stat old;
    if (fd < 0 || fstat(fd, &old) < 0 || (create && give_to_user(draft, fd) < 0))
        return error_errno(err, "open '%s'", path);
    if (check_regular(old.st_mode, path, err) < 0)
        return error_result(err);
    pthread_mutex_lock(&turns[old.st_ino % TURN_COUNT]);
    if (!create)
        announce_attributes(fd);
    int r = copy_into(draft, fd, size) < 0 ? error_errno(err, "write '%s'", path) : 0;
    pthread_mutex_unlock(&turns[old.st_ino % TURN_COUNT]);
    return r;
}

static int publish(struct draft *draft, int *ret_old_fd, struct error *err)
{
    struct stat new, old;
    /* If the metadata does not fit, this finds out before the target is touched. */
    if (fstat(draft->fd, &new) < 0 || set_metadata(draft->fd, &draft->metadata) < 0)
        return error_errno(err, "store the metadata of '%s'", draft->target);

    *ret_old_fd = open(draft->target, O_PATH | O_CLOEXEC);
    bool exists = *ret_old_fd >= 0 && fstat(*ret_old_fd, &old) == 0, named;
    if (exists) {
        if (check_regular(old.st_mode, draft->target, err) < 0)
            return error_result(err);
        bool large = old.st_size >= REPLACE_FROM_BYTES || new.st_size >= REPLACE_FROM_BYTES;
        named = large && old.st_nlink == 1 && replace(draft, &old);
    } else {
        if (!draft->needs_folder && make_parents(draft->target, &draft->user, err) < 0)
            return error_result(err);
        named = give_to_user(draft, draft->fd) == 0 && give_name(draft, draft->target) == 0;
    }
    if (!named)
        return overwrite(draft, new.st_size, !exists, err);
    announce(draft->target);
    return 0;
}

int draft_publish(struct draft *draft, int *ret_old_fd, struct error *err)
{
    fcntl(draft->fd, F_SETFL, 0);
    change_begin();
    int r = publish(draft, ret_old_fd, err);
    change_end();
    /* Before the answer: a program cannot be run while it is open for writing. */
    close_fd(&draft->fd);
    return r;
}
