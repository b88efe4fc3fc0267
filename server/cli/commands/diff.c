/* coppice diff */
#include "cli/client/display.h"
#include "cli/client/nodes.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

static int fetch(struct client *client, const char *id, const char *path, cJSON **ret, struct error *err)
{
    scoped_buffer struct buffer target = {0};
    buffer_printf(&target, "/v1/sandboxes/%s/diff%s", id, path ? "?path=" : "");
    append_escaped(&target, path);
    return client_request(client, "GET", target.data, NULL, ret, err);
}

static void print_changes(const cJSON *changes)
{
    struct table table = {.columns = 3};
    const cJSON *change;
    cJSON_ArrayForEach (change, changes) {
        const char *type = member_text(change, "type"), *kind = member_text(change, "change");
        table_add(&table, "%s", kind);
        if (text_equal(type, "file") && !text_equal(kind, "deleted"))
            table_add_size(&table, member_number(change, "size"));
        else
            table_add(&table, "%s", type);
        table_add(&table, "%s", member_text(change, "path"));
    }
    table_print(&table);
}

static void print_patch(const cJSON *file)
{
    const char *text = member_text(file, "diff");
    struct text_stream stream = {.file = stdout};
    text_stream_write(&stream, text, strlen(text));
    text_stream_end(&stream);

    bool is_binary = cJSON_IsTrue(member(file, "binary"));
    if (is_binary || cJSON_IsTrue(member(file, "truncated"))) {
        scoped_buffer struct buffer path = {0};
        append_visible(&path, member_text(file, "path"), SIZE_MAX);
        log_info("%s: %s", path.data, is_binary ? "a binary file differs" : "the diff was cut short");
    }
}

/* With --json it goes into `files` instead. */
static int show_patch(struct client *client, const char *id, const char *path, cJSON *files,
                      struct error *err)
{
    scoped_json cJSON *file = NULL;
    if (fetch(client, id, path, &file, err) < 0)
        return error_result(err);
    if (files)
        cJSON_AddItemToArray(files, take_pointer(&file));
    else
        print_patch(file);
    return 0;
}

int cli_diff(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_free char *id = NULL;
    scoped_json cJSON *listing = NULL;
    bool names_paths = settings->operand_count > 1;
    if (node_resolve(client, settings->operands[0], &id, err) < 0 ||
        (!names_paths && fetch(client, id, NULL, &listing, err) < 0))
        return error_result(err);
    if (cJSON_IsTrue(member(listing, "truncated")))
        log_info("there are more changes than these");

    const cJSON *changes = member(listing, "changes"), *change;
    if (!names_paths && !settings->patch) {
        if (settings->json)
            print_json(listing);
        else
            print_changes(changes);
        return 0;
    }

    scoped_json cJSON *files = settings->json ? cJSON_CreateArray() : NULL;
    for (size_t i = 1; i < settings->operand_count; i++)
        if (show_patch(client, id, settings->operands[i], files, err) < 0)
            return error_result(err);
    int status = EXIT_SUCCESS;
    cJSON_ArrayForEach (change, changes) {
        /* One file that has gone since, or whose name is not UTF-8, should not hide the others. */
        if (text_equal(member_text(change, "type"), "file") &&
            show_patch(client, id, member_text(change, "path"), files, err) < 0) {
            if (err->code == ERROR_UNREACHABLE)
                return error_result(err);
            print_failure(err->message);
            status = EXIT_FAILURE;
        }
    }
    if (files)
        print_json(files);
    return status;
}
