/* Gathers events and requests on the loop, and hands them to the worker one batch at a time. A batch starts
 * only from the timer, so it holds whole turns of the loop. Its reads follow its write. */
#include "coppice/store.h"

#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/scope.h"
#include "coppice/workers.h"
#include "store/database.h"

#define RETRY_MS 1000
#define BACKED_UP_BYTES (64 * MIB)
/* A batch that has failed is given up when this much is waiting. */
#define MAX_WAITING_BYTES (256 * MIB)

/* A sync, a task, or a wait for the write. */
struct request {
    struct list link;
    bool syncs;
    store_task *task;
    void *argument; /* the task's */
    done_callback *done;
    void *context;
    struct error failure;
};

struct batch {
    struct list events;
    struct list requests;
};

struct store {
    char *path;
    struct database *database;
    struct workers *worker;
    uv_timer_t timer;
    struct batch waiting;
    struct batch running; /* the worker's while busy; otherwise it holds the events of a failed write */
    struct error failure;
    size_t unwritten_bytes;
    uint64_t last_lost_sequence;
    bool busy;
    bool urgent;
    bool failing;
    bool draining;
};

static void on_timer(uv_timer_t *timer);

static void run_batch(void *job)
{
    struct store *store = job;
    struct batch *batch = &store->running;
    bool durably = false;
    list_for_each (struct request, request, &batch->requests, link)
        durably |= request->syncs;

    store->failure.code = 0;
    if (!list_is_empty(&batch->events))
        database_write(store->database, &batch->events, durably, &store->failure);
    /* One that meets a lock fails the rest, each of which would wait as long. */
    struct error task_failure = store->failure;
    list_for_each (struct request, request, &batch->requests, link) {
        request->failure = store->failure;
        if (!request->task)
            continue;
        request->failure = task_failure;
        if (!task_failure.code)
            request->task(database_connection(store->database), request->argument, &request->failure);
        if (request->failure.code == EAGAIN)
            task_failure = request->failure;
    }
}

static bool has_work(const struct store *store)
{
    return store->unwritten_bytes || !list_is_empty(&store->waiting.requests);
}

static void schedule(struct store *store)
{
    if (store->busy || !has_work(store))
        return;
    if (store->urgent)
        uv_timer_start(&store->timer, on_timer, 0, 0);
    else if (!uv_is_active((uv_handle_t *)&store->timer))
        uv_timer_start(&store->timer, on_timer, store->failing ? RETRY_MS : STORE_BATCH_MS, 0);
}

static void answer(struct request *request)
{
    request->done(request->context, request->failure.code ? &request->failure : NULL);
    free(request);
}

static void finish_batch(void *job)
{
    struct store *store = job;
    bool retry =
        store->failure.code == EAGAIN && !store->draining && store->unwritten_bytes < MAX_WAITING_BYTES;
    if (store->failure.code && !(retry && store->failing))
        log_error("%s; %s", store->failure.message, retry ? "trying again" : "some history is lost");
    store->failing = retry;
    if (!retry) {
        list_for_each (struct event_copy, copy, &store->running.events, link) {
            store->unwritten_bytes -= copy->size_bytes;
            if (store->failure.code && copy->event.sequence)
                store->last_lost_sequence = copy->event.sequence;
        }
        event_copies_free(&store->running.events);
    }
    for (struct request *request; (request = list_pop(&store->running.requests, struct request, link));)
        answer(request);
    store->busy = false;
    schedule(store);
}

static void move_all(struct list *to, struct list *from)
{
    while (!list_is_empty(from))
        list_append(to, list_take_first(from));
}

static void on_timer(uv_timer_t *timer)
{
    struct store *store = timer->data;
    move_all(&store->running.events, &store->waiting.events);
    move_all(&store->running.requests, &store->waiting.requests);
    store->busy = true;
    store->urgent = false;
    workers_submit(store->worker, run_batch, finish_batch, store);
}

int store_open(uv_loop_t *loop, const char *data_dir, struct store **ret, struct error *err)
{
    scoped_free char *path = xasprintf("%s/lineage.db", data_dir);
    struct database *database = NULL;
    if (database_open(path, &database, err) < 0)
        return error_result(err);

    struct store *store = xcalloc(1, sizeof *store);
    store->path = take_pointer(&path);
    store->database = database;
    store->worker = workers_open(loop, "store", 1);
    uv_timer_init(loop, &store->timer);
    store->timer.data = store;
    list_init(&store->waiting.events);
    list_init(&store->waiting.requests);
    list_init(&store->running.events);
    list_init(&store->running.requests);
    *ret = store;
    return 0;
}

bool store_drain(struct store *store)
{
    store->draining = true;
    store_flush(store);
    return !store->busy && !has_work(store);
}

bool store_is_draining(const struct store *store)
{
    return store->draining;
}

static void free_store(uv_handle_t *timer)
{
    free(timer->data);
}

void store_close(struct store *store)
{
    workers_close(store->worker);
    database_close(store->database);
    free(store->path);
    uv_close((uv_handle_t *)&store->timer, free_store);
}

int store_load(struct store *store, size_t recent, node_visitor *visit, void *context,
               uint64_t *ret_last_sequence, struct error *err)
{
    return database_load(store->database, recent, visit, context, ret_last_sequence, err);
}

int store_load_progress(struct store *store, const char *sandbox_id, struct progress *ret, struct error *err)
{
    return database_load_progress(store->database, sandbox_id, ret, err);
}

int store_load_open_commands(struct store *store, const char *sandbox_id, struct list *out, struct error *err)
{
    list_init(out);
    return database_load_open_commands(store->database, sandbox_id, out, err);
}

void store_record(struct store *store, const struct event *event)
{
    struct event_copy *copy = event_copy(event);
    list_append(&store->waiting.events, &copy->link);
    store->unwritten_bytes += copy->size_bytes;
    schedule(store);
}

void store_record_node(struct store *store, const struct node *node)
{
    store_record(store, &(struct event){.kind = EVENT_NODE_CHANGED, .node_id = node->id, .node = node});
}

bool store_is_failing(const struct store *store)
{
    return store->failing;
}

bool store_is_backed_up(const struct store *store)
{
    return store->unwritten_bytes > BACKED_UP_BYTES;
}

void store_flush(struct store *store)
{
    store->urgent = has_work(store);
    schedule(store);
}

static struct request *add_request(struct store *store, done_callback *done, void *context)
{
    struct request *request = xcalloc(1, sizeof *request);
    request->done = done;
    request->argument = request->context = context;
    list_append(&store->waiting.requests, &request->link);
    store_flush(store);
    return request;
}

void store_sync(struct store *store, done_callback *done, void *context)
{
    add_request(store, done, context)->syncs = true;
}

void store_catch_up(struct store *store, done_callback *done, void *context)
{
    add_request(store, done, context);
}

void store_run(struct store *store, store_task *task, done_callback *done, void *context)
{
    add_request(store, done, context)->task = task;
}

const char *store_path(const struct store *store)
{
    return store->path;
}

void store_read_history(struct store *store, struct history_read *read, done_callback *done, void *context)
{
    list_init(&read->events);
    read->has_holes = read->is_first && read->after < store->last_lost_sequence;
    struct request *request = add_request(store, done, context);
    request->task = history_read_page;
    request->argument = read;
}
