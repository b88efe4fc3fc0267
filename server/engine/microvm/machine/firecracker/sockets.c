/* Firecracker's two sockets: its HTTP API, and the one that leads to the guest's vsock ports. */
#include "coppice/clock.h"
#include "coppice/memory.h"
#include "engine/microvm/guest_protocol.h"
#include "engine/microvm/machine/firecracker/firecracker.h"
#include "net/http/parser.h"

#include <cjson/cJSON.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>

#define MAX_ANSWER_BYTES (64 * KIB)
#define MAX_GREETING_BYTES 32
#define FIRST_DELAY_US 200
#define LONGEST_DELAY_US 20000

/* Firecracker announces neither its sockets nor the guest's, so both are tried at growing intervals. */
static int wait_to_retry(const struct machine *machine, useconds_t *delay_us, int64_t deadline_us,
                         struct error *err)
{
    siginfo_t end = {0};
    if (waitid(P_PID, (id_t)machine->pid, &end, WEXITED | WNOHANG | WNOWAIT) < 0 || end.si_pid)
        return error_set(err, ESRCH, "Firecracker has exited");
    if (monotonic_us() > deadline_us)
        return error_set(err, ETIMEDOUT, "no answer in time");
    usleep(*delay_us);
    if (*delay_us < LONGEST_DELAY_US)
        *delay_us += *delay_us / 4;
    return 0;
}

/* Going through a descriptor follows no link, and fits however long the folder's path is. */
static int try_to_dial(const struct machine *machine, const char *name)
{
    scoped_fd int path_fd = openat(machine->folder_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    if (path_fd < 0)
        return -1;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d", path_fd);
    scoped_fd int fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    return fd < 0 || connect(fd, (struct sockaddr *)&address, sizeof address) < 0 ? -1 : take_fd(&fd);
}

static int dial(const struct machine *machine, const char *name, int64_t deadline_us, struct error *err)
{
    for (useconds_t delay_us = FIRST_DELAY_US;;) {
        int fd = try_to_dial(machine, name);
        if (fd >= 0)
            return fd;
        if (errno != ENOENT && errno != ECONNREFUSED && errno != EAGAIN)
            return error_errno(err, "connect to Firecracker");
        if (wait_to_retry(machine, &delay_us, deadline_us, err) < 0)
            return error_result(err);
    }
}

/* Returns how many bytes came, which is 0 at the end. */
static ssize_t receive(int fd, char *bytes, size_t size, int64_t deadline_us, struct error *err)
{
    if (!await_ready(fd, POLLIN, deadline_us))
        return error_set(err, ETIMEDOUT, "no answer in time");
    ssize_t received = read(fd, bytes, size);
    if (received < 0)
        return errno == ECONNRESET ? 0 : error_errno(err, "read from Firecracker");
    return received;
}

/* Returns the status. */
static int read_response(struct parser *parser, int fd, struct buffer *body, int64_t deadline_us,
                         struct error *err)
{
    scoped_buffer struct buffer unread = {0};
    for (int status = 0;;) {
        if (!unread.length) {
            ssize_t size = receive(fd, buffer_reserve(&unread, 4 * KIB), 4 * KIB, deadline_us, err);
            if (size <= 0)
                return size < 0 ? error_result(err) : error_set(err, ESRCH, "Firecracker has exited");
            buffer_commit(&unread, (size_t)size);
        }
        struct parser_event event = parser_next(parser, unread.data, unread.length);
        status = event.type == PARSER_HEAD ? event.head.status : status;
        http_head_free(&event.head);
        buffer_append(body, event.body, event.body_length);
        buffer_consume(&unread, event.consumed);
        if (event.type == PARSER_ERROR || body->length > MAX_ANSWER_BYTES)
            return error_set(err, EPROTO, "the answer is malformed");
        if (event.type == PARSER_END)
            return status;
    }
}

static int describe_refusal(int status, const struct buffer *body, struct error *err)
{
    cJSON *fault = cJSON_ParseWithLength(body->data, body->length);
    const char *message = cJSON_GetStringValue(cJSON_GetObjectItem(fault, "fault_message"));
    error_describe(err, EIO, "%s (%d)", message ? message : "refused", status);
    cJSON_Delete(fault);
    return error_result(err);
}

/* A connection for each request means that a late answer is never taken for the next one's. */
static int exchange(const struct machine *machine, const char *request, struct buffer *body,
                    struct error *err)
{
    int64_t deadline_us = monotonic_us() + (int64_t)MONITOR_DEADLINE_MS * 1000;
    scoped_fd int fd = dial(machine, FIRECRACKER_API_NAME, deadline_us, err);
    if (fd < 0)
        return error_result(err);
    if (send(fd, request, strlen(request), MSG_NOSIGNAL) < 0)
        return error_errno(err, "write to Firecracker");
    struct parser *parser = parser_new_for_reply(false);
    int status = read_response(parser, fd, body, deadline_us, err);
    parser_free(parser);
    if (status < 0)
        return status;
    return status / 100 == 2 ? 0 : describe_refusal(status, body, err);
}

int firecracker_call(const struct machine *machine, const char *method, const char *path, const char *body,
                     struct buffer *answer, struct error *err)
{
    scoped_free char *request = xasprintf("%s %s HTTP/1.1\r\nContent-Length: %zu\r\n\r\n%s", method, path,
                                          body ? strlen(body) : 0, body ? body : "");
    scoped_buffer struct buffer unwanted = {0};
    if (exchange(machine, request, answer ? answer : &unwanted, err) < 0)
        return error_wrap(err, "Firecracker's %s %s", method, path);
    return 0;
}

/* Returns 1 if the guest accepted, and 0 if it does not listen yet. The guest's bytes follow the line
 * "OK PORT", so that is read one byte at a time. */
static int ask_for_port(int fd, int64_t deadline_us, struct error *err)
{
    scoped_free char *request = xasprintf("CONNECT %d\n", GUEST_VSOCK_PORT);
    if (send(fd, request, strlen(request), MSG_NOSIGNAL) < 0)
        return 0;
    for (int i = 0; i < MAX_GREETING_BYTES; i++) {
        char byte = 0;
        ssize_t size = receive(fd, &byte, 1, deadline_us, err);
        if (size <= 0 || byte == '\n')
            return (int)size;
    }
    return error_set(err, EPROTO, "Firecracker's greeting is malformed");
}

int firecracker_connect(struct machine *machine, int64_t deadline_us, struct error *err)
{
    for (useconds_t delay_us = FIRST_DELAY_US;;) {
        scoped_fd int fd = dial(machine, FIRECRACKER_VSOCK_NAME, deadline_us, err);
        int accepted = fd < 0 ? fd : ask_for_port(fd, deadline_us, err);
        if (accepted > 0)
            return fcntl(fd, F_SETFL, 0) < 0 ? error_errno(err, "prepare the guest's stream") : take_fd(&fd);
        if (accepted < 0 || wait_to_retry(machine, &delay_us, deadline_us, err) < 0)
            return error_wrap(err, "connect to the guest");
    }
}
