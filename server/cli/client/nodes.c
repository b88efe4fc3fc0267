#include "cli/client/nodes.h"
#include "cli/client/display.h"
#include "coppice/json_text.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define WHOLE_ID_LENGTH 21

static bool is_plain(const char *id)
{
    return !id[strspn(id, "abcdefghijklmnopqrstuvwxyz0123456789")];
}

bool id_is_sandbox(const char *id)
{
    return *id == 'i';
}

static int find_tag(struct client *client, const char *tag, char **ret_id, struct error *err)
{
    scoped_json cJSON *snapshots = NULL;
    if (client_request(client, "GET", "/v1/snapshots", NULL, &snapshots, err) < 0)
        return error_result(err);
    /* Without even a template, the server may still be building them, and says so. */
    if (!cJSON_GetArraySize(snapshots))
        return client_request(client, "GET", "/health", NULL, NULL, err);
    /* E2B's SDKs add ":default" to a name. */
    const cJSON *each;
    cJSON_ArrayForEach (each, snapshots) {
        const char *rest = text_after(tag, member_text(each, "tag"));
        if (!*ret_id && (text_equal(rest, "") || text_equal(rest, ":default")))
            *ret_id = xstrdup(member_text(each, "id"));
    }
    return 0;
}

static int find_beginning(struct client *client, const char *beginning, char **ret_id, struct error *err)
{
    scoped_json cJSON *tree = NULL;
    if (client_request(client, "GET", "/v1/tree", NULL, &tree, err) < 0)
        return error_result(err);
    size_t count = 0;
    const cJSON *each, *found = NULL;
    cJSON_ArrayForEach (each, member(tree, "nodes")) {
        if (*beginning && text_after(member_text(each, "id"), beginning)) {
            found = each;
            count++;
        }
    }
    if (count > 1)
        return error_set(err, EINVAL, "%zu IDs begin with \"%s\": give more of it", count, beginning);
    *ret_id = found ? xstrdup(member_text(found, "id")) : NULL;
    return 0;
}

int node_resolve(struct client *client, const char *name, char **ret_id, struct error *err)
{
    scoped_free char *id = NULL;
    if (find_tag(client, name, &id, err) < 0)
        return error_result(err);
    if (!id && strlen(name) == WHOLE_ID_LENGTH && is_plain(name))
        id = xstrdup(name);
    if (!id && find_beginning(client, name, &id, err) < 0)
        return error_result(err);
    if (!id || !is_plain(id))
        return error_set(err, ERROR_NOT_FOUND, "there is no sandbox, snapshot or template \"%.200s\"", name);
    *ret_id = take_pointer(&id);
    return 0;
}

int children_start(struct client *client, const char *id, const struct settings *settings,
                   int64_t timeout_secs, cJSON **ret, struct error *err)
{
    cJSON *body = cJSON_CreateObject();
    if (settings->count > 0)
        json_add_integer(body, "n", settings->count);
    if (timeout_secs > 0)
        json_add_integer(body, "timeout_secs", timeout_secs);
    json_add_pairs(body, "env", &settings->env);
    json_add_pairs(body, "metadata", &settings->metadata);
    if (!id_is_sandbox(id))
        json_add_text(body, "snapshot_tag", id);
    scoped_free char *path =
        id_is_sandbox(id) ? xasprintf("/v1/sandboxes/%s/fork", id) : xstrdup("/v1/sandboxes");
    return client_request(client, "POST", path, body, ret, err);
}

void print_snapshot(const struct settings *settings, const cJSON *snapshot)
{
    if (settings->json)
        print_json(snapshot);
    else
        print_visible(member_text(snapshot, "tag"));
}

void append_metadata(struct buffer *out, const cJSON *metadata)
{
    buffer_append_text(out, "");
    const cJSON *each;
    cJSON_ArrayForEach (each, metadata) {
        buffer_printf(out, "%s%s=", each == metadata->child ? "" : " ", each->string ? each->string : "");
        const char *text = cJSON_GetStringValue(each);
        if (text && *text && !strpbrk(text, " \"="))
            buffer_append_text(out, text);
        else
            json_write(out, each);
    }
}
