/* Watchers gather events as they happen, and hand them over on request.
 *
 * BUSY <-> IDLE
 * BUSY: a job has the observer, to start it or to catch up. Requests only leave a note.
 * IDLE: waits for inotify. One that has failed stays here, to tell the next request why. */
#include "programs/agent/files/files.h"

#include "coppice/memory.h"

#include <sys/epoll.h>

struct watcher {
    struct list link; /* unlinked once it is removed */
    uint64_t id;
    struct job job;
    struct watch inotify;
    struct observer observer;
    struct error failure;
    bool failed, busy;

    uint64_t starting_id; /* the requests that await an answer, or 0 */
    uint64_t taker_id;
    bool taker_waits;
    bool taker_is_newer; /* than the last job, which may have missed what it must hear of */
};

static struct list watchers = {&watchers, &watchers};
static size_t watcher_count;

static struct watcher *find(uint64_t id, struct error *err)
{
    list_for_each (struct watcher, watcher, &watchers, link)
        if (watcher->id == id)
            return watcher;
    error_describe(err, ENOENT, "the watcher was not found: it was removed, or its sandbox was paused");
    return NULL;
}

static void drop(struct watcher *watcher)
{
    list_remove(&watcher->link);
    if (watcher->busy)
        return;
    watch_set(&watcher->inotify, 0);
    observer_free(&watcher->observer);
    watcher_count--;
    free(watcher);
}

static void submit(struct watcher *watcher)
{
    watch_set(&watcher->inotify, 0);
    watcher->busy = true;
    watcher->taker_is_newer = false;
    job_submit(&watcher->job);
}

static void advance(struct watcher *watcher)
{
    uint64_t *asker = watcher->starting_id ? &watcher->starting_id : &watcher->taker_id;
    if (watcher->failed) {
        buffer_free(&watcher->observer.events);
        if (*asker) {
            send_failure(*asker, &watcher->failure);
            drop(watcher);
        }
        return;
    }
    if (watcher->starting_id) {
        send_reply(watcher->starting_id);
        watcher->starting_id = 0;
    }
    if (watcher->taker_id && watcher->taker_is_newer) {
        submit(watcher);
        return;
    }
    if (watcher->taker_id && (watcher->observer.events.length || !watcher->taker_waits)) {
        send_records(watcher->taker_id, &watcher->observer.events);
        watcher->taker_id = 0;
    }
    watcher->inotify.fd = watcher->observer.fd;
    watch_set(&watcher->inotify, EPOLLIN);
}

static void run(struct job *job)
{
    struct watcher *watcher = container_of(job, struct watcher, job);
    struct observer *observer = &watcher->observer;
    watcher->failed =
        (observer->fd < 0 ? observer_start : observer_catch_up)(observer, &watcher->failure) < 0;
}

static void finish(struct job *job)
{
    struct watcher *watcher = container_of(job, struct watcher, job);
    watcher->busy = false;
    if (list_is_linked(&watcher->link))
        advance(watcher);
    else
        drop(watcher);
}

static void on_readable(struct watch *inotify, uint32_t events)
{
    (void)events;
    submit(container_of(inotify, struct watcher, inotify));
}

int watchers_add(uint64_t request_id, uint64_t watcher_id, const char *path, unsigned flags,
                 struct error *err)
{
    if (watcher_count >= WIRE_MAX_WATCHERS)
        return error_set(err, EAGAIN, "the sandbox already has %d watchers", WIRE_MAX_WATCHERS);
    struct watcher *watcher = xcalloc(1, sizeof *watcher);
    *watcher = (struct watcher){.id = watcher_id,
                                .job = {.run = run, .finish = finish},
                                .inotify = {.fd = -1, .on_ready = on_readable},
                                .observer = {.fd = -1, .flags = flags, .root = xstrdup(path)},
                                .starting_id = request_id};
    list_append(&watchers, &watcher->link);
    watcher_count++;
    submit(watcher);
    return 0;
}

int watchers_take_events(uint64_t request_id, uint64_t watcher_id, bool wait, struct error *err)
{
    struct watcher *watcher = find(watcher_id, err);
    if (!watcher)
        return error_result(err);
    if (watcher->taker_id)
        send_reply(watcher->taker_id); /* of two polls at once, the later gets the events */
    watcher->taker_id = request_id;
    watcher->taker_waits = wait;
    watcher->taker_is_newer = !wait;
    if (!watcher->busy)
        advance(watcher);
    return 0;
}

int watchers_remove(uint64_t request_id, uint64_t watcher_id, struct error *err)
{
    struct watcher *watcher = find(watcher_id, err);
    if (!watcher)
        return error_result(err);
    if (watcher->taker_id)
        send_reply(watcher->taker_id);
    send_reply(request_id);
    drop(watcher);
    return 0;
}

void watchers_drop_streams(void)
{
    list_for_each (struct watcher, watcher, &watchers, link)
        if (watcher->starting_id || watcher->taker_waits)
            drop(watcher);
}
