/* Runs the functions of steps.sh, and the start command, in a builder. */
#include "coppice/embed.h"
#include "coppice/memory.h"
#include "core/build/build.h"
#include "core/hooks/hooks.h"

#define INPUT_CHUNK_BYTES MIB
#define MAX_ANSWER_BYTES SANDBOX_MAX_PAIRS_BYTES

EMBED_FILE(steps_script, "server/core/build/steps.sh");

/* Copies a file to a command's stdin. It ends by itself when either does. */
struct feeding {
    struct sandbox *sandbox;
    int32_t pid;
    int fd;
    off_t offset;
    ssize_t length;
    char chunk[INPUT_CHUNK_BYTES];
};

static void stop_feeding(struct feeding *feeding)
{
    sandbox_release(feeding->sandbox);
    close_fd(&feeding->fd);
    free(feeding);
}

static void read_chunk(void *job)
{
    struct feeding *feeding = job;
    feeding->length = pread(feeding->fd, feeding->chunk, sizeof feeding->chunk, feeding->offset);
    feeding->offset += feeding->length;
}

static void on_chunk(void *job);

static void feed_more(void *context, const struct error *failure)
{
    struct feeding *feeding = context;
    if (failure)
        stop_feeding(feeding);
    else
        workers_submit(feeding->sandbox->core->captures, read_chunk, on_chunk, feeding);
}

static void on_chunk(void *job)
{
    struct feeding *feeding = job;
    struct command *command = command_find(feeding->sandbox, feeding->pid);
    struct error err;
    if (feeding->length < 0)
        sandbox_end(feeding->sandbox, NODE_FAILED, "its input could not be read");
    else if (command && !feeding->length)
        command_end_stdin(command, "", 0, NULL, NULL, &err);
    else if (command &&
             command_write_stdin(command, feeding->chunk, (size_t)feeding->length, feed_more, feeding, &err))
        return;
    stop_feeding(feeding);
}

static void on_start(void *context, int32_t pid)
{
    struct build *build = context;
    struct feeding *feeding = take_pointer(&build->feeding);
    if (!feeding)
        return;
    feeding->pid = pid;
    feed_more(feeding, NULL);
}

static void on_service_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    build_log_output(context, stream, bytes, length);
}

static void on_output(void *context, enum output_stream stream, const char *bytes, size_t length)
{
    struct build *build = context;
    if (!build->wants_answer || stream != OUTPUT_STDOUT)
        build_log_output(build, stream, bytes, length);
    else if (build->answer.length <= MAX_ANSWER_BYTES)
        buffer_append(&build->answer, bytes, length);
}

static void describe_exit(struct build *build, const char *subject, const struct command_exit *exit,
                          struct error *err)
{
    error_describe(err, EIO, "%s%s%s %d%s%s", subject, exit->out_of_memory ? "out of memory: " : "",
                   exit->signal ? "killed by signal" : "exit status",
                   exit->signal ? exit->signal : exit->code, *build->last_line ? ": " : "", build->last_line);
}

const struct error *script_failure(struct build *build, const struct command_exit *exit,
                                   const struct error *failure, struct error *room)
{
    build_flush_output(build);
    if (failure || exit->code == 0)
        return failure;
    describe_exit(build, "", exit, room);
    return room;
}

static void on_end(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct build *build = context;
    if (build->feeding)
        stop_feeding(take_pointer(&build->feeding));
    struct error err;
    if ((failure = script_failure(build, exit, failure, &err)))
        build_fail(build, failure);
    else
        build->next(build);
}

static const struct command_watcher script_watcher = {on_start, on_output, on_end};

struct operation *script_start(struct build *build, const struct script *script,
                               const struct command_watcher *watcher, void *context, struct error *err)
{
    const char *argv[10] = {"/bin/sh", "-c", steps_script, "coppice"};
    struct command_config config = {
        .argv = argv, .argc = 4, .env = script->env, .user = script->user, .open_stdin = script->input_fd};
    for (const char *const *arg = script->args; *arg && config.argc < ARRAY_LENGTH(argv); arg++)
        argv[config.argc++] = *arg;
    return command_start(build->builder, &config, watcher, context, err);
}

void script_run(struct build *build, const struct script *script, build_function *next)
{
    if (script->input_fd) {
        build->feeding = xcalloc(1, sizeof *build->feeding);
        build->feeding->sandbox = build->builder;
        build->feeding->fd = take_fd(script->input_fd);
        sandbox_hold(build->builder);
    }
    build->next = next;
    build->wants_answer = script->answers;

    struct error err;
    if (script_start(build, script, &script_watcher, build, &err))
        buffer_clear(&build->answer); /* only now, since the arguments may lie in it */
    else
        on_end(build, NULL, &err);
}

void script_install_hooks(struct build *build, build_function *next)
{
    build->next = next;
    build->wants_answer = false;
    struct error err;
    if (!hooks_install(build->builder, &script_watcher, build, &err))
        on_end(build, NULL, &err);
}

void script_ask(struct build *build, const char *function, const char *first, const char *second,
                build_function *next)
{
    const struct defaults *defaults = &build->builder->defaults;
    const char *args[] = {function,
                          defaults->user ? defaults->user : "user",
                          defaults->workdir ? defaults->workdir : "",
                          first,
                          second,
                          NULL};
    script_run(build, &(struct script){.user = "root", .args = args, .answers = true}, next);
}

bool script_read_answer(struct build *build, const char **texts, size_t count)
{
    const struct buffer *answer = &build->answer;
    size_t offset = 0, found = 0;
    for (; offset < answer->length && found < count; offset += strlen(answer->data + offset) + 1)
        texts[found++] = answer->data + offset;
    if (found == count && offset == answer->length)
        return true;
    build_fail(build,
               &(struct error){EBADMSG, "the builder's shell gave an answer that is malformed or too long"});
    return false;
}

static void on_service_end(void *context, const struct command_exit *exit, const struct error *failure)
{
    struct build *build = context;
    build->start_watch = NULL;
    /* A command that puts its server in the background ends well. */
    if (build->builder->end_reason || (!failure && exit->code == 0))
        return;
    build_flush_output(build);
    if (failure)
        error_describe(&build->info.failure, failure->code, "the start command failed: %s", failure->message);
    else
        describe_exit(build, "the start command failed: ", exit, &build->info.failure);
    sandbox_kill(build->builder);
}

int script_start_service(struct build *build, const char *command, struct error *err)
{
    static const struct command_watcher watcher = {on_start, on_service_output, on_service_end};
    const char *argv[] = {"/bin/bash", "-l", "-c", command};
    struct command_config config = {.argv = argv, .argc = ARRAY_LENGTH(argv)};
    build->start_watch = command_start(build->builder, &config, &watcher, build, err);
    return build->start_watch ? 0 : error_result(err);
}
