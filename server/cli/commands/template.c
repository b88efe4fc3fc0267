/* coppice template build, ls and rm, over the routes that the SDKs use. */
#include "cli/client/client.h"
#include "cli/client/display.h"
#include "coppice/text.h"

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
        return template_build(settings, client, err);
    if (!text_equal(verb, "build") &&
        (settings->dockerfile || settings->start_command || settings->ready_command || settings->no_cache ||
         settings->target || settings->build_args.count))
        return error_set(
            err, ERROR_USAGE,
            "only template build takes --file, --target, --build-arg, --start, --ready and --no-cache");
    if (text_equal(verb, "ls") && count == 0)
        return list(settings, client, err);
    if (text_equal(verb, "rm") && count >= 1)
        return remove_all(settings, client, err);
    return error_set(err, ERROR_USAGE, "template needs build NAME [FOLDER], ls, or rm NAME...");
}
