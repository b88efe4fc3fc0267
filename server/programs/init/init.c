/* PID 1 of a guest. It loads the drivers, mounts the root, runs the agent as PID 1 of a namespace of its own,
 * and passes frames between the agent and the engine's stream. When anything fails, it says why and reboots,
 * which ends the monitor. */

#include "coppice/fs.h"
#include "coppice/wire.h"
#include "engine/microvm/guest_protocol.h"
#include "programs/init/guest.h"

#include <fcntl.h>
#include <linux/random.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/reboot.h>
#include <sys/socket.h>
#include <termios.h>
#include <time.h>

#include <linux/vm_sockets.h> /* after sys/socket.h */

#define CHUNK_BYTES (128 * KIB)

static int listener_fd = -1, stream_fd = -1, agent_fd = -1;
static struct buffer from_engine, to_engine;
static size_t agent_bytes_left; /* of the frame at the front of from_engine */

static _Noreturn void die(const char *words)
{
    dprintf(STDERR_FILENO, "\n" GUEST_LAST_WORDS "%s\n", words);
    tcdrain(STDERR_FILENO);
    reboot(RB_AUTOBOOT);
    _exit(EXIT_FAILURE);
}

void must(bool succeeded, const char *action)
{
    struct error err;
    if (succeeded)
        return;
    error_describe_errno(&err, "its guest could not %s", action);
    die(err.message);
}

/* A console port appears a moment after its driver. */
static void open_stream(void)
{
    close_fd(&stream_fd);
    if (listener_fd < 0 && !has_virtio_device(VIRTIO_CONSOLE)) {
        struct sockaddr_vm address = {
            .svm_family = AF_VSOCK, .svm_port = GUEST_VSOCK_PORT, .svm_cid = VMADDR_CID_ANY};
        listener_fd = socket(AF_VSOCK, SOCK_STREAM | SOCK_CLOEXEC, 0);
        must(bind(listener_fd, (struct sockaddr *)&address, sizeof address) == 0 &&
                 listen(listener_fd, 4) == 0,
             "listen on vsock");
    }
    while (stream_fd < 0) {
        if (listener_fd >= 0)
            stream_fd = accept4(listener_fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK);
        for (int device = 0; listener_fd < 0 && stream_fd < 0 && device < 8; device++) {
            char path[32];
            snprintf(path, sizeof path, "/dev/vport%dp1", device);
            stream_fd = open(path, O_RDWR | O_CLOEXEC | O_NONBLOCK);
        }
        if (stream_fd < 0)
            poll(NULL, 0, 5);
    }
}

static void reseed(struct wire_reader seed)
{
    struct {
        int bits, size;
        char bytes[GUEST_SEED_BYTES];
    } entropy = {8 * GUEST_SEED_BYTES, GUEST_SEED_BYTES, {0}};
    memcpy(entropy.bytes, seed.next, seed.left < GUEST_SEED_BYTES ? seed.left : GUEST_SEED_BYTES);
    static int fd = -1;
    if (fd < 0)
        fd = open("/dev/urandom", O_RDWR | O_CLOEXEC);
    must(ioctl(fd, RNDADDENTROPY, &entropy) == 0 && ioctl(fd, RNDRESEEDCRNG) == 0, "reseed its kernel");
}

/* The parked agent starts afresh, as it would in a child of the process engine. */
static void renew_agent(struct wire_reader fds)
{
    scoped_buffer struct buffer frame = {0};
    size_t start = wire_begin(&frame, WIRE_RENEW, 0);
    buffer_append(&frame, fds.next, fds.left);
    wire_end(&frame, start);
    must(write_all(agent_fd, frame.data, frame.length) == 0 && read(agent_fd, &(char){0}, 1) == 1,
         "renew its agent");
}

static void wake(struct wire_reader *in)
{
    reseed(wire_get_blob(in));
    if (!image_disk_is_unchanged())
        die("its root disk was made anew, so only its files can be resumed");
    const char *id = wire_get_text(in);
    must(setdomainname(id, strlen(id)) == 0, "take its ID");
    network_set_link(wire_get_number(in, 1));
    if (agent_fd < 0) {
        agent_fd = agent_start();
        return;
    }
    connections_reset_outside();
    renew_agent(*in);
}

static void obey(struct wire_frame *frame)
{
    if (frame->type == GUEST_LIST_CHANGES || frame->type == GUEST_READ_VERSIONS) {
        compare_disks(frame, &to_engine);
        return;
    }
    if (frame->type == GUEST_WAKE) {
        wake(&frame->payload);
    } else if (frame->type == GUEST_SYNC) {
        sync();
    } else {
        uint64_t ns = wire_get_number(&frame->payload, INT64_MAX);
        struct timespec now = {(time_t)(ns / 1000000000), (long)(ns % 1000000000)};
        must(clock_settime(CLOCK_REALTIME, &now) == 0, "set its clock");
    }
    buffer_append(&to_engine, &(char){GUEST_DONE}, 1);
}

/* Returns true if it stopped because the agent has no room. */
static bool hand_out(void)
{
    struct wire_header header;
    while (agent_bytes_left ? from_engine.length > 0 : from_engine.length >= sizeof header) {
        if (agent_bytes_left) {
            size_t most = from_engine.length < agent_bytes_left ? from_engine.length : agent_bytes_left;
            ssize_t size = send(agent_fd, from_engine.data, most, MSG_DONTWAIT | MSG_NOSIGNAL);
            if (size < 0)
                return true;
            agent_bytes_left -= (size_t)size;
            buffer_consume(&from_engine, (size_t)size);
            continue;
        }
        memcpy(&header, from_engine.data, sizeof header);
        struct wire_reader in = {.next = from_engine.data, .left = from_engine.length};
        struct wire_frame frame;
        if (header.type < GUEST_SET_CLOCK) {
            agent_bytes_left = sizeof header + header.payload_bytes;
            if (header.type == WIRE_REJOIN)
                connections_reset_outside();
        } else if (wire_get_frame(&in, GUEST_MAX_REQUEST_BYTES, &frame) > 0) {
            obey(&frame);
            buffer_consume(&from_engine, from_engine.length - in.left);
        } else {
            break;
        }
    }
    return false;
}

/* False at its end. */
static bool fill(int fd, struct buffer *buffer)
{
    ssize_t size = read(fd, buffer_reserve(buffer, CHUNK_BYTES), CHUNK_BYTES);
    buffer_commit(buffer, size > 0 ? (size_t)size : 0);
    return size > 0 || (size < 0 && (errno == EAGAIN || errno == EINTR));
}

static void serve_one_round(void)
{
    bool agent_is_full = hand_out();
    ssize_t sent = to_engine.length ? write(stream_fd, to_engine.data, to_engine.length) : 0;
    buffer_consume(&to_engine, sent > 0 ? (size_t)sent : 0);

    struct pollfd polled[] = {
        {stream_fd, (short)((agent_is_full ? 0 : POLLIN) | (to_engine.length ? POLLOUT : 0)), 0},
        {agent_fd, (short)((to_engine.length ? 0 : POLLIN) | (agent_is_full ? POLLOUT : 0)), 0},
        {listener_fd, POLLIN, 0},
    };
    poll(polled, ARRAY_LENGTH(polled), -1);
    if ((polled[1].revents & ~POLLOUT) && !fill(agent_fd, &to_engine))
        die("its agent stopped");
    /* A save or a restore breaks a vsock connection, and the engine makes another. */
    bool has_ended = (polled[0].revents & ~POLLOUT) && !fill(stream_fd, &from_engine);
    if (listener_fd >= 0 && (has_ended || polled[2].revents))
        open_stream();
    else if (has_ended)
        poll(NULL, 0, 1);
}

int main(void)
{
    sigset_t all;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    kernel_prepare();
    open_stream();
    for (;;)
        serve_one_round();
}
