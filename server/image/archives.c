#include "image/archives.h"

#include "coppice/scope.h"
#include "image/steps.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#define MAX_OWNER 65535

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

static int charge(struct archive_budget *budget, struct archive_entry *entry, struct error *err)
{
    uint64_t size = (uint64_t)archive_entry_size(entry);
    if (++budget->entries > budget->max_entries)
        return error_set(err, E2BIG, "there are more than %" PRIu64 " entries", budget->max_entries);
    if (size > budget->max_bytes - budget->bytes)
        return error_set(err, E2BIG, "the files exceed the limit of %" PRIu64 " GiB",
                         budget->max_bytes >> 30);
    budget->bytes += size;
    return 0;
}

int archive_visit(int fd, struct archive_budget *budget, entry_visitor *visit, void *context,
                  struct error *err)
{
    scoped(free_archive) struct archive *reader = archive_read_new();
    if (!reader)
        return error_set(err, ENOMEM, "out of memory");
    archive_read_support_format_tar(reader);
    archive_read_support_filter_gzip(reader);
    archive_read_support_filter_zstd(reader);
    if (archive_read_open_fd(reader, fd, MIB) != ARCHIVE_OK)
        return archive_failure(reader, "read the archive", err);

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
