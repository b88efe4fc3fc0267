/* The server's view of a sandbox's commands, and their watchers.
 *
 * STARTING -> RUNNING -> ENDED -> freed
 * STARTING: the agent has not yet given its PID, so it cannot be found.
 * ENDED: kept for a while, so that a late watcher learns how it ended. */
#include "core/agent/command.h"

#include "coppice/json_text.h"
#include "coppice/memory.h"
#include "core/lineage/journal.h"
#include "core/sandbox/adoption.h"

#include <cjson/cJSON.h>
#include <sys/param.h>
#include <sys/wait.h>

#define MAX_RETAINED 256
#define MAX_WATCHERS 256

struct watcher {
    struct operation operation;
    const struct command_watcher *handler;
    struct command *command; /* NULL once it has ended */
    bool started;
    /* What is left to tell a watcher that came after the start. */
    int32_t pid;
    struct command_exit exit;
    bool came_after_end;
};

static void free_command(void *argument)
{
    struct command *command = argument;
    config_release(&command->info.config);
    buffer_free(&command->encoded_config);
    free(command);
}

static bool is_listed(const struct command *command)
{
    return command->info.pid && !command->is_interpreter;
}

/* Fills in what the events of its start and its end share. */
static void publish(struct command *command, struct event *event)
{
    const struct command_config *config = &command->info.config;
    cJSON *array = cJSON_CreateStringArray(config->argv, (int)config->argc);
    scoped_buffer struct buffer argv = {0};
    json_write(&argv, array);
    cJSON_Delete(array);
    event->node_id = command->runtime->sandbox->id;
    event->command.id = command->lineage_id;
    event->command.pid = command->info.pid;
    event->command.argv = argv.data;
    const char *user = config->user ? config->user : command->runtime->sandbox->defaults.user;
    event->command.user = user ? user : "user";
    event->command.started_at_ms = command->started_at_ms;
    event->command.inherited = command->inherited;
    events_publish(command->runtime->core, event);
}

static void publish_start(struct command *command, bool inherited)
{
    if (command->is_interpreter || command->is_unrecorded || !command->runtime->sandbox->entry)
        return;
    command->inherited = inherited;
    struct event event = {.kind = EVENT_COMMAND_STARTED};
    publish(command, &event);
    command->lineage_id = event.command.id;
    command->started_at_ms = event.time_ms;
}

static void publish_end(struct command *command)
{
    struct event event = {
        .kind = EVENT_COMMAND_ENDED,
        .command = {.cut_off = !command->info.ended,
                    .exit_code = command->exit.code,
                    .signal = command->exit.signal},
    };
    if (command->lineage_id)
        publish(command, &event);
}

/* Lets the agent read more output, unless a watcher is behind. */
static void give_credit(struct command *command)
{
    if (!command->exchange.channel || command->uncredited_bytes < WIRE_OUTPUT_WINDOW_BYTES / 2)
        return;
    list_for_each (struct watcher, watcher, &command->watchers, operation.link)
        if (watcher->operation.paused && !watcher->operation.silent)
            return;
    exchange_send_number(&command->exchange, WIRE_CREDIT, command->uncredited_bytes);
    command->uncredited_bytes = 0;
}

/* Returns whether the watcher still wants callbacks. */
static bool tell_start(struct watcher *watcher, int32_t pid)
{
    bool due = !watcher->started && !watcher->operation.silent;
    watcher->started = true;
    if (due)
        watcher->handler->on_start(watcher->operation.context, pid);
    return !watcher->operation.silent;
}

static void tell_end(struct command *command, const struct error *failure)
{
    for (struct watcher *watcher; (watcher = list_pop(&command->watchers, struct watcher, operation.link));) {
        watcher->command = NULL;
        if (command->info.pid)
            tell_start(watcher, command->info.pid);
        if (operation_end(&watcher->operation))
            watcher->handler->on_end(watcher->operation.context, failure ? NULL : &command->exit, failure);
    }
}

static bool on_started(struct command *command, struct wire_reader *in)
{
    int32_t pid = (int32_t)wire_get_number(in, INT32_MAX);
    if (!pid || !wire_is_complete(in))
        return false;
    command->info.pid = pid;
    command->earlier_memory_kills = engine_sandbox_memory_kills(command->runtime->engine);
    publish_start(command, false);
    list_for_each (struct watcher, watcher, &command->watchers, operation.link)
        tell_start(watcher, pid);
    return true;
}

static bool on_output(struct command *command, struct wire_reader *in)
{
    enum output_stream stream = wire_get_number(in, command->is_interpreter ? WIRE_CONTROL : WIRE_STDERR);
    command->uncredited_bytes += in->left;
    if (!stream || !in->left || command->uncredited_bytes > WIRE_MAX_UNCREDITED_BYTES)
        return false;
    if (!command->is_interpreter)
        runtime_publish_output(command->runtime, command->lineage_id, command->info.pid, stream, in->next,
                               in->left);
    list_for_each (struct watcher, watcher, &command->watchers, operation.link)
        if (tell_start(watcher, command->info.pid))
            watcher->handler->on_output(watcher->operation.context, stream, in->next, in->left);
    give_credit(command);
    return true;
}

static bool has_expired(const struct command *command)
{
    return command->info.ended &&
           uv_now(command->runtime->core->loop) >= command->ended_at_ms + COMMAND_RETENTION_MS;
}

static void retain(struct command *command)
{
    struct runtime *runtime = command->runtime;
    command->ended_at_ms = uv_now(runtime->core->loop);
    list_append(&runtime->ended_commands, &command->link);
    runtime->ended_count++;
    list_for_each (struct command, old, &runtime->ended_commands, link) {
        if (runtime->ended_count <= MAX_RETAINED && !has_expired(old))
            break;
        list_remove(&old->link);
        runtime->ended_count--;
        core_defer(runtime->core, free_command, old);
    }
}

/* The kernel counts its kills, and does not say whom it chose. Each is blamed for one end at most. */
static bool was_killed_for_memory(struct command *command)
{
    struct runtime *runtime = command->runtime;
    const struct command_exit *exit = &command->exit;
    if (exit->timed_out || (exit->signal != SIGKILL && exit->code != 128 + SIGKILL))
        return false;
    uint64_t accounted = MAX(command->earlier_memory_kills, runtime->blamed_memory_kills);
    if (engine_sandbox_memory_kills(runtime->engine) <= accounted)
        return false;
    runtime->blamed_memory_kills = accounted + 1;
    return true;
}

static bool on_exited(struct command *command, struct wire_reader *in)
{
    int status = (int)wire_get_number(in, UINT16_MAX);
    bool timed_out = wire_get_number(in, 1);
    if (!wire_is_complete(in) || !(WIFEXITED(status) || (WIFSIGNALED(status) && WTERMSIG(status) < NSIG)))
        return false;
    command->exit = (struct command_exit){
        .code = WIFEXITED(status) ? WEXITSTATUS(status) : -1,
        .signal = WIFEXITED(status) ? 0 : WTERMSIG(status),
        .timed_out = timed_out,
    };
    command->exit.out_of_memory = was_killed_for_memory(command);
    command->info.ended = true;
    exchange_close(&command->exchange);
    list_remove(&command->link);

    struct core *core = command->runtime->core;
    if (command->is_interpreter)
        core_defer(core, free_command, command);
    else
        retain(command);
    publish_end(command);
    tell_end(command, NULL);
    return true;
}

static bool on_frame(struct exchange *exchange, struct wire_frame *frame)
{
    struct command *command = container_of(exchange, struct command, exchange);
    if (!command->info.pid)
        return frame->type == WIRE_REPLY && on_started(command, &frame->payload);
    runtime_count_frame(command->runtime, sizeof(struct wire_header) + frame->payload.left);
    if (frame->type == WIRE_OUTPUT)
        return on_output(command, &frame->payload);
    return frame->type == WIRE_EXIT && on_exited(command, &frame->payload);
}

static void on_failure(struct exchange *exchange, const struct error *failure)
{
    struct command *command = container_of(exchange, struct command, exchange);
    command->info.ended = true;
    list_remove(&command->link);
    core_defer(command->runtime->core, free_command, command);
    tell_end(command, failure);
}

static struct command *new_command(struct runtime *runtime, const struct wire_command *entry)
{
    static const struct exchange_type type = {on_frame, on_failure};
    struct command *command = xcalloc(1, sizeof *command);
    command->runtime = runtime;
    command->is_interpreter = entry->flags & WIRE_INTERPRETER;
    command->info.pid = entry->pid;
    if (!command->is_interpreter) {
        struct buffer *encoded = &command->encoded_config;
        buffer_append(encoded, entry->config.next, entry->config.left);
        config_decode((struct wire_reader){.next = encoded->data, .left = encoded->length},
                      &command->info.config);
        command->info.config.open_stdin = entry->flags & WIRE_OPEN_STDIN;
        command->info.config.has_terminal = entry->flags & WIRE_TERMINAL;
        command->info.config.timeout_ms = entry->remaining_ms;
    }
    list_init(&command->watchers);
    list_append(&runtime->commands, &command->link);
    exchange_open(&command->exchange, &runtime->channel, &type, entry->id);
    return command;
}

static struct command *send_start(struct runtime *runtime, const struct command_config *config,
                                  unsigned flags)
{
    scoped_buffer struct buffer encoded = {0};
    config_encode(&encoded, config);
    struct wire_command entry = {
        .flags = flags,
        /* A deadline this far off is none, which keeps the agent clear of overflow. */
        .remaining_ms = config->timeout_ms < INT64_MAX / 4 ? config->timeout_ms : 0,
        .config = {.next = encoded.data, .left = encoded.length},
    };
    struct command *command = new_command(runtime, &entry);
    struct buffer *out = channel_begin(&runtime->channel, WIRE_START, command->exchange.id);
    wire_put_number(out, flags);
    wire_put_number(out, (uint64_t)entry.remaining_ms);
    wire_put_blob(out, encoded.data, encoded.length);
    wire_put_number(out, terminal_size_encode(config->terminal_size));
    channel_send(&runtime->channel);
    return command;
}

void commands_inherit(struct runtime *runtime, const struct manifest *manifest)
{
    struct wire_reader table = manifest_commands(manifest);
    for (struct wire_command entry; wire_get_command(&table, &entry);) {
        publish_start(new_command(runtime, &entry), true);
    }
}

void command_adopt(struct runtime *runtime, const struct wire_command *entry, const struct event *start)
{
    struct command *command = new_command(runtime, entry);
    command->earlier_memory_kills = engine_sandbox_memory_kills(runtime->engine);
    if (!start) {
        publish_start(command, false);
        return;
    }
    command->lineage_id = start->command.id;
    command->started_at_ms = start->command.started_at_ms;
    command->inherited = start->command.inherited;
}

void commands_cut_off(struct runtime *runtime)
{
    list_for_each (struct command, command, &runtime->commands, link)
        publish_end(command);
}

void commands_free(struct runtime *runtime)
{
    for (struct command *command; (command = list_pop(&runtime->ended_commands, struct command, link));)
        free_command(command);
}

static void on_watcher_pause_change(struct operation *operation)
{
    struct watcher *watcher = (struct watcher *)operation;
    if (watcher->command)
        give_credit(watcher->command);
}

static void on_watcher_cancel(struct operation *operation)
{
    on_watcher_pause_change(operation);
    operation_end(operation);
}

static struct watcher *new_watcher(struct command *command, const struct command_watcher *handler,
                                   void *context)
{
    static const struct operation_type type = {on_watcher_cancel, on_watcher_pause_change};
    struct watcher *watcher = operation_new(sizeof *watcher, command->runtime->core, &type, context);
    watcher->handler = handler;
    watcher->pid = command->info.pid;
    watcher->exit = command->exit;
    watcher->came_after_end = command->info.ended;
    if (!command->info.ended) {
        watcher->command = command;
        list_append(&command->watchers, &watcher->operation.link);
    }
    return watcher;
}

struct operation *command_attach(struct command *command, const struct command_watcher *watcher,
                                 void *context)
{
    struct watcher *attached = new_watcher(command, watcher, context);
    attached->started = true;
    return &attached->operation;
}

struct command *command_start_interpreter(struct runtime *runtime, const struct command_config *config)
{
    return send_start(runtime, config, WIRE_INTERPRETER);
}

struct operation *command_start(struct sandbox *sandbox, const struct command_config *config,
                                const struct command_watcher *watcher, void *context, struct error *err)
{
    struct runtime *runtime = sandbox_runtime(sandbox, err);
    if (!runtime || config_check(config, err) < 0)
        return NULL;
    unsigned flags = (config->open_stdin ? WIRE_OPEN_STDIN : 0) | (config->has_terminal ? WIRE_TERMINAL : 0);
    struct command *command = send_start(runtime, config, flags);
    command->is_unrecorded = config->is_unrecorded;
    return &new_watcher(command, watcher, context)->operation;
}

/* This was deferred before the watcher could be released, so its memory is still there. */
static void catch_up(void *argument)
{
    struct watcher *watcher = argument;
    tell_start(watcher, watcher->pid);
    if (watcher->came_after_end && operation_end(&watcher->operation))
        watcher->handler->on_end(watcher->operation.context, &watcher->exit, NULL);
}

struct operation *command_watch(struct command *command, const struct command_watcher *watcher, void *context,
                                struct error *err)
{
    if (runtime_check_available(command->runtime, err) < 0)
        return NULL;
    size_t count = 0;
    list_for_each (struct watcher, other, &command->watchers, operation.link)
        count++;
    if (count >= MAX_WATCHERS) {
        error_describe(err, EAGAIN, "process %d already has %d watchers", command->info.pid, MAX_WATCHERS);
        return NULL;
    }
    struct watcher *late = new_watcher(command, watcher, context);
    core_defer(command->runtime->core, catch_up, late);
    return &late->operation;
}

static struct command *find(struct runtime *runtime, int32_t pid, const char *tag)
{
    if (!runtime)
        return NULL;
    struct command *newest = NULL;
    struct list *lists[] = {&runtime->ended_commands, &runtime->commands};
    for (size_t i = 0; i < ARRAY_LENGTH(lists); i++) {
        list_for_each (struct command, command, lists[i], link) {
            const char *own_tag = command->info.config.tag;
            bool matches = tag ? own_tag && strcmp(own_tag, tag) == 0 : command->info.pid == pid;
            if (matches && is_listed(command) && !has_expired(command))
                newest = command;
        }
    }
    return newest;
}

struct command *command_find(struct sandbox *sandbox, int32_t pid)
{
    return find(sandbox->runtime, pid, NULL);
}

struct command *command_find_tag(struct sandbox *sandbox, const char *tag)
{
    return find(sandbox->runtime, 0, tag);
}

static struct command *listed_after(struct runtime *runtime, const struct list *link)
{
    struct command *command = list_after(&runtime->commands, link, struct command, link);
    while (command && !is_listed(command))
        command = list_after(&runtime->commands, &command->link, struct command, link);
    return command;
}

struct command *command_first(struct sandbox *sandbox)
{
    return sandbox->runtime ? listed_after(sandbox->runtime, &sandbox->runtime->commands) : NULL;
}

struct command *command_next(struct command *command)
{
    return listed_after(command->runtime, &command->link);
}

const struct command_info *command_info(const struct command *command)
{
    return &command->info;
}
