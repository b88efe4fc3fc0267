/* Runs bootstrap.sh as PID 1 of new PID and mount namespaces. However the build or the server ends, the
 * kernel then takes every process and mount of mmdebstrap with it. */
#include "image/steps.h"

#include "coppice/clock.h"
#include "coppice/embed.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/scope.h"

#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define QUIET_LIMIT_US 10000000

EMBED_FILE(bootstrap_script, "server/image/bootstrap.sh");

/* Nothing else of the server's environment reaches the build. */
static const char *const proxy_variables[] = {"http_proxy=", "https_proxy=", "no_proxy="};

static int write_scripts(const struct recipe *recipe, int work_fd, struct error *err)
{
    const struct {
        const char *name, *text;
    } files[] = {
        {"bootstrap.sh", bootstrap_script},
        {"customize.sh", recipe->customize_script},
        {"packages.txt", recipe->package_list},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(files); i++)
        if (write_file_at(work_fd, files[i].name, files[i].text, strlen(files[i].text), 0644, err) < 0)
            return error_result(err);
    return 0;
}

/* The child of a threaded process: only async-signal-safe calls. */
static _Noreturn void exec_script(const char *work_dir, int output_fd, char *const environment[])
{
    for (int number = 1; number < NSIG; number++)
        signal(number, SIG_DFL);
    sigset_t no_signals;
    sigemptyset(&no_signals);
    sigprocmask(SIG_SETMASK, &no_signals, NULL);
    umask(022);

    int null_fd = open("/dev/null", O_RDONLY);
    if (dup2(output_fd, STDOUT_FILENO) >= 0 && dup2(output_fd, STDERR_FILENO) >= 0 && null_fd >= 0 &&
        dup2(null_fd, STDIN_FILENO) >= 0 && close_range(3, ~0U, 0) == 0 &&
        prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && setsid() >= 0 &&
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 && chdir(work_dir) == 0)
        execve("/bin/sh", (char *const[]){"sh", "bootstrap.sh", NULL}, environment);

    static const char message[] = "E: cannot start /bin/sh in a private mount namespace\n";
    write_all(STDERR_FILENO, message, sizeof message - 1);
    _exit(127);
}

static pid_t start_script(const char *work_dir, int output_fd)
{
    char *environment[ARRAY_LENGTH(proxy_variables) + 3] = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin",
                                                            "LC_ALL=C.UTF-8"};
    size_t count = 2;
    for (size_t i = 0; i < ARRAY_LENGTH(proxy_variables); i++) {
        char **entry = environ;
        while (*entry && strncmp(*entry, proxy_variables[i], strlen(proxy_variables[i])) != 0)
            entry++;
        if (*entry)
            environment[count++] = *entry;
    }

    pid_t pid = (pid_t)syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWNS | SIGCHLD, NULL, NULL, NULL, 0);
    if (pid == 0)
        exec_script(work_dir, output_fd, environment);
    return pid;
}

/* Logs each whole line, and keeps the first complaint, which is the nearest to the cause. */
static void show_lines(struct buffer *pending, struct error *complaint)
{
    for (char *end; pending->length && (end = memchr(pending->data, '\n', pending->length));) {
        *end = '\0';
        const char *line = pending->data;
        if (!complaint->code && strncmp(line, "E: ", 3) == 0)
            error_describe(complaint, EIO, "%s", line + 3);
        log_info("image: %s", strncmp(line, "I: ", 3) == 0 ? line + 3 : line);
        buffer_consume(pending, (size_t)(end - pending->data) + 1);
    }
}

static int show_progress(int output_fd, struct error *complaint, struct error *err)
{
    scoped_buffer struct buffer pending = {0};
    int64_t started_us = monotonic_us();
    int64_t shown_us = started_us;
    while (image_check_cancelled(err) == 0) {
        if (poll(&(struct pollfd){.fd = output_fd, .events = POLLIN}, 1, CANCEL_CHECK_MS) > 0) {
            ssize_t n = read(output_fd, buffer_reserve(&pending, 4 * KIB), 4 * KIB);
            if (n <= 0)
                return n == 0 ? 0 : error_errno(err, "read the output of mmdebstrap");
            buffer_commit(&pending, (size_t)n);
            show_lines(&pending, complaint);
            shown_us = monotonic_us();
        } else if (monotonic_us() - shown_us > QUIET_LIMIT_US) {
            shown_us = monotonic_us();
            log_info("image: still working after %d s", (int)((shown_us - started_us) / 1000000));
        }
    }
    return error_result(err);
}

int bootstrap_tarball(const struct recipe *recipe, const char *work_dir, struct error *err)
{
    scoped_fd int work_fd = open(work_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (work_fd < 0)
        return error_errno(err, "open %s", work_dir);
    if (write_scripts(recipe, work_fd, err) < 0)
        return error_result(err);

    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "create a pipe");
    scoped_fd int read_fd = ends[0];
    pid_t pid = start_script(work_dir, ends[1]);
    close_fd(&ends[1]);
    if (pid < 0)
        return error_errno(err, "create namespaces for mmdebstrap");

    struct error complaint = {0};
    int r = show_progress(read_fd, &complaint, err);
    if (r < 0)
        kill(pid, SIGKILL);
    int status = 0;
    if (TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0)
        return error_errno(err, "wait for mmdebstrap");
    if (r < 0 || status == 0)
        return r;
    return error_set(err, EIO, "%s", complaint.code ? complaint.message : "mmdebstrap failed; see the log");
}
