/* coppice tree. The snapshot that a fork takes and throws away is left out of the drawing, so that children
 * hang directly under their source. */
#include "cli/client/outline.h"
#include "cli/client/display.h"
#include "cli/client/nodes.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define MAX_DESCRIPTION_WIDTH 160

struct entry {
    const char *id;
    cJSON *node;
    struct entry *parent;
    struct entry *first_child, *next_sibling; /* in the drawing */
    bool selected, has_life;
};

static int compare_ids(const void *a, const void *b)
{
    return strcmp((*(struct entry *const *)a)->id, (*(struct entry *const *)b)->id);
}

static void link_parents(struct entry *entries, size_t count)
{
    scoped_free struct entry **by_id = xcalloc(count + 1, sizeof *by_id);
    for (size_t i = 0; i < count; i++)
        by_id[i] = &entries[i];
    qsort(by_id, count, sizeof *by_id, compare_ids);
    for (size_t i = 0; i < count; i++) {
        const struct entry *wanted = &(struct entry){.id = member_text(entries[i].node, "parent_id")};
        struct entry **found = bsearch(&wanted, by_id, count, sizeof *by_id, compare_ids);
        entries[i].parent = found && *found < &entries[i] ? *found : NULL;
    }
}

/* Parents come before their children. */
static void select_entries(struct entry *entries, size_t count, const struct outline *outline)
{
    for (size_t i = count; i-- > 0;) {
        entries[i].has_life |= !cJSON_IsNumber(member(entries[i].node, "ended_at"));
        if (entries[i].parent)
            entries[i].parent->has_life |= entries[i].has_life;
    }
    for (struct entry *entry = entries; entry < entries + count; entry++) {
        bool is_under_root = !outline->root_id || (entry->parent && entry->parent->selected);
        entry->selected = text_equal(outline->root_id, entry->id) ||
                          (is_under_root && (entry->has_life || !outline->live_only));
    }
}

static bool is_fork_point(const struct entry *entry)
{
    return text_equal(member_text(entry->node, "state"), "deleted") && !*member_text(entry->node, "name") &&
           entry->parent && entry->parent->selected;
}

static void print_line(const struct entry *entry, const char *indent, const char *twig,
                       const struct outline *outline)
{
    const cJSON *node = entry->node;
    const char *name = member_text(node, "name"), *reason = member_text(node, "end_reason");
    scoped_buffer struct buffer text = {0}, words = {0}, visible = {0};
    buffer_printf(&text, "%s  ", entry->id);
    if (!id_is_sandbox(entry->id))
        buffer_printf(&text, "%s %s%s", member_text(node, "kind"), name, *name ? " " : "");
    buffer_printf(&text, "%-7s", member_text(node, "state"));
    if (outline->describe) {
        outline->describe(&words, node);
    } else {
        if (*reason && id_is_sandbox(entry->id))
            buffer_printf(&words, "(%s) ", reason);
        append_metadata(&words, member(node, "metadata"));
    }
    buffer_printf(&text, "  %s", words.length ? words.data : "");
    while (text.length && text.data[text.length - 1] == ' ')
        text.data[--text.length] = '\0';
    append_visible(&visible, text.data, MAX_DESCRIPTION_WIDTH);
    printf("%s%s%s\n", indent, twig, visible.data);
}

static void draw_children(const struct entry *parent, struct buffer *indent, const struct outline *outline)
{
    size_t length = indent->length;
    for (const struct entry *child = parent->first_child; child; child = child->next_sibling) {
        print_line(child, indent->data, child->next_sibling ? "├─ " : "└─ ", outline);
        buffer_append_text(indent, child->next_sibling ? "│  " : "   ");
        draw_children(child, indent, outline);
        indent->data[indent->length = length] = '\0';
    }
}

static void draw(struct entry *entries, size_t count, const struct outline *outline)
{
    struct entry top = {0};
    for (size_t i = count; i-- > 0;) {
        struct entry *entry = &entries[i], *above = entry->parent;
        if (!entry->selected || is_fork_point(entry))
            continue;
        while (above && above->selected && is_fork_point(above))
            above = above->parent;
        if (!above || !above->selected)
            above = &top;
        entry->next_sibling = above->first_child;
        above->first_child = entry;
    }
    scoped_buffer struct buffer indent = {0};
    buffer_append_text(&indent, "");
    for (const struct entry *root = top.first_child; root; root = root->next_sibling) {
        print_line(root, "", "", outline);
        draw_children(root, &indent, outline);
    }
}

int outline_print(struct client *client, const struct outline *outline, struct error *err)
{
    scoped_json cJSON *tree = NULL;
    if (client_request(client, "GET", "/v1/tree", NULL, &tree, err) < 0)
        return error_result(err);
    cJSON *nodes = member(tree, "nodes"), *node;
    scoped_free struct entry *entries = xcalloc((size_t)cJSON_GetArraySize(nodes) + 1, sizeof *entries);
    size_t count = 0;
    bool has_root = !outline->root_id;
    cJSON_ArrayForEach (node, nodes) {
        entries[count++] = (struct entry){.id = member_text(node, "id"), .node = node};
        has_root |= text_equal(outline->root_id, member_text(node, "id"));
    }
    if (!has_root)
        return error_set(err, ERROR_NOT_FOUND, "%s is not in the tree", outline->root_id);
    link_parents(entries, count);
    select_entries(entries, count, outline);

    if (!outline->json) {
        draw(entries, count, outline);
        return 0;
    }
    for (size_t i = 0; i < count; i++)
        if (!entries[i].selected)
            cJSON_Delete(cJSON_DetachItemViaPointer(nodes, entries[i].node));
    print_json(tree);
    return 0;
}

int cli_tree(const struct settings *settings, struct client *client, struct error *err)
{
    scoped_free char *root_id = NULL;
    if (settings->operand_count && node_resolve(client, settings->operands[0], &root_id, err) < 0)
        return error_result(err);
    return outline_print(client, &(struct outline){root_id, settings->live, settings->json, NULL}, err);
}
