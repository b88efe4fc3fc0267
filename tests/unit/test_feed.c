/* Feeds that replay what is in memory, on a core that has nothing else. */
#include "coppice/feed.h"
#include "coppice/memory.h"
#include "core/lineage/journal.h"
#include "core/operation.h"
#include "core/parts.h"

#include <criterion/criterion.h>

#define BACKLOG_EVENTS 3000
#define FEEDS 1000
#define MOST_IN_A_TURN 5000

struct subscriber {
    struct operation *feed;
    uint64_t last_sequence;
    bool is_caught_up;
};

static struct core core;
static struct subscriber subscribers[FEEDS];
static size_t delivered;

static void on_event(void *context, const struct event *event)
{
    struct subscriber *subscriber = context;
    if (event->sequence != ++subscriber->last_sequence)
        cr_assert_fail("an event was skipped or repeated");
    delivered++;
}

static void on_caught_up(void *context)
{
    ((struct subscriber *)context)->is_caught_up = true;
}

static void add_event(void)
{
    static struct recent_event slots[2 * BACKLOG_EVENTS];
    struct event event = {.kind = EVENT_OUTPUT, .sequence = ++core.journal->last_sequence};
    slots[event.sequence].copy = event_copy(&event);
    core.journal->recent.slots = slots;
    core.journal->recent.count++;
}

static void subscribe(struct subscriber *subscriber, uint64_t after_sequence)
{
    static const struct feed_reader reader = {on_event, .on_caught_up = on_caught_up};
    *subscriber = (struct subscriber){.last_sequence = after_sequence};
    subscriber->feed = feed_open(&core, &(struct feed_scope){.output = true}, after_sequence, &reader,
                                 subscriber, &(struct error){0});
}

static void set_up(void)
{
    core.loop = uv_default_loop();
    deferrals_open(&core);
    journal_open(&core);
    for (int i = 0; i < BACKLOG_EVENTS; i++)
        add_event();
    for (size_t i = 0; i < FEEDS; i++)
        subscribe(&subscribers[i], 0);
}

TestSuite(feed, .init = set_up);

Test(feed, a_thousand_replays_leave_every_turn_of_the_loop_short)
{
    size_t most = 0;
    for (bool busy = true; busy;) {
        delivered = 0;
        busy = uv_run(core.loop, UV_RUN_NOWAIT);
        most = delivered > most ? delivered : most;
    }
    cr_assert_leq(most, MOST_IN_A_TURN);
    for (size_t i = 0; i < FEEDS; i++)
        cr_assert(subscribers[i].is_caught_up && subscribers[i].last_sequence == BACKLOG_EVENTS);
}

Test(feed, a_live_feed_does_not_wait_for_replays)
{
    static struct subscriber live;
    subscribe(&live, BACKLOG_EVENTS);
    while (!live.is_caught_up)
        uv_run(core.loop, UV_RUN_NOWAIT);
    cr_assert_not(subscribers[0].is_caught_up);

    delivered = 0;
    add_event();
    feeds_advance(&core);
    cr_assert_eq(live.last_sequence, BACKLOG_EVENTS + 1);
    cr_assert_eq(delivered, 1);
}

Test(feed, one_that_waits_for_its_turn_can_be_paused_or_cancelled)
{
    operation_pause(subscribers[0].feed);
    for (size_t i = 1; i < FEEDS; i++)
        operation_cancel(subscribers[i].feed);
    uv_run(core.loop, UV_RUN_DEFAULT);
    cr_assert_eq(delivered, 0);

    operation_resume(subscribers[0].feed);
    uv_run(core.loop, UV_RUN_DEFAULT);
    cr_assert_eq(delivered, BACKLOG_EVENTS);
}
