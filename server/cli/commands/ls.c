/* coppice ls */
#include "cli/client/display.h"
#include "cli/client/nodes.h"

#define MAX_CELL_WIDTH 100

static void add_sandbox(struct table *table, const cJSON *sandbox)
{
    table_add(table, "%s", member_text(sandbox, "id"));
    table_add(table, "%s", member_text(sandbox, "state"));
    table_add(table, "%s", member_text(sandbox, "snapshot_tag"));
    table_add_age(table, member_number(sandbox, "created_at_unix"));
    scoped_buffer struct buffer metadata = {0};
    append_metadata(&metadata, member(sandbox, "metadata"));
    table_add(table, "%s", metadata.data);
}

static void add_snapshot(struct table *table, const cJSON *snapshot)
{
    const char *source = member_text(snapshot, "branched_from");
    table_add(table, "%s", member_text(snapshot, "id"));
    table_add(table, "%s", member_text(snapshot, "tag"));
    table_add(table, "%s",
              *source                               ? source
              : *member_text(snapshot, "id") == 't' ? "(template)"
                                                    : "(import)");
    table_add_age(table, member_number(snapshot, "created_at_unix"));
    table_add_size(table, member_number(snapshot, "memory_bytes"));
}

int cli_ls(const struct settings *settings, struct client *client, struct error *err)
{
    static const struct listing {
        const char *path;
        const char *headings[5];
        void (*add_row)(struct table *table, const cJSON *item);
    } sandboxes = {"/v1/sandboxes", {"ID", "STATE", "FROM", "AGE", "METADATA"}, add_sandbox},
      snapshots = {"/v1/snapshots", {"ID", "TAG", "FROM", "AGE", "MEMORY"}, add_snapshot};
    const struct listing *listing = settings->snapshots ? &snapshots : &sandboxes;

    scoped_json cJSON *items = NULL;
    if (client_request(client, "GET", listing->path, NULL, &items, err) < 0)
        return error_result(err);
    if (settings->json) {
        print_json(items);
        return 0;
    }
    struct table table = {.columns = ARRAY_LENGTH(listing->headings), .max_width = MAX_CELL_WIDTH};
    for (size_t i = 0; i < table.columns; i++)
        table_add(&table, "%s", listing->headings[i]);
    const cJSON *item;
    cJSON_ArrayForEach (item, items)
        listing->add_row(&table, item);
    table_print(&table);
    return 0;
}
