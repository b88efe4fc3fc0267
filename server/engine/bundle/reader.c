/* Reads a bundle that anybody may have made. Decompression and tar are two readers, so that what passes
 * between them can be limited: a few compressed bytes could otherwise make a header of any size. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/bundle/bundle.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/statvfs.h>

#define MAX_HEADER_BYTES (4 * MIB)
/* With the headers, which take 1.5 KiB or more each. */
#define MAX_STREAM_BYTES (BUNDLE_MAX_BYTES + (uint64_t)BUNDLE_MAX_ENTRIES * 4 * KIB)
/* Of holes and data. Walking a file takes time even where it has nothing. */
#define MAX_FILE_BYTES ((int64_t)16 << 40)
#define LOOK_AT_DISK_EVERY_BYTES (8 * MIB)

/* Lends out all that has arrived but the last few bytes, which may be the seal. */
static la_ssize_t receive(struct archive *zstd, void *context, const void **ret_bytes)
{
    (void)zstd;
    struct bundle_reader *reader = context;
    struct buffer *input = &reader->input;
    buffer_consume(input, reader->input_lent);
    reader->input_lent = 0;
    while (input->length <= sizeof(struct seal)) {
        ssize_t size = read(reader->fd, buffer_reserve(input, BUNDLE_CHUNK_BYTES), BUNDLE_CHUNK_BYTES);
        if (size <= 0)
            return size;
        buffer_commit(input, (size_t)size);
    }
    reader->input_lent = input->length - sizeof(struct seal);
    digest_add(reader->digest, input->data, reader->input_lent);
    *ret_bytes = input->data;
    return (la_ssize_t)reader->input_lent;
}

static int damaged(const struct bundle_reader *reader, struct archive *archive, struct error *err)
{
    if (reader->failure.code) {
        *err = reader->failure;
        return error_result(err);
    }
    const char *reason = archive_error_string(archive);
    return error_set(err, EINVAL, "it is truncated or damaged (%s)", reason ? reason : "it cannot be read");
}

static la_ssize_t decompress(struct archive *tar, void *context, const void **ret_bytes)
{
    (void)tar;
    struct bundle_reader *reader = context;
    size_t size = 0;
    int r = archive_read_data_block(reader->zstd, ret_bytes, &size, &(la_int64_t){0});
    if (r != ARCHIVE_OK && r != ARCHIVE_EOF)
        return damaged(reader, reader->zstd, &reader->failure);
    reader->unpacked_bytes += size;
    if (reader->unpacked_bytes > MAX_STREAM_BYTES)
        return error_set(&reader->failure, E2BIG, "it unpacks to over %" PRIu64 " GiB",
                         BUNDLE_MAX_BYTES >> 30);
    if (reader->unpacked_bytes > reader->unpacked_limit)
        return error_set(&reader->failure, E2BIG, "it has a header of over %zu MiB", MAX_HEADER_BYTES / MIB);
    return (la_ssize_t)size;
}

static void digest_text(EVP_MD_CTX *digest, const char *text)
{
    digest_add(digest, text ? text : "", text ? strlen(text) + 1 : 1);
}

static void digest_header(EVP_MD_CTX *digest, struct archive_entry *entry)
{
    const int64_t numbers[] = {archive_entry_mode(entry),          archive_entry_uid(entry),
                               archive_entry_gid(entry),           archive_entry_size(entry),
                               archive_entry_mtime(entry),         archive_entry_mtime_nsec(entry),
                               (int64_t)archive_entry_rdev(entry), archive_entry_sparse_reset(entry),
                               archive_entry_xattr_reset(entry)};
    digest_add(digest, numbers, sizeof numbers);
    digest_text(digest, archive_entry_pathname(entry));
    digest_text(digest, archive_entry_symlink(entry));
    digest_text(digest, archive_entry_hardlink(entry));
    for (la_int64_t run[2]; archive_entry_sparse_next(entry, &run[0], &run[1]) == ARCHIVE_OK;)
        digest_add(digest, run, sizeof run);
    const char *name;
    const void *value;
    for (size_t size; archive_entry_xattr_next(entry, &name, &value, &size) == ARCHIVE_OK;) {
        digest_text(digest, name);
        digest_add(digest, &size, sizeof size);
        digest_add(digest, value, size);
    }
}

static const char *whole_path(struct archive_entry *entry)
{
    const char *name;
    const void *value;
    archive_entry_xattr_reset(entry);
    for (size_t size; archive_entry_xattr_next(entry, &name, &value, &size) == ARCHIVE_OK;)
        if (size && text_equal(name, PATH_ATTRIBUTE)) {
            scoped_free char *path = xstrndup(value, size);
            archive_entry_copy_pathname(entry, path);
        }
    return archive_entry_pathname(entry);
}

int bundle_advance(struct bundle_reader *reader, struct error *err)
{
    if (reader->entry && reader->image_digest)
        digest_header(reader->image_digest, reader->entry);
    if (reader->entry && archive_read_data_skip(reader->tar) != ARCHIVE_OK)
        return damaged(reader, reader->tar, err);
    if (++reader->entries > BUNDLE_MAX_ENTRIES)
        return error_set(err, E2BIG, "it has more than %d entries", BUNDLE_MAX_ENTRIES);
    reader->unpacked_limit = reader->unpacked_bytes + MAX_HEADER_BYTES;
    int r = archive_read_next_header(reader->tar, &reader->entry);
    reader->unpacked_limit = UINT64_MAX;
    if (r != ARCHIVE_OK)
        reader->entry = NULL;
    const char *path = reader->entry ? whole_path(reader->entry) : NULL;
    reader->path = path ? path : "";
    return r == ARCHIVE_OK || r == ARCHIVE_EOF ? 0 : damaged(reader, reader->tar, err);
}

int bundle_reader_open(struct bundle_reader *reader, struct error *err)
{
    reader->digest = digest_new();
    reader->unpacked_limit = MAX_HEADER_BYTES;
    if (!(reader->zstd = archive_read_new()) || !(reader->tar = archive_read_new()))
        return error_set(err, ENOMEM, "out of memory");
    archive_read_support_filter_zstd(reader->zstd);
    archive_read_support_format_raw(reader->zstd);
    archive_read_support_format_tar(reader->tar);
    struct archive_entry *stream;
    if (archive_read_open(reader->zstd, reader, NULL, receive, NULL) != ARCHIVE_OK ||
        archive_read_next_header(reader->zstd, &stream) != ARCHIVE_OK ||
        archive_filter_count(reader->zstd) != 2 ||
        archive_read_open(reader->tar, reader, NULL, decompress, NULL) != ARCHIVE_OK)
        return error_set(err, EINVAL, "it is damaged, or not an exported snapshot");
    return bundle_advance(reader, err);
}

int bundle_reader_finish(struct bundle_reader *reader, struct error *err)
{
    if (reader->entry)
        return error_set(err, EINVAL, "\"%.200s\" does not belong in it", reader->path);
    reader->unpacked_limit = reader->unpacked_bytes + MAX_HEADER_BYTES;
    const void *padding;
    for (la_ssize_t size; (size = decompress(reader->tar, reader, &padding));)
        if (size < 0)
            return damaged(reader, reader->tar, err);
    bool has_ended =
        receive(reader->zstd, reader, &padding) == 0 && reader->input.length == sizeof(struct seal);
    struct seal seal = digest_seal(reader->digest);
    if (!has_ended || memcmp(reader->input.data, &seal, sizeof seal) != 0)
        return error_set(err, EINVAL, "it is truncated or damaged (the checksum is wrong)");
    return 0;
}

void bundle_reader_free(struct bundle_reader *reader)
{
    archive_free(reader->tar);
    archive_free(reader->zstd);
    EVP_MD_CTX_free(reader->digest);
    EVP_MD_CTX_free(reader->image_digest);
    buffer_free(&reader->input);
}

int bundle_charge(struct bundle_reader *reader, int fd, uint64_t bytes, struct error *err)
{
    reader->stored_bytes += bytes;
    if (reader->stored_bytes > BUNDLE_MAX_BYTES)
        return error_set(err, E2BIG, "it unpacks to over %" PRIu64 " GiB", BUNDLE_MAX_BYTES >> 30);
    const struct bundle_import *import = reader->import;
    if (import->max_bytes && reader->stored_bytes > import->max_bytes)
        return error_set(err, ENOSPC, "it is larger than --storage-mib");
    if (reader->stored_bytes < reader->look_at_disk_bytes)
        return 0;
    reader->look_at_disk_bytes = reader->stored_bytes + LOOK_AT_DISK_EVERY_BYTES;
    struct statvfs disk;
    if (fstatvfs(fd, &disk) == 0 &&
        disk.f_bavail * disk.f_frsize < import->reserve_bytes + LOOK_AT_DISK_EVERY_BYTES)
        return error_set(err, ENOSPC, "it would leave less of the disk free than --reserve-mib");
    return 0;
}

/* Returns 1, or 0 after the last block. */
static int next_block(struct bundle_reader *reader, const void **bytes, size_t *size, la_int64_t *offset,
                      struct error *err)
{
    int r = archive_read_data_block(reader->tar, bytes, size, offset);
    if (r != ARCHIVE_OK)
        return r == ARCHIVE_EOF ? 0 : damaged(reader, reader->tar, err);
    if (*offset < 0 || (uint64_t)*offset + *size > (uint64_t)archive_entry_size(reader->entry))
        return error_set(err, EINVAL, "it has data beyond its size");
    digest_add(reader->image_digest, *bytes, *size);
    return 1;
}

int bundle_store_contents(struct bundle_reader *reader, int dir_fd, const char *name, struct error *err)
{
    la_int64_t file_size = archive_entry_size(reader->entry), offset, end = 0;
    if (file_size < 0 || file_size > MAX_FILE_BYTES)
        return error_set(err, E2BIG, "its size is over %" PRId64 " TiB", MAX_FILE_BYTES >> 40);
    scoped_fd int fd = openat(dir_fd, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (fd < 0)
        return error_errno(err, "create it");
    const void *bytes;
    int r;
    for (size_t size; (r = next_block(reader, &bytes, &size, &offset, err)) > 0; end = offset + (off_t)size) {
        /* A byte after a hole takes a whole block. */
        if (bundle_charge(reader, fd, size + (offset != end && size < 4 * KIB ? 4 * KIB : 0), err) < 0)
            return error_result(err);
        if (pwrite_all(fd, bytes, size, offset) < 0)
            return error_errno(err, "write it");
    }
    if (r == 0 && end != file_size && ftruncate(fd, file_size) < 0)
        return error_errno(err, "set its size");
    return r < 0 ? r : take_fd(&fd);
}

static int expect_file(const struct bundle_reader *reader, const char *path, struct error *err)
{
    if (!text_equal(reader->path, path) || archive_entry_filetype(reader->entry) != AE_IFREG ||
        archive_entry_hardlink(reader->entry))
        return error_set(err, EINVAL, "the file \"%s\" should come next in it, not \"%.200s\"", path,
                         reader->path);
    return 0;
}

int bundle_get_bytes(struct bundle_reader *reader, const char *path, size_t max_bytes, struct buffer *out,
                     struct error *err)
{
    if (expect_file(reader, path, err) < 0)
        return error_result(err);
    buffer_append_text(out, "");
    const void *bytes;
    la_int64_t offset;
    int r;
    for (size_t size; (r = next_block(reader, &bytes, &size, &offset, err)) > 0;) {
        if (out->length + size > max_bytes)
            return error_set(err, E2BIG, "its %s is larger than %zu bytes", path, max_bytes);
        buffer_append(out, bytes, size);
    }
    return r < 0 ? r : bundle_advance(reader, err);
}

int bundle_get_file(struct bundle_reader *reader, const char *path, int dir_fd, const char *name,
                    struct error *err)
{
    if (expect_file(reader, path, err) < 0)
        return error_result(err);
    scoped_fd int fd = bundle_store_contents(reader, dir_fd, name, err);
    return fd < 0 ? error_wrap(err, "%s", path) : bundle_advance(reader, err);
}
