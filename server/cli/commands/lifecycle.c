/* coppice fork, branch and kill. */
#include "cli/client/display.h"
#include "cli/client/nodes.h"
#include "coppice/memory.h"

int cli_fork(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_free char *id = NULL;
    scoped_json cJSON *children = NULL;
    if (node_resolve(client, settings->operands[0], &id, err) < 0 ||
        children_start(client, id, settings, settings->timeout_secs, &children, err) < 0)
        return error_result(err);
    if (settings->json)
        print_json(children);

    int failed = 0;
    const char *cause = NULL;
    const cJSON *child;
    cJSON_ArrayForEach (child, children) {
        if (member(child, "error")) {
            cause = member_text(child, "error");
            failed++;
        } else if (!settings->json) {
            print_visible(member_text(child, "id"));
        }
    }
    if (failed)
        return error_set(err, EIO, "%d of %d children failed: %s", failed, cJSON_GetArraySize(children),
                         cause);
    return 0;
}

int cli_branch(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_free char *id = NULL;
    if (node_resolve(client, settings->operands[0], &id, err) < 0)
        return error_result(err);
    cJSON *body = cJSON_CreateObject();
    json_add_text(body, "tag", settings->operand_count > 1 ? settings->operands[1] : NULL);
    cJSON_AddBoolToObject(body, "memory", !settings->files_only);
    scoped_free char *path = xasprintf("/v1/sandboxes/%s/branch", id);
    scoped_json cJSON *snapshot = NULL;
    if (client_request(client, "POST", path, body, &snapshot, err) < 0)
        return error_result(err);
    print_snapshot(settings, snapshot);
    return 0;
}

/* Returns how many sandboxes it ended. */
static int kill_node(struct client *client, const char *name, bool subtree, struct error *err)
{
    scoped_free char *id = NULL;
    if (node_resolve(client, name, &id, err) < 0)
        return error_result(err);
    if (!subtree) {
        scoped_free char *path = xasprintf("/v1/sandboxes/%s", id);
        return client_request(client, "DELETE", path, NULL, NULL, err) < 0 ? error_result(err) : 1;
    }
    cJSON *params = cJSON_CreateObject();
    json_add_text(params, "sandbox_id", id);
    cJSON_AddTrueToObject(params, "subtree");
    scoped_json cJSON *result = NULL;
    if (client_call(client, "sandbox.kill", params, &result, err) < 0)
        return error_result(err);
    return (int)member_number(result, "killed");
}

/* Like rm, it is silent, and goes on after a failure. The last one decides the status. */
int cli_kill(const struct settings *settings, struct client *client, struct error *err)
{
    int result = 0, killed = 0;
    for (size_t i = 0; i < settings->operand_count; i++) {
        struct error failure;
        int count = kill_node(client, settings->operands[i], settings->subtree, &failure);
        if (count >= 0) {
            killed += count;
            continue;
        }
        if (result < 0)
            print_failure(err->message);
        *err = failure;
        result = count;
        if (failure.code == ERROR_UNREACHABLE || failure.code == ERROR_KEY_REFUSED)
            break;
    }
    if (settings->json)
        printf("{\"killed\":%d}\n", killed);
    return result;
}
