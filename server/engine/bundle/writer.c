#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/bundle/bundle.h"

#include <fcntl.h>
#include <string.h>
#include <sys/param.h>

/* A file's map is held in memory on both sides. Beyond so many runs, the rest of it counts as data. */
#define MAX_RUNS 65536
/* Names keep their bytes, whatever the locale. */
#define OPTIONS "zstd:compression-level=1,pax:hdrcharset=BINARY,pax:xattrheader=LIBARCHIVE"

static la_ssize_t send_bytes(struct archive *tar, void *context, const void *bytes, size_t length)
{
    struct bundle_writer *writer = context;
    digest_add(writer->digest, bytes, length);
    if (write_all(writer->fd, bytes, length) == 0)
        return (la_ssize_t)length;
    archive_set_error(tar, errno, "the reader has gone");
    return -1;
}

int bundle_writer_open(struct bundle_writer *writer, struct error *err)
{
    struct archive *tar = writer->tar = archive_write_new();
    if (!tar)
        return error_set(err, ENOMEM, "out of memory");
    writer->digest = digest_new();
    writer->chunk = xcalloc(1, BUNDLE_CHUNK_BYTES);
    if (archive_write_set_format_pax(tar) != ARCHIVE_OK || archive_write_add_filter_zstd(tar) != ARCHIVE_OK ||
        archive_write_set_options(tar, OPTIONS) != ARCHIVE_OK ||
        archive_write_set_bytes_per_block(tar, 0) != ARCHIVE_OK ||
        archive_write_open(tar, writer, NULL, send_bytes, NULL) != ARCHIVE_OK)
        return archive_failure(tar, "start the archive", err);
    return 0;
}

int bundle_writer_finish(struct bundle_writer *writer, struct error *err)
{
    if (archive_write_close(writer->tar) != ARCHIVE_OK)
        return archive_failure(writer->tar, "end the archive", err);
    struct seal seal = digest_seal(writer->digest);
    return write_all(writer->fd, &seal, sizeof seal) < 0 ? error_errno(err, "end the archive") : 0;
}

void bundle_writer_free(struct bundle_writer *writer)
{
    /* Closing would pad an unfinished entry to its size, so that must fail at its first write. */
    writer->fd = -1;
    /* After a failure, freeing alone would leak what opening allocated. */
    if (writer->tar)
        archive_write_close(writer->tar);
    archive_free(writer->tar);
    EVP_MD_CTX_free(writer->digest);
    free(writer->chunk);
}

/* Moves *start to the next run of data and *end past it. Both are `size` if there is none. */
static int next_run(int fd, off_t size, size_t number, off_t *start, off_t *end)
{
    *start = lseek(fd, *end, SEEK_DATA);
    if (*start < 0 && errno == ENXIO)
        *start = size;
    *end = *start == size || number + 1 == MAX_RUNS ? size : lseek(fd, *start, SEEK_HOLE);
    return *start < 0 || *end < 0 ? -1 : 0;
}

/* libarchive wants to be given the holes too, and does not look at them. */
static int put_span(struct bundle_writer *writer, int fd, off_t start, off_t end, struct error *err)
{
    for (size_t length; start < end; start += (off_t)length) {
        length = MIN((size_t)(end - start), BUNDLE_CHUNK_BYTES);
        if (fd >= 0 && pread_all(fd, writer->chunk, length, start) < 0)
            return error_errno(err, "read it");
        if (archive_write_data(writer->tar, writer->chunk, length) != (la_ssize_t)length)
            return archive_failure(writer->tar, "write it", err);
    }
    return 0;
}

struct run {
    off_t start, end;
};

static int find_runs(int fd, off_t size, struct buffer *runs)
{
    for (struct run run = {0}; run.end < size; buffer_append(runs, &run, sizeof run))
        if (next_run(fd, size, runs->length / sizeof run, &run.start, &run.end) < 0)
            return -1;
    return 0;
}

int bundle_put_entry(struct bundle_writer *writer, struct archive_entry *entry, int fd, struct error *err)
{
    scoped_buffer struct buffer found = {0};
    if (find_runs(fd, archive_entry_size(entry), &found) < 0)
        return error_errno(err, "find its holes");
    const struct run *runs = (void *)found.data;
    size_t count = found.length / sizeof *runs;
    for (size_t i = 0; i < count; i++)
        archive_entry_sparse_add_entry(entry, runs[i].start, runs[i].end - runs[i].start);
    const char *path = archive_entry_pathname(entry);
    if (archive_entry_sparse_count(entry))
        archive_entry_xattr_add_entry(entry, PATH_ATTRIBUTE, path, strlen(path));
    if (archive_write_header(writer->tar, entry) != ARCHIVE_OK)
        return archive_failure(writer->tar, "write it", err);
    for (size_t i = 0; i < count; i++)
        if (put_span(writer, -1, i ? runs[i - 1].end : 0, runs[i].start, err) < 0 ||
            put_span(writer, fd, runs[i].start, runs[i].end, err) < 0)
            return error_result(err);
    return 0;
}

static struct archive_entry *plain_entry(const char *path, off_t size)
{
    struct archive_entry *entry = archive_entry_new();
    if (!entry)
        abort();
    archive_entry_copy_pathname(entry, path);
    archive_entry_set_mode(entry, S_IFREG | 0600);
    archive_entry_set_size(entry, size);
    return entry;
}

int bundle_put_bytes(struct bundle_writer *writer, const char *path, const struct buffer *bytes,
                     struct error *err)
{
    scoped(free_entry) struct archive_entry *entry = plain_entry(path, (off_t)bytes->length);
    if (archive_write_header(writer->tar, entry) != ARCHIVE_OK ||
        archive_write_data(writer->tar, bytes->data, bytes->length) != (la_ssize_t)bytes->length)
        return archive_failure(writer->tar, path, err);
    return 0;
}

int bundle_put_file(struct bundle_writer *writer, const char *path, int dir_fd, const char *name,
                    struct error *err)
{
    struct stat status;
    scoped_fd int fd = openat(dir_fd, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 || fstat(fd, &status) < 0)
        return error_errno(err, "open %s", name);
    scoped(free_entry) struct archive_entry *entry = plain_entry(path, status.st_size);
    return bundle_put_entry(writer, entry, fd, err) < 0 ? error_wrap(err, "%s", path) : 0;
}
