#include "host/cgroups/cgroups.h"

#include "coppice/engine_kind.h"
#include "coppice/fs.h"
#include "coppice/host.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <sys/stat.h>

/* The kernel's default, in which a quota is counted. */
#define CPU_PERIOD_US 100000

struct cgroups {
    struct limits limits;
    struct cgroup_trees trees;
    uint64_t host_quota_us; /* one as large is left out, since setting one visits every cgroup */
    char *shortfall;
};

static const struct {
    const char *label;
    const char *limit_files[2]; /* version 1, unified */
    const char *instead;        /* under the process engine */
} CONTROLLERS[] = {
    [CONTROLLER_MEMORY] = {"memory", {"memory.limit_in_bytes", "memory.max"}, "memory is only watched"},
    [CONTROLLER_CPU] = {"processors", {"cpu.cfs_quota_us", "cpu.max"}, "processor time is unlimited"},
    [CONTROLLER_PIDS] = {"processes", {"pids.max", "pids.max"}, "RLIMIT_NPROC caps processes"},
};

static uint64_t limit_of(const struct limits *limits, enum controller controller)
{
    return controller == CONTROLLER_MEMORY ? limits->memory_bytes
           : controller == CONTROLLER_CPU  ? (uint64_t)limits->millicpus * CPU_PERIOD_US / 1000
                                           : limits->processes;
}

struct limits cgroups_limits(const struct cgroups *cgroups, struct sandbox_size size)
{
    return limits_for_size(cgroups->limits, size);
}

static uint64_t limit_for(const struct cgroups *cgroups, enum controller controller, struct sandbox_size size)
{
    struct limits limits = cgroups_limits(cgroups, size);
    return limit_of(&limits, controller);
}

static const struct cgroup_tree *tree_of(const struct cgroups *cgroups, enum controller controller)
{
    for (size_t i = 0; i < cgroups->trees.count; i++)
        if (cgroups->trees.list[i].controls[controller])
            return &cgroups->trees.list[i];
    return NULL;
}

uint64_t cgroups_unkept_limit(const struct cgroups *cgroups, enum controller controller)
{
    return tree_of(cgroups, controller) ? 0 : limit_of(&cgroups->limits, controller);
}

/* Not a duplicate, which would keep the folder's lock. */
int cgroups_open_folder(const struct cgroups *cgroups, enum controller controller)
{
    const struct cgroup_tree *tree = tree_of(cgroups, controller);
    return tree ? openat(tree->fd, ".", O_PATH | O_CLOEXEC) : -1;
}

/* A sandbox over its limit would otherwise fill the host's swap. A host without swap may lack the setting. */
static void forbid_swapping(const struct cgroups *cgroups)
{
    const struct cgroup_tree *tree = tree_of(cgroups, CONTROLLER_MEMORY);
    if (tree)
        cgroup_write(tree->fd, tree->unified ? "memory.swap.max" : "memory.swappiness", "0",
                     &(struct error){0});
}

struct cgroups *cgroups_open(const struct limits *limits, const struct cgroup_trees *inherited)
{
    struct cgroups *cgroups = xcalloc(1, sizeof *cgroups);
    cgroups->limits = *limits;
    if (inherited)
        cgroups->trees = *inherited;
    for (size_t i = 0; i < cgroups->trees.count; i++)
        memset(cgroups->trees.list[i].controls, 0, sizeof cgroups->trees.list[i].controls);
    cgroups->host_quota_us = (uint64_t)sysconf(_SC_NPROCESSORS_CONF) * CPU_PERIOD_US;
    scoped_buffer struct buffer missing = {0}, instead = {0};
    struct error cause;
    for (enum controller each = 0; each < CONTROLLER_COUNT; each++) {
        struct error err;
        if (limit_of(limits, each) && cgroup_trees_add_controller(&cgroups->trees, each, &err) < 0) {
            buffer_printf(&missing, "%s%s", missing.length ? ", " : "", CONTROLLERS[each].label);
            if (engine_is_offered(ENGINE_PROCESS))
                buffer_printf(&instead, "%s%s", instead.length ? ", " : "; ", CONTROLLERS[each].instead);
            cause = err;
        }
    }
    if (missing.length)
        cgroups->shortfall = xasprintf(
            "limits on %s are not enforced by cgroups: %s%s; give the server a cgroup of its own, as with "
            "`systemd-run %s--scope -p Delegate=yes coppice serve`",
            missing.data, cause.message, instead.length ? instead.data : "",
            faccessat(AT_FDCWD, "/", W_OK, 0) < 0 ? "--user " : "");
    forbid_swapping(cgroups);
    return cgroups;
}

void cgroups_close(struct cgroups *cgroups)
{
    if (!cgroups)
        return;
    cgroup_trees_close(&cgroups->trees);
    free(cgroups->shortfall);
    free(cgroups);
}

const struct cgroup_trees *cgroups_trees(const struct cgroups *cgroups)
{
    return &cgroups->trees;
}

void cgroups_keep_only(const struct cgroups *cgroups, name_filter *is_wanted, void *context)
{
    for (size_t i = 0; i < cgroups->trees.count; i++)
        cgroup_tree_keep_only(&cgroups->trees.list[i], is_wanted, context);
}

const char *cgroups_shortfall(const struct cgroups *cgroups)
{
    return cgroups->shortfall;
}

int host_check_limits(const struct limits *limits, struct error *err)
{
    struct cgroups *cgroups = cgroups_open(limits, NULL);
    int r = cgroups->shortfall ? error_set(err, EPERM, "%s", cgroups->shortfall) : 0;
    cgroups_close(cgroups);
    return r;
}

static int set_limit(const struct cgroups *cgroups, const char *name, enum controller controller,
                     uint64_t limit, struct error *err)
{
    const struct cgroup_tree *tree = tree_of(cgroups, controller);
    if (!tree || (controller == CONTROLLER_CPU && limit >= cgroups->host_quota_us))
        return 0;
    scoped_free char *path = xasprintf("%s/%s", name, CONTROLLERS[controller].limit_files[tree->unified]);
    scoped_free char *value = xasprintf("%" PRIu64, limit);
    int r = cgroup_write(tree->fd, path, value, err);
    /* Version 1 refuses a quota above that of an ancestor, which then is the limit. */
    return r == -EINVAL && controller == CONTROLLER_CPU && !tree->unified ? 0 : r;
}

int cgroup_set_limits(const struct cgroups *cgroups, const char *name, struct error *err)
{
    int r = 0;
    for (enum controller each = 0; r == 0 && each < CONTROLLER_COUNT; each++)
        r = set_limit(cgroups, name, each, limit_of(&cgroups->limits, each), err);
    return r;
}

int cgroup_create(const struct cgroups *cgroups, const char *name, struct error *err)
{
    for (size_t i = 0; i < cgroups->trees.count; i++)
        if (mkdirat(cgroups->trees.list[i].fd, name, 0755) < 0)
            return error_errno(err, "create the sandbox's cgroup");
    return cgroup_set_limits(cgroups, name, err);
}

bool cgroups_can_shrink(const struct cgroups *cgroups)
{
    return tree_of(cgroups, CONTROLLER_MEMORY) && tree_of(cgroups, CONTROLLER_CPU);
}

int cgroup_shrink(const struct cgroups *cgroups, const char *name, struct sandbox_size size,
                  struct error *err)
{
    for (enum controller each = 0; each < CONTROLLER_COUNT; each++) {
        uint64_t limit = limit_for(cgroups, each, size);
        if (limit < limit_of(&cgroups->limits, each) && set_limit(cgroups, name, each, limit, err) < 0)
            return error_wrap(err, "lower the limit on %s", CONTROLLERS[each].label);
    }
    return 0;
}

void cgroup_remove(const struct cgroups *cgroups, const char *name)
{
    for (size_t i = 0; i < cgroups->trees.count; i++)
        if (unlinkat(cgroups->trees.list[i].fd, name, AT_REMOVEDIR) < 0 && errno != ENOENT)
            log_error("remove cgroup %s: %s", name, strerror(errno));
}

int cgroup_open_doors(const struct cgroups *cgroups, const char *name, struct cgroup_doors *ret,
                      struct error *err)
{
    struct cgroup_doors doors = CGROUP_NO_DOORS;
    /* Unlike cgroup.procs, it moves a thread without waiting for every processor. */
    scoped_free char *tasks = xasprintf("%s/tasks", name);
    for (size_t i = 0; i < cgroups->trees.count; i++) {
        const struct cgroup_tree *tree = &cgroups->trees.list[i];
        int fd = tree->unified ? (doors.unified_fd = openat(tree->fd, name, O_PATH | O_CLOEXEC))
                               : (doors.task_fds[i] = openat(tree->fd, tasks, O_WRONLY | O_CLOEXEC));
        if (fd < 0) {
            int r = error_errno(err, "open the sandbox's cgroup");
            cgroup_close_doors(&doors);
            return r;
        }
    }
    *ret = doors;
    return 0;
}

void cgroup_close_doors(struct cgroup_doors *doors)
{
    close_fd(&doors->unified_fd);
    for (size_t i = 0; i < CGROUP_MAX_HIERARCHIES; i++)
        close_fd(&doors->task_fds[i]);
}

void cgroup_allow_for_copy(const struct cgroups *cgroups, const char *name, struct sandbox_size size,
                           bool allow)
{
    set_limit(cgroups, name, CONTROLLER_MEMORY, (allow ? 2 : 1) * limit_for(cgroups, CONTROLLER_MEMORY, size),
              &(struct error){0});
}

/* The number that follows `label`, or 0. */
static uint64_t read_memory_figure(const struct cgroups *cgroups, const char *name,
                                   const char *const files[2], const char *label)
{
    const struct cgroup_tree *tree = tree_of(cgroups, CONTROLLER_MEMORY);
    if (!tree)
        return 0;
    scoped_free char *path = xasprintf("%s/%s", name, files[tree->unified]);
    scoped_buffer struct buffer text = {0};
    const char *at =
        read_file_at(tree->fd, path, KIB, &text, &(struct error){0}) < 0 ? NULL : strstr(text.data, label);
    return at ? strtoull(at + strlen(label), NULL, 10) : 0;
}

bool cgroup_is_half_full(const struct cgroups *cgroups, const char *name, struct sandbox_size size)
{
    static const char *const files[] = {"memory.usage_in_bytes", "memory.current"};
    return read_memory_figure(cgroups, name, files, "") > limit_for(cgroups, CONTROLLER_MEMORY, size) / 2;
}

uint64_t cgroup_memory_kills(const struct cgroups *cgroups, const char *name)
{
    static const char *const files[] = {"memory.oom_control", "memory.events"};
    return read_memory_figure(cgroups, name, files, "oom_kill ");
}
