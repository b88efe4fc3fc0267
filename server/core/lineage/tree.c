#include "core/lineage/tree.h"

#include "coppice/clock.h"
#include "coppice/memory.h"
#include "core/lineage/journal.h"
#include "core/parts.h"

#include <search.h>

static int compare_ids(const void *left, const void *right)
{
    return strcmp(((const struct node *)left)->id, ((const struct node *)right)->id);
}

static char *copy_text(const char *text)
{
    return text ? xstrdup(text) : NULL;
}

static void free_entry(void *pointer)
{
    struct tree_node *entry = pointer;
    const char *texts[] = {entry->node.id, entry->node.name, entry->node.end_reason, entry->node.metadata,
                           entry->node.resumption};
    for (size_t i = 0; i < ARRAY_LENGTH(texts); i++)
        free((void *)texts[i]);
    free(entry);
}

struct tree_node *tree_lookup(struct core *core, const char *id)
{
    struct tree_node **found = tfind(&(struct node){.id = id}, &core->tree->index, compare_ids);
    return found ? *found : NULL;
}

void tree_hold(struct core *core, struct tree_node *entry)
{
    entry->holds++;
    core->tree->evictable_count -= list_is_linked(&entry->evictable_link);
    list_remove(&entry->evictable_link);
}

static void let_go(struct core *core, struct tree_node *entry)
{
    if (--entry->holds || !entry->node.ended_at_ms)
        return;
    list_append(&core->tree->evictable, &entry->evictable_link);
    core->tree->evictable_count++;
}

static struct tree_node *insert(struct core *core, struct tree_node *parent, const struct node *fields)
{
    struct tree_node *entry = xcalloc(1, sizeof *entry);
    struct node *node = &entry->node;
    *node = *fields;
    node->id = xstrdup(fields->id);
    node->name = copy_text(fields->name);
    node->end_reason = copy_text(fields->end_reason);
    node->metadata = xstrdup(fields->metadata ? fields->metadata : "{}");
    node->resumption = copy_text(fields->resumption);
    core->tree->metadata_bytes += strlen(node->metadata);
    if (fields->last_line)
        node->last_line = last_line_add(&entry->line, fields->last_line, strlen(fields->last_line));
    node->parent_id = parent ? parent->node.id : NULL;
    node->root_id = parent ? parent->node.root_id : node->id;
    node->depth = parent ? parent->node.depth + 1 : 0;
    entry->parent = parent;
    entry->holds = 1;
    if (parent)
        tree_hold(core, parent);
    list_append(&core->tree->nodes, &entry->link);
    if (!tsearch(entry, &core->tree->index, compare_ids))
        abort();
    return entry;
}

static void evict(struct core *core, struct tree_node *entry)
{
    list_remove(&entry->evictable_link);
    core->tree->evictable_count--;
    core->tree->metadata_bytes -= strlen(entry->node.metadata);
    events_forget(core, entry->last_sequence);
    list_remove(&entry->link);
    tdelete(entry, &core->tree->index, compare_ids);
    if (entry->parent)
        let_go(core, entry->parent);
    free_entry(entry);
}

/* Only when nodes are added, so that ending nodes is safe during a walk of the tree. */
static void evict_oldest(struct core *core)
{
    while (core->tree->evictable_count > TREE_MAX_ENDED_NODES ||
           core->tree->metadata_bytes > TREE_MAX_METADATA_BYTES) {
        struct tree_node *entry = list_first(&core->tree->evictable, struct tree_node, evictable_link);
        if (!entry)
            return;
        evict(core, entry);
    }
}

void tree_forget_ended_before(struct core *core, int64_t cutoff_ms)
{
    list_for_each (struct tree_node, leaf, &core->tree->evictable, evictable_link) {
        struct tree_node *entry = leaf;
        while (entry && !entry->holds && entry->node.ended_at_ms && entry->node.ended_at_ms < cutoff_ms) {
            struct tree_node *parent = entry->parent;
            evict(core, entry);
            entry = parent;
        }
    }
}

int tree_reserve_metadata(struct core *core, size_t bytes, struct error *err)
{
    core->tree->metadata_bytes += bytes;
    if (bytes <= TREE_MAX_METADATA_BYTES)
        evict_oldest(core);
    if (core->tree->metadata_bytes <= TREE_MAX_METADATA_BYTES)
        return 0;
    tree_release_metadata(core, bytes);
    return error_set(err, EAGAIN,
                     "%zu more bytes of metadata would exceed the limit of %zu MiB for all sandboxes", bytes,
                     TREE_MAX_METADATA_BYTES / MIB);
}

void tree_release_metadata(struct core *core, size_t bytes)
{
    core->tree->metadata_bytes -= bytes;
}

static void announce(struct core *core, struct tree_node *entry, enum event_kind kind)
{
    events_publish(core, &(struct event){.kind = kind, .node_id = entry->node.id, .node = &entry->node});
}

struct tree_node *tree_add(struct core *core, struct tree_node *parent, const struct node *fields)
{
    struct tree_node *entry = insert(core, parent, fields);
    entry->node.created_at_ms = unix_time_ms();
    if (fields->end_reason)
        entry->node.ended_at_ms = entry->node.created_at_ms;
    announce(core, entry, EVENT_NODE_ADDED);
    evict_oldest(core);
    return entry;
}

void tree_release(struct core *core, struct tree_node *entry)
{
    if (entry)
        let_go(core, entry);
}

void tree_changed(struct core *core, struct tree_node *entry)
{
    announce(core, entry, EVENT_NODE_CHANGED);
}

void tree_rename(struct core *core, struct tree_node *entry, const char *name)
{
    free((void *)entry->node.name);
    entry->node.name = copy_text(name);
    tree_changed(core, entry);
}

void tree_end(struct core *core, struct tree_node *entry, enum node_state state, const char *reason)
{
    if (entry->node.ended_at_ms)
        return;
    entry->owner = NULL;
    free(take_pointer(&entry->node.resumption));
    entry->node.state = state;
    entry->node.ended_at_ms = unix_time_ms();
    entry->node.end_reason = xstrdup(reason);
    tree_changed(core, entry);
    store_flush(core->store);
}

static void load_node(void *context, const struct node *node)
{
    struct core *core = context;
    struct tree_node *parent = node->parent_id ? tree_lookup(core, node->parent_id) : NULL;
    let_go(core, insert(core, parent, node));
}

/* Only a sandbox that may yet print needs to know where it had got to. */
static int load_progress(struct core *core, struct tree_node *entry, struct error *err)
{
    struct progress progress = {0};
    if (entry->node.kind == NODE_SANDBOX && !entry->node.ended_at_ms &&
        store_load_progress(core->store, entry->node.id, &progress, err) < 0)
        return error_result(err);
    entry->ordinal = progress.ordinal;
    entry->stored_output_bytes = progress.output_bytes;
    entry->output_truncated = progress.is_truncated;
    return 0;
}

int tree_open(struct core *core, struct error *err)
{
    struct tree *tree = core->tree = xcalloc(1, sizeof *tree);
    list_init(&tree->nodes);
    list_init(&tree->evictable);
    journal_open(core);
    if (store_load(core->store, TREE_MAX_ENDED_NODES, load_node, core, &core->journal->last_sequence, err) <
        0)
        return error_result(err);
    list_for_each (struct tree_node, entry, &tree->nodes, link)
        if (load_progress(core, entry, err) < 0)
            return error_result(err);
    if (sequence_open(core, err) < 0)
        return error_result(err);
    evict_oldest(core);
    return 0;
}

void tree_close(struct core *core)
{
    if (!core->tree)
        return;
    journal_close(core);
    tdestroy(core->tree->index, free_entry);
    free(core->tree);
}

const struct node *tree_find(struct core *core, const char *id)
{
    const struct tree_node *entry = tree_lookup(core, id);
    return entry ? &entry->node : NULL;
}

void tree_visit(struct core *core, const char *root_id, node_visitor *visit, void *context)
{
    const struct tree_node *root = root_id ? tree_lookup(core, root_id) : NULL;
    list_for_each (struct tree_node, entry, &core->tree->nodes, link) {
        entry->in_subtree = !root_id || entry == root || (entry->parent && entry->parent->in_subtree);
        if (entry->in_subtree)
            visit(context, &entry->node);
    }
}
