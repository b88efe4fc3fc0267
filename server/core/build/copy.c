/* A COPY step: ask the builder where the files go and who owns them, rewrite the upload to suit, and pipe
 * that into its tar. */
#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/build/build.h"

#include <fcntl.h>

struct copy {
    struct build *build;
    struct shelved *upload;
    struct copy_plan plan;
    char *destination; /* absolute */
    bool one_file;
    int tar_fd;
    struct error failure;
};

static const char *optional_arg(const struct build *build, size_t index)
{
    return index < build->recipe.steps[build->info.step - 1].arg_count ? build->args[index] : "";
}

static void repack_on_worker(void *job)
{
    struct copy *copy = job;
    const struct shelved *upload = copy->upload;
    int dir_fd = upload->shelf->dir_fd;
    scoped_fd int upload_fd = openat(dir_fd, shelf_name(upload->key, upload->id).text, O_RDONLY | O_CLOEXEC);
    copy->tar_fd = upload_fd < 0 ? -1 : openat(dir_fd, ".", O_RDWR | O_TMPFILE | O_CLOEXEC, 0600);
    if (copy->tar_fd < 0)
        error_describe_errno(&copy->failure, "open the upload");
    else
        copy_repack(upload_fd, &copy->plan, copy->tar_fd, &copy->one_file, &copy->failure);
}

static void on_repacked(void *job)
{
    scoped_free struct copy *copy = job;
    scoped_free char *folder = copy->destination;
    scoped_fd int tar_fd = copy->tar_fd;
    shelved_release(copy->upload);
    if (copy->failure.code) {
        build_fail(copy->build, &copy->failure);
        return;
    }
    if (copy->one_file && copy->plan.file_name)
        folder[copy->plan.file_name - folder] = '\0';
    scoped_free char *owner = xasprintf("%u:%u", copy->plan.uid, copy->plan.gid);
    const char *args[] = {"unpack", folder, owner, NULL};
    script_run(copy->build, &(struct script){.user = "root", .args = args, .input_fd = &tar_fd},
               build_keep_step);
}

static void on_located(struct build *build)
{
    const char *answer[3]; /* the owner's two IDs, and a path that ends in a slash if it is a folder */
    int64_t uid, gid;
    if (!script_read_answer(build, answer, ARRAY_LENGTH(answer)))
        return;
    if (!parse_integer(answer[0], 0, UINT16_MAX, &uid) || !parse_integer(answer[1], 0, UINT16_MAX, &gid) ||
        *answer[2] != '/') {
        build_fail(build, &(struct error){EINVAL, "the owner's IDs must lie between 0 and 65535"});
        return;
    }
    const char *hash = build->recipe.steps[build->info.step - 1].files_hash, *mode = optional_arg(build, 3),
               *form = optional_arg(build, 4);
    if (text_equal(form, COPY_FORM_TEXT)) {
        scoped_free char *path =
            xasprintf("%s%s", answer[2], strrchr(answer[2], '/')[1] ? "" : build->args[0]);
        scoped_free char *owner = xasprintf("%s:%s", answer[0], answer[1]);
        scoped_free char *octal = xasprintf("%o", copy_change_mode(mode, 0644, false));
        const char *args[] = {"write_text", path, owner, octal, optional_arg(build, 5), NULL};
        script_run(build, &(struct script){.user = "root", .args = args}, build_keep_step);
        return;
    }
    struct shelved *upload = shelf_take(&build->core->builds->uploads, hash);
    if (!upload) {
        build_fail(build, &(struct error){ENOENT, "its files have not been uploaded"});
        return;
    }

    struct copy *copy = xcalloc(1, sizeof *copy);
    *copy = (struct copy){.build = build, .upload = upload, .destination = xstrdup(answer[2])};
    const char *name = strrchr(copy->destination, '/') + 1;
    copy->plan = (struct copy_plan){*form ? NULL : build->args[0],
                                    *name ? name : NULL,
                                    (uid_t)uid,
                                    (gid_t)gid,
                                    text_equal(form, COPY_FORM_OWNED) && !*optional_arg(build, 2),
                                    mode};
    workers_submit(build->core->captures, repack_on_worker, on_repacked, copy);
}

void step_copy(struct build *build)
{
    script_ask(build, "locate", build->args[1], optional_arg(build, 2), on_located);
}
