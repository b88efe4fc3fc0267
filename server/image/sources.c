#include "image/sources.h"

#include "coppice/fs.h"
#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "image/steps.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>

#define WILDCARDS "*?["

struct packing {
    struct sources sources;
    struct archive *writer;
    EVP_MD_CTX *hash;
    struct error *err;
};

void paths_free(struct paths *paths)
{
    table_for_each (path, paths->list)
        free(*path);
    free((void *)paths->list.rows);
}

static char *join(const char *folder, const char *name)
{
    return xasprintf("%s%s%s", folder, *folder ? "/" : "", name);
}

static enum source_verdict verdict_on(struct sources sources, const char *path)
{
    return sources.judge && *path ? sources.judge(sources.context, path) : SOURCE_TAKEN;
}

static int compare_names(const void *left, const void *right)
{
    return strcmp(*(char *const *)left, *(char *const *)right);
}

/* Returns like a system call. */
static int list_names(int folder_fd, struct paths *names)
{
    scoped_dir DIR *dir = open_dir_at(folder_fd, ".");
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        *table_add(names->list) = xstrdup(entry->d_name);
    if (!dir || errno)
        return -1;
    if (names->list.count)
        qsort((void *)names->list.rows, names->list.count, sizeof *names->list.rows, compare_names);
    return 0;
}

static void add_matches(struct sources sources, const char *path, const char *pattern, struct paths *paths)
{
    scoped_fd int fd = open_inside(sources.root_fd, path, O_PATH);
    struct stat status;
    enum source_verdict verdict = verdict_on(sources, path);
    if (fd < 0 || fstat(fd, &status) < 0 || verdict == SOURCE_LEFT_OUT ||
        (verdict == SOURCE_SEARCHED && !S_ISDIR(status.st_mode)))
        return;
    if (!*pattern) {
        *table_add(paths->list) = xstrdup(path);
        return;
    }
    scoped_free char *part = xstrndup(pattern, strcspn(pattern, "/"));
    scoped(paths_free) struct paths names = {0};
    if (strpbrk(part, WILDCARDS))
        list_names(fd, &names);
    else
        *table_add(names.list) = xstrdup(part);
    const char *rest = pattern + strlen(part);
    table_for_each (name, names.list) {
        scoped_free char *child = join(path, *name);
        if (text_equal(part, *name) || fnmatch(part, *name, 0) == 0)
            add_matches(sources, child, rest + (*rest == '/'), paths);
    }
}

int sources_match(struct sources sources, const char *pattern, struct paths *paths, struct error *err)
{
    char tidy[PATH_MAX];
    if (path_tidy(pattern, tidy, err) < 0)
        return error_result(err);
    add_matches(sources, "", tidy, paths);
    return paths->list.count || strpbrk(tidy, WILDCARDS) ? 0 : error_set(err, ENOENT, "no file matches it");
}

static int pack_contents(const struct packing *packing, int fd, const char *name)
{
    char chunk[64 * KIB];
    for (ssize_t length; (length = read(fd, chunk, sizeof chunk));) {
        if (length < 0)
            return error_errno(packing->err, "read %s", name);
        EVP_DigestUpdate(packing->hash, chunk, (size_t)length);
        if (archive_write_data(packing->writer, chunk, (size_t)length) < 0)
            return archive_failure(packing->writer, name, packing->err);
    }
    return 0;
}

/* The descriptor is a path alone, so that opening a device has no effect. */
static int pack_entry(const struct packing *packing, int fd, struct stat status, const char *name)
{
    char target[PATH_MAX] = "";
    scoped_free char *handle = xasprintf("/proc/self/fd/%d", fd);
    scoped_fd int contents_fd = S_ISREG(status.st_mode) ? open(handle, O_RDONLY | O_CLOEXEC) : -1;
    if (S_ISLNK(status.st_mode) ? readlinkat(fd, "", target, sizeof target - 1) < 0
                                : S_ISREG(status.st_mode) && contents_fd < 0)
        return error_errno(packing->err, "read %s", name);
    scoped_free char *summary = xasprintf("%zu %s %o %lld %s", strlen(name), name, status.st_mode,
                                          contents_fd < 0 ? 0 : (long long)status.st_size, target);
    EVP_DigestUpdate(packing->hash, summary, strlen(summary) + 1);

    status.st_uid -= packing->sources.first_id;
    status.st_gid -= packing->sources.first_id;
    struct archive_entry *entry = archive_entry_new();
    archive_entry_copy_stat(entry, &status);
    archive_entry_copy_pathname(entry, name);
    archive_entry_copy_symlink(entry, *target ? target : NULL);
    int r = archive_write_header(packing->writer, entry);
    archive_entry_free(entry);
    if (r < ARCHIVE_WARN)
        return archive_failure(packing->writer, name, packing->err);
    return contents_fd < 0 ? 0 : pack_contents(packing, contents_fd, name);
}

/* `path` is from the root, and `name` from the destination. */
static int pack_tree(const struct packing *packing, int fd, const char *path, const char *name)
{
    struct stat status;
    enum source_verdict verdict = verdict_on(packing->sources, path);
    if (verdict == SOURCE_LEFT_OUT)
        return 0;
    if (fd < 0 || fstat(fd, &status) < 0)
        return error_errno(packing->err, "read %s", path);
    if (strlen(path) >= PATH_MAX)
        return error_set(packing->err, EINVAL, "a path must have fewer than %d bytes", PATH_MAX);
    if (image_check_cancelled(packing->err) < 0 ||
        (*name && verdict == SOURCE_TAKEN && !S_ISSOCK(status.st_mode) &&
         pack_entry(packing, fd, status, name) < 0))
        return error_result(packing->err);
    scoped(paths_free) struct paths names = {0};
    if (S_ISDIR(status.st_mode) && list_names(fd, &names) < 0)
        return error_errno(packing->err, "list %s", path);
    table_for_each (child, names.list) {
        scoped_free char *child_path = join(path, *child), *child_name = join(name, *child);
        scoped_fd int child_fd = openat(fd, *child, O_PATH | O_NOFOLLOW | O_CLOEXEC);
        if (pack_tree(packing, child_fd, child_path, child_name) < 0)
            return error_result(packing->err);
    }
    return 0;
}

static bool is_folder(int fd)
{
    struct stat status;
    return fstat(fd, &status) == 0 && S_ISDIR(status.st_mode);
}

static int pack_all(const struct packing *packing, const struct paths *paths)
{
    int root_fd = packing->sources.root_fd;
    scoped_fd int only_fd = paths->list.count == 1 ? open_inside(root_fd, *paths->list.rows, O_PATH) : -1;
    struct stat top = {
        .st_mode = S_IFDIR | 0755, .st_uid = packing->sources.first_id, .st_gid = packing->sources.first_id};
    int r = only_fd < 0 || is_folder(only_fd) ? pack_entry(packing, root_fd, top, ".") : 0;
    table_for_each (path, paths->list) {
        scoped_fd int fd = open_inside(root_fd, *path, O_PATH);
        const char *slash = strrchr(*path, '/'), *name = slash ? slash + 1 : *path;
        r = r < 0 ? r : pack_tree(packing, fd, *path, is_folder(fd) ? "" : name);
    }
    return r;
}

static void packing_free(struct packing *packing)
{
    archive_free(packing->writer);
    EVP_MD_CTX_free(packing->hash);
}

int sources_pack(struct sources sources, const struct paths *paths, archive_write_callback *write,
                 void *context, struct buffer *hash, struct error *err)
{
    scoped(packing_free) struct packing packing = {sources, archive_write_new(), EVP_MD_CTX_new(), err};
    if (!packing.writer || !packing.hash || !EVP_DigestInit(packing.hash, EVP_sha256()) ||
        archive_write_set_format_gnutar(packing.writer) != ARCHIVE_OK ||
        archive_write_add_filter_zstd(packing.writer) != ARCHIVE_OK ||
        archive_write_set_bytes_in_last_block(packing.writer, 1) != ARCHIVE_OK ||
        archive_write_open(packing.writer, context, NULL, write, NULL) != ARCHIVE_OK)
        return error_set(err, ENOMEM, "an archive could not be started");
    if (pack_all(&packing, paths) < 0)
        return error_result(err);
    if (archive_write_close(packing.writer) != ARCHIVE_OK)
        return archive_failure(packing.writer, "pack", err);

    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_DigestFinal(packing.hash, digest, &length);
    hex_encode(hash, digest, length);
    return 0;
}

int image_pack(const char *image_dir, uid_t first_id, const char *pattern, int out_fd, struct error *err)
{
    scoped_free char *root = xasprintf("%s/root", image_dir);
    scoped_fd int root_fd = open(root, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (root_fd < 0)
        return error_errno(err, "open the image");
    struct sources sources = {.root_fd = root_fd, .first_id = first_id};
    scoped(paths_free) struct paths paths = {0};
    scoped_buffer struct buffer hash = {0};
    int r = sources_match(sources, pattern, &paths, err);
    return r < 0 ? r : sources_pack(sources, &paths, archive_write_to_fd, &out_fd, &hash, err);
}
