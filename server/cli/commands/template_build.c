/* coppice template build. Each source that is copied from another stage is a build of its own, which ends in
 * an upload; the server's cache of steps keeps a stage from running twice. */
#include "cli/client/client.h"
#include "cli/client/display.h"
#include "cli/dockerfile/dockerfile.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/template.h"
#include "coppice/text.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>

#define POLL_MS 50

struct job {
    const struct settings *settings;
    struct client *client;
    struct context context;
    cJSON *stages;
    cJSON *finished; /* by serial, the steps that each has become */
};

static void job_free(struct job *job)
{
    context_close(&job->context);
    cJSON_Delete(job->stages);
    cJSON_Delete(job->finished);
}

static cJSON *argument(const cJSON *step, int index)
{
    return cJSON_GetArrayItem(member(step, "args"), index);
}

static cJSON *add_with_files(const struct job *job, cJSON *steps, const cJSON *step, const char *hash)
{
    cJSON *copy = cJSON_CreateObject();
    cJSON_AddStringToObject(copy, "type", member_text(step, "type"));
    cJSON_AddItemToObject(copy, "args", cJSON_Duplicate(member(step, "args"), true));
    cJSON_AddBoolToObject(copy, "force", job->settings->no_cache);
    if (hash)
        cJSON_AddStringToObject(copy, "filesHash", hash);
    cJSON_AddItemToArray(steps, copy);
    return copy;
}

static int upload(struct job *job, const struct parcel *parcel, struct error *err)
{
    scoped_free char *path = xasprintf("/templates/any/files/%s", parcel->hash.data);
    scoped_json cJSON *offer = NULL;
    if (client_request(job->client, "GET", path, NULL, &offer, err) < 0)
        return error_result(err);
    if (cJSON_IsTrue(member(offer, "present")))
        return 0;
    const char *upload_path = strstr(member_text(offer, "url"), "/templates/uploads/");
    if (!upload_path)
        return error_set(err, EPROTO, "the server gave no address for the upload");
    scoped_buffer struct buffer reply = {0};
    return client_request_bytes(job->client, "PUT", upload_path, &parcel->archive, &reply, err);
}

static int add_unpacking(struct job *job, const struct context *context, const cJSON *step, const char *path,
                         cJSON *steps, struct error *err)
{
    scoped(parcel_free) struct parcel parcel = {0};
    if (context_load(context, path, &parcel, err) < 0 || upload(job, &parcel, err) < 0)
        return error_result(err);
    cJSON *added = add_with_files(job, steps, step, parcel.hash.data);
    scoped_free char *folder = xasprintf("%s/", argument(step, 1)->valuestring);
    cJSON_SetValuestring(argument(added, 1), folder);
    cJSON_SetValuestring(argument(added, 4), COPY_FORM_OWNED);
    return 0;
}

static int add_local(struct job *job, const struct context *context, const cJSON *step,
                     const struct paths *paths, cJSON *steps, struct error *err)
{
    scoped(paths_free) struct paths plain = {0};
    table_for_each (path, paths->list) {
        if (!cJSON_IsTrue(member(step, "unpacks")) || !context_is_tar(context, *path))
            *table_add(plain.list) = xstrdup(*path);
        else if (add_unpacking(job, context, step, *path, steps, err) < 0)
            return error_result(err);
    }
    scoped(parcel_free) struct parcel parcel = {0};
    if (!plain.list.count)
        return 0;
    if (context_pack(context, &plain, &parcel, err) < 0 || upload(job, &parcel, err) < 0)
        return error_result(err);
    add_with_files(job, steps, step, parcel.hash.data);
    return 0;
}

static int add_remote(struct job *job, const cJSON *step, cJSON *steps, struct error *err)
{
    const char *temporary = getenv("TMPDIR");
    scoped_free char *folder = xasprintf("%s/coppice-XXXXXX", temporary ? temporary : "/var/tmp");
    if (!mkdtemp(folder))
        return error_errno(err, "create %s", folder);
    scoped(context_close) struct context context = {.root_fd = -1};
    scoped(paths_free) struct paths paths = {0};
    int r = remote_fetch(step, folder, table_add(paths.list), err);
    if (r == 0 && (r = context_open(&context, folder, NULL, err)) == 0)
        r = add_local(job, &context, step, &paths, steps, err);
    remove_tree_at(AT_FDCWD, folder, &(struct error){0});
    return r;
}

static int build_stage(struct job *job, int index, const char *pack, cJSON **ret, struct error *err);

/* Adds the steps that one becomes once its files are at the server. */
static int add_finished(struct job *job, const cJSON *step, cJSON *steps, struct error *err)
{
    if (!text_equal(member_text(step, "type"), "COPY") ||
        text_equal(argument(step, 4)->valuestring, COPY_FORM_TEXT)) {
        add_with_files(job, steps, step, NULL);
        return 0;
    }
    const char *source = argument(step, 0)->valuestring;
    scoped(paths_free) struct paths paths = {0};
    scoped_json cJSON *status = NULL;
    int r;
    if (member(step, "url"))
        r = add_remote(job, step, steps, err);
    else if (!member(step, "stage"))
        r = context_match(&job->context, source, &paths, err) < 0
                ? error_result(err)
                : add_local(job, &job->context, step, &paths, steps, err);
    else if ((r = build_stage(job, (int)member_number(step, "stage"), source, &status, err)) == 0)
        add_with_files(job, steps, step, member_text(status, "filesHash"));
    return r < 0 ? error_wrap(err, "COPY %s", source) : 0;
}

static cJSON *finished_of(const struct job *job, const cJSON *step, bool create)
{
    scoped_free char *serial = xasprintf("%.0f", member_number(step, "serial"));
    return create ? cJSON_AddArrayToObject(job->finished, serial) : member(job->finished, serial);
}

static int finish_steps(struct job *job, const cJSON *stage, cJSON *steps, struct error *err)
{
    cJSON *step, *each;
    cJSON_ArrayForEach (step, member(stage, "steps"))
        if (!finished_of(job, step, false) && add_finished(job, step, finished_of(job, step, true), err) < 0)
            return error_result(err);
    /* Only now, since the builds that those needed may have run some of the same steps. */
    cJSON_ArrayForEach (step, member(stage, "steps"))
        cJSON_ArrayForEach (each, finished_of(job, step, false)) {
            cJSON_AddItemToArray(steps, cJSON_Duplicate(each, true));
            cJSON_DeleteItemFromObject(each, "force");
        }
    return 0;
}

static void print_log_line(const char *text)
{
    struct text_stream stream = {.file = stderr};
    text_stream_write(&stream, text, strlen(text));
    text_stream_write(&stream, "\n", 1);
    text_stream_end(&stream);
}

static int follow(struct client *client, const char *build_path, cJSON **ret_status, struct error *err)
{
    for (int offset = 0;;) {
        scoped_free char *path = xasprintf("%s/status?logsOffset=%d", build_path, offset);
        scoped_json cJSON *status = NULL;
        if (client_request(client, "GET", path, NULL, &status, err) < 0)
            return error_result(err);
        const char *reason = member_text(member(status, "reason"), "message");
        const cJSON *entries = member(status, "logEntries"), *entry;
        cJSON_ArrayForEach (entry, entries)
            if (!text_equal(member_text(entry, "message"), reason))
                print_log_line(member_text(entry, "message"));
        offset += cJSON_GetArraySize(entries);
        if (cJSON_GetArraySize(entries))
            continue;
        if (*reason)
            return error_set(err, EIO, "%s", reason);
        if (!text_equal(member_text(status, "status"), "building")) {
            *ret_status = take_pointer(&status);
            return 0;
        }
        poll(NULL, 0, POLL_MS);
    }
}

static void override(cJSON *recipe, const char *name, const char *text)
{
    if (!text)
        return;
    cJSON_DeleteItemFromObject(recipe, name);
    json_add_text(recipe, name, text);
}

/* Gives the last status if it is to `pack`, and otherwise the template's description. */
static int build_stage(struct job *job, int index, const char *pack, cJSON **ret, struct error *err)
{
    const cJSON *stage = cJSON_GetArrayItem(job->stages, index);
    if (member(stage, "problem"))
        return error_set(err, EINVAL, "%s", member_text(stage, "problem"));
    scoped_json cJSON *recipe = cJSON_Duplicate(stage, true), *made = NULL, *status = NULL;
    cJSON_DeleteItemFromObject(recipe, "steps");
    if (finish_steps(job, stage, cJSON_AddArrayToObject(recipe, "steps"), err) < 0)
        return error_result(err);
    override(recipe, "pack", pack);
    override(recipe, "startCmd", job->settings->start_command);
    override(recipe, "readyCmd", job->settings->ready_command);

    cJSON *request = cJSON_CreateObject();
    json_add_text(request, "name", job->settings->operands[1]);
    if (client_request(job->client, "POST", "/v3/templates", request, &made, err) < 0)
        return error_result(err);
    scoped_free char *path = xasprintf("/v2/templates/%s/builds/%s", member_text(made, "templateID"),
                                       member_text(made, "buildID"));
    if (client_request(job->client, "POST", path, take_pointer(&recipe), NULL, err) < 0 ||
        follow(job->client, text_after(path, "/v2"), &status, err) < 0)
        return error_result(err);
    *ret = take_pointer(pack ? &status : &made);
    return 0;
}

int template_build(const struct settings *settings, struct client *client, struct error *err)
{
    const char *folder = settings->operand_count > 2 ? settings->operands[2] : ".";
    scoped_free char *usual = xasprintf("%s/Dockerfile", folder);
    const char *path = settings->dockerfile ? settings->dockerfile : usual;
    scoped_buffer struct buffer text = {0};
    if (read_file_at(AT_FDCWD, path, MIB, &text, err) < 0)
        return error_result(err);
    if (text.length && (memchr(text.data, '\0', text.length) || !utf8_is_valid(text.data, text.length)))
        return error_set(err, EINVAL, "%s is not UTF-8 text", path);
    buffer_append_text(&text, "\n");

    scoped(job_free) struct job job = {
        settings, client, {.root_fd = -1}, cJSON_CreateArray(), cJSON_CreateObject()};
    int target;
    if (dockerfile_read(text.data, &settings->build_args, settings->target, job.stages, &target, err) < 0)
        return error_wrap(err, "%s", path);
    scoped_json cJSON *made = NULL;
    if (context_open(&job.context, folder, path, err) < 0 || build_stage(&job, target, NULL, &made, err) < 0)
        return error_result(err);
    if (settings->json)
        print_json(made);
    else
        print_visible(settings->operands[1]);
    return 0;
}
