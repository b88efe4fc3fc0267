#include "engine/process/berths.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/cgroups.h"
#include "engine/egress/tap.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <net/if.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define STOCK 128
/* A burst of restores should not share the processors with the making of more. */
#define IDLE_AFTER_US (250 * 1000)
#define FOUNDER_STACK_BYTES (32 * KIB)

struct berths {
    struct engine *engine;
    atomic_uint serial;
    pthread_t stocker;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct berth stock[STOCK];
    size_t count;
    int64_t last_taken_us;
    bool stuck; /* until the next is taken, which reports the cause if it lasts */
    bool closing;
};

struct founding {
    pid_t server;
    struct tap *tap; /* may be NULL */
};

/* The first process in the new namespaces. It borrows the server's memory and descriptors, and stops once it
 * has done what only a process inside can. Its status is otherwise an errno. */
__attribute__((no_sanitize("address"))) static int found(void *opaque)
{
    const struct founding *founding = opaque;
    if (syscall(SYS_prctl, PR_SET_PDEATHSIG, SIGKILL) < 0 || syscall(SYS_getppid) != founding->server)
        return ESRCH;
    struct ifreq loopback = {.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING};
    long fd = syscall(SYS_socket, AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    int failure = fd < 0 || syscall(SYS_ioctl, fd, SIOCSIFFLAGS, &loopback) < 0 ? errno : 0;
    syscall(SYS_close, fd);
    if (!failure && founding->tap)
        failure = tap_open(founding->tap);
    if (!failure)
        syscall(SYS_kill, syscall(SYS_getpid), SIGSTOP);
    return failure;
}

/* Returns the network namespace. */
static int adopt_namespaces(pid_t founder, struct error *err)
{
    char map[48], path[48];
    int length = snprintf(map, sizeof map, "0 %u %u", engine_first_id(), SANDBOX_ID_COUNT);
    static const char *const files[] = {"uid_map", "gid_map"};
    for (size_t i = 0; i < ARRAY_LENGTH(files); i++) {
        snprintf(path, sizeof path, "/proc/%d/%s", founder, files[i]);
        int r = write_file_at(AT_FDCWD, path, map, (size_t)length, 0, err);
        if (r < 0)
            return r;
    }
    snprintf(path, sizeof path, "/proc/%d/ns/net", founder);
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    return fd < 0 ? error_errno(err, "open the network namespace") : fd;
}

static int make_namespaces(struct tap *tap, struct error *err)
{
    scoped_free char *stack = xreallocarray(NULL, 1, FOUNDER_STACK_BYTES);
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    struct founding founding = {getpid(), tap};
    pid_t founder = clone(found, stack + FOUNDER_STACK_BYTES,
                          CLONE_VM | CLONE_FILES | CLONE_NEWUSER | CLONE_NEWNET, &founding);
    int r = founder < 0 ? error_errno(err, "create the namespaces") : 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (r < 0)
        return r;

    siginfo_t info = {0};
    TEMP_FAILURE_RETRY(waitid(P_PID, (id_t)founder, &info, WSTOPPED | WEXITED | WNOWAIT | __WALL));
    errno = info.si_code == CLD_EXITED ? info.si_status : ECHILD;
    r = info.si_code == CLD_STOPPED ? adopt_namespaces(founder, err)
                                    : error_errno(err, "set up the network namespace");
    kill(founder, SIGKILL);
    TEMP_FAILURE_RETRY(waitpid(founder, NULL, __WALL));
    return r;
}

static int make_network(const struct engine *engine, struct berth *berth, struct error *err)
{
    scoped(tap_close) struct tap tap = TAP_CLOSED;
    scoped_fd int network_fd = make_namespaces(engine->makes_links ? &tap : NULL, err);
    if (network_fd < 0 || (engine->makes_links && tap_create(&tap, err) < 0))
        return error_result(err);
    berth->network_fd = take_fd(&network_fd);
    berth->link_fd = take_fd(&tap.frames_fd);
    return 0;
}

static int make_folders(const struct engine *engine, const char *name, struct error *err)
{
    static const char *const parts[] = {"", "/upper", "/work", "/work/index"};
    for (size_t i = 0; i < ARRAY_LENGTH(parts); i++) {
        scoped_free char *path = xasprintf("%s%s", name, parts[i]);
        if (mkdirat(engine->berths_fd, path, 0700) < 0)
            return error_errno(err, "create the sandbox's folder");
    }
    return quota_impose(engine, engine->berths_fd, name, err);
}

static void berth_clear(const struct engine *engine, const char *name)
{
    struct error err;
    quota_lift(engine, engine->berths_fd, name);
    if (remove_tree_at(engine->berths_fd, name, &err) < 0)
        log_error("%s", err.message);
    cgroup_remove(engine->cgroups, name);
}

static int make_berth(struct berths *berths, struct berth *ret, struct error *err)
{
    snprintf(ret->name, sizeof ret->name, "%u", berths->serial++);
    int r;
    if ((r = make_folders(berths->engine, ret->name, err)) < 0 ||
        (r = cgroup_create(berths->engine->cgroups, ret->name, err)) < 0 ||
        (r = make_network(berths->engine, ret, err)) < 0) {
        berth_clear(berths->engine, ret->name);
        return r;
    }
    return 0;
}

static void *keep_stocked(void *opaque)
{
    struct berths *berths = opaque;
    prctl(PR_SET_NAME, "berths");
    pthread_mutex_lock(&berths->lock);
    while (!berths->closing) {
        int64_t idle_at_us = berths->last_taken_us + IDLE_AFTER_US;
        if (berths->count == STOCK || berths->stuck) {
            pthread_cond_wait(&berths->changed, &berths->lock);
        } else if (monotonic_us() < idle_at_us) {
            pthread_cond_clockwait(&berths->changed, &berths->lock, CLOCK_MONOTONIC,
                                   &(struct timespec){idle_at_us / 1000000, idle_at_us % 1000000 * 1000});
        } else {
            pthread_mutex_unlock(&berths->lock);
            struct berth berth;
            bool made = make_berth(berths, &berth, &(struct error){0}) == 0;
            pthread_mutex_lock(&berths->lock);
            berths->stuck = !made;
            if (made)
                berths->stock[berths->count++] = berth;
        }
    }
    pthread_mutex_unlock(&berths->lock);
    return NULL;
}

int berths_open(struct engine *engine, struct berths **ret, struct error *err)
{
    scoped_free struct berths *berths = xcalloc(1, sizeof *berths);
    /* Nothing is made before the first sandbox. */
    *berths = (struct berths){.engine = engine,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .changed = PTHREAD_COND_INITIALIZER,
                              .stuck = true};
    if ((errno = pthread_create(&berths->stocker, NULL, keep_stocked, berths)))
        return error_errno(err, "start a thread");
    *ret = take_pointer(&berths);
    return 0;
}

void berths_close(struct berths *berths)
{
    if (!berths)
        return;
    pthread_mutex_lock(&berths->lock);
    berths->closing = true;
    pthread_cond_signal(&berths->changed);
    pthread_mutex_unlock(&berths->lock);
    pthread_join(berths->stocker, NULL);
    for (size_t i = 0; i < berths->count; i++) {
        close(berths->stock[i].network_fd);
        close_fd(&berths->stock[i].link_fd);
        berth_clear(berths->engine, berths->stock[i].name);
    }
    free(berths);
}

static bool take_from_stock(struct berths *berths, struct berth *ret)
{
    pthread_mutex_lock(&berths->lock);
    if (berths->count == STOCK || berths->stuck)
        pthread_cond_signal(&berths->changed);
    bool in_stock = berths->count > 0;
    if (in_stock)
        *ret = berths->stock[--berths->count];
    berths->last_taken_us = monotonic_us();
    berths->stuck = false;
    pthread_mutex_unlock(&berths->lock);
    return in_stock;
}

int berth_take(struct berths *berths, const char *id, struct berth *ret, struct error *err)
{
    int r = take_from_stock(berths, ret) ? 0 : make_berth(berths, ret, err);
    if (r < 0)
        return r;
    scoped_free char *folder = xasprintf("%s.%s", id, ret->name);
    if (renameat(berths->engine->berths_fd, ret->name, berths->engine->sandboxes_fd, folder) < 0) {
        r = error_errno(err, "create the sandbox's folder");
        close_fd(&ret->network_fd);
        close_fd(&ret->link_fd);
        berth_clear(berths->engine, ret->name);
    }
    return r;
}
