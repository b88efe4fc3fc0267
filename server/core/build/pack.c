/* The end of a build that gives an upload instead of a template: some of its files, for another build's COPY.
 * A builder's own tar packs them. An image with no steps may have no programs, so the host packs those. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "core/build/build.h"

#include <fcntl.h>
#include <stdio.h>

/* It lasts until both have ended. */
struct packing {
    struct build *build;
    struct operation *tar, *upload;
    struct error failure;
};

static void settle(struct packing *packing, const struct error *failure)
{
    if (failure) {
        packing->failure = *failure;
        operation_cancel(take_pointer(&packing->tar));
        operation_cancel(take_pointer(&packing->upload));
    }
    if (packing->tar || packing->upload)
        return;
    scoped_free struct packing *ended = packing;
    if (ended->failure.code)
        build_fail(ended->build, &ended->failure);
    else
        build_packed(ended->build);
}

static void on_room(void *context)
{
    struct packing *packing = context;
    if (packing->tar)
        operation_resume(packing->tar);
}

static void on_uploaded(void *context, const struct error *failure)
{
    struct packing *packing = context;
    packing->upload = NULL;
    settle(packing, failure);
}

static void on_start(void *context, int32_t pid)
{
    (void)context, (void)pid;
}

static void on_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    struct packing *packing = context;
    if (stream != OUTPUT_STDOUT)
        build_log_output(packing->build, stream, bytes, length);
    else if (!upload_append(packing->upload, bytes, length))
        operation_pause(packing->tar);
}

static void on_tar_ended(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct packing *packing = context;
    struct error err;
    packing->tar = NULL;
    failure = script_failure(packing->build, exit, failure, &err);
    if (!failure)
        upload_finish(packing->upload);
    settle(packing, failure);
}

void pack_in_builder(struct build *build)
{
    static const struct upload_writer writer = {on_room, on_uploaded};
    static const struct command_watcher watcher = {on_start, on_output, on_tar_ended};
    struct packing *packing = xcalloc(1, sizeof *packing);
    packing->build = build;
    struct error err;
    struct script script = {.user = "root", .args = (const char *[]){"pack", build->recipe.pack, NULL}};
    if (!(packing->upload = upload_start(build->core, build->key, &writer, packing, &err)) ||
        !(packing->tar = script_start(build, &script, &watcher, packing, &err)))
        settle(packing, &err);
}

struct image_packing {
    struct build *build;
    char id[ID_LENGTH + 1];
    uint64_t bytes;
    struct error failure;
};

static void pack_on_worker(void *job)
{
    struct image_packing *packing = job;
    const struct build *build = packing->build;
    int dir_fd = build->core->builds->uploads.dir_fd;
    scoped_free char *image_dir = xasprintf("%s/%s", build->core->builds->images_dir, build->image.name);
    scoped_fd int fd = openat(dir_fd, packing->id, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    struct error err;
    int r = fd < 0 ? 0 : image_pack(image_dir, engine_first_id(), build->recipe.pack, fd, &err);
    if (r == 0 && (fd < 0 || fsync(fd) < 0 ||
                   renameat(dir_fd, packing->id, dir_fd, shelf_name(build->key, packing->id).text) < 0))
        r = error_errno(&err, "store the files");
    packing->bytes = (uint64_t)lseek(fd, 0, SEEK_CUR);
    if (r < 0) {
        packing->failure = err;
        unlinkat(dir_fd, packing->id, 0);
    }
}

static void on_image_packed(void *job)
{
    scoped_free struct image_packing *packing = job;
    struct build *build = packing->build;
    if (packing->failure.code) {
        build_fail(build, &packing->failure);
        return;
    }
    shelved_release(shelf_put(&build->core->builds->uploads, build->key, packing->id, packing->bytes));
    build_packed(build);
}

void pack_from_image(struct build *build)
{
    struct image_packing *packing = xcalloc(1, sizeof *packing);
    packing->build = build;
    make_id('u', packing->id);
    workers_submit(build->core->builds->pulls, pack_on_worker, on_image_packed, packing);
}
