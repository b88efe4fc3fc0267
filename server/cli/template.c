/* coppice template build, ls and rm, over the routes that the SDKs use. */
#include "cli/client.h"
#include "cli/display.h"
#include "cli/dockerfile.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>

#define POLL_MS 50

static int upload_files(struct client *client, const char *template_id, cJSON *step, struct error *err)
{
    const char *source = cJSON_GetStringValue(cJSON_GetArrayItem(member(step, "args"), 0));
    scoped_buffer struct buffer archive = {0}, hash = {0}, reply = {0};
    if (context_pack(source, &archive, &hash, err) < 0)
        return error_wrap(err, "COPY %s", source);
    json_add_text(step, "filesHash", hash.data);
    scoped_free char *path = xasprintf("/templates/%s/files/%s", template_id, hash.data);
    scoped_json cJSON *offer = NULL;
    if (client_request(client, "GET", path, NULL, &offer, err) < 0)
        return error_result(err);
    if (cJSON_IsTrue(member(offer, "present")))
        return 0;
    const char *upload_path = strstr(member_text(offer, "url"), "/templates/uploads/");
    if (!upload_path)
        return error_set(err, EPROTO, "the server gave no address for the upload");
    return client_request_bytes(client, "PUT", upload_path, &archive, &reply, err);
}

static void print_log_line(const char *text)
{
    struct text_stream stream = {.file = stderr};
    text_stream_write(&stream, text, strlen(text));
    text_stream_write(&stream, "\n", 1);
    text_stream_end(&stream);
}

static int follow(struct client *client, const char *build_path, struct error *err)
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
        if (!text_equal(member_text(status, "status"), "building"))
            return *reason ? error_set(err, EIO, "%s", reason) : 0;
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

/* Leaves the process in the build's folder. */
static int read_recipe(const struct settings *settings, cJSON *recipe, struct error *err)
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
    if (dockerfile_read(text.data, recipe, err) < 0)
        return error_wrap(err, "%s", path);
    override(recipe, "startCmd", settings->start_command);
    override(recipe, "readyCmd", settings->ready_command);
    cJSON_AddBoolToObject(recipe, "force", settings->no_cache);
    return chdir(folder) < 0 ? error_errno(err, "enter %s", folder) : 0;
}

static int build(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_json cJSON *recipe = cJSON_CreateObject(), *made = NULL;
    if (read_recipe(settings, recipe, err) < 0)
        return error_result(err);
    cJSON *request = cJSON_CreateObject();
    json_add_text(request, "name", settings->operands[1]);
    if (client_request(client, "POST", "/v3/templates", request, &made, err) < 0)
        return error_result(err);
    const char *template_id = member_text(made, "templateID");
    cJSON *step;
    cJSON_ArrayForEach (step, member(recipe, "steps"))
        if (text_equal(member_text(step, "type"), "COPY") && upload_files(client, template_id, step, err) < 0)
            return error_result(err);

    scoped_free char *path =
        xasprintf("/v2/templates/%s/builds/%s", template_id, member_text(made, "buildID"));
    if (client_request(client, "POST", path, take_pointer(&recipe), NULL, err) < 0 ||
        follow(client, text_after(path, "/v2"), err) < 0)
        return error_result(err);
    if (settings->json)
        print_json(made);
    else
        print_visible(settings->operands[1]);
    return 0;
}

static void add_joined(struct table *table, const cJSON *texts)
{
    scoped_buffer struct buffer joined = {0};
    const cJSON *text;
    cJSON_ArrayForEach (text, texts)
        buffer_printf(&joined, "%s%s", joined.length ? "," : "",
                      cJSON_IsString(text) ? text->valuestring : "");
    table_add(table, "%s", joined.length ? joined.data : "");
}

static int list(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_json cJSON *templates = NULL;
    if (client_request(client, "GET", "/templates", NULL, &templates, err) < 0)
        return error_result(err);
    if (settings->json) {
        print_json(templates);
        return 0;
    }
    static const char *const headings[] = {"NAME", "ID", "TAGS", "AGE"};
    struct table table = {.columns = ARRAY_LENGTH(headings)};
    for (size_t i = 0; i < table.columns; i++)
        table_add(&table, "%s", headings[i]);
    const cJSON *template;
    cJSON_ArrayForEach (template, templates) {
        int64_t built_at_ms = 0;
        timestamp_parse(member_text(template, "updatedAt"), &built_at_ms);
        add_joined(&table, member(template, "names"));
        table_add(&table, "%s", member_text(template, "templateID"));
        add_joined(&table, member(template, "tags"));
        table_add_age(&table, (double)built_at_ms / 1000);
    }
    table_print(&table);
    return 0;
}

static int remove_one(struct client *client, const char *name, struct error *err)
{
    scoped_buffer struct buffer path = {0};
    buffer_append_text(&path, "/templates/");
    /* An escape keeps a template named "tags" apart from the route of that name. */
    for (const char *c = name; *c; c++)
        buffer_printf(&path, "%%%02X", (unsigned char)*c);
    return client_request(client, "DELETE", path.data, NULL, NULL, err);
}

static int remove_all(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_json cJSON *json = cJSON_CreateObject();
    cJSON *removed = cJSON_AddArrayToObject(json, "removed");
    int r = 0;
    for (size_t i = 1;
         i < settings->operand_count && (r = remove_one(client, settings->operands[i], err)) == 0; i++) {
        cJSON_AddItemToArray(removed, cJSON_CreateString(settings->operands[i]));
        if (!settings->json)
            print_visible(settings->operands[i]);
    }
    if (settings->json)
        print_json(json);
    return r;
}

int cli_template(const struct settings *settings, struct client *client, struct error *err)
{
    const char *verb = settings->operands[0];
    size_t count = settings->operand_count - 1;
    if (text_equal(verb, "build") && count >= 1 && count <= 2)
        return build(settings, client, err);
    if (!text_equal(verb, "build") &&
        (settings->dockerfile || settings->start_command || settings->ready_command || settings->no_cache))
        return error_set(err, ERROR_USAGE,
                         "only template build takes --file, --start, --ready and --no-cache");
    if (text_equal(verb, "ls") && count == 0)
        return list(settings, client, err);
    if (text_equal(verb, "rm") && count >= 1)
        return remove_all(settings, client, err);
    return error_set(err, ERROR_USAGE, "template needs build NAME [FOLDER], ls, or rm NAME...");
}
