/* Receives the archive of a COPY step. One worker job at a time writes what has arrived; the file gets its
 * name only when it is whole and durable. */
#include "coppice/fs.h"
#include "core/build/build.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>

#define HIGH_WATER_BYTES MIB

struct upload {
    struct operation operation;
    const struct upload_writer *writer;
    char hash[KEY_LENGTH + 1];
    char id[ID_LENGTH + 1]; /* also the name of the draft */
    struct buffer waiting;
    bool busy, finishing, drain_due;

    /* The worker's, while it is busy. */
    struct buffer writing;
    bool is_last, is_abandoned;
    int fd;
    uint64_t bytes;
    struct error failure;
};

int upload_check_hash(const char *hash, struct error *err)
{
    size_t length = hash ? strlen(hash) : 0;
    if (!length || length > KEY_LENGTH || strspn(hash, "0123456789abcdef") != length)
        return error_set(err, EINVAL, "the hash of a step's files is 1 to %d lowercase hexadecimal digits",
                         KEY_LENGTH);
    return 0;
}

bool upload_exists(struct core *core, const char *hash)
{
    struct shelved *entry = shelf_take(&core->builds->uploads, hash);
    shelved_release(entry);
    return entry != NULL;
}

static int write_part(struct upload *upload, int dir_fd, struct error *err)
{
    if (upload->is_abandoned)
        return error_set(err, ECANCELED, "the upload was cancelled");
    upload->bytes += upload->writing.length;
    if (upload->bytes > UPLOAD_MAX_BYTES)
        return error_set(err, E2BIG, "the upload is larger than the limit of %" PRIu64 " GiB",
                         UPLOAD_MAX_BYTES >> 30);
    if (upload->fd < 0)
        upload->fd = openat(dir_fd, upload->id, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    if (upload->fd < 0 || write_all(upload->fd, upload->writing.data, upload->writing.length) < 0 ||
        (upload->is_last &&
         (fsync(upload->fd) < 0 ||
          renameat(dir_fd, upload->id, dir_fd, shelf_name(upload->hash, upload->id).text) < 0)))
        return error_errno(err, "store the upload");
    return 0;
}

static void write_on_worker(void *job)
{
    struct upload *upload = job;
    int dir_fd = upload->operation.core->builds->uploads.dir_fd;
    if (write_part(upload, dir_fd, &upload->failure) < 0)
        unlinkat(dir_fd, upload->id, 0);
    if (upload->failure.code || upload->is_last)
        close_fd(&upload->fd);
    buffer_clear(&upload->writing);
}

static void on_written(void *job);

static void write_more(struct operation *operation)
{
    struct upload *upload = (struct upload *)operation;
    if (upload->busy || !(upload->waiting.length || upload->finishing || operation->silent))
        return;
    struct buffer emptied = upload->writing;
    upload->writing = upload->waiting;
    upload->waiting = emptied;
    upload->is_last = upload->finishing;
    upload->is_abandoned = operation->silent;
    upload->busy = true;
    workers_submit(operation->core->captures, write_on_worker, on_written, upload);
}

static void end(struct upload *upload)
{
    struct builds *builds = upload->operation.core->builds;
    builds->open_uploads--;
    buffer_free(&upload->waiting);
    buffer_free(&upload->writing);
    if (!upload->failure.code)
        shelved_release(shelf_put(&builds->uploads, upload->hash, upload->id, upload->bytes));
    if (operation_end(&upload->operation))
        upload->writer->on_end(upload->operation.context, upload->failure.code ? &upload->failure : NULL);
}

static void on_written(void *job)
{
    struct upload *upload = job;
    if (upload->failure.code || upload->is_last) {
        end(upload);
        return;
    }
    upload->busy = false;
    write_more(&upload->operation);
    if (upload->drain_due && !upload->operation.silent) {
        upload->drain_due = false;
        upload->writer->on_drain(upload->operation.context);
    }
}

struct operation *upload_start(struct core *core, const char *hash, const struct upload_writer *writer,
                               void *context, struct error *err)
{
    static const struct operation_type type = {.on_cancel = write_more};
    if (upload_check_hash(hash, err) < 0)
        return NULL;
    if (core->builds->open_uploads >= UPLOAD_MAX_OPEN) {
        error_describe(err, EAGAIN, "%d uploads are already under way", UPLOAD_MAX_OPEN);
        return NULL;
    }
    struct upload *upload = operation_new(sizeof *upload, core, &type, context);
    upload->writer = writer;
    upload->fd = -1;
    snprintf(upload->hash, sizeof upload->hash, "%s", hash);
    make_id('u', upload->id);
    core->builds->open_uploads++;
    return &upload->operation;
}

bool upload_append(struct operation *operation, const void *bytes, size_t length)
{
    struct upload *upload = (struct upload *)operation;
    buffer_append(&upload->waiting, bytes, length);
    write_more(operation);
    upload->drain_due |= upload->waiting.length > HIGH_WATER_BYTES;
    return !upload->drain_due;
}

void upload_finish(struct operation *operation)
{
    ((struct upload *)operation)->finishing = true;
    write_more(operation);
}
