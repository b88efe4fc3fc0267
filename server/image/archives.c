#include "image/archives.h"

#include "coppice/fs.h"
#include "coppice/scope.h"
#include "coppice/text.h"
#include "image/steps.h"

#include <fcntl.h>
#include <inttypes.h>
#include <linux/openat2.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>

#define MAX_OWNER 65535
/* The kernel asks for another try if anything on the host was renamed while it resolved "..". */
#define RESOLVE_TRIES 100

int open_inside(int root_fd, const char *path, uint64_t flags)
{
    struct open_how how = {.flags = flags | O_CLOEXEC, .resolve = RESOLVE_IN_ROOT | RESOLVE_NO_MAGICLINKS};
    for (int tries = 1;; tries++) {
        int fd = (int)syscall(SYS_openat2, root_fd, *path ? path : ".", &how, sizeof how);
        if (fd >= 0 || errno != EAGAIN || tries == RESOLVE_TRIES)
            return fd;
    }
}

void free_archive(struct archive **archive)
{
    archive_free(*archive);
}

int archive_failure(struct archive *archive, const char *subject, struct error *err)
{
    int code = archive_errno(archive) > 0 ? archive_errno(archive) : EIO;
    const char *reason = archive_error_string(archive);
    return error_set(err, code, "%s: %s (%s)", subject, reason ? reason : "failed", strerror(code));
}

la_ssize_t archive_write_to_fd(struct archive *writer, void *fd, const void *bytes, size_t length)
{
    if (write_all(*(int *)fd, bytes, length) == 0)
        return (la_ssize_t)length;
    archive_set_error(writer, errno, "failed");
    return -1;
}

int entry_shift_owner(struct archive_entry *entry, uid_t first_id, struct error *err)
{
    la_int64_t uid = archive_entry_uid(entry);
    la_int64_t gid = archive_entry_gid(entry);
    if (uid < 0 || uid > MAX_OWNER || gid < 0 || gid > MAX_OWNER)
        return error_set(err, ERANGE, "its owner is outside 0 to %d", MAX_OWNER);
    archive_entry_set_uid(entry, uid + first_id);
    archive_entry_set_gid(entry, gid + first_id);
    return 0;
}

int path_tidy(const char *path, char ret[static PATH_MAX], struct error *err)
{
    if (!path || strlen(path) >= PATH_MAX)
        return error_set(err, EINVAL, "a path must have fewer than %d bytes", PATH_MAX);
    size_t length = 0, depth = 0;
    for (size_t size; *(path += strspn(path, "/")); path += size) {
        size = strcspn(path, "/");
        if (size == 1 && *path == '.')
            continue;
        if (size == 2 && strncmp(path, "..", 2) == 0)
            return error_set(err, EINVAL, "a path with \"..\" could leave the archive's root");
        if (++depth > ARCHIVE_MAX_DEPTH)
            return error_set(err, EINVAL, "a path has at most %d levels", ARCHIVE_MAX_DEPTH);
        if (length)
            ret[length++] = '/';
        memcpy(ret + length, path, size);
        length += size;
    }
    ret[length] = '\0';
    return 0;
}

static int charge_bytes(struct archive_budget *budget, uint64_t size, struct error *err)
{
    if (size > budget->max_bytes - budget->bytes)
        return error_set(err, E2BIG, "the files exceed the limit of %" PRIu64 " GiB",
                         budget->max_bytes >> 30);
    budget->bytes += size;
    return 0;
}

static int charge(struct archive_budget *budget, struct archive_entry *entry, struct error *err)
{
    if (++budget->entries > budget->max_entries)
        return error_set(err, E2BIG, "there are more than %" PRIu64 " entries", budget->max_entries);
    return charge_bytes(budget, (uint64_t)archive_entry_size(entry), err);
}

/* The caller frees *reader whatever the outcome. */
static int open_reader(int fd, int format, struct archive **reader, struct error *err)
{
    if (!(*reader = archive_read_new()))
        return error_set(err, ENOMEM, "out of memory");
    archive_read_support_format_by_code(*reader, format);
    archive_read_support_filter_gzip(*reader);
    archive_read_support_filter_zstd(*reader);
    archive_read_support_filter_bzip2(*reader);
    archive_read_support_filter_xz(*reader);
    if (archive_read_open_fd(*reader, fd, MIB) != ARCHIVE_OK)
        return archive_failure(*reader, "read the archive", err);
    return 0;
}

bool archive_is_tar(int fd)
{
    scoped(free_archive) struct archive *reader = NULL;
    struct archive_entry *first;
    int r = open_reader(fd, ARCHIVE_FORMAT_TAR, &reader, &(struct error){0}) < 0
                ? ARCHIVE_FATAL
                : archive_read_next_header(reader, &first);
    return r == ARCHIVE_OK || r == ARCHIVE_WARN;
}

static void free_hash(EVP_MD_CTX **hash)
{
    EVP_MD_CTX_free(*hash);
}

int archive_digest(int fd, struct archive_budget *budget, struct buffer *digits, struct error *err)
{
    scoped(free_archive) struct archive *reader = NULL;
    scoped(free_hash) EVP_MD_CTX *hash = EVP_MD_CTX_new();
    struct archive_entry *whole;
    if (open_reader(fd, ARCHIVE_FORMAT_RAW, &reader, err) < 0)
        return error_result(err);
    if (!hash || !EVP_DigestInit_ex(hash, EVP_sha256(), NULL))
        return error_set(err, EIO, "SHA-256 is not available");

    const void *block;
    size_t size;
    int r = archive_read_next_header(reader, &whole);
    while (r == ARCHIVE_OK &&
           (r = archive_read_data_block(reader, &block, &size, &(la_int64_t){0})) == ARCHIVE_OK) {
        if (image_check_cancelled(err) < 0 || charge_bytes(budget, size, err) < 0)
            return error_result(err);
        EVP_DigestUpdate(hash, block, size);
    }
    if (r != ARCHIVE_EOF)
        return archive_failure(reader, "read the archive", err);
    unsigned char digest[EVP_MAX_MD_SIZE];
    unsigned length = 0;
    EVP_DigestFinal_ex(hash, digest, &length);
    hex_encode(digits, digest, length);
    return lseek(fd, 0, SEEK_SET) < 0 ? error_errno(err, "rewind the archive") : 0;
}

int archive_visit(int fd, struct archive_budget *budget, entry_visitor *visit, void *context,
                  struct error *err)
{
    scoped(free_archive) struct archive *reader = NULL;
    if (open_reader(fd, ARCHIVE_FORMAT_TAR, &reader, err) < 0)
        return error_result(err);

    struct archive_entry *entry;
    for (int r; (r = archive_read_next_header(reader, &entry)) != ARCHIVE_EOF;) {
        /* A name outside ASCII draws a warning in the C locale, and keeps its bytes. */
        if (r != ARCHIVE_OK && r != ARCHIVE_WARN)
            return archive_failure(reader, "read the archive", err);
        char path[PATH_MAX];
        const char *given = archive_entry_pathname(entry);
        char shown[200]; /* a visitor may rename the entry */
        snprintf(shown, sizeof shown, "%s", given ? given : "");
        if (image_check_cancelled(err) < 0 || path_tidy(given, path, err) < 0 ||
            charge(budget, entry, err) < 0 || visit(context, reader, entry, path, err) < 0)
            return error_wrap(err, "entry '%s'", shown);
    }
    return 0;
}
