/* The filesystem service: entries, folders and both kinds of watcher. */
#include "api/e2b/e2b.h"
#include "coppice/files.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <inttypes.h>
#include <sys/stat.h>

/* What every request about a path has. */
struct target {
    struct sandbox *sandbox;
    const char *path;
    struct buffer user;
};

#define scoped_target scoped(target_free)

static void target_free(struct target *target)
{
    buffer_free(&target->user);
}

/* Closes the fields. */
static int read_target(struct call *call, struct fields *fields, const char *name, enum presence presence,
                       struct target *target)
{
    const char *path = fields_text(fields, name, presence);
    target->path = path ? path : ""; /* protobuf leaves out an empty text, which is the home folder */
    if (fields_close(fields) < 0 || connect_read_user(call, &target->user, fields->err) < 0 ||
        !(target->sandbox = call_sandbox(call, fields->err)))
        return error_result(fields->err);
    return 0;
}

/* As Go prints a mode: a letter for the type and for each special bit, or a dash, and then the nine bits. */
static void add_permissions(cJSON *json, mode_t mode)
{
    char bits[] = "rwxrwxrwx";
    for (int i = 0; i < 9; i++)
        if (!(mode & (S_IRUSR >> i)))
            bits[i] = '-';
    const char *type = S_ISDIR(mode)                    ? "d"
                       : S_ISLNK(mode)                  ? "L"
                       : S_ISFIFO(mode)                 ? "p"
                       : S_ISSOCK(mode)                 ? "S"
                       : S_ISBLK(mode) || S_ISCHR(mode) ? "D"
                                                        : "";
    bool is_plain = !*type && !(mode & (S_ISUID | S_ISGID | S_ISVTX));
    scoped_free char *text =
        xasprintf("%s%s%s%s%s%s", is_plain ? "-" : type, mode & S_ISUID ? "u" : "", mode & S_ISGID ? "g" : "",
                  S_ISCHR(mode) ? "c" : "", mode & S_ISVTX ? "t" : "", bits);
    json_add_text(json, "permissions", text);
}

static cJSON *entry_json(const struct file_entry *entry)
{
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "name", entry->name);
    json_add_text(json, "path", entry->path);
    if (S_ISREG(entry->target_mode) || S_ISDIR(entry->target_mode))
        json_add_text(json, "type", S_ISDIR(entry->target_mode) ? "FILE_TYPE_DIRECTORY" : "FILE_TYPE_FILE");
    else if (entry->link_target)
        json_add_text(json, "type", "FILE_TYPE_SYMLINK");
    json_add_integer(json, "size", (int64_t)entry->size_bytes);
    json_add_integer(json, "mode", entry->target_mode & ACCESSPERMS);
    add_permissions(json, entry->mode);
    json_add_text(json, "owner", entry->owner);
    json_add_text(json, "group", entry->group);
    json_add_text(json, "modifiedTime", timestamp_format(entry->modified_ms).text);
    if (entry->link_target) {
        json_add_text(json, "symlinkTarget", entry->link_target);
        cJSON_AddTrueToObject(json, "isSymlink");
    }
    if (entry->metadata.count)
        json_add_pairs(json, "metadata", &entry->metadata);
    return json;
}

static cJSON *event_json(const struct file_event *event)
{
    static const char *const types[] = {
        [FILE_CREATED] = "EVENT_TYPE_CREATE",           [FILE_WRITTEN] = "EVENT_TYPE_WRITE",
        [FILE_REMOVED] = "EVENT_TYPE_REMOVE",           [FILE_RENAMED] = "EVENT_TYPE_RENAME",
        [FILE_ATTRIBUTES_CHANGED] = "EVENT_TYPE_CHMOD",
    };
    cJSON *json = cJSON_CreateObject();
    json_add_text(json, "name", event->name);
    json_add_text(json, "type", types[event->change]);
    if (event->entry)
        cJSON_AddItemToObject(json, "entry", entry_json(event->entry));
    return json;
}

/* A reply is printed as its items arrive, so that a long one does not take the loop in one piece. It gathers
 * in the call's first output, and `opening` is all that comes before the first item. */
static void add_item(struct call *call, const char *opening, cJSON *item)
{
    buffer_append_text(call->output, call->output->length ? "," : opening);
    json_print(call->output, item);
}

static void send_items(struct call *call, const char *closing, const struct error *failure)
{
    if (!call_settle(call, failure))
        return;
    scoped_buffer struct buffer text = *call->output;
    *call->output = (struct buffer){0};
    buffer_append_text(&text, text.length ? closing : "{}");
    call_reply_bytes(call, 200, "application/json", text.data, text.length);
}

static void send_object(void *context, const struct error *failure)
{
    send_items(context, "}", failure);
}

static void send_array(void *context, const struct error *failure)
{
    send_items(context, "]}", failure);
}

static void keep_only_entry(void *context, const struct file_entry *entry)
{
    add_item(context, "{\"entry\":", entry_json(entry));
}

static void keep_listed_entry(void *context, const struct file_entry *entry)
{
    add_item(context, "{\"entries\":[", entry_json(entry));
}

static const struct entry_reader entry_reply = {keep_only_entry, send_object};

typedef struct operation *path_call(struct sandbox *sandbox, const char *path, const char *user,
                                    const struct entry_reader *reader, void *context, struct error *err);

static int call_with_path(struct call *call, path_call *function, enum presence presence, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped_target struct target target = {0};
    if (read_target(call, &fields, "path", presence, &target) < 0)
        return error_result(err);
    return call_await(call, function(target.sandbox, target.path, target.user.data, &entry_reply, call, err),
                      err);
}

int filesystem_stat(struct call *call, struct error *err)
{
    return call_with_path(call, file_stat, OPTIONAL, err);
}

int filesystem_make_dir(struct call *call, struct error *err)
{
    return call_with_path(call, file_make_folder, OPTIONAL, err);
}

/* Here an empty path is more likely a mistake than a wish to lose the home folder. */
int filesystem_remove(struct call *call, struct error *err)
{
    return call_with_path(call, file_remove, REQUIRED, err);
}

int filesystem_list_dir(struct call *call, struct error *err)
{
    static const struct entry_reader reader = {keep_listed_entry, send_array};
    struct fields fields = call_fields(call, err);
    uint32_t depth = (uint32_t)fields_integer(&fields, "depth", 0, UINT32_MAX, 1);
    scoped_target struct target target = {0};
    if (read_target(call, &fields, "path", OPTIONAL, &target) < 0)
        return error_result(err);
    return call_await(
        call, file_list(target.sandbox, target.path, target.user.data, depth ? depth : 1, &reader, call, err),
        err);
}

int filesystem_move(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *destination = fields_text(&fields, "destination", REQUIRED);
    scoped_target struct target target = {0};
    if (read_target(call, &fields, "source", REQUIRED, &target) < 0)
        return error_result(err);
    return call_await(
        call, file_move(target.sandbox, target.path, destination, target.user.data, &entry_reply, call, err),
        err);
}

static int read_watch(struct call *call, struct target *target, unsigned *ret_flags, struct error *err)
{
    struct fields fields = call_fields(call, err);
    *ret_flags = fields_boolean(&fields, "recursive", false) ? WATCH_RECURSIVE : 0;
    *ret_flags |= fields_boolean(&fields, "includeEntry", false) ? WATCH_WITH_ENTRIES : 0;
    fields_boolean(&fields, "allowNetworkMounts", false); /* a sandbox has none to refuse */
    return read_target(call, &fields, "path", OPTIONAL, target);
}

/* {KIND: details} */
static cJSON *watch_message(const char *kind, cJSON *details)
{
    cJSON *message = cJSON_CreateObject();
    cJSON_AddItemToObject(message, kind, details);
    return message;
}

static void on_watch_start(void *context)
{
    connect_begin(context);
    connect_send(context, watch_message("start", cJSON_CreateObject()));
    connect_keep_alive(context, watch_message("keepalive", cJSON_CreateObject()));
}

static void send_event(void *context, const struct file_event *event)
{
    connect_send(context, watch_message("filesystem", event_json(event)));
}

static void on_watch_end(void *context, const struct error *failure)
{
    if (call_settle(context, failure))
        connect_end(context);
}

static void on_watch_deadline(uv_timer_t *timer)
{
    call_fail(timer->data, &(struct error){ETIMEDOUT, "the watch reached its deadline"});
}

static void free_timer(uv_handle_t *timer)
{
    free(timer);
}

static void close_timer(void *timer)
{
    uv_close(timer, free_timer);
}

int filesystem_watch_dir(struct call *call, struct error *err)
{
    static const struct file_watcher watcher = {on_watch_start, send_event, on_watch_end};
    scoped_target struct target target = {0};
    unsigned flags;
    int64_t timeout_ms = 0;
    if (read_watch(call, &target, &flags, err) < 0 || connect_read_deadline(call, &timeout_ms, err) < 0)
        return error_result(err);
    if (timeout_ms) {
        uv_timer_t *timer = call->state = xcalloc(1, sizeof *timer);
        call->free_state = close_timer;
        uv_timer_init(core_loop(call->api->core), timer);
        timer->data = call;
        uv_timer_start(timer, on_watch_deadline, (uint64_t)timeout_ms, 0);
    }
    return call_await(
        call, file_watch(target.sandbox, target.path, target.user.data, flags, &watcher, call, err), err);
}

int filesystem_create_watcher(struct call *call, struct error *err)
{
    scoped_target struct target target = {0};
    unsigned flags;
    uint64_t id = 0;
    if (read_watch(call, &target, &flags, err) < 0)
        return error_result(err);
    struct operation *operation = file_watcher_create(target.sandbox, target.path, target.user.data, flags,
                                                      &id, send_object, call, err);
    buffer_printf(call->output, "{\"watcherId\":\"w%" PRIu64 "\"", id);
    return call_await(call, operation, err);
}

/* The sandbox of the watcher that the request names, or NULL. */
static struct sandbox *read_watcher(struct call *call, uint64_t *ret_id, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *text = fields_text(&fields, "watcherId", REQUIRED), *digits = text_after(text, "w");
    if (fields_close(&fields) < 0)
        return NULL;
    int64_t id;
    if (!digits || !parse_integer(digits, 0, INT64_MAX, &id)) {
        error_describe(err, ENOENT, "watcher \"%.100s\" was not found", text);
        return NULL;
    }
    *ret_id = (uint64_t)id;
    return call_sandbox(call, err);
}

static void keep_event(void *context, const struct file_event *event)
{
    add_item(context, "{\"events\":[", event_json(event));
}

int filesystem_get_watcher_events(struct call *call, struct error *err)
{
    static const struct file_watcher watcher = {NULL, keep_event, send_array};
    uint64_t id;
    struct sandbox *sandbox = read_watcher(call, &id, err);
    return call_await(call, sandbox ? file_watcher_poll(sandbox, id, &watcher, call, err) : NULL, err);
}

int filesystem_remove_watcher(struct call *call, struct error *err)
{
    uint64_t id;
    struct sandbox *sandbox = read_watcher(call, &id, err);
    return call_await(call, sandbox ? file_watcher_remove(sandbox, id, send_object, call, err) : NULL, err);
}
