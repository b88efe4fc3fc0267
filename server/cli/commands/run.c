/* coppice run, exec and shell: a command in a sandbox, joined to this process's streams and signals. */
#include "cli/client/console.h"
#include "cli/client/display.h"
#include "cli/client/nodes.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <signal.h>
#include <string.h>

#define EXIT_TIMED_OUT 124
#define MAX_KEPT_BYTES (16 * MIB) /* of each stream, for --json */
#define END_OF_TRANSMISSION "\004"

struct job {
    const struct settings *settings;
    struct client *client;
    const char *sandbox_id;
    bool has_terminal;
    int64_t pid;
    int input_request; /* the one whose reply asks for more stdin */
    bool signalled;
    struct error write_failure;
    struct buffer kept[2];
    bool truncated;
};

static cJSON *job_params(const struct job *job)
{
    cJSON *params = cJSON_CreateObject();
    json_add_text(params, "sandbox_id", job->sandbox_id);
    if (job->pid)
        json_add_integer(params, "pid", job->pid);
    return params;
}

static cJSON *with_size(cJSON *params)
{
    struct winsize size = console_size();
    json_add_integer(params, "cols", size.ws_col);
    json_add_integer(params, "rows", size.ws_row);
    return params;
}

static int start(struct job *job, struct error *err)
{
    const struct settings *settings = job->settings;
    cJSON *params = job_params(job);
    cJSON *args = settings->operand_count > 1 ? cJSON_AddArrayToObject(params, "args") : NULL;
    for (size_t i = 1; i < settings->operand_count; i++)
        cJSON_AddItemToArray(args, json_string(settings->operands[i], strlen(settings->operands[i])));
    json_add_pairs(params, "env", &settings->env);
    json_add_text(params, "cwd", settings->cwd);
    json_add_text(params, "user", settings->user);
    if (settings->timeout_secs > 0)
        json_add_integer(params, "timeout_secs", settings->timeout_secs);
    if (settings->forwards_stdin)
        cJSON_AddTrueToObject(params, "stdin");

    scoped_json cJSON *result = NULL;
    if (client_call(job->client, job->has_terminal ? "terminal.open" : "command.start",
                    job->has_terminal ? with_size(params) : params, &result, err) < 0)
        return error_result(err);
    job->pid = (int64_t)member_number(result, "pid");
    if (job->has_terminal && !settings->json)
        console_make_raw();
    return job->has_terminal || settings->forwards_stdin ? console_request_input(err) : 0;
}

/* The first may be handled or ignored. A second one kills. */
static int send_signal(struct job *job, int number, struct error *err)
{
    cJSON *params = job_params(job);
    json_add_integer(params, "signal", job->signalled ? SIGKILL : number);
    job->signalled = true;
    return client_send(job->client, "command.signal", params, err);
}

static int forward_signals(struct job *job, struct error *err)
{
    int r = 0;
    for (int number; r >= 0 && (number = console_take_signal());) {
        if (number != SIGWINCH) /* an interactive shell ignores all but a hang-up */
            r = send_signal(job, job->has_terminal ? SIGHUP : number, err);
        else if (job->has_terminal)
            r = client_send(job->client, "terminal.resize", with_size(job_params(job)), err);
    }
    return r;
}

static int forward_input(struct job *job, struct error *err)
{
    const struct buffer *input = console_take_input();
    if (!input)
        return 0;
    cJSON *params = job_params(job);
    if (input->length || !job->has_terminal)
        json_add_base64(params, "data", input->data, input->length);
    else
        json_add_base64(params, "data", END_OF_TRANSMISSION, 1);
    if (!input->length && !job->has_terminal)
        cJSON_AddTrueToObject(params, "eof");
    int id = client_send(job->client, "command.input", params, err);
    /* A terminal has no lasting end: Ctrl-D ends one read, and is lost if the program then changes modes. */
    job->input_request = input->length || job->has_terminal ? id : 0;
    return id;
}

static int deliver_output(struct job *job, const cJSON *params, struct error *err)
{
    bool is_stderr = text_equal(member_text(params, "stream"), "stderr");
    const char *data = member_text(params, "data");
    scoped_buffer struct buffer bytes = {0};
    if (!base64_decode(&bytes, data, strlen(data)))
        return error_set(err, EPROTO, "the server sent output that is not base64");
    if (job->settings->json) {
        size_t room = MAX_KEPT_BYTES - job->kept[is_stderr].length;
        buffer_append(&job->kept[is_stderr], bytes.data, bytes.length < room ? bytes.length : room);
        job->truncated |= bytes.length > room;
        return 0;
    }
    if (job->write_failure.code ||
        write_all(is_stderr ? STDERR_FILENO : STDOUT_FILENO, bytes.data, bytes.length) == 0)
        return 0;
    /* Nobody would read what it goes on to write. */
    error_describe_errno(&job->write_failure, "write the command's output");
    return send_signal(job, SIGKILL, err);
}

static int conclude(const struct job *job, const cJSON *exit, struct error *err)
{
    if (job->write_failure.code)
        return error_set(err, job->write_failure.code, "%s", job->write_failure.message);
    if (*member_text(exit, "error"))
        return error_set(err, EIO, "%s", member_text(exit, "error"));
    int signal = (int)member_number(exit, "signal");
    int status = signal ? 128 + signal : (int)member_number(exit, "exit_code");
    bool timed_out = cJSON_IsTrue(member(exit, "timed_out"));
    if (job->settings->json) {
        scoped_json cJSON *json = cJSON_CreateObject();
        json_add_text(json, "sandbox_id", job->sandbox_id);
        json_add_bytes(json, "stdout", job->kept[0].data, job->kept[0].length);
        json_add_bytes(json, "stderr", job->kept[1].data, job->kept[1].length);
        json_add_integer(json, "exit_code", status);
        cJSON_AddBoolToObject(json, "timed_out", timed_out);
        cJSON_AddBoolToObject(json, "truncated", job->truncated);
        print_json(json);
    } else if (timed_out) {
        log_info("the command was killed at its --timeout");
    }
    return timed_out ? EXIT_TIMED_OUT : status & 0xff;
}

/* Returns the command's status. */
static int relay(struct job *job, struct error *err)
{
    for (int r = start(job, err); r >= 0;) {
        scoped_json cJSON *message = NULL;
        if (forward_signals(job, err) < 0 || forward_input(job, err) < 0 ||
            client_receive(job->client, &message, err) < 0)
            break;
        const char *method = member_text(message, "method");
        if (text_equal(method, "command.exit"))
            return conclude(job, member(message, "params"), err);
        if (text_equal(method, "command.output"))
            r = deliver_output(job, member(message, "params"), err);
        /* Input is refused once the command has closed its stdin, and the rest is then left unread. */
        else if (job->input_request && member_number(message, "id") == job->input_request &&
                 !member(message, "error"))
            r = console_request_input(err);
    }
    return error_result(err);
}

static int run_job(struct job job, struct error *err)
{
    int status = relay(&job, err);
    buffer_free(&job.kept[0]);
    buffer_free(&job.kept[1]);
    return status;
}

static int check_arguments(const struct settings *settings, struct error *err)
{
    for (size_t i = 1; i < settings->operand_count; i++)
        if (!utf8_is_valid(settings->operands[i], strlen(settings->operands[i])))
            return error_set(err, ERROR_USAGE, "the argument \"%s\" is not UTF-8", settings->operands[i]);
    return 0;
}

static int run_in_existing(const struct settings *settings, struct client *client, bool has_terminal,
                           struct error *err)
{
    scoped_free char *id = NULL;
    if (check_arguments(settings, err) < 0 || node_resolve(client, settings->operands[0], &id, err) < 0)
        return error_result(err);
    console_open(client);
    int status = run_job((struct job){settings, client, id, .has_terminal = has_terminal}, err);
    console_close();
    return status;
}

int cli_exec(const struct settings *settings, struct client *client, struct error *err)
{
    return run_in_existing(settings, client, false, err);
}

int cli_shell(const struct settings *settings, struct client *client, struct error *err)
{
    return run_in_existing(settings, client, true, err);
}

static int run_in_child(const struct settings *settings, struct client *client, const char *from_id,
                        struct error *err)
{
    bool has_command = settings->operand_count > 1;
    scoped_json cJSON *children = NULL;
    if (children_start(client, from_id, settings, has_command ? 0 : settings->timeout_secs, &children, err) <
        0)
        return error_result(err);
    const cJSON *child = cJSON_GetArrayItem(children, 0);
    const char *id = member_text(child, "id");
    if (!*id)
        return error_set(err, EIO, "%s", member_text(child, "error"));
    if (!has_command) {
        if (settings->json)
            print_json(child);
        else
            print_visible(id);
        return 0;
    }

    if (settings->keep && !settings->json)
        log_info("sandbox %s", id);
    int status = run_job((struct job){settings, client, id, .has_terminal = false}, err);
    scoped_free char *path = xasprintf("/v1/sandboxes/%s", id);
    struct error failure;
    if (!settings->keep && client_request(client, "DELETE", path, NULL, NULL, &failure) < 0 &&
        failure.code != ERROR_NOT_FOUND && status >= 0)
        return error_set(err, failure.code, "kill %s: %s", id, failure.message);
    return status;
}

int cli_run(const struct settings *settings, struct client *client, struct error *err)
{
    if (settings->operand_count == 1 && (settings->cwd || settings->user || settings->forwards_stdin))
        return error_set(err, ERROR_USAGE, "--cwd, --user and --stdin need a command");
    scoped_free char *from_id = NULL;
    if (check_arguments(settings, err) < 0 || node_resolve(client, settings->operands[0], &from_id, err) < 0)
        return error_result(err);
    /* Before the sandbox exists, so that Ctrl-C cannot leave it behind. */
    console_open(client);
    int status = run_in_child(settings, client, from_id, err);
    console_close();
    return status;
}
