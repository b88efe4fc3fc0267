#include "core/inspect/text_diff.h"

#include "coppice/text.h"

#include <git2.h>
#include <pthread.h>
#include <string.h>

static void start_library(void)
{
    git_libgit2_init();
}

/* A reply is JSON, which would garble any other encoding. The end of a large file's sample may split a
 * character. */
static bool is_text(const struct buffer *contents, bool is_sample)
{
    size_t length = is_sample ? utf8_complete_length(contents->data, contents->length) : contents->length;
    return !length || (!memchr(contents->data, '\0', length) && utf8_is_valid(contents->data, length));
}

int text_diff(const char *path, const struct file_versions *versions, struct diff *out, struct error *err)
{
    const struct buffer *before = &versions->before, *after = &versions->after;
    out->kind = versions->kind;
    out->truncated = versions->too_large;
    out->binary = !is_text(before, out->truncated) || !is_text(after, out->truncated);
    if (out->binary || out->truncated || (!before->length && !after->length))
        return 0;

    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_library);
    git_diff_options options;
    git_diff_options_init(&options, GIT_DIFF_OPTIONS_VERSION);
    options.flags = GIT_DIFF_FORCE_TEXT;
    git_patch *patch = NULL;
    git_buf text = {0};
    const char *name = path + 1;
    bool failed =
        git_patch_from_buffers(&patch, versions->has_before ? before->data : NULL, before->length, name,
                               versions->has_after ? after->data : NULL, after->length, name, &options) < 0 ||
        git_patch_to_buf(&text, patch) < 0;
    /* Git's own header would claim a mode, which was not compared. */
    const char *header_end = failed || !text.size ? NULL : strstr(text.ptr, "\n--- ");
    if (header_end)
        buffer_append_text(&out->text, header_end + 1);
    git_buf_dispose(&text);
    git_patch_free(patch);
    const git_error *cause = failed ? git_error_last() : NULL;
    return failed ? error_set(err, EIO, "compare %.200s: %s", path, cause ? cause->message : "libgit2 failed")
                  : 0;
}
