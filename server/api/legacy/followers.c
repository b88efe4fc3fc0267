/* A client invents an ID, subscribes to it, and only then starts a process or a terminal under it. The ID
 * becomes the command's tag, which lasts through a fork, so a client of a child can subscribe to it too.
 *
 * A follower is one session's subscriptions to one tag. It watches the command while there is one, and a
 * command is killed when its last follower leaves. A child's commands have none until a client comes. */
#include "api/legacy/legacy.h"
#include "coppice/clock.h"
#include "coppice/command.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <signal.h>
#include <string.h>

#define MAX_LINE_BYTES MIB

struct follower {
    struct publisher publisher; /* whose name is the tag */
    struct buffer unsent[2];    /* of each stream: the start of a line, or in a terminal of a character */
    int64_t last_time_ns;
    bool skips_exit;
};

/* A command on its way to a PID. It outlives its request, so that no command is left without an owner. */
struct launch {
    struct list link;
    struct api *api;
    struct call *call; /* NULL once the client has gone */
    struct operation *operation;
    char *sandbox_id;
    char *tag;
    bool had_followers;
};

static struct list launches = {&launches, &launches};

static bool is_terminal(const char *tag)
{
    return text_after(tag, TERMINAL_SERVICE ":");
}

const char *id_in_tag(const char *tag)
{
    return tag + strcspn(tag, ":") + 1;
}

struct command *running_command(struct sandbox *sandbox, const char *tag)
{
    struct command *command = sandbox ? command_find_tag(sandbox, tag) : NULL;
    return command && !command_info(command)->ended ? command : NULL;
}

static struct follower *follower_in(struct session *session, const char *sandbox_id, const char *tag)
{
    return text_equal(session->sandbox_id, sandbox_id) ? (struct follower *)flow_find(session, tag) : NULL;
}

static size_t count_followers(const char *sandbox_id, const char *tag)
{
    size_t count = 0;
    list_for_each (struct session, session, &legacy_sessions, link)
        count += follower_in(session, sandbox_id, tag) != NULL;
    return count;
}

static void kill_command(struct command *command)
{
    struct error ignored; /* it has ended, or its sandbox has */
    if (command)
        operation_cancel(command_signal(command, SIGKILL, legacy_reply_empty, NULL, &ignored));
}

static void send_piece(struct follower *follower, enum output_stream stream, const char *bytes, size_t length)
{
    if (is_terminal(follower->publisher.flow.name)) {
        publish(&follower->publisher, TOPIC_MAIN, json_string(bytes, length));
        return;
    }
    /* The SDKs sort lines by time, so it must not follow a clock that is set back. */
    int64_t now_ns = clock_ns(CLOCK_REALTIME);
    follower->last_time_ns = now_ns > follower->last_time_ns ? now_ns : follower->last_time_ns + 1;
    cJSON *line = cJSON_CreateObject();
    json_add_text(line, "type", stream == OUTPUT_STDOUT ? "Stdout" : "Stderr");
    json_add_bytes(line, "line", bytes, length);
    json_add_integer(line, "timestamp", follower->last_time_ns);
    publish(&follower->publisher, stream == OUTPUT_STDOUT ? TOPIC_MAIN : TOPIC_STDERR, line);
}

static void on_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    struct follower *follower = context;
    struct buffer *unsent = &follower->unsent[stream == OUTPUT_STDERR];
    bool by_lines = !is_terminal(follower->publisher.flow.name);
    size_t searched = unsent->length;
    buffer_append(unsent, bytes, length);
    for (const char *end;
         by_lines && (end = memchr(unsent->data + searched, '\n', unsent->length - searched)); searched = 0) {
        size_t line_length = (size_t)(end - unsent->data);
        send_piece(follower, stream, unsent->data, line_length);
        buffer_consume(unsent, line_length + 1);
    }
    size_t due =
        by_lines && unsent->length <= MAX_LINE_BYTES ? 0 : utf8_complete_length(unsent->data, unsent->length);
    if (due) {
        send_piece(follower, stream, unsent->data, due);
        buffer_consume(unsent, due);
    }
}

/* The protocol has no way to report a failure, and without an exit the client would wait for ever. */
static void on_end(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct follower *follower = context;
    struct publisher *publisher = &follower->publisher;
    publisher->flow.operation = NULL;
    for (size_t i = 0; i < ARRAY_LENGTH(follower->unsent); i++) {
        struct buffer *unsent = &follower->unsent[i];
        if (unsent->length)
            send_piece(follower, i ? OUTPUT_STDERR : OUTPUT_STDOUT, unsent->data, unsent->length);
        buffer_free(unsent);
    }
    if (!is_terminal(publisher->flow.name))
        publish(publisher, TOPIC_EXIT, cJSON_CreateNumber(failure ? -1 : exit->code));
    else if (!follower->skips_exit)
        publish(publisher, TOPIC_EXIT, cJSON_CreateObject());
    follower->skips_exit = false;
}

static void ignore_start(void *context, int32_t pid)
{
    (void)context;
    (void)pid;
}

static void ignore_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    (void)context;
    (void)stream;
    (void)bytes;
    (void)length;
}

/* Accepts NULL for either. */
static int attach(struct follower *follower, struct command *command, struct error *err)
{
    static const struct command_watcher watcher = {ignore_start, on_output, on_end};
    if (!follower || !command || follower->publisher.flow.operation)
        return 0;
    follower->publisher.flow.operation = command_watch(command, &watcher, follower, err);
    return follower->publisher.flow.operation ? 0 : error_result(err);
}

/* One that a pause or a rollback has cut off is no longer watching, and kills nothing. */
static void release(struct flow *flow)
{
    struct follower *follower = (struct follower *)flow;
    const struct session *session = flow->session;
    if (flow->operation && count_followers(session->sandbox_id, flow->name) == 1)
        kill_command(running_command(sandbox_find(session->api->core, session->sandbox_id), flow->name));
    buffer_free(&follower->unsent[0]);
    buffer_free(&follower->unsent[1]);
}

int follower_subscribe(struct call *call, const char *tag, enum topic topic, struct error *err)
{
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    struct follower *follower = follower_in(call_session(call), call->id, tag);
    const char *service = is_terminal(tag) ? TERMINAL_SERVICE : PROCESS_SERVICE;
    if (!follower && !(follower = publisher_new(sizeof *follower, call, service, tag, err)))
        return error_result(err);
    struct publisher *publisher = &follower->publisher;
    publisher->flow.release = release;
    if (publisher_has(publisher, topic))
        return error_set(err, EEXIST, "this connection already has that subscription to %s '%s'", service,
                         id_in_tag(tag));
    if (attach(follower, running_command(sandbox, tag), err) < 0) {
        if (!publisher->topics)
            flow_end(&publisher->flow);
        return error_result(err);
    }
    publisher_subscribe(publisher, topic, call);
    return 0;
}

static void reply_id(struct call *call, const char *tag)
{
    call_reply(call, 200, cJSON_CreateString(id_in_tag(tag)));
}

static void forget_call(void *state)
{
    struct launch *launch = state;
    launch->call = NULL;
}

static void launch_free(struct launch *launch)
{
    operation_cancel(launch->operation);
    list_remove(&launch->link);
    free(launch->sandbox_id);
    free(launch->tag);
    free(launch);
}

static void on_launched(void *context, int32_t pid)
{
    struct launch *launch = context;
    struct sandbox *sandbox = sandbox_find(launch->api->core, launch->sandbox_id);
    struct command *command = sandbox ? command_find(sandbox, pid) : NULL;
    if (launch->call)
        reply_id(launch->call, launch->tag);
    list_for_each (struct session, session, &legacy_sessions, link) {
        struct follower *follower = follower_in(session, launch->sandbox_id, launch->tag);
        struct error err;
        if (attach(follower, command, &err) < 0)
            on_end(follower, NULL, &err);
    }
    if (launch->had_followers && !count_followers(launch->sandbox_id, launch->tag))
        kill_command(command);
    launch_free(launch);
}

/* Only a command that could not be started gets here. */
static void on_refused(void *context, const struct command_exit *exit, const struct error *failure)
{
    (void)exit;
    struct launch *launch = context;
    struct error reported = *failure;
    /* By these words, the SDKs know that the working folder is missing. */
    if (failure->code == EINVAL && !is_terminal(launch->tag))
        error_prefix(&reported, "error starting process '%s': fork/exec /bin/bash: no such file or directory",
                     id_in_tag(launch->tag));
    if (launch->call)
        call_fail(launch->call, &reported);
    launch->operation = NULL;
    launch_free(launch);
}

int follower_launch(struct call *call, const struct command_config *config, struct error *err)
{
    static const struct command_watcher watcher = {on_launched, ignore_output, on_refused};
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    bool exists = running_command(sandbox, config->tag);
    list_for_each (struct launch, other, &launches, link)
        exists |= text_equal(other->sandbox_id, call->id) && text_equal(other->tag, config->tag);
    if (exists) {
        reply_id(call, config->tag);
        return 0;
    }

    struct launch *launch = xcalloc(1, sizeof *launch);
    *launch = (struct launch){
        .api = call->api,
        .call = call,
        .sandbox_id = xstrdup(call->id),
        .tag = xstrdup(config->tag),
        .had_followers = count_followers(call->id, config->tag) > 0,
    };
    launch->operation = command_start(sandbox, config, &watcher, launch, err);
    if (!launch->operation) {
        launch_free(launch);
        return error_result(err);
    }
    list_append(&launches, &launch->link);
    call->state = launch;
    call->free_state = forget_call;
    return 0;
}

static void on_killed(void *context, const struct command_exit *exit, const struct error *failure)
{
    (void)exit;
    legacy_reply_empty(context, failure);
}

/* Replies once it has ended, so that its last output and its exit code come first. */
int follower_kill(struct call *call, const char *tag, struct error *err)
{
    static const struct command_watcher watcher = {ignore_start, ignore_output, on_killed};
    struct sandbox *sandbox = call_sandbox(call, err);
    if (!sandbox)
        return error_result(err);
    struct command *command = running_command(sandbox, tag);
    if (!command) {
        call_reply(call, 200, NULL);
        return 0;
    }
    /* Python's SDK counts a terminal that it destroys as ended, and raises if it is also told so. */
    struct follower *own = follower_in(call_session(call), call->id, tag);
    if (own)
        own->skips_exit = true;
    kill_command(command);
    return call_await(call, command_watch(command, &watcher, call, err), err);
}
