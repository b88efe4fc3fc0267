/* Entries, folders and watchers. Each call is one WIRE_FILE_REQUEST, except that file_watch starts a watcher
 * and then asks for its events again and again, which is its back-pressure. */
#include "core/agent/file_requests.h"

#include "coppice/memory.h"
#include "coppice/wire_files.h"
#include "core/sandbox/runtime.h"

#include <limits.h>

struct request_fields {
    enum wire_file_action action;
    const char *user, *path, *destination;
    uint64_t watcher_id;
    uint64_t number;
};

struct file_request {
    struct operation operation;
    struct exchange exchange;
    enum wire_file_action action;
    uint64_t watcher_id;
    size_t record_count, record_bytes; /* of the answer under way */

    void (*on_entry)(void *context, const struct file_entry *entry);
    const struct file_watcher *watcher;
    done_callback *on_end;
    bool streams;
    bool asked;
};

int file_request_check(const struct sandbox *sandbox, const char *path, const char *user, struct error *err)
{
    if (!sandbox_runtime(sandbox, err))
        return error_result(err);
    if (path && strlen(path) >= PATH_MAX)
        return error_set(err, EINVAL, "the path is longer than %d bytes", PATH_MAX - 1);
    if (user && strlen(user) >= LOGIN_NAME_MAX)
        return error_set(err, ERROR_UNKNOWN_USER, "unknown user '%.100s...'", user);
    return 0;
}

static void ask(struct file_request *request, const struct request_fields *fields)
{
    struct buffer *out = channel_begin(request->exchange.channel, WIRE_FILE_REQUEST, request->exchange.id);
    wire_put_number(out, fields->action);
    wire_put_text(out, fields->user);
    wire_put_text(out, fields->path);
    wire_put_text(out, fields->destination);
    wire_put_number(out, fields->watcher_id);
    wire_put_number(out, fields->number);
    channel_send(request->exchange.channel);
    request->action = fields->action;
    request->watcher_id = fields->watcher_id;
    request->record_count = request->record_bytes = 0;
    request->asked = true;
}

static void end(struct file_request *request, const struct error *failure)
{
    exchange_close(&request->exchange);
    if (operation_end(&request->operation))
        request->on_end(request->operation.context, failure);
}

static void on_failure(struct exchange *exchange, const struct error *failure)
{
    end(container_of(exchange, struct file_request, exchange), failure);
}

static void on_cancel(struct operation *operation)
{
    struct file_request *request = (struct file_request *)operation;
    if (request->streams || request->action == WIRE_FILE_WATCH)
        ask(request, &(struct request_fields){WIRE_FILE_UNWATCH, .watcher_id = request->watcher_id});
    end(request, NULL);
}

static void ask_for_events(struct operation *operation)
{
    struct file_request *request = (struct file_request *)operation;
    if (request->streams && !request->asked && !operation->silent && !operation->paused)
        ask(request,
            &(struct request_fields){WIRE_FILE_EVENTS, .watcher_id = request->watcher_id, .number = true});
}

static bool gives_one_entry(enum wire_file_action action)
{
    return action == WIRE_FILE_STAT || action == WIRE_FILE_MAKE_FOLDER || action == WIRE_FILE_MOVE;
}

static bool take_record(struct file_request *request, struct wire_reader record)
{
    void *context = request->operation.context;
    struct file_entry entry = {0};
    bool valid = false;
    if (request->action == WIRE_FILE_EVENTS) {
        struct file_event event;
        valid = file_event_decode(record, &event, &entry);
        if (valid)
            request->watcher->on_event(context, &event);
    } else if (request->action == WIRE_FILE_LIST ||
               (gives_one_entry(request->action) && !request->record_count)) {
        valid = file_entry_decode(record, &entry);
        if (valid && request->on_entry)
            request->on_entry(context, &entry);
    }
    request->record_count++;
    pairs_free(&entry.metadata);
    return valid;
}

static bool take_records(struct file_request *request, struct wire_reader *in)
{
    request->record_bytes += in->left;
    if (request->record_bytes >
        (request->action == WIRE_FILE_EVENTS ? WIRE_MAX_EVENT_BYTES : WIRE_MAX_LISTING_BYTES))
        return false;
    while (in->left && !request->operation.silent)
        if (!take_record(request, wire_get_blob(in)))
            return false;
    return true;
}

static bool on_frame(struct exchange *exchange, struct wire_frame *frame)
{
    struct file_request *request = container_of(exchange, struct file_request, exchange);
    if (!request->asked)
        return false;
    if (frame->type == WIRE_DATA)
        return take_records(request, &frame->payload);
    if (frame->type != WIRE_REPLY || frame->payload.left ||
        (gives_one_entry(request->action) && !request->record_count))
        return false;
    if (!request->streams) {
        end(request, NULL);
        return true;
    }
    if (request->action == WIRE_FILE_WATCH)
        request->watcher->on_start(request->operation.context);
    request->asked = false;
    ask_for_events(&request->operation);
    return true;
}

static struct file_request *start(struct sandbox *sandbox, const struct request_fields *fields,
                                  done_callback *on_end, void *context, struct error *err)
{
    static const struct operation_type operation_type = {on_cancel, ask_for_events};
    static const struct exchange_type exchange_type = {on_frame, on_failure};
    if (file_request_check(sandbox, fields->path, fields->user, err) < 0 ||
        file_request_check(sandbox, fields->destination, NULL, err) < 0)
        return NULL;
    struct file_request *request = operation_new(sizeof *request, sandbox->core, &operation_type, context);
    request->on_end = on_end;
    exchange_open(&request->exchange, &sandbox->runtime->channel, &exchange_type, 0);
    ask(request, fields);
    return request;
}

static struct operation *read_entries(struct sandbox *sandbox, const struct request_fields *fields,
                                      const struct entry_reader *reader, void *context, struct error *err)
{
    struct file_request *request = start(sandbox, fields, reader->on_end, context, err);
    if (request)
        request->on_entry = reader->on_entry;
    return (struct operation *)request;
}

struct operation *file_stat(struct sandbox *sandbox, const char *path, const char *user,
                            const struct entry_reader *reader, void *context, struct error *err)
{
    struct request_fields fields = {WIRE_FILE_STAT, .user = user, .path = path};
    return read_entries(sandbox, &fields, reader, context, err);
}

struct operation *file_list(struct sandbox *sandbox, const char *path, const char *user, uint32_t depth,
                            const struct entry_reader *reader, void *context, struct error *err)
{
    struct request_fields fields = {WIRE_FILE_LIST, .user = user, .path = path, .number = depth};
    return read_entries(sandbox, &fields, reader, context, err);
}

struct operation *file_make_folder(struct sandbox *sandbox, const char *path, const char *user,
                                   const struct entry_reader *reader, void *context, struct error *err)
{
    struct request_fields fields = {WIRE_FILE_MAKE_FOLDER, .user = user, .path = path};
    return read_entries(sandbox, &fields, reader, context, err);
}

struct operation *file_move(struct sandbox *sandbox, const char *path, const char *destination,
                            const char *user, const struct entry_reader *reader, void *context,
                            struct error *err)
{
    struct request_fields fields = {WIRE_FILE_MOVE, .user = user, .path = path, .destination = destination};
    return read_entries(sandbox, &fields, reader, context, err);
}

struct operation *file_remove(struct sandbox *sandbox, const char *path, const char *user,
                              const struct entry_reader *reader, void *context, struct error *err)
{
    struct request_fields fields = {WIRE_FILE_REMOVE, .user = user, .path = path};
    return read_entries(sandbox, &fields, reader, context, err);
}

/* The ID is random, so that one from before a pause or from a fork's source names no other watcher. */
static struct file_request *start_watcher(struct sandbox *sandbox, const char *path, const char *user,
                                          unsigned flags, done_callback *on_end, void *context,
                                          struct error *err)
{
    struct request_fields fields = {WIRE_FILE_WATCH, .user = user, .path = path, .number = flags};
    arc4random_buf(&fields.watcher_id, sizeof fields.watcher_id);
    fields.watcher_id %= WIRE_MAX_ID;
    return start(sandbox, &fields, on_end, context, err);
}

struct operation *file_watch(struct sandbox *sandbox, const char *path, const char *user, unsigned flags,
                             const struct file_watcher *watcher, void *context, struct error *err)
{
    struct file_request *request = start_watcher(sandbox, path, user, flags, watcher->on_end, context, err);
    if (request) {
        request->watcher = watcher;
        request->streams = true;
    }
    return (struct operation *)request;
}

struct operation *file_watcher_create(struct sandbox *sandbox, const char *path, const char *user,
                                      unsigned flags, uint64_t *ret_id, done_callback *done, void *context,
                                      struct error *err)
{
    struct file_request *request = start_watcher(sandbox, path, user, flags, done, context, err);
    if (request)
        *ret_id = request->watcher_id;
    return (struct operation *)request;
}

struct operation *file_watcher_poll(struct sandbox *sandbox, uint64_t id, const struct file_watcher *watcher,
                                    void *context, struct error *err)
{
    struct request_fields fields = {WIRE_FILE_EVENTS, .watcher_id = id};
    struct file_request *request = start(sandbox, &fields, watcher->on_end, context, err);
    if (request)
        request->watcher = watcher;
    return (struct operation *)request;
}

struct operation *file_watcher_remove(struct sandbox *sandbox, uint64_t id, done_callback *done,
                                      void *context, struct error *err)
{
    struct request_fields fields = {WIRE_FILE_UNWATCH, .watcher_id = id};
    return (struct operation *)start(sandbox, &fields, done, context, err);
}
