/* Runs stock/build.sh as PID 1 of new PID and mount namespaces. However the build or the server ends, the
 * kernel then takes every process and mount of the build with it. */
#include "image/steps.h"

#include "coppice/clock.h"
#include "coppice/embed.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/scope.h"

#include <fcntl.h>
#include <openssl/x509.h>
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

EMBED_FILE(build_script, "server/image/stock/build.sh");

/* Nothing else of the server's environment reaches the build. */
static const char *const passed_variables[] = {"http_proxy", "https_proxy", "no_proxy", "PIP_INDEX_URL",
                                               "CONDA_CHANNEL_ALIAS"};

static int write_recipe(const struct recipe *recipe, const char *work_dir, struct error *err)
{
    scoped_free char *folder = xasprintf("%s/recipe", work_dir);
    int r = make_directories(folder, 0755, err);
    for (const struct recipe_file *file = recipe->files; r == 0 && file->name; file++) {
        scoped_free char *path = xasprintf("%s/%s", folder, file->name);
        r = write_file_at(AT_FDCWD, path, file->text, strlen(file->text), 0644, err);
    }
    return r;
}

/* The child of a threaded process: only async-signal-safe calls. */
static _Noreturn void exec_script(const char *work_dir, int output_fd, char *const argv[],
                                  char *const environment[])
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
        execve("/bin/sh", argv, environment);

    static const char message[] = "E: cannot start /bin/sh in a private mount namespace\n";
    write_all(STDERR_FILENO, message, sizeof message - 1);
    _exit(127);
}

static pid_t start_script(const char *work_dir, int output_fd, char *const argv[])
{
    const char *chosen = getenv(X509_get_default_cert_file_env());
    scoped_free char *certificates =
        xasprintf("SSL_CERT_FILE=%s", chosen ? chosen : X509_get_default_cert_file());
    char *environment[ARRAY_LENGTH(passed_variables) + 4] = {"PATH=/usr/sbin:/usr/bin:/sbin:/bin",
                                                             "LC_ALL=C.UTF-8", certificates};
    size_t count = 3;
    for (size_t i = 0; i < ARRAY_LENGTH(passed_variables); i++) {
        char *value = getenv(passed_variables[i]); /* the end of NAME=VALUE */
        if (value)
            environment[count++] = value - strlen(passed_variables[i]) - 1;
    }

    pid_t pid = (pid_t)syscall(SYS_clone, CLONE_NEWPID | CLONE_NEWNS | SIGCHLD, NULL, NULL, NULL, 0);
    if (pid == 0)
        exec_script(work_dir, output_fd, argv, environment);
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
        image_report(strncmp(line, "I: ", 3) == 0 ? line + 3 : line);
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
                return n == 0 ? 0 : error_errno(err, "read the build's output");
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

int bootstrap_tarball(const struct recipe *recipe, const char *below, const char *work_dir, struct error *err)
{
    if (write_recipe(recipe, work_dir, err) < 0)
        return error_result(err);

    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "create a pipe");
    scoped_fd int read_fd = ends[0];
    const char *argv[] = {"sh", "-c", build_script, "build.sh", recipe->files[0].name, below, NULL};
    pid_t pid = start_script(work_dir, ends[1], (char *const *)argv);
    close_fd(&ends[1]);
    if (pid < 0)
        return error_errno(err, "create namespaces for the build");

    struct error complaint = {0};
    int r = show_progress(read_fd, &complaint, err);
    if (r < 0)
        kill(pid, SIGKILL);
    int status = 0;
    if (TEMP_FAILURE_RETRY(waitpid(pid, &status, 0)) < 0)
        return error_errno(err, "wait for the build");
    if (r < 0 || status == 0)
        return r;
    return error_set(err, EIO, "%s", complaint.code ? complaint.message : "its script failed; see the log");
}
