/* Packs the files of a COPY step. */
#include "cli/cli.h"
#include "cli/dockerfile.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "image/archives.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <glob.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/stat.h>

struct packing {
    struct archive *writer;
    EVP_MD_CTX *hash;
    struct buffer rules; /* of .dockerignore */
    size_t count;
};

/* Whether the pattern names the path, or a folder above it. "**" stands for any number of folders. */
static bool covers(const char *pattern, const char *path)
{
    if (!*pattern)
        return true;
    if (!*path)
        return false;
    scoped_free char *part = xstrndup(pattern, strcspn(pattern, "/")),
                     *name = xstrndup(path, strcspn(path, "/"));
    const char *later_parts = pattern + strlen(part), *later_names = path + strlen(name);
    later_parts += *later_parts == '/';
    later_names += *later_names == '/';
    if (text_equal(part, "**"))
        return covers(later_parts, path) || covers(pattern, later_names);
    return fnmatch(part, name, 0) == 0 && covers(later_parts, later_names);
}

static bool is_ignored(const struct packing *packing, const char *path)
{
    bool ignored = false;
    scoped_free char *rules = value_trimmed(packing->rules.length ? packing->rules.data : "");
    for (char *rest = rules, *rule; (rule = strsep(&rest, "\r\n"));) {
        rule += strspn(rule, " \t");
        for (size_t length = strlen(rule); length && strchr(" \t", rule[length - 1]);)
            rule[--length] = '\0';
        bool is_exception = *rule == '!';
        char pattern[PATH_MAX];
        if (*rule != '#' && path_tidy(rule + is_exception, pattern, &(struct error){0}) == 0 && *pattern &&
            covers(pattern, path))
            ignored = !is_exception;
    }
    return ignored;
}

static int pack_contents(struct packing *packing, const char *path, struct error *err)
{
    scoped_fd int fd = open(path, O_RDONLY | O_CLOEXEC);
    char chunk[64 * KIB];
    for (ssize_t length; (length = fd < 0 ? -1 : read(fd, chunk, sizeof chunk));) {
        if (length < 0)
            return error_errno(err, "read %s", path);
        EVP_DigestUpdate(packing->hash, chunk, (size_t)length);
        if (archive_write_data(packing->writer, chunk, (size_t)length) < 0)
            return archive_failure(packing->writer, path, err);
    }
    return 0;
}

static int pack_entry(struct packing *packing, const char *path, const struct stat *status, struct error *err)
{
    char target[PATH_MAX] = "";
    if (S_ISLNK(status->st_mode) && readlink(path, target, sizeof target - 1) < 0)
        return error_errno(err, "read the link %s", path);
    scoped_free char *summary = xasprintf("%zu %s %o %lld %s", strlen(path), path, status->st_mode,
                                          S_ISREG(status->st_mode) ? (long long)status->st_size : 0, target);
    EVP_DigestUpdate(packing->hash, summary, strlen(summary) + 1);
    packing->count++;

    struct archive_entry *entry = archive_entry_new();
    archive_entry_copy_stat(entry, status);
    archive_entry_copy_pathname(entry, path);
    archive_entry_copy_symlink(entry, *target ? target : NULL);
    int r = archive_write_header(packing->writer, entry);
    archive_entry_free(entry);
    if (r < ARCHIVE_WARN)
        return archive_failure(packing->writer, path, err);
    return S_ISREG(status->st_mode) ? pack_contents(packing, path, err) : 0;
}

static int pack_tree(struct packing *packing, const char *path, struct error *err)
{
    struct stat status;
    if (lstat(*path ? path : ".", &status) < 0)
        return error_errno(err, "read %s", path);
    bool ignored = is_ignored(packing, path);
    if (*path && !ignored && !S_ISSOCK(status.st_mode) && pack_entry(packing, path, &status, err) < 0)
        return error_result(err);
    /* An exception may bring back something in a folder that is ignored. */
    if (!S_ISDIR(status.st_mode) || (ignored && !strchr(packing->rules.data, '!')))
        return 0;

    struct dirent **entries;
    int count = scandir(*path ? path : ".", &entries, NULL, alphasort), r = 0;
    if (count < 0)
        return error_errno(err, "list %s", path);
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        scoped_free char *child = xasprintf("%s%s%s", path, *path ? "/" : "", name);
        if (r == 0 && !text_equal(name, ".") && !text_equal(name, ".."))
            r = pack_tree(packing, child, err);
        free(entries[i]);
    }
    free((void *)entries);
    return r;
}

static la_ssize_t collect(struct archive *writer, void *context, const void *bytes, size_t length)
{
    struct buffer *archive = context;
    if (archive->length + length > CONTEXT_MAX_PACKED_BYTES) {
        archive_set_error(writer, EFBIG, "one source may have %zu MiB when packed",
                          CONTEXT_MAX_PACKED_BYTES / MIB);
        return -1;
    }
    buffer_append(archive, bytes, length);
    return (la_ssize_t)length;
}

static int pack_matches(struct packing *packing, const char *given, struct error *err)
{
    char pattern[PATH_MAX];
    if (path_tidy(given, pattern, err) < 0)
        return error_result(err);
    if (!*pattern)
        return pack_tree(packing, "", err);
    scoped(globfree) glob_t matches = {0};
    glob(pattern, GLOB_PERIOD, NULL, &matches);
    for (size_t i = 0; i < matches.gl_pathc; i++) {
        char path[PATH_MAX];
        /* A star also matches "." and "..". */
        bool is_itself =
            path_tidy(matches.gl_pathv[i], path, err) == 0 && text_equal(path, matches.gl_pathv[i]);
        if (is_itself && pack_tree(packing, path, err) < 0)
            return error_result(err);
    }
    return packing->count ? 0 : error_set(err, ENOENT, "no file matches it");
}

static void packing_free(struct packing *packing)
{
    archive_free(packing->writer);
    EVP_MD_CTX_free(packing->hash);
    buffer_free(&packing->rules);
}

int context_pack(const char *pattern, struct buffer *archive, struct buffer *hash, struct error *err)
{
    scoped(packing_free) struct packing packing = {.writer = archive_write_new(), .hash = EVP_MD_CTX_new()};
    int r = read_file_at(AT_FDCWD, ".dockerignore", MIB, &packing.rules, err);
    if (r < 0 && r != -ENOENT)
        return r;
    if (packing.rules.length && strlen(packing.rules.data) < packing.rules.length)
        return error_set(err, EINVAL, ".dockerignore holds a NUL, as UTF-16 does: save it as UTF-8");
    if (!packing.writer || !packing.hash || !EVP_DigestInit(packing.hash, EVP_sha256()) ||
        archive_write_set_format_gnutar(packing.writer) != ARCHIVE_OK ||
        archive_write_add_filter_zstd(packing.writer) != ARCHIVE_OK ||
        archive_write_set_bytes_in_last_block(packing.writer, 1) != ARCHIVE_OK ||
        archive_write_open(packing.writer, archive, NULL, collect, NULL) != ARCHIVE_OK)
        return error_set(err, ENOMEM, "an archive could not be started");
    if (pack_matches(&packing, pattern, err) < 0)
        return error_result(err);
    if (archive_write_close(packing.writer) != ARCHIVE_OK)
        return archive_failure(packing.writer, "pack", err);

    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_DigestFinal(packing.hash, digest, &length);
    hex_encode(hash, digest, length);
    return 0;
}
