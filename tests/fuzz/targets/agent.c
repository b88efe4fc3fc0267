/* The whole agent, given frames from the server. A step of the script is a frame: its type as a letter, with
 * A for WIRE_HELLO, then a digit for its ID and its fields in the notation of input.h.
 *
 * The agent removes files and signals processes, so each input gets a new one, as PID 1 of namespaces with no
 * network and with a root of their own in memory. It may exit, but whatever it sends must be frames. */
#include "../support/confine.h"
#include "../support/input.h"
#include "coppice/engine.h"
#include "coppice/fs.h"

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define MAX_FRAMES 32
/* After the script, so that the loop gets turns in which to finish its work. */
#define IDLE_FRAMES 8

int agent_main(void);
void __real___sanitizer_cov_8bit_counters_init(char *start, char *stop);
void __wrap___sanitizer_cov_8bit_counters_init(char *start, char *stop);
_Noreturn void __real__exit(int status);
_Noreturn void __wrap__exit(int status);
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *arg);
int __real_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *arg);

/* libFuzzer's counters of coverage, which the agent hands back through shared memory. */
static char *counters, *shared_counters;
static size_t counter_bytes;
static bool is_agent;

void __wrap___sanitizer_cov_8bit_counters_init(char *start, char *stop)
{
    counters = start;
    counter_bytes = (size_t)(stop - start);
    __real___sanitizer_cov_8bit_counters_init(start, stop);
}

__attribute__((no_sanitize("address"))) static void add_counters(volatile char *to, const volatile char *from)
{
    for (size_t i = 0; i < counter_bytes; i++)
        to[i] |= from[i];
}

void __wrap__exit(int status)
{
    if (is_agent)
        add_counters(shared_counters, counters);
    __real__exit(is_agent ? EXIT_SUCCESS : status);
}

/* Without threads the agent does its file work on the loop, in the same order every time. */
int __wrap_pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                          void *arg)
{
    return is_agent ? EAGAIN : __real_pthread_create(thread, attributes, run, arg);
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    enter_namespaces();
    return 0;
}

static void enter_empty_root(void)
{
    must(mount("fuzz", "/tmp", "tmpfs", MS_NODEV | MS_NOEXEC, "size=1m") == 0 && chdir("/tmp") == 0 &&
             chroot(".") == 0,
         "enter an empty root");
    static const char *const folders[] = {"/etc", "/home/user/folder", "/proc/sys/kernel"};
    for (size_t i = 0; i < ARRAY_LENGTH(folders); i++)
        must(make_directories(folders[i], 0755, &(struct error){0}) == 0, folders[i]);
    put_file("/etc/passwd", "root:x:0:0::/:\nuser:x:0:0::/home/user:\n");
    put_file("/etc/group", "root:x:0:\nstaff:x:50:user\n");
    put_file("/home/user/file", "contents\n");
    put_file("/proc/sys/kernel/ns_last_pid", "1\n");
    must(symlink("file", "/home/user/link") == 0, "make a link");
}

static _Noreturn void become_agent(int channel_fd, int report_fd)
{
    must(dup2(report_fd, STDIN_FILENO) >= 0 && dup2(STDIN_FILENO, STDOUT_FILENO) >= 0 &&
             dup2(STDIN_FILENO, STDERR_FILENO) >= 0 && dup2(channel_fd, ENGINE_AGENT_CHANNEL_FD) >= 0 &&
             close_range(ENGINE_AGENT_CHANNEL_FD + 1, ~0U, 0) == 0 && setsid() >= 0,
         "leave the fuzzer behind");
    enter_empty_root();
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGPIPE);
    sigprocmask(SIG_SETMASK, &blocked, NULL);
    is_agent = true;
    _exit(agent_main());
}

/* Each is a packet, so that the agent takes one on each turn of its loop. */
static void send_frame(int fd, uint32_t type, uint64_t id, struct wire_reader notation)
{
    scoped_buffer struct buffer out = {0};
    size_t frame = wire_begin(&out, type, id);
    fields_from_notation(&out, notation);
    wire_end(&out, frame);
    send(fd, out.data, out.length, MSG_DONTWAIT);
}

static void send_script(int fd, struct wire_reader script)
{
    struct step step;
    for (int count = 0; count < MAX_FRAMES && step_next(&script, &step); count++) {
        uint64_t id = step_take(&step) % 8;
        send_frame(fd, (unsigned char)step.letter % 32, id, step.text);
    }
    for (int count = 0; count < IDLE_FRAMES; count++)
        send_frame(fd, WIRE_DIAL_CREDIT, WIRE_MAX_ID, (struct wire_reader){0});
    shutdown(fd, SHUT_WR);
}

static void check_answers(int fd)
{
    static char packet[MIB];
    for (ssize_t length; (length = read(fd, packet, sizeof packet)) > 0 || (length < 0 && errno == EINTR);) {
        struct wire_reader in = {.next = packet, .left = length < 0 ? 0 : (size_t)length};
        for (struct wire_frame frame; wire_get_frame(&in, WIRE_MAX_ANSWER_BYTES, &frame) > 0;)
            assert(frame.type >= WIRE_REPLY && frame.type <= WIRE_KNOCK);
        assert(in.left <= 1); /* the bare byte of WIRE_RENEW */
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    shared_counters = mmap(NULL, counter_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int ends[2], status = 0;
    must(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends) == 0, "create a channel");
    scoped_fd int server_fd = ends[0], report_fd = memfd_create("report", 0);
    send_script(server_fd, (struct wire_reader){.next = (const char *)data, .left = size});

    pid_t agent = (pid_t)syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWNS | SIGCHLD, NULL, NULL, NULL, 0);
    must(agent >= 0, "start the agent");
    if (agent == 0)
        become_agent(ends[1], report_fd);
    close(ends[1]);
    check_answers(server_fd);
    TEMP_FAILURE_RETRY(waitpid(agent, &status, 0));
    add_counters(counters, shared_counters);
    munmap(shared_counters, counter_bytes);

    if (status)
        sendfile(STDERR_FILENO, report_fd, &(off_t){0}, MIB);
    assert(status == 0);
    return 0;
}
