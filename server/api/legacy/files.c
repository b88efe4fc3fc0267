/* The filesystem service. A file travels whole in one message, so what a session holds of them is bounded. */
#include "coppice/files.h"
#include "api/legacy/legacy.h"
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>
#include <sys/stat.h>

#define MAX_HELD_MIB 128
#define NEW_FILE_MODE 0755

/* A call's share of its session's held bytes. */
struct load {
    struct session *session;
    size_t bytes;
    bool as_base64;
};

struct watch {
    struct publisher publisher;
    struct call *call; /* until the watching has begun */
    char path[];
};

/* Reads the path and closes the fields. NULL after a failure. */
static struct sandbox *select_path(struct call *call, struct fields *fields, const char **ret_path)
{
    *ret_path = fields_text(fields, "path", REQUIRED);
    return fields_close(fields) < 0 ? NULL : call_sandbox(call, fields->err);
}

static void load_free(void *state)
{
    struct load *load = state;
    load->session->held_bytes -= load->bytes;
    free(load);
}

static struct load *load_of(struct call *call)
{
    if (!call->state) {
        struct load *load = call->state = xcalloc(1, sizeof *load);
        load->session = call_session(call);
        call->free_state = load_free;
    }
    return call->state;
}

static int hold(struct call *call, size_t bytes, struct error *err)
{
    struct load *load = load_of(call);
    load->bytes += bytes;
    load->session->held_bytes += bytes;
    if (load->session->held_bytes > MAX_HELD_MIB * MIB)
        return error_set(err, EAGAIN, "a connection can have at most %d MiB of files under way",
                         MAX_HELD_MIB);
    return 0;
}

static int hold_content(struct call *call, size_t bytes, struct error *err)
{
    if (load_of(call)->bytes + bytes > LEGACY_MAX_FILE_MIB * MIB)
        return error_set(err, E2BIG,
                         "the file is larger than the limit of %d MiB: upload or download it instead",
                         LEGACY_MAX_FILE_MIB);
    return hold(call, bytes, err);
}

static void on_open(void *context, uint64_t size_bytes)
{
    (void)context;
    (void)size_bytes;
}

static void on_data(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    struct error err;
    if (hold_content(call, length, &err) < 0)
        call_fail(call, &err);
    else
        buffer_append(call->output, bytes, length);
}

static void on_read(void *context, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    scoped_buffer struct buffer encoded = {0};
    const struct buffer *content = call->output;
    if (load_of(call)->as_base64) {
        base64_encode(&encoded, content->data, content->length);
        content = &encoded;
    }
    call_reply(call, 200, json_string(content->data, content->length));
}

int legacy_read(struct call *call, struct error *err)
{
    static const struct file_reader reader = {on_open, on_data, on_read};
    struct fields fields = call_fields(call, err);
    const char *path;
    struct sandbox *sandbox = select_path(call, &fields, &path);
    return call_await(call, sandbox ? file_read(sandbox, path, NULL, &reader, call, err) : NULL, err);
}

int legacy_read_base64(struct call *call, struct error *err)
{
    load_of(call)->as_base64 = true;
    return legacy_read(call, err);
}

static void on_drain(void *context)
{
    (void)context;
}

static void on_written(void *context, const char *path, const struct error *failure)
{
    (void)path;
    legacy_reply_empty(context, failure);
}

static int write_file(struct call *call, struct fields *fields, const struct buffer *content,
                      struct error *err)
{
    static const struct file_writer writer = {on_drain, on_written};
    static const struct file_write_options options = {.mode = NEW_FILE_MODE, .needs_folder = true};
    const char *path;
    struct sandbox *sandbox = select_path(call, fields, &path);
    if (!sandbox || hold_content(call, content->length, err) < 0 ||
        call_await(call, file_write_with(sandbox, path, NULL, &options, &writer, call, err), err) < 0)
        return error_result(err);
    cJSON_Delete(take_pointer(&call->json));
    if (content->length)
        file_write_append(call->operation, content->data, content->length);
    file_write_finish(call->operation);
    return 0;
}

int legacy_write(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped_buffer struct buffer content = {0};
    legacy_read_data(&fields, &content);
    return write_file(call, &fields, &content, err);
}

int legacy_write_base64(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *encoded = fields_text(&fields, "base64", REQUIRED);
    scoped_buffer struct buffer content = {0};
    if (!base64_decode(&content, encoded, strlen(encoded)))
        fields_reject(&fields, "base64", "is not valid base64");
    return write_file(call, &fields, &content, err);
}

static void on_entry(void *context, const struct file_entry *entry)
{
    struct call *call = context;
    struct buffer *list = call->output;
    size_t before = list->length;
    buffer_printf(list, ",{\"isDir\":%s,\"name\":", S_ISDIR(entry->mode) ? "true" : "false");
    json_quote(list, entry->name, strlen(entry->name));
    buffer_append_text(list, "}");
    struct error err;
    if (hold(call, list->length - before, &err) < 0)
        call_fail(call, &err);
}

static void on_listed(void *context, const struct error *failure)
{
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    scoped_free char *list = xasprintf("[%s]", call->output->length ? call->output->data + 1 : "");
    call_reply(call, 200, cJSON_CreateRaw(list));
}

int legacy_list(struct call *call, struct error *err)
{
    static const struct entry_reader reader = {on_entry, on_listed};
    struct fields fields = call_fields(call, err);
    const char *path;
    struct sandbox *sandbox = select_path(call, &fields, &path);
    return call_await(call, sandbox ? file_list(sandbox, path, NULL, 1, &reader, call, err) : NULL, err);
}

static void on_made(void *context, const struct error *failure)
{
    legacy_reply_empty(context, failure && failure->code != EEXIST ? failure : NULL);
}

int legacy_make_dir(struct call *call, struct error *err)
{
    static const struct entry_reader reader = {NULL, on_made};
    struct fields fields = call_fields(call, err);
    const char *path;
    struct sandbox *sandbox = select_path(call, &fields, &path);
    return call_await(call, sandbox ? file_make_folder(sandbox, path, NULL, &reader, call, err) : NULL, err);
}

int legacy_remove(struct call *call, struct error *err)
{
    static const struct entry_reader reader = {NULL, legacy_reply_empty};
    struct fields fields = call_fields(call, err);
    const char *path;
    struct sandbox *sandbox = select_path(call, &fields, &path);
    return call_await(call, sandbox ? file_remove(sandbox, path, NULL, &reader, call, err) : NULL, err);
}

static int start_watching(struct watch *watch, struct sandbox *sandbox, struct error *err);

static void on_watching(void *context)
{
    struct watch *watch = context;
    if (watch->call)
        publisher_subscribe(&watch->publisher, TOPIC_MAIN, take_pointer(&watch->call));
}

static void on_change(void *context, const struct file_event *event)
{
    static const char *const operations[] = {
        [FILE_CREATED] = "Create",           [FILE_WRITTEN] = "Write",
        [FILE_REMOVED] = "Remove",           [FILE_RENAMED] = "Rename",
        [FILE_ATTRIBUTES_CHANGED] = "Chmod",
    };
    const char *slash = strrchr(event->path, '/');
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "path", event->path);
    json_add_text(json, "name", slash ? slash + 1 : event->path);
    json_add_text(json, "operation", operations[event->change]);
    json_add_integer(json, "timestamp", clock_ns(CLOCK_REALTIME));
    cJSON_AddBoolToObject(json, "isDir", event->is_folder);
    publish(context, TOPIC_MAIN, json);
}

/* The client cannot be told, and will still unsubscribe. After an overflow, it at least gets later changes.
 */
static void on_watch_end(void *context, const struct error *failure)
{
    struct watch *watch = context;
    struct flow *flow = &watch->publisher.flow;
    flow->operation = NULL;
    if (watch->call) {
        call_fail(watch->call, failure);
        flow_end(flow);
    } else if (failure && failure->code == EOVERFLOW) {
        struct sandbox *sandbox = sandbox_find(flow->session->api->core, flow->session->sandbox_id);
        if (sandbox)
            start_watching(watch, sandbox, &(struct error){0});
    }
}

static int start_watching(struct watch *watch, struct sandbox *sandbox, struct error *err)
{
    static const struct file_watcher watcher = {on_watching, on_change, on_watch_end};
    watch->publisher.flow.operation = file_watch(sandbox, watch->path, NULL, 0, &watcher, watch, err);
    return watch->publisher.flow.operation ? 0 : error_result(err);
}

int legacy_watch_dir(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    legacy_expect_event(&fields, "watchDir");
    const char *path;
    struct sandbox *sandbox = select_path(call, &fields, &path);
    size_t path_size = strnlen(path, PATH_MAX) + 1; /* the core refuses a longer one, cut or not */
    struct watch *watch =
        sandbox ? publisher_new(sizeof *watch + path_size, call, "filesystem", NULL, err) : NULL;
    if (!watch)
        return error_result(err);
    watch->call = call;
    memcpy(watch->path, path, path_size - 1);
    int r = start_watching(watch, sandbox, err);
    if (r < 0)
        flow_end(&watch->publisher.flow);
    return r;
}
