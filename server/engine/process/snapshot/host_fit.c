#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/kernel/vdso.h"

#include <fcntl.h>
#include <string.h>

int image_check(const char *image_dir, const char *image_id, struct error *err)
{
    scoped_buffer struct buffer found = {0};
    if (image_read_id(image_dir, &found, err) < 0 || strcmp(found.data, image_id) != 0)
        return error_set(err, ENOENT, "its root image %s is gone or was built anew", image_dir);
    return 0;
}

int state_check_processes_fit(const struct state *state, struct error *err)
{
    const struct saved_sandbox *saved = state->sandbox.rows;
    bool has_processes = state->threads.count > 0;
    if (has_processes && saved->processor_features & ~processor_features())
        return error_set(err, ENOTSUP,
                         "it was made on an incompatible processor, with instructions that this "
                         "one lacks");
    bool is_nested = state->namespaces.count > 0;
    table_for_each (thread, state->threads)
        is_nested |= thread->seccomp_filters.size > 0;
    if (is_nested && engine_options()->forbids_nesting)
        return error_set(err, ENOTSUP,
                         "its processes have namespaces or seccomp filters, and --nesting is off");
    if (has_processes && !saved->vdso.size && saved->vdso_checksum != vdso_checksum(vdso_of_this_kernel()))
        return error_set(
            err, ENOTSUP,
            "an earlier release saved its processes under another kernel, whose vDSO they still call");
    return 0;
}

int state_check_files_fit(const struct state *state, const char *image_dir, struct error *err)
{
    struct version image;
    int r = image_version(image_dir, &image, err);
    if (r == 0 && image.segments[0].id != state_files(state)->segments[0].id)
        return error_set(err, ENOTSUP, "its root image %s has other contents than it was made with",
                         image_dir);
    return r;
}

/* Programs compare device numbers while they walk a folder, and databases key their locks by them. */
static const char *find_file_in_use(const struct state *state)
{
    table_for_each (descriptor, state->descriptors) {
        const struct saved_file *file = table_at(state->files, descriptor->file);
        const struct saved_node *node =
            file && file->kind == FILE_NODE ? table_at(state->nodes, file->object) : NULL;
        if (node && node->inode && !node->is_device && (file->flags & O_ACCMODE) != O_WRONLY)
            return state_text(state, node->path);
    }
    return NULL;
}

int state_claim_device(struct engine *engine, struct state *state, struct error *err)
{
    uint64_t *device = &state->sandbox.rows->device;
    struct error cause;
    if (*device && state->threads.count) {
        if (files_mount(engine->files, *device, &cause) >= 0)
            return 0;
        if (find_file_in_use(state))
            return error_set(
                err, ENOTSUP,
                "its processes have %.200s open and know its device number, but %s; stop the other "
                "server that runs here, or start it from its files alone",
                find_file_in_use(state), cause.message);
    }
    *device = files_default_device(engine->files);
    return 0;
}
