#include "scenario.h"

#include <poll.h>
#include <pty.h>
#include <sys/ioctl.h>
#include <termios.h>

static int master, slave;

static void open_terminal(void)
{
    CHECK(openpty(&master, &slave, NULL, NULL, &(struct winsize){.ws_row = 33, .ws_col = 111}) == 0);
}

static void await_readable(int fd, int count)
{
    for (int readable = 0; readable < count; usleep(1000))
        CHECK(ioctl(fd, FIONREAD, &readable) == 0);
}

static bool is_silent(int fd)
{
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, 0) == 0;
}

static void modes_size_and_name_stay(void)
{
    open_terminal();
    int spare_master = master, spare_slave = slave;
    open_terminal();
    CHECK(close(spare_master) == 0 && close(spare_slave) == 0);
    struct termios before = {0}, after = {0};
    CHECK(tcgetattr(slave, &before) == 0);
    before.c_lflag &= ~(tcflag_t)ECHO;
    before.c_cc[VINTR] = 'q';
    CHECK(tcsetattr(slave, TCSANOW, &before) == 0);
    fork_point();
    struct winsize size;
    struct stat status;
    CHECK(tcgetattr(slave, &after) == 0 && after.c_lflag == before.c_lflag && after.c_cc[VINTR] == 'q');
    CHECK(ioctl(slave, TIOCGWINSZ, &size) == 0 && size.ws_row == 33 && size.ws_col == 111);
    CHECK(stat("/dev/pts/1", &status) == 0 && status.st_uid == getuid() && access("/dev/pts/0", F_OK) < 0);
    put(open("/dev/pts/1", O_WRONLY), "x");
    CHECK(gives(master, "x"));
}

static void unread_lines_and_their_echo_come_once(void)
{
    open_terminal();
    put(master, "one\nflushed\004\004two\rhalf");
    const char *echo = "one\r\nflushedtwo\r\nhalf";
    await_readable(master, (int)strlen(echo));
    fork_point();
    CHECK(gives(master, echo) && is_silent(master));
    CHECK(gives(slave, "one\n") && gives(slave, "flushed") && gives(slave, "") && gives(slave, "two\n"));
    CHECK(is_silent(slave));
    put(master, "\177t\n");
    CHECK(gives(slave, "halt\n"));
}

static int fill(int fd, size_t piece_size)
{
    CHECK(fcntl(fd, F_SETFL, O_NONBLOCK) == 0);
    int count = 0;
    for (int refusals = 0; refusals < 20;) {
        char piece[PAGE];
        for (size_t i = 0; i < piece_size; i++)
            piece[i] = (char)((size_t)count + i);
        ssize_t written = write(fd, piece, piece_size);
        count += written > 0 ? (int)written : 0;
        refusals += written <= 0 && usleep(1000) == 0;
    }
    return count;
}

static void check_bytes(int fd, int count)
{
    CHECK(count > 4096 && fcntl(fd, F_SETFL, 0) == 0);
    for (int i = 0; i < count; i++) {
        char byte;
        CHECK(read(fd, &byte, 1) == 1 && byte == (char)i);
    }
    CHECK(is_silent(fd));
}

static void full_raw_queues_keep_every_byte(void)
{
    /* The size of the writes decides how much a queue holds. */
    static const size_t piece_sizes[] = {1, 100, 700, PAGE};
    struct {
        int master, slave, typed, printed;
    } filled[COUNT(piece_sizes)];
    for (size_t i = 0; i < COUNT(filled); i++) {
        open_terminal();
        struct termios modes;
        CHECK(tcgetattr(slave, &modes) == 0);
        cfmakeraw(&modes);
        CHECK(tcsetattr(slave, TCSANOW, &modes) == 0);
        filled[i].master = master, filled[i].typed = fill(master, piece_sizes[i]);
        filled[i].slave = slave, filled[i].printed = fill(slave, piece_sizes[i]);
    }
    fork_point();
    for (size_t i = 0; i < COUNT(filled); i++) {
        check_bytes(filled[i].slave, filled[i].typed);
        check_bytes(filled[i].master, filled[i].printed);
    }
}

static void closed_ends_stay_closed(void)
{
    open_terminal();
    int hung_up = slave;
    close(master);
    open_terminal();
    put(slave, "last");
    close(slave);
    fork_point();
    CHECK(gives(hung_up, "") && write(hung_up, "x", 1) < 0 && errno == EIO);
    CHECK(gives(master, "last") && !gives(master, "") && errno == EIO);
}

static pid_t start_job(void)
{
    pid_t job = fork();
    if (job == 0) {
        setpgid(0, 0);
        for (;;)
            pause();
    }
    CHECK(setpgid(job, job) == 0);
    return job;
}

/* Plays the shell of a session with a suspended job and one in the foreground. */
static _Noreturn void lead_session(int go)
{
    CHECK(setsid() > 0 && ioctl(slave, TIOCSCTTY, 0) == 0);
    pid_t suspended = start_job(), foreground = start_job();
    int status;
    CHECK(kill(suspended, SIGTSTP) == 0 && waitpid(suspended, &status, WUNTRACED) == suspended);
    CHECK(tcsetpgrp(slave, foreground) == 0);
    int controlling = open("/dev/tty", O_WRONLY);
    put(controlling, "set");
    CHECK(gives(go, "go") && tcgetpgrp(slave) == foreground && tcgetsid(slave) == getpid());
    put(controlling, "back");

    CHECK(waitpid(-1, &status, WUNTRACED) == foreground && WTERMSIG(status) == SIGINT);
    await_state(suspended, 'T');
    CHECK(kill(suspended, SIGCONT) == 0);
    await_state(suspended, 'S');
    _exit(kill(suspended, SIGKILL));
}

static void job_control_goes_on(void)
{
    open_terminal();
    int go[2];
    CHECK(pipe(go) == 0);
    pid_t leader = fork();
    if (leader == 0)
        lead_session(go[0]);
    CHECK(gives(master, "set"));
    fork_point();
    put(go[1], "go");
    CHECK(gives(master, "back"));
    put(master, "\003");
    CHECK(exits_well(leader));
}

static void *idle(void *unused)
{
    for (;;)
        pause();
    return unused;
}

static void a_stop_that_was_not_collected_is_reported_once(void)
{
    int ends[2];
    CHECK(pipe(ends) == 0);
    pid_t child = fork();
    if (child == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, idle, NULL);
        raise(SIGSTOP);
        put(ends[1], "continued");
        _exit(0);
    }
    siginfo_t info;
    CHECK(waitid(P_PID, (id_t)child, &info, WSTOPPED | WNOWAIT) == 0);
    fork_point();
    int status;
    CHECK(waitpid(child, &status, WUNTRACED) == child && WIFSTOPPED(status));
    CHECK(waitpid(child, &status, WUNTRACED | WNOHANG) == 0 && is_silent(ends[0]));
    CHECK(kill(child, SIGCONT) == 0 && gives(ends[0], "continued") && exits_well(child));
}

static void a_continuation_that_was_not_collected_is_reported_once(void)
{
    pid_t child = fork();
    if (child == 0) {
        raise(SIGSTOP);
        idle(NULL);
    }
    int status;
    CHECK(waitpid(child, &status, WUNTRACED) == child && kill(child, SIGCONT) == 0);
    await_state(child, 'S');
    set_blocked(SIG_BLOCK, SIGCHLD);
    sigset_t pending;
    CHECK(signal(SIGCHLD, SIG_DFL) != SIG_ERR); /* discards one that is pending */
    fork_point();
    CHECK(sigpending(&pending) == 0 && !sigismember(&pending, SIGCHLD));
    CHECK(waitpid(child, &status, WUNTRACED | WCONTINUED | WNOHANG) == child && WIFCONTINUED(status));
    CHECK(waitpid(child, &status, WUNTRACED | WCONTINUED | WNOHANG) == 0 && kill(child, SIGKILL) == 0);
}

static void each_descriptor_keeps_its_own_close_on_exec(void)
{
    int master = posix_openpt(O_RDWR | O_NOCTTY);
    CHECK(unlockpt(master) == 0);
    int closing = ioctl(master, TIOCGPTPEER, O_RDWR | O_NOCTTY | O_CLOEXEC), staying = dup(closing);
    fork_point();
    CHECK(fcntl(closing, F_GETFD) == FD_CLOEXEC && fcntl(staying, F_GETFD) == 0);
}

static void quoted_control_characters_stay_data(void)
{
    open_terminal();
    char line[32] = "";
    char *next = line;
    for (int byte = 1; byte < ' '; byte++)
        if (byte != '\n') {
            put(master, (char[]){CTRL('v'), (char)byte, 0});
            *next++ = (char)byte;
        }
    put(master, "\004");
    await_readable(slave, (int)strlen(line));
    fork_point();
    CHECK(gives(slave, line) && is_silent(slave));
}

SCENARIOS(SCENARIO(each_descriptor_keeps_its_own_close_on_exec),
          SCENARIO(a_continuation_that_was_not_collected_is_reported_once),
          SCENARIO(modes_size_and_name_stay), SCENARIO(unread_lines_and_their_echo_come_once),
          SCENARIO(full_raw_queues_keep_every_byte), SCENARIO(closed_ends_stay_closed),
          SCENARIO(job_control_goes_on), SCENARIO(a_stop_that_was_not_collected_is_reported_once),
          SCENARIO(quoted_control_characters_stay_data))
