/* A server that is started from a shell shares a scope with it, which under cgroup v2 can have no limits
 * beneath it. So it asks systemd for a scope of its own, as `systemd-run --scope -p Delegate=yes` would. */
#include "host/cgroups/systemd.h"

#include "coppice/clock.h"
#include "coppice/host.h"
#include "coppice/memory.h"
#include "coppice/scope.h"
#include "host/cgroups/cgroup_tree.h"

#include <fcntl.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>

#define MOVE_TIMEOUT_US (5 * 1000 * 1000)
#define MOVE_POLL_US 2000

bool systemd_is_running(void)
{
    return access("/run/systemd/system", F_OK) == 0;
}

static bool is_in_unit(const char *suffix)
{
    bool unified = false;
    scoped_free char *own = cgroup_find_own("memory", &unified);
    return own && unified && strlen(own) > strlen(suffix) &&
           strcmp(own + strlen(own) - strlen(suffix), suffix) == 0;
}

static bool start_scope(char *name)
{
    scoped_free char *pid = xasprintf("%d", getpid());
    char *argv[] = {"busctl",
                    geteuid() ? "--user" : "--system",
                    "--allow-interactive-authorization=no",
                    "call",
                    "org.freedesktop.systemd1",
                    "/org/freedesktop/systemd1",
                    "org.freedesktop.systemd1.Manager",
                    "StartTransientUnit",
                    "ssa(sv)a(sa(sv))",
                    name,
                    "fail",
                    "2",
                    "PIDs",
                    "au",
                    "1",
                    pid,
                    "Delegate",
                    "b",
                    "true",
                    "0",
                    NULL};
    posix_spawn_file_actions_t quiet;
    posix_spawn_file_actions_init(&quiet);
    for (int fd = STDOUT_FILENO; fd <= STDERR_FILENO; fd++)
        posix_spawn_file_actions_addopen(&quiet, fd, "/dev/null", O_WRONLY, 0);
    pid_t caller;
    int status = -1;
    if (posix_spawnp(&caller, argv[0], &quiet, NULL, argv, environ) == 0)
        waitpid(caller, &status, 0);
    posix_spawn_file_actions_destroy(&quiet);
    return status == 0;
}

void host_claim_cgroup(void)
{
    /* A scope that was made for the server alone may carry the operator's limits. */
    if (!systemd_is_running() || !is_in_unit(".scope") || cgroup_is_own_alone())
        return;
    scoped_free char *name = xasprintf("coppice-%d.scope", getpid());
    if (!start_scope(name))
        return;
    for (int64_t start_us = monotonic_us(); !is_in_unit(name) && monotonic_us() - start_us < MOVE_TIMEOUT_US;)
        usleep(MOVE_POLL_US);
}
