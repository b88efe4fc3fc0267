/* QEMU's microvm machine, driven over QMP.
 *
 * A migration would write all of a private mapping. xen-save-devices-state, which needs no Xen, writes the
 * same stream without RAM, and an incoming migration reads it. */
#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/microvm/machine/monitor.h"

#include <cjson/cJSON.h>
#include <fcntl.h>
#include <inttypes.h>
#include <poll.h>
#include <pthread.h>
#include <seccomp.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <x86intrin.h>

#define MAX_REPLY_BYTES (64 * KIB)
#define SOCKET_BUFFER_BYTES (4 << 20)
#define MAX_ARGUMENTS 80

/* In the order of their descriptors in the monitor. */
enum {
    QMP,
    STREAM,
    LINK,
    SOCKETS,
    DEVICES = SOCKETS
};

struct qemu {
    int qmp_fd, stream_fd;
    struct buffer unread;
    uint64_t ram_address; /* 0 until QMP has been greeted */
};

static struct buffer ram_filter;
static uint64_t tsc_khz;

/* QEMU opens its RAM file for writing even to map it privately, and whoever can write that file owns every
 * sibling. So it gets the file read-only, as descriptor 0, and this filter answers 0 to that one call: no
 * other of QEMU's opens lacks O_CLOEXEC. A QEMU that opened it otherwise would fail on the read-only mount.
 */
static void compile_ram_filter(void)
{
    scoped_fd int fd = memfd_create("filter", MFD_CLOEXEC);
    scmp_filter_ctx context = seccomp_init(SCMP_ACT_ALLOW);
    bool compiled = fd >= 0 && context &&
                    seccomp_rule_add(context, SCMP_ACT_ERRNO(0), SCMP_SYS(openat), 1,
                                     SCMP_A2(SCMP_CMP_MASKED_EQ, UINT32_MAX, O_RDWR)) == 0 &&
                    seccomp_export_bpf(context, fd) == 0;
    seccomp_release(context);
    size_t size = compiled ? (size_t)lseek(fd, 0, SEEK_END) : 0;
    if (compiled && pread_all(fd, buffer_reserve(&ram_filter, size), size, 0) == 0)
        buffer_commit(&ram_filter, size);
}

/* Reads both clocks, again if it was interrupted in between. */
static void read_clocks(uint64_t *ret_ticks, int64_t *ret_ns)
{
    for (int tries = 0; tries < 1000; tries++) {
        *ret_ns = clock_ns(CLOCK_MONOTONIC_RAW);
        *ret_ticks = __rdtsc();
        if (clock_ns(CLOCK_MONOTONIC_RAW) - *ret_ns < 500)
            return;
    }
}

/* An emulated guest counts the host's ticks, and can hang trying to time them itself. */
static void prepare_once(void)
{
    uint64_t ticks[2];
    int64_t ns[2];
    read_clocks(&ticks[0], &ns[0]);
    compile_ram_filter();
    poll(NULL, 0, 30);
    read_clocks(&ticks[1], &ns[1]);
    tsc_khz = (uint64_t)((double)(ticks[1] - ticks[0]) * 1e6 / (double)(ns[1] - ns[0]));
}

/* By default QEMU would stop its guest, unannounced, at a write for which the host has no room. */
static void add_disk(struct buffer *words, const char *id, const char *options)
{
    buffer_printf(words,
                  " -drive id=%s,if=none,format=raw,file.locking=off,werror=report,%s"
                  " -device virtio-blk-device,drive=%s",
                  id, options, id);
}

/* Without arat an emulated guest never stops its timer tick, and idles at 5% of a core. */
static void describe_machine(const struct machine *machine, struct buffer *words)
{
    buffer_printf(words,
                  "qemu-microvm -nodefaults -no-user-config -display none -no-reboot -serial stdio"
                  " -sandbox on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny"
                  " -machine microvm,memory-backend=ram,rtc=on -m %" PRIu64 "B -accel %s"
                  " -global migration.send-configuration=off -global virtio-mmio.force-legacy=off",
                  machine->ram_bytes,
                  machine->uses_kvm
                      ? "kvm -cpu host"
                      : "tcg,tb-size=64 -cpu qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt,+rdrand,+arat,-svm");
    add_disk(words, "root", "readonly=on,file=" JAIL_ROOT_DISK);
    add_disk(words, "own", "discard=unmap,file=" JAIL_FOLDER "/" DISK_NAME);
    if (machine->has_second_disk)
        add_disk(words, "second", "file=" JAIL_FOLDER "/" SECOND_DISK_NAME);
    buffer_printf(words,
                  " -chardev socket,id=qmp,fd=%d -mon chardev=qmp,mode=control"
                  " -chardev socket,id=stream,fd=%d -device virtio-serial-device,max_ports=2"
                  " -device virtserialport,chardev=stream,nr=1 -netdev socket,id=link,fd=%d"
                  " -device virtio-net-device,netdev=link,guest_announce=off,mac=" GUEST_MAC,
                  JAIL_FIRST_FD + QMP, JAIL_FIRST_FD + STREAM, JAIL_FIRST_FD + LINK);
    if (machine->kernel)
        buffer_append_text(words,
                           " -kernel " JAIL_KERNEL " -initrd " JAIL_INITRD " -object memory-backend-ram");
    else
        buffer_printf(words,
                      " -global migration.announce-rounds=0 -incoming fd:%d"
                      " -object memory-backend-file,share=off,mem-path=" JAIL_RAM,
                      JAIL_FIRST_FD + DEVICES);
    buffer_printf(words, ",id=ram,merge=off,size=%" PRIu64, machine->ram_bytes);
}

static int run_monitor(struct machine *machine, const int *fds, int ram_fd, struct error *err)
{
    scoped_buffer struct buffer words = {0};
    describe_machine(machine, &words);
    char *arguments[MAX_ARGUMENTS] = {0}, *rest = words.data;
    size_t count = 0;
    while (rest)
        arguments[count++] = strsep(&rest, " ");
    scoped_free char *kernel_arguments =
        machine->uses_kvm ? xstrdup(GUEST_KERNEL_ARGUMENTS " reboot=t")
                          : xasprintf(GUEST_KERNEL_ARGUMENTS
                                      " reboot=t tsc_early_khz=%" PRIu64
                                      " tsc=reliable no_timer_check mitigations=off cryptomgr.notests",
                                      tsc_khz);
    if (machine->kernel) {
        arguments[count++] = "-append";
        arguments[count] = kernel_arguments;
    }
    struct jail_plan plan = {arguments, fds, SOCKETS + !machine->kernel,
                             ram_fd,    -1,  machine->kernel ? NULL : &ram_filter};
    return jail_start(machine, &plan, err);
}

static void enlarge_buffer(int fd)
{
    int size = SOCKET_BUFFER_BYTES;
    if (setsockopt(fd, SOL_SOCKET, SO_SNDBUFFORCE, &size, sizeof size) < 0)
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof size);
}

/* QEMU 11 refuses a file's descriptor, and 7.2 lacks `file:`. Both read a socket, which this fills. */
static int open_devices(const char *path, struct error *err)
{
    scoped_buffer struct buffer devices = {0};
    if (read_file_at(AT_FDCWD, path, SOCKET_BUFFER_BYTES, &devices, err) < 0)
        return error_result(err);
    int ends[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) < 0)
        return error_errno(err, "create a socket pair");
    scoped_fd int read_fd = ends[0], write_fd = ends[1];
    enlarge_buffer(write_fd);
    ssize_t sent = send(write_fd, devices.data, devices.length, MSG_DONTWAIT);
    if (sent != (ssize_t)devices.length)
        return error_set(err, sent < 0 ? errno : EFBIG, "pass on %zu bytes of saved devices", devices.length);
    return take_fd(&read_fd);
}

static int start(struct machine *machine, struct error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare_once);
    struct qemu *qemu = machine->driver_state = xcalloc(1, sizeof *qemu);
    qemu->qmp_fd = qemu->stream_fd = -1;
    int *ours[] = {[QMP] = &qemu->qmp_fd, [STREAM] = &qemu->stream_fd, [LINK] = &machine->link_fd};
    int theirs[] = {-1, -1, -1, -1}, r = 0;
    for (int i = 0; i < SOCKETS && r == 0; i++) {
        int ends[2] = {-1, -1};
        if (socketpair(AF_UNIX, (i == LINK ? SOCK_DGRAM : SOCK_STREAM) | SOCK_CLOEXEC, 0, ends) < 0)
            r = error_errno(err, "create the monitor's sockets");
        *ours[i] = ends[0];
        theirs[i] = ends[1];
    }
    scoped_fd int ram_fd = -1;
    if (r == 0 && !machine->kernel && (ram_fd = open(machine->ram, O_RDONLY | O_CLOEXEC)) < 0)
        r = error_errno(err, "open the snapshot");
    if (r == 0 && !machine->kernel && (theirs[DEVICES] = open_devices(machine->devices, err)) < 0)
        r = error_wrap(err, "open the snapshot");
    if (r == 0) {
        enlarge_buffer(machine->link_fd);
        enlarge_buffer(theirs[LINK]);
        r = run_monitor(machine, theirs, ram_fd, err);
    }
    for (size_t i = 0; i < ARRAY_LENGTH(theirs); i++)
        close_fd(&theirs[i]);
    return r;
}

static int connect_stream(struct machine *machine, int64_t deadline_us, struct error *err)
{
    (void)deadline_us, (void)err;
    return take_fd(&((struct qemu *)machine->driver_state)->stream_fd);
}

static int read_message(struct qemu *qemu, int64_t deadline_us, cJSON **ret, struct error *err)
{
    struct buffer *unread = &qemu->unread;
    const char *end;
    while (!unread->length || !(end = memchr(unread->data, '\n', unread->length))) {
        if (!await_ready(qemu->qmp_fd, POLLIN, deadline_us))
            return error_set(err, ETIMEDOUT, "QEMU did not answer within %d s", MONITOR_DEADLINE_MS / 1000);
        ssize_t size = read(qemu->qmp_fd, buffer_reserve(unread, 4 * KIB), 4 * KIB);
        if (size <= 0 || unread->length > MAX_REPLY_BYTES)
            return error_set(err, EIO, "QEMU has stopped answering");
        buffer_commit(unread, (size_t)size);
    }
    size_t length = (size_t)(end - unread->data) + 1;
    *ret = cJSON_ParseWithLength(unread->data, length);
    buffer_consume(unread, length);
    return 0;
}

/* Passes over events. *ret_text, if wanted, is the reply's text or NULL. */
static int execute(struct qemu *qemu, const char *command, const char *arguments, char **ret_text,
                   struct error *err)
{
    scoped_free char *line = xasprintf("{\"execute\":\"%s\",\"arguments\":{%s}}\n", command, arguments);
    if (send(qemu->qmp_fd, line, strlen(line), MSG_NOSIGNAL | MSG_DONTWAIT) < 0)
        return error_errno(err, "send %s to QEMU", command);
    int64_t deadline_us = monotonic_us() + (int64_t)MONITOR_DEADLINE_MS * 1000;
    int r = 1;
    while (r > 0) {
        cJSON *message = NULL;
        if (read_message(qemu, deadline_us, &message, err) < 0) {
            shutdown(qemu->qmp_fd, SHUT_RDWR); /* a late reply must not pass for the next command's */
            return error_wrap(err, "%s", command);
        }
        const cJSON *result = cJSON_GetObjectItem(message, "return");
        const char *failure =
            cJSON_GetStringValue(cJSON_GetObjectItem(cJSON_GetObjectItem(message, "error"), "desc"));
        if (ret_text && cJSON_IsString(result))
            *ret_text = xstrdup(result->valuestring);
        if (result || failure)
            r = result ? 0 : error_set(err, EIO, "QEMU refused %s: %s", command, failure);
        cJSON_Delete(message);
    }
    return r;
}

/* RAM is one block, whatever holes the guest sees in it. */
static int greet(struct machine *machine, struct error *err)
{
    struct qemu *qemu = machine->driver_state;
    if (qemu->ram_address)
        return 0;
    scoped_free char *text = NULL;
    if (execute(qemu, "qmp_capabilities", "", NULL, err) < 0 ||
        execute(qemu, "human-monitor-command", "\"command-line\":\"gpa2hva 0\"", &text, err) < 0)
        return error_result(err);
    const char *address = text ? strstr(text, "(ram) is ") : NULL;
    qemu->ram_address = address ? strtoull(address + strlen("(ram) is "), NULL, 16) : 0;
    return qemu->ram_address ? 0
                             : error_set(err, EIO, "QEMU did not say where RAM is: %.100s", text ? text : "");
}

static int pause_machine(struct machine *machine, struct error *err)
{
    return execute(machine->driver_state, "stop", "", NULL, err);
}

static int save(struct machine *machine, struct pages *out, struct error *err)
{
    struct qemu *qemu = machine->driver_state;
    if (execute(qemu, "xen-save-devices-state",
                "\"live\":false,\"filename\":\"" JAIL_FOLDER "/" SAVED_DEVICES_NAME "\"", NULL, err) < 0 ||
        pages_find_written(out, machine->pid, qemu->ram_address, 0, machine->ram_bytes, err) < 0 ||
        pages_allocate(out, err) < 0)
        return error_result(err);
    return pages_read(out, machine->pid, qemu->ram_address, err);
}

static int resume(struct machine *machine, struct error *err)
{
    return execute(machine->driver_state, "cont", "", NULL, err);
}

static void release(struct machine *machine)
{
    struct qemu *qemu = take_pointer(&machine->driver_state);
    if (!qemu)
        return;
    close_fd(&qemu->qmp_fd);
    close_fd(&qemu->stream_fd);
    buffer_free(&qemu->unread);
    free(qemu);
}

const struct monitor_driver qemu_driver = {
    .name = "qemu",
    .start = start,
    .connect = connect_stream,
    .prepare_pause = greet,
    .pause = pause_machine,
    .save = save,
    .resume = resume,
    .release = release,
};
