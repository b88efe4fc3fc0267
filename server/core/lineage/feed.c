/* A feed whose next event is still in memory is served from there. Any other catches up in rounds: a round
 * reads the store, a page at a time, up to what memory had forgotten when it began. Feeds take turns at the
 * store, so that there is only ever one page. They take turns at a backlog in memory too, a slice each, so
 * that a turn of the loop is short however many are replaying. */
#include "coppice/feed.h"

#include "coppice/memory.h"
#include "coppice/text.h"
#include "core/ids.h"
#include "core/lineage/journal.h"
#include "core/operation.h"
#include "core/parts.h"

#include <inttypes.h>

#define SLICE_EVENTS 256
#define SLICES_PER_TURN 16

typedef char sandbox_id[ID_LENGTH + 2]; /* one longer than any ID, so that a longer text matches none */

struct feed {
    struct operation operation;
    const struct feed_reader *reader;
    struct feed_scope scope; /* points into this allocation */
    uint64_t place;          /* the last sequence that it has dealt with */
    uint64_t round_end;
    struct list lag;  /* in lagging_feeds */
    struct list turn; /* in feed_turns; the first is being read for */
    struct history_read read;
    uv_timer_t *activity_timer;
    uint64_t activity_sequence;
    done_callback *on_checked; /* feed_check_scope's, which has no reader */
    sandbox_id root_id;
    const char *sandbox_ids[]; /* sorted, and followed by their texts */
};

static void advance(struct feed *feed);

static int compare_ids(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static bool covers(const struct feed *feed, const struct tree_node *entry)
{
    const struct feed_scope *scope = &feed->scope;
    if (scope->sandbox_count)
        return bsearch(&entry->node.id, scope->sandbox_ids, scope->sandbox_count, sizeof(char *),
                       compare_ids);
    if (!scope->root_id || text_equal(entry->node.root_id, scope->root_id))
        return true;
    const struct tree_node *root = tree_lookup(feed->operation.core, scope->root_id);
    while (root && entry->node.depth > root->node.depth)
        entry = entry->parent;
    return entry == root;
}

static bool is_flowing(const struct feed *feed)
{
    return !feed->operation.silent && !feed->operation.paused;
}

static void deliver(struct feed *feed, const struct event *event)
{
    if (!feed->operation.silent)
        feed->reader->on_event(feed->operation.context, event);
}

static void deliver_gaps(struct feed *feed)
{
    struct event gap = {.sequence = feed->place, .kind = EVENT_OUTPUT_TRUNCATED};
    if (!feed->scope.sandbox_count)
        deliver(feed, &gap);
    for (size_t i = 0; i < feed->scope.sandbox_count; i++) {
        gap.node_id = feed->sandbox_ids[i];
        deliver(feed, &gap);
    }
}

/* The store knows only that it had stopped keeping this sandbox's output. Memory knows if there was any. */
static bool has_missed_output(const struct feed *feed, const char *id)
{
    struct core *core = feed->operation.core;
    const struct tree_node *entry = tree_lookup(core, id);
    return !entry || entry->forgotten_output_sequence > feed->place ||
           feed->place < core->journal->sequences.before_this_run;
}

/* What a pause leaves over is read again later. */
static void deliver_page(struct feed *feed)
{
    if (feed->read.has_holes)
        deliver_gaps(feed);
    list_for_each (struct event_copy, copy, &feed->read.events, link) {
        const struct event *event = &copy->event;
        if (event->sequence > feed->place && !is_flowing(feed))
            return;
        if (event->sequence > feed->place || has_missed_output(feed, event->node_id))
            deliver(feed, event);
        feed->place = event->sequence;
    }
    feed->place = feed->read.reached;
}

static void start_next_turn(struct core *core);

static void on_page(void *context, const struct error *failure)
{
    struct feed *feed = context;
    struct core *core = feed->operation.core;
    if (failure) {
        deliver_gaps(feed);
        feed->place = feed->round_end;
    } else {
        deliver_page(feed);
    }
    event_copies_free(&feed->read.events);
    list_remove(&feed->turn);
    start_next_turn(core);
    if (feed->operation.silent)
        operation_end(&feed->operation);
    else
        advance(feed);
}

static void start_next_turn(struct core *core)
{
    struct feed *feed = list_first(&core->journal->feed_turns, struct feed, turn);
    if (!feed)
        return;
    bool is_first = feed->place >= feed->round_end;
    if (is_first)
        feed->round_end = events_last_forgotten(core);
    feed->read = (struct history_read){
        .scope = &feed->scope, .after = feed->place, .until = feed->round_end, .is_first = is_first};
    store_read_history(core->store, &feed->read, on_page, feed);
}

static void catch_up(uv_idle_t *idle)
{
    struct core *core = idle->data;
    for (int slices = 0; slices < SLICES_PER_TURN && !list_is_empty(&core->journal->lagging_feeds); slices++)
        advance(list_pop(&core->journal->lagging_feeds, struct feed, lag));
    if (list_is_empty(&core->journal->lagging_feeds))
        uv_idle_stop(idle);
}

static void advance_later(struct feed *feed)
{
    struct core *core = feed->operation.core;
    if (!list_is_linked(&feed->lag))
        list_append(&core->journal->lagging_feeds, &feed->lag);
    uv_idle_start(&core->journal->feed_catch_up, catch_up);
}

static bool can_advance(const struct feed *feed)
{
    return is_flowing(feed) && !list_is_linked(&feed->lag) && !list_is_linked(&feed->turn);
}

static void advance(struct feed *feed)
{
    struct core *core = feed->operation.core;
    for (int events = 0; can_advance(feed) && feed->place < core->journal->last_sequence; events++) {
        if (events == SLICE_EVENTS) {
            advance_later(feed);
            return;
        }
        const struct recent_event *recent = events_recall(core, feed->place + 1);
        if (!recent) {
            list_append(&core->journal->feed_turns, &feed->turn);
            if (core->journal->feed_turns.next == &feed->turn)
                start_next_turn(core);
            return;
        }
        const struct event *event = &recent->copy->event;
        bool is_output = event->kind == EVENT_OUTPUT || event->kind == EVENT_OUTPUT_TRUNCATED;
        feed->place++;
        if (is_output == feed->scope.output && covers(feed, recent->entry))
            deliver(feed, event);
    }
    if (feed->reader->on_caught_up && can_advance(feed))
        feed->reader->on_caught_up(feed->operation.context);
}

void feeds_advance(struct core *core)
{
    list_for_each (struct feed, feed, &core->journal->feeds, operation.link)
        advance(feed);
}

static void on_activity_due(uv_timer_t *timer)
{
    struct feed *feed = timer->data;
    struct core *core = feed->operation.core;
    if (!is_flowing(feed) || feed->place < core->journal->last_sequence ||
        core->journal->last_output_sequence <= feed->activity_sequence)
        return;
    scoped_buffer struct buffer nodes = {0};
    size_t count = 0;
    list_for_each (struct tree_node, entry, &core->tree->nodes, link) {
        if (entry->output_sequence <= feed->activity_sequence || !covers(feed, entry))
            continue;
        buffer_append(&nodes, &(const void *){&entry->node}, sizeof(void *));
        count++;
    }
    feed->activity_sequence = core->journal->last_sequence;
    if (count)
        feed->reader->on_activity(feed->operation.context, (const struct node *const *)(void *)nodes.data,
                                  count);
}

static void on_pause_change(struct operation *operation)
{
    if (!operation->paused)
        advance_later((struct feed *)operation);
}

static void on_cancel(struct operation *operation)
{
    struct feed *feed = (struct feed *)operation;
    if (feed->activity_timer)
        close_and_free(feed->activity_timer);
    list_remove(&feed->lag);
    if (operation->core->journal->feed_turns.next == &feed->turn)
        return; /* the store is using it */
    list_remove(&feed->turn);
    operation_end(operation);
}

static const char *copy_id(sandbox_id out, const char *id)
{
    return memcpy(out, id, strnlen(id, sizeof(sandbox_id) - 1));
}

static struct feed *new_feed(struct core *core, const struct feed_scope *scope,
                             const struct operation_type *type, void *context)
{
    size_t count = scope->sandbox_count;
    struct feed *feed =
        operation_new(sizeof *feed + count * (sizeof(char *) + sizeof(sandbox_id)), core, type, context);
    sandbox_id *texts = (sandbox_id *)&feed->sandbox_ids[count];
    for (size_t i = 0; i < count; i++)
        feed->sandbox_ids[i] = copy_id(texts[i], scope->sandbox_ids[i]);
    qsort((void *)feed->sandbox_ids, count, sizeof(char *), compare_ids);
    feed->scope = *scope;
    feed->scope.sandbox_ids = feed->sandbox_ids;
    feed->scope.root_id = scope->root_id ? copy_id(feed->root_id, scope->root_id) : NULL;
    return feed;
}

struct operation *feed_open(struct core *core, const struct feed_scope *scope, uint64_t after_sequence,
                            const struct feed_reader *reader, void *context, struct error *err)
{
    static const struct operation_type type = {on_cancel, on_pause_change};
    if (after_sequence > core->journal->last_sequence) {
        error_describe(err, EINVAL, "sequence %" PRIu64 " is yet to come; the latest is %" PRIu64,
                       after_sequence, core->journal->last_sequence);
        return NULL;
    }
    struct feed *feed = new_feed(core, scope, &type, context);
    feed->reader = reader;
    feed->place = feed->activity_sequence = after_sequence;
    list_append(&core->journal->feeds, &feed->operation.link);
    advance_later(feed);
    if (reader->on_activity) {
        feed->activity_timer = xcalloc(1, sizeof *feed->activity_timer);
        uv_timer_init(core->loop, feed->activity_timer);
        feed->activity_timer->data = feed;
        uv_timer_start(feed->activity_timer, on_activity_due, FEED_ACTIVITY_INTERVAL_MS,
                       FEED_ACTIVITY_INTERVAL_MS);
    }
    return &feed->operation;
}

bool feed_scope_is_in_tree(struct core *core, const struct feed_scope *scope)
{
    for (size_t i = 0; i < scope->sandbox_count; i++) {
        const struct node *node = tree_find(core, scope->sandbox_ids[i]);
        if (!node || node->kind != NODE_SANDBOX)
            return false;
    }
    return !scope->root_id || tree_find(core, scope->root_id);
}

static void on_checked(void *context, const struct error *failure)
{
    struct feed *feed = context;
    if (operation_end(&feed->operation))
        feed->on_checked(feed->operation.context, failure);
}

struct operation *feed_check_scope(struct core *core, const struct feed_scope *scope, done_callback *done,
                                   void *context)
{
    struct feed *feed = new_feed(core, scope, NULL, context);
    feed->on_checked = done;
    feed->read = (struct history_read){.scope = &feed->scope, .only_checks = true};
    store_read_history(core->store, &feed->read, on_checked, feed);
    return &feed->operation;
}
