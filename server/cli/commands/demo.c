/* coppice demo: asks the server for its search, and narrates it from the tree's events. */
#include "cli/client/display.h"
#include "cli/client/outline.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

struct story {
    const char *root_id;
    cJSON *told;       /* the sandboxes whose score has been printed, by ID */
    cJSON *sources;    /* the parent of each node, by ID */
    char *last_source; /* the leaf whose children are being printed */
    cJSON *outcome;    /* the root's metadata, once the search is over */
    bool quiet;
};

static void describe(struct buffer *out, const cJSON *node)
{
    const cJSON *metadata = member(node, "metadata");
    const char *patch = member_text(metadata, "patch");
    if (member(metadata, "score"))
        buffer_printf(out, "%2.0f/%.0f  ", member_number(metadata, "tests_passing"),
                      member_number(metadata, "tests"));
    buffer_append_text(out, *patch ? patch : "as it was found");
    if (cJSON_IsTrue(member(metadata, "passed")))
        buffer_append_text(out, "  <- every test passes");
}

static void tell_expansion(struct story *story, const char *source_id)
{
    const cJSON *source = member(story->told, source_id);
    const char *above = member_text(story->sources, member_text(source, "parent_id"));
    bool went_back = story->last_source && !text_equal(above, story->last_source);
    scoped_buffer struct buffer line = {0};
    buffer_printf(&line,
                  "%s: ", went_back ? "A dead end. Back up, and fork the best leaf" : "Fork the best leaf");
    describe(&line, source);
    putchar('\n');
    print_visible(line.data);
    free(story->last_source);
    story->last_source = xstrdup(source_id);
}

static void tell(struct story *story, const cJSON *node)
{
    const char *id = member_text(node, "id");
    const cJSON *metadata = member(node, "metadata");
    if (text_equal(id, story->root_id) && !text_equal(member_text(metadata, "demo"), "running") &&
        !story->outcome)
        story->outcome = cJSON_Duplicate(metadata, true);
    if (!member(story->sources, id))
        cJSON_AddStringToObject(story->sources, id, member_text(node, "parent_id"));
    if (story->quiet || !member(metadata, "score") || member(story->told, id))
        return;
    cJSON_AddItemToObject(story->told, id, cJSON_Duplicate(node, true));
    if (text_equal(id, story->root_id))
        return;

    const char *source_id = member_text(story->sources, member_text(node, "parent_id"));
    if (!text_equal(story->last_source, source_id))
        tell_expansion(story, source_id);
    double passing = member_number(metadata, "tests_passing");
    double before = member_number(member(member(story->told, source_id), "metadata"), "tests_passing");
    scoped_buffer struct buffer line = {0};
    buffer_printf(&line, "  %s  %+3.0f  ", id, passing - before);
    describe(&line, node);
    print_visible(line.data);
}

static void story_free(struct story *story)
{
    cJSON_Delete(story->told);
    cJSON_Delete(story->sources);
    cJSON_Delete(story->outcome);
    free(story->last_source);
}

static int follow(struct client *client, struct story *story, struct error *err)
{
    cJSON *params = cJSON_CreateObject();
    json_add_text(params, "root_id", story->root_id);
    scoped_json cJSON *tree = NULL;
    if (client_call(client, "tree.subscribe", params, &tree, err) < 0)
        return error_result(err);
    const cJSON *node;
    cJSON_ArrayForEach (node, member(tree, "nodes"))
        tell(story, node);
    while (!story->outcome) {
        scoped_json cJSON *message = NULL;
        if (flush_output(err) < 0 || client_receive(client, &message, err) < 0)
            return error_result(err);
        if (text_equal(member_text(message, "method"), "tree.node"))
            tell(story, member(member(message, "params"), "node"));
    }
    return 0;
}

static void print_next_steps(const char *root_id, const char *winner_id)
{
    scoped_buffer struct buffer root = {0}, winner = {0};
    append_visible(&root, root_id, SIZE_MAX);
    append_visible(&winner, winner_id, SIZE_MAX);
    printf("\nPatches that made things worse were killed. The other sandboxes stay for an hour:\n"
           "  coppice exec --cwd /home/user/bill %s git diff\n"
           "  coppice shell %s\n"
           "  coppice kill --subtree %s\n",
           winner.data, winner.data, root.data);
}

int cli_demo(const struct settings *settings, struct client *client, struct error *err)
{
    cJSON *body = cJSON_CreateObject();
    if (settings->step_ms >= 0)
        json_add_integer(body, "step_ms", settings->step_ms);
    scoped_json cJSON *reply = NULL;
    if (client_request(client, "POST", "/v1/demo", body, &reply, err) < 0)
        return error_result(err);
    const char *root_id = member_text(reply, "root_id");
    if (!settings->json) {
        puts(
            "A small repository has failing tests. Each fork tries one patch, and the tests give its score.");
        scoped_free char *link = xasprintf("Watch the tree: %s&node=%s", client_dashboard(client), root_id);
        print_visible(link);
    }

    scoped(story_free) struct story story = {root_id, cJSON_CreateObject(), cJSON_CreateObject(),
                                             .quiet = settings->json};
    if (follow(client, &story, err) < 0)
        return error_result(err);
    if (!settings->json)
        putchar('\n');
    if (outline_print(client, &(struct outline){root_id, false, settings->json, describe}, err) < 0)
        return error_result(err);
    if (!text_equal(member_text(story.outcome, "demo"), "solved"))
        return error_set(err, EIO, "the search failed: %s", member_text(story.outcome, "error"));
    if (!settings->json)
        print_next_steps(root_id, member_text(story.outcome, "winner"));
    return 0;
}
