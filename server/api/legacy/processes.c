/* The process and terminal services. */
#include "api/legacy/legacy.h"
#include "coppice/command.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>

#define MAX_ID_BYTES 256
/* The SDKs run this behind their user's back when a sandbox has output handlers. There is no journal, and the
 * shell's complaint would reach those handlers. */
#define FOLLOW_JOURNAL "sudo journalctl --follow --lines=all -o cat _SYSTEMD_UNIT=start_cmd.service"

static char *read_tag(struct fields *fields, const char *service)
{
    const char *id = fields_text(fields, "id", REQUIRED);
    if (!*id || strlen(id) > MAX_ID_BYTES)
        fields_reject(fields, "id", "must be from 1 to 256 bytes long");
    return xasprintf("%s:%s", service, id);
}

static int subscribe(struct call *call, const char *service, const char *const events[static TOPIC_COUNT],
                     struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *event = fields_text(&fields, "event", REQUIRED);
    scoped_free char *tag = read_tag(&fields, service);
    if (fields_close(&fields) < 0)
        return error_result(err);
    for (enum topic topic = 0; topic < TOPIC_COUNT; topic++)
        if (text_equal(events[topic], event))
            return follower_subscribe(call, tag, topic, err);
    return error_set(err, EINVAL, "a %s has no event \"%.40s\"", service, event);
}

int legacy_process_subscribe(struct call *call, struct error *err)
{
    static const char *const events[] = {
        [TOPIC_MAIN] = "onStdout", [TOPIC_STDERR] = "onStderr", [TOPIC_EXIT] = "onExit"};
    return subscribe(call, PROCESS_SERVICE, events, err);
}

int legacy_terminal_subscribe(struct call *call, struct error *err)
{
    static const char *const events[] = {[TOPIC_MAIN] = "onData", [TOPIC_EXIT] = "onExit"};
    return subscribe(call, TERMINAL_SERVICE, events, err);
}

/* Reads what both kinds of start have, and closes the fields. */
static int start(struct call *call, struct fields *fields, struct command_config config, struct error *err)
{
    scoped_free char *tag = read_tag(fields, config.has_terminal ? TERMINAL_SERVICE : PROCESS_SERVICE);
    scoped(pairs_free) struct pairs env = {0};
    fields_pairs(fields, "envVars", &env);
    if (config.has_terminal && !pairs_get(&env, "TERM"))
        pairs_set(&env, "TERM", "xterm");
    config.cwd = fields_text(fields, "cwd", OPTIONAL);
    config.env = env;
    config.tag = tag;
    if (fields_close(fields) < 0)
        return error_result(err);
    if (!text_equal(config.argv[config.argc - 1], FOLLOW_JOURNAL))
        return follower_launch(call, &config, err);
    call_reply(call, 200, cJSON_CreateString(id_in_tag(tag)));
    return 0;
}

int legacy_process_start(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *argv[] = {"/bin/bash", "-l", "-c", fields_text(&fields, "cmd", REQUIRED)};
    struct command_config config = {.argv = argv, .argc = ARRAY_LENGTH(argv), .open_stdin = true};
    return start(call, &fields, config, err);
}

int legacy_terminal_start(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    const char *script = fields_text(&fields, "cmd", OPTIONAL);
    const char *argv[] = {"/bin/bash", "-i", "-l", "-c", script};
    struct command_config config = {
        .argv = argv,
        .argc = ARRAY_LENGTH(argv) - (script && *script ? 0 : 2),
        .has_terminal = true,
        .terminal_size = ws_read_terminal_size(&fields),
    };
    return start(call, &fields, config, err);
}

/* Reads the ID, closes the fields, and finds the command; or NULL. */
static struct command *select_command(struct call *call, struct fields *fields, const char *service)
{
    scoped_free char *tag = read_tag(fields, service);
    struct sandbox *sandbox = fields_close(fields) < 0 ? NULL : call_sandbox(call, fields->err);
    struct command *command = running_command(sandbox, tag);
    if (sandbox && !command)
        error_describe(fields->err, ESRCH, "%s '%s' is not running", service, id_in_tag(tag));
    return command;
}

static int send_input(struct call *call, const char *service, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped_buffer struct buffer data = {0};
    legacy_read_data(&fields, &data);
    struct command *command = select_command(call, &fields, service);
    if (!command)
        return error_result(err);
    return call_await(
        call, command_write_stdin(command, data.data, data.length, legacy_reply_empty, call, err), err);
}

int legacy_process_stdin(struct call *call, struct error *err)
{
    return send_input(call, PROCESS_SERVICE, err);
}

int legacy_terminal_data(struct call *call, struct error *err)
{
    return send_input(call, TERMINAL_SERVICE, err);
}

int legacy_terminal_resize(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    struct terminal_size size = ws_read_terminal_size(&fields);
    struct command *command = select_command(call, &fields, TERMINAL_SERVICE);
    return call_await(call, command ? command_resize(command, size, legacy_reply_empty, call, err) : NULL,
                      err);
}

static int end(struct call *call, const char *service, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped_free char *tag = read_tag(&fields, service);
    return fields_close(&fields) < 0 ? error_result(err) : follower_kill(call, tag, err);
}

int legacy_process_kill(struct call *call, struct error *err)
{
    return end(call, PROCESS_SERVICE, err);
}

int legacy_terminal_destroy(struct call *call, struct error *err)
{
    return end(call, TERMINAL_SERVICE, err);
}
