/* Puts a comparison to the init of a machine, and reads its answer, which is hostile. */
#include "coppice/clock.h"
#include "engine/microvm/client/client.h"
#include "engine/microvm/guest_protocol.h"

#include <sys/param.h>

/* Only the codes that blame the caller's path are passed on. */
static int take_failure(struct wire_reader *in, struct error *err)
{
    int code = (int)wire_get_number(in, INT32_MAX);
    bool blames_path = code == EINVAL || code == ENOENT || code == ENAMETOOLONG;
    return error_set(err, blames_path ? code : EIO, "%s", wire_get_text(in));
}

/* *ret points into the letter. Without a path, it asks for the list. */
static int ask(const struct engine_comparison *comparison, const char *path, size_t max_bytes,
               struct letter *letter, struct wire_reader *ret, struct error *err)
{
    int64_t allowed_us = MAX(comparison->deadline_us - monotonic_us(), 0);
    scoped_buffer struct buffer request = {0};
    size_t start = wire_begin(&request, (enum wire_type)(path ? GUEST_READ_VERSIONS : GUEST_LIST_CHANGES), 0);
    wire_put_number(&request, (uint64_t)allowed_us);
    wire_put_text(&request, path);
    wire_put_number(&request, max_bytes);
    wire_end(&request, start);

    *letter = machines_request(CALL_COMPARE, comparison->probe ? comparison->probe->handle : 0,
                               comparison->snapshot_id);
    wire_put_text(&letter->bytes, comparison->baseline_id);
    wire_put_number(&letter->bytes, comparison->captured ? comparison->captured->handle : 0);
    wire_put_number(&letter->bytes, (uint64_t)allowed_us);
    wire_put_blob(&letter->bytes, request.data, request.length);
    if (machines_ask(letter, NULL, err) < 0)
        return error_result(err);
    struct wire_frame answer = {0};
    wire_get_frame(&letter->in, GUEST_MAX_ANSWER_BYTES, &answer);
    *ret = answer.payload;
    return answer.type == WIRE_REPLY ? 0 : take_failure(ret, err);
}

static int check_answer(const struct wire_reader *in, struct error *err)
{
    return in->failed ? error_set(err, EIO, "compare the files in a machine: its answer is malformed") : 0;
}

int machines_list_changes(const struct engine_comparison *comparison, change_visitor *visit, void *context,
                          bool *ret_truncated, struct error *err)
{
    scoped_letter struct letter letter = {0};
    struct wire_reader in;
    if (ask(comparison, NULL, 0, &letter, &in, err) < 0)
        return error_result(err);
    bool truncated = wire_get_number(&in, 1), goes_on = true;
    while (in.left && !in.failed && goes_on) {
        struct file_change change = {.path = wire_get_text(&in)};
        change.kind = (enum change_kind)wire_get_number(&in, CHANGE_DELETED);
        change.type = (enum file_type)wire_get_number(&in, FILE_OTHER);
        change.size_bytes = wire_get_number(&in, INT64_MAX);
        goes_on = !in.failed && visit(context, &change);
    }
    *ret_truncated = truncated || !goes_on;
    return check_answer(&in, err);
}

static bool take_version(struct wire_reader *in, size_t max_bytes, struct buffer *out)
{
    bool exists = wire_get_number(in, 1);
    struct wire_reader contents = wire_get_blob(in);
    buffer_append(out, contents.next, contents.left < max_bytes ? contents.left : max_bytes);
    return exists;
}

int machines_read_versions(const struct engine_comparison *comparison, const char *path, size_t max_bytes,
                           struct file_versions *out, struct error *err)
{
    scoped_letter struct letter letter = {0};
    struct wire_reader in;
    if (ask(comparison, path, max_bytes, &letter, &in, err) < 0)
        return error_result(err);
    out->kind = (enum change_kind)wire_get_number(&in, CHANGE_DELETED);
    out->too_large = wire_get_number(&in, 1);
    out->has_before = take_version(&in, max_bytes, &out->before);
    out->has_after = take_version(&in, max_bytes, &out->after);
    return check_answer(&in, err);
}
