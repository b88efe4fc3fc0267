/* coppice doctor. To add a check, add a row to the table. Its failure reads "what is missing; its remedy".
 * Each runs in a process of its own, so it may enter namespaces, and need not clean up. */
#include "cli/cli.h"
#include "cli/client/display.h"
#include "cli/operator/domain.h"
#include "coppice/egress.h"
#include "coppice/embed.h"
#include "coppice/engine.h"
#include "coppice/fs.h"
#include "coppice/host.h"
#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/net.h"

#include <fcntl.h>
#include <libgen.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <sys/wait.h>

#define WANTED_DESCRIPTORS 8192 /* 1,000 sandboxes and their clients */
#define WANTED_FREE_MIB 2048

enum verdict {
    VERDICT_OK,
    VERDICT_SKIPPED,
    VERDICT_WARNING,
    VERDICT_FAILED,
};

static const char *const verdict_names[] = {"ok", "skipped", "warning", "failed"};

struct finding {
    enum verdict verdict;
    struct error problem;
};

/* The folder, or else the one above it in which it would be made. The caller frees it. */
static char *nearest_existing(const char *dir)
{
    char *path = xstrdup(dir);
    while (access(path, F_OK) < 0 && strcmp(path, "/") != 0) {
        scoped_free char *longer = path;
        path = xstrdup(dirname(longer));
    }
    return path;
}

static int check_writable(const char *dir, const char *flag, struct error *err)
{
    scoped_free char *nearest = nearest_existing(dir);
    scoped_free char *inside = xasprintf("%s/.", nearest);
    if (access(inside, W_OK | X_OK) < 0)
        return error_set(err, errno, "cannot write in %s (%m); change its owner, or choose another %s",
                         nearest, flag);
    return 0;
}

static int check_data_folder(const struct settings *settings, struct error *err)
{
    scoped_free char *nearest = nearest_existing(settings->data_dir);
    int r = check_writable(settings->data_dir, "--data", err);
    return r < 0 ? r : host_check_file_system(nearest, err);
}

static int check_cache_folder(const struct settings *settings, struct error *err)
{
    return check_writable(settings->cache_dir, "--cache", err);
}

static int check_image(const struct settings *settings, struct error *err)
{
    return image_check_available(&(struct stock_image){settings->cache_dir, settings->packages, LAYER_NONE},
                                 err);
}

static int check_space(const struct settings *settings, struct error *err)
{
    const char *folders[] = {settings->data_dir, settings->cache_dir};
    for (size_t i = 0; i < ARRAY_LENGTH(folders); i++) {
        scoped_free char *nearest = nearest_existing(folders[i]);
        struct statvfs disk;
        if (statvfs(nearest, &disk) == 0 && disk.f_bavail * disk.f_frsize < WANTED_FREE_MIB * MIB)
            return error_set(err, ENOSPC, "%s has %lu MiB free; make room for at least %d MiB", nearest,
                             disk.f_bavail * disk.f_frsize / MIB, WANTED_FREE_MIB);
    }
    return 0;
}

static int check_descriptors(struct error *err)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0 || limit.rlim_max >= WANTED_DESCRIPTORS)
        return 0;
    return error_set(
        err, EMFILE,
        "a hard limit of %lu descriptors is too low for 1,000 sandboxes; raise it to %d or more, in "
        "/etc/security/limits.conf or with systemd's LimitNOFILE",
        limit.rlim_max, WANTED_DESCRIPTORS);
}

static int check_memory_programs(struct error *err)
{
    return program_open("doctor", "", 0, err) < 0 ? error_result(err) : 0;
}

static int check_egress(const struct settings *settings, struct error *err)
{
    return text_equal(settings->egress, "off") ? 0 : egress_check_host(err);
}

static int check_limits(const struct settings *settings, struct error *err)
{
    struct limits limits = settings_limits(settings);
    host_claim_cgroup();
    return host_check_limits(&limits, err);
}

static int check_key(const struct settings *settings, struct error *err)
{
    scoped_free char *key = NULL;
    int r = key_find(settings->data_dir, false, &key, err);
    if (r == 0 || r == -ENOENT || r == -ENOTDIR)
        return 0;
    struct error cause = *err;
    return error_set(err, cause.code, "%s; correct it, or remove it to have a key generated", cause.message);
}

static int try_to_listen(const char *address, struct error *err)
{
    struct net *net;
    return net_open(uv_default_loop(), address, NULL, NULL, &net, err);
}

static int check_event_library(struct error *err)
{
    if (try_to_listen("127.0.0.1:0", err) != -ENOTSUP)
        return 0;
    return error_set(err, ENOTSUP, "libwebsockets cannot use libuv; install libwebsockets-evlib-uv");
}

static int check_address(const struct settings *settings, struct error *err)
{
    struct error cause;
    int r = try_to_listen(settings->listen, &cause);
    scoped_free char *url = NULL;
    bool is_ours = r == -EADDRINUSE && url_find(settings->data_dir, &url, err) == 0 && strchr(url, ':') &&
                   strcmp(strrchr(url, ':'), strrchr(settings->listen, ':')) == 0;
    if (r == 0 || r == -ENOTSUP || is_ours)
        return 0;
    return error_set(err, cause.code, "%s; choose another --listen%s", cause.message,
                     r == -EADDRINUSE ? ", or stop what is using it" : "");
}

static const struct check {
    const char *name;
    int (*of_host)(struct error *err); /* one of these two */
    int (*of_settings)(const struct settings *settings, struct error *err);
    bool follows_engine_enter;
    bool only_warns;
    const char *engine; /* the one that needs it; NULL for all */
} checks[] = {
    {"kernel", .of_host = host_check_kernel},
    {"capture", .of_host = host_check_capture, .engine = "process"},
    {"seccomp", .of_host = host_check_seccomp},
    {"memory-programs", .of_host = check_memory_programs},
    {"subordinate-ids", .of_host = host_check_id_ranges},
    {"uidmap", .of_host = host_check_id_mappers},
    {"apparmor", .of_host = host_check_apparmor},
    {"privilege", .of_host = engine_enter},
    {"namespaces", .of_host = host_check_namespaces, .follows_engine_enter = true},
    {"fuse", .of_host = host_check_fuse, .follows_engine_enter = true, .engine = "process"},
    {"monitor", .of_host = host_check_monitor, .follows_engine_enter = true, .engine = "microvm"},
    {"data-folder", .of_settings = check_data_folder},
    {"cache-folder", .of_settings = check_cache_folder},
    {"image", .of_settings = check_image},
    {"egress", .of_settings = check_egress, .only_warns = true},
    {"limits", .of_settings = check_limits, .only_warns = true},
    {"key", .of_settings = check_key},
    {"libwebsockets", .of_host = check_event_library},
    {"address", .of_settings = check_address},
    {"certificate", .of_settings = domain_check_certificate},
    {"names", .of_settings = domain_check_resolution, .only_warns = true},
    {"disk-space", .of_settings = check_space, .only_warns = true},
    {"descriptors", .of_host = check_descriptors, .only_warns = true},
};

static struct finding judge(const struct check *check, const struct settings *settings)
{
    struct finding finding = {VERDICT_OK};
    struct error *err = &finding.problem;
    if (check->follows_engine_enter && engine_enter(err) < 0) {
        finding.verdict = VERDICT_SKIPPED;
        error_describe(err, EPERM, "it cannot be tried until \"privilege\" passes");
        return finding;
    }
    int r = check->of_host ? check->of_host(err) : check->of_settings(settings, err);
    bool says_more = check->of_host == host_check_monitor;
    if (r < 0)
        finding.verdict = check->only_warns ? VERDICT_WARNING : VERDICT_FAILED;
    else if (!says_more)
        *err = (struct error){0};
    else if (r > 0)
        finding.verdict = VERDICT_WARNING;
    return finding;
}

static int judge_apart(const struct check *check, const struct settings *settings, struct finding *ret,
                       struct error *err)
{
    /* This one asks whether the process is alone in its cgroup. */
    if (check->of_settings == check_limits) {
        *ret = judge(check, settings);
        return 0;
    }
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0)
        return error_errno(err, "create a pipe");
    scoped_fd int read_fd = ends[0], write_fd = ends[1];
    pid_t pid = fork();
    if (pid < 0)
        return error_errno(err, "start a process for the check \"%s\"", check->name);
    if (pid == 0) {
        struct finding finding = judge(check, settings);
        _exit(write_all(write_fd, &finding, sizeof finding) < 0);
    }
    close_fd(&write_fd);
    if (read(read_fd, ret, sizeof *ret) != sizeof *ret) {
        ret->verdict = VERDICT_FAILED;
        error_describe(&ret->problem, EIO,
                       "the check was killed; see whether a seccomp filter confines this process");
    }
    waitpid(pid, NULL, 0);
    return 0;
}

static void print_finding(const char *name, enum verdict verdict, const char *problem, const char *remedy)
{
    scoped_free char *line =
        xasprintf("%-8s %s%s%s", verdict_names[verdict], name, *problem ? ": " : "", problem);
    scoped_free char *advice = remedy ? xasprintf("%-8s remedy: %s", "", remedy) : NULL;
    print_visible(line);
    if (advice)
        print_visible(advice);
}

int cli_doctor(const struct settings *settings, struct client *client, struct error *err)
{
    (void)client;
    scoped_json cJSON *json = cJSON_CreateObject();
    cJSON *list = cJSON_AddArrayToObject(json, "checks");
    int failures = 0;
    for (const struct check *check = checks; check < checks + ARRAY_LENGTH(checks); check++) {
        if (check->engine && !engine_is_offered(engine_named(check->engine)))
            continue;
        struct finding finding = {0};
        if (judge_apart(check, settings, &finding, err) < 0)
            return error_result(err);
        failures += finding.verdict == VERDICT_FAILED;
        char *problem = finding.problem.message, *remedy = strstr(problem, "; ");
        if (remedy) {
            *remedy = '\0';
            remedy += 2;
        }
        if (!settings->json)
            print_finding(check->name, finding.verdict, problem, remedy);
        cJSON *item = cJSON_CreateObject();
        json_add_text(item, "name", check->name);
        json_add_text(item, "status", verdict_names[finding.verdict]);
        json_add_text(item, "problem", *problem ? problem : NULL);
        json_add_text(item, "remedy", remedy);
        cJSON_AddItemToArray(list, item);
    }
    cJSON_AddBoolToObject(json, "ok", !failures);
    if (settings->json)
        print_json(json);
    else
        puts(failures ? "\nThe server cannot start until the failures are put right."
                      : "\nThis host can serve.");
    return failures ? EXIT_FAILURE : EXIT_SUCCESS;
}
