/* Starts a command's process, which inherits nothing of the agent's. */
#include "programs/agent/agent.h"

#include "coppice/memory.h"

#include <fcntl.h>
#include <grp.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>

#define DEFAULT_PATH "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
/* select() breaks above this, and some programs close every possible descriptor. */
#define COMMAND_DESCRIPTORS 1024
/* See core/hooks/hook.sh. */
#define NODE_PRELOAD "/usr/lib/coppice/node.cjs"
#define OPENSSL_SETTINGS "/usr/lib/coppice/openssl.cnf"
/* As a shell reports them. */
#define EXIT_CANNOT_RUN 126
#define EXIT_NOT_FOUND 127

struct launch {
    struct user user;
    char cwd[PATH_MAX];
    struct wire_reader arguments_and_env;
    bool has_terminal;
    uint64_t terminal_size;
    int fds[WIRE_PORT_COUNT]; /* the command's ends; -1 keeps the agent's /dev/null */
    int until_exec_fd;
};

static struct buffer sandbox_env;

void spawn_set_environment(struct wire_reader *hello)
{
    const char *start = hello->next;
    for (uint64_t left = 2 * wire_get_number(hello, hello->left); left > 0; left--)
        wire_get_text(hello);
    buffer_append(&sandbox_env, start, (size_t)(hello->next - start));
}

/* Runs in the new process. */
static void check_step(bool succeeded, const char *step, const char *object)
{
    if (succeeded)
        return;
    dprintf(STDERR_FILENO, "coppice: %s %s: %s\n", step, object, strerrordesc_np(errno));
    _exit(errno == ENOENT ? EXIT_NOT_FOUND : EXIT_CANNOT_RUN);
}

static void set_variable(const char *key, const char *value)
{
    check_step(setenv(key, value, 1) == 0, "set", key);
}

static void set_variables(struct wire_reader pairs)
{
    for (uint64_t left = wire_get_number(&pairs, pairs.left); left > 0; left--) {
        const char *key = wire_get_text(&pairs);
        set_variable(key, wire_get_text(&pairs));
    }
}

/* Following a link would cost a new sandbox several more requests for its files. */
static bool has_name(const char *path)
{
    return lstat(path, &(struct stat){0}) == 0;
}

/* Some programs bring an OpenSSL that would look for its settings elsewhere. Bun's documented variable,
 * BUN_OPTIONS, would show among the arguments of programs that older versions compiled. */
static void name_generator_hooks(void)
{
    if (!getenv("OPENSSL_CONF") && has_name(OPENSSL_SETTINGS))
        set_variable("OPENSSL_CONF", OPENSSL_SETTINGS);
    if (!has_name(NODE_PRELOAD))
        return;
    if (!getenv("BUN_INSPECT_PRELOAD"))
        set_variable("BUN_INSPECT_PRELOAD", NODE_PRELOAD);
    const char *options = getenv("NODE_OPTIONS");
    set_variable("NODE_OPTIONS",
                 xasprintf("--require " NODE_PRELOAD "%s%s", options ? " " : "", options ? options : ""));
}

static void leave_agent_behind(const struct launch *launch)
{
    /* The sources all lie above the channel, so none is overwritten. */
    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        if (launch->fds[port] >= 0)
            check_step(dup2(launch->fds[port], port) >= 0, "set up", "the streams");
    unsigned first_unused = launch->fds[WIRE_CONTROL] >= 0 ? WIRE_CONTROL + 1 : WIRE_CONTROL;
    check_step(dup3(launch->until_exec_fd, (int)first_unused, O_CLOEXEC) >= 0 &&
                   close_range(first_unused + 1, ~0U, 0) == 0,
               "close", "the agent's descriptors");
    check_step(setsid() >= 0, "start", "a session");
    if (launch->has_terminal)
        check_step(dup2(STDIN_FILENO, STDOUT_FILENO) >= 0 && dup2(STDIN_FILENO, STDERR_FILENO) >= 0 &&
                       ioctl(STDIN_FILENO, TIOCSCTTY, 0) == 0,
                   "take", "the terminal");

    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur > COMMAND_DESCRIPTORS) {
        limit.rlim_cur = COMMAND_DESCRIPTORS;
        check_step(setrlimit(RLIMIT_NOFILE, &limit) == 0, "limit", "descriptors");
    }

    for (int number = 1; number < NSIG; number++)
        (void)signal(number, SIG_DFL);
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
}

static void become_command(struct launch *launch)
{
    leave_agent_behind(launch);

    struct wire_reader *in = &launch->arguments_and_env;
    size_t argc = wire_get_number(in, in->left);
    const char **argv = xcalloc(argc + 1, sizeof *argv);
    for (size_t i = 0; i < argc; i++)
        argv[i] = wire_get_text(in);

    const struct user *user = &launch->user;
    clearenv();
    set_variable("PATH", DEFAULT_PATH);
    set_variable("HOME", user->home);
    set_variable("USER", user->name);
    set_variable("LOGNAME", user->name);
    if (launch->has_terminal) {
        set_variable("TERM", "xterm-256color");
        set_variable("LANG", "C.UTF-8");
    }
    set_variables((struct wire_reader){.next = sandbox_env.data, .left = sandbox_env.length});
    set_variables(*in);
    name_generator_hooks();

    gid_t groups[USER_MAX_GROUPS];
    size_t group_count = user_groups(user, groups);
    check_step(setgroups(group_count, groups) == 0 && setgid(user->gid) == 0 && setuid(user->uid) == 0,
               "become", user->name);
    check_step(chdir(launch->cwd) == 0, "enter", launch->cwd);
    const char *program = argv[0] ? argv[0] : "";
    execvp(program, (char *const *)argv);
    check_step(false, "run", program);
}

static int find_cwd(struct launch *launch, const char *cwd, struct error *err)
{
    if (user_resolve_path(&launch->user, cwd, launch->cwd, err) < 0)
        return error_wrap(err, "cwd");
    struct stat status;
    if (stat(launch->cwd, &status) == 0 && S_ISDIR(status.st_mode))
        return 0;
    if (*cwd)
        return error_set(err, EINVAL, "cwd '%s' does not exist or is not a directory", launch->cwd);
    /* Some system users have no home. */
    snprintf(launch->cwd, sizeof launch->cwd, "/");
    return 0;
}

static int open_port(struct launch *launch, struct wire_command *command, int port, struct error *err)
{
    int ends[2];
    if (port == WIRE_CONTROL ? socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends)
                             : pipe2(ends, O_CLOEXEC))
        return error_errno(err, "make a command's streams");
    command->fds[port] = ends[port == WIRE_STDIN];
    launch->fds[port] = ends[port != WIRE_STDIN];
    /* Opening /dev/stdout checks the owner of the pipe. */
    if (port != WIRE_CONTROL && fchown(launch->fds[port], launch->user.uid, launch->user.gid) < 0)
        return error_errno(err, "give a command's streams to %s", launch->user.name);
    if (fcntl(command->fds[port], F_SETFL, O_NONBLOCK) < 0)
        return error_errno(err, "set up a command's streams");
    return 0;
}

static int open_pipes(struct launch *launch, struct wire_command *command, struct error *err)
{
    const bool wanted[WIRE_PORT_COUNT] = {command->flags & WIRE_OPEN_STDIN, true, true,
                                          command->flags & WIRE_INTERPRETER};
    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        if (wanted[port] && open_port(launch, command, port, err) < 0)
            return error_result(err);
    return 0;
}

/* The master is held twice, so that the end of its output does not hang up on a program that still runs. */
static int open_terminal(struct launch *launch, struct wire_command *command, struct error *err)
{
    int *fds = command->fds;
    if (terminal_open(launch->user.uid, launch->terminal_size, &fds[WIRE_STDIN], &launch->fds[WIRE_STDIN],
                      err) < 0)
        return error_result(err);
    fds[WIRE_STDOUT] = fcntl(fds[WIRE_STDIN], F_DUPFD_CLOEXEC, 0);
    return fds[WIRE_STDOUT] < 0 ? error_errno(err, "set up a terminal") : 0;
}

static int start_process(struct launch *launch, struct wire_command *command, struct error *err)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur < limit.rlim_max)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});

    if ((launch->has_terminal ? open_terminal : open_pipes)(launch, command, err) < 0)
        return error_result(err);

    /* This waits for the exec, so that no capture meets a copy of the agent. It has to be the library's fork:
     * after a bare clone, the child could meet a lock that a thread of the file work held. */
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "start a process");
    scoped_fd int exec_news = ends[0];
    launch->until_exec_fd = ends[1];
    command->pid = fork();
    if (command->pid == 0) {
        descendants_mark(command->id);
        become_command(launch);
    }
    close_fd(&launch->until_exec_fd);
    if (command->pid < 0)
        return error_errno(err, "start a process");
    require(read(exec_news, &(char){0}, 1) >= 0);
    return 0;
}

int spawn(struct wire_command *command, uint64_t terminal_size, struct error *err)
{
    struct launch launch = {.has_terminal = command->flags & WIRE_TERMINAL, .terminal_size = terminal_size};
    struct wire_reader config = command->config;
    const char *user = wire_get_text(&config);
    const char *cwd = wire_get_text(&config);
    wire_get_text(&config); /* the tag means nothing here */
    launch.arguments_and_env = config;
    if (user_find(user, &launch.user, err) < 0 || find_cwd(&launch, cwd, err) < 0)
        return error_result(err);

    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        command->fds[port] = launch.fds[port] = -1;
    int result = start_process(&launch, command, err);
    for (int port = 0; port < WIRE_PORT_COUNT; port++) {
        close_fd(&launch.fds[port]);
        if (result < 0)
            close_fd(&command->fds[port]);
    }
    return result;
}
