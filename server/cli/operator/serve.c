/* coppice serve. It stops in the reverse order of starting: clients first, so that none is using the core. */
#include "api/api.h"
#include "cli/cli.h"
#include "cli/client/display.h"
#include "cli/operator/domain.h"
#include "coppice/core.h"
#include "coppice/demo.h"
#include "coppice/engine.h"
#include "coppice/fs.h"
#include "coppice/host.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "net/net.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <sys/statvfs.h>

/* libwebsockets allocates a table as large as the limit, and some containers allow a thousand million. */
#define MAX_DESCRIPTORS (1 << 20)
#define DESCRIPTORS_AHEAD 16384

#define RESTART_SIGNAL SIGUSR2
/* Set across a restart, which keeps a port that the kernel chose. */
#define PORT_VARIABLE "COPPICE_RESTARTED_PORT"

static const int stop_signals[] = {SIGTERM, SIGINT, SIGHUP, RESTART_SIGNAL};

struct server {
    uv_loop_t loop;
    uv_signal_t signals[ARRAY_LENGTH(stop_signals)];
    struct api api;
    struct net *net;
    bool is_stopping, is_restarting;
    char port[8];         /* with its colon */
    struct error failure; /* why it stopped by itself, if it did */
};

static int raise_descriptor_limit(struct error *err)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) < 0)
        return error_errno(err, "read the descriptor limit");
    limit.rlim_cur = limit.rlim_max < MAX_DESCRIPTORS ? limit.rlim_max : MAX_DESCRIPTORS;
    if (setrlimit(RLIMIT_NOFILE, &limit) < 0)
        return error_errno(err, "raise the descriptor limit");
    /* Once there are threads, each doubling of the kernel's table stalls them all for some 10 ms. */
    scoped_fd int highest_fd =
        fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, MIN(limit.rlim_cur, DESCRIPTORS_AHEAD) - 1);
    return 0;
}

static int64_t within_limit(uint64_t size, uint64_t limit)
{
    return (int64_t)(limit && limit < size ? limit : size);
}

static void measure_machine(struct api *api, const char *data_dir)
{
    struct statvfs disk;
    const struct limits *limits = core_limits(api->core);
    api->cpu_count = within_limit(uv_available_parallelism(), (limits->millicpus + 999ULL) / 1000);
    api->memory_mib = within_limit(uv_get_total_memory(), limits->memory_bytes) / (int64_t)MIB;
    uint64_t disk_bytes = statvfs(data_dir, &disk) < 0 ? 0 : disk.f_blocks * disk.f_frsize;
    api->disk_mib = within_limit(disk_bytes, limits->disk_bytes) / (int64_t)MIB;
}

static void on_ready(void *context, const struct error *failure)
{
    struct server *server = context;
    if (!failure) {
        log_info("ready");
        return;
    }
    server->failure = *failure;
    uv_stop(&server->loop);
}

static void on_signal(uv_signal_t *handle, int number)
{
    struct server *server = handle->data;
    server->is_restarting = number == RESTART_SIGNAL && (server->is_restarting || !server->is_stopping);
    server->is_stopping = true;
    uv_stop(handle->loop);
}

static bool is_ignored(int number)
{
    struct sigaction action;
    return sigaction(number, NULL, &action) == 0 && action.sa_handler == SIG_IGN;
}

/* A closed terminal stops the server, except under nohup. */
static void watch_signals(struct server *server)
{
    for (size_t i = 0; i < ARRAY_LENGTH(stop_signals); i++) {
        uv_signal_init(&server->loop, &server->signals[i]);
        server->signals[i].data = server;
        if (stop_signals[i] != SIGHUP || !is_ignored(SIGHUP))
            uv_signal_start(&server->signals[i], on_signal, stop_signals[i]);
    }
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
}

static void on_second_signal(int number)
{
    engine_end_with_server();
    raise(number);
}

/* During a restart, signals wait for the next server. During a stop, SIGTERM or SIGINT ends all at once. */
static void unwatch_signals(struct server *server)
{
    sigset_t waiting;
    sigemptyset(&waiting);
    for (size_t i = 0; i < ARRAY_LENGTH(stop_signals); i++)
        if (server->is_restarting || (stop_signals[i] != SIGTERM && stop_signals[i] != SIGINT))
            sigaddset(&waiting, stop_signals[i]);
    pthread_sigmask(SIG_BLOCK, &waiting, NULL);
    for (size_t i = 0; i < ARRAY_LENGTH(stop_signals); i++)
        uv_close((uv_handle_t *)&server->signals[i], NULL);
    struct sigaction second = {.sa_handler = on_second_signal, .sa_flags = (int)SA_RESETHAND};
    sigaction(SIGTERM, &second, NULL);
    sigaction(SIGINT, &second, NULL);
}

/* Becomes whatever program is now where this one was, with the same PID. */
static int restart(const struct server *server, const char *program, char *const *argv, struct error *err)
{
    log_info("restarting");
    setenv(PORT_VARIABLE, server->port, true);
    engine_prepare_exec();
    execv(program, argv);
    return error_errno(err, "restart as %s; the sandboxes run on", program);
}

static int announce(const struct server *server, const struct settings *settings, struct error *err)
{
    scoped_free char *url = xasprintf("http://%s", net_authority(server->net));
    int r = data_file_write(settings->data_dir, URL_FILE, url, err);
    if (r < 0)
        return r;
    scoped_free char *dashboard = xasprintf("%s/#key=%s", url, server->api.key);
    if (settings->json) {
        scoped_json cJSON *json = cJSON_CreateObject();
        json_add_text(json, "url", url);
        json_add_text(json, "key", server->api.key);
        json_add_text(json, "dashboard", dashboard);
        print_json(json);
    } else if (log_is_json() && !isatty(STDOUT_FILENO)) {
        log_info("dashboard: %s", url);
    } else {
        /* Anything but a terminal is likely to be a log. */
        printf("dashboard: %s\n", isatty(STDOUT_FILENO) ? dashboard : url);
    }
    fflush(stdout);
    clearerr(stdout); /* nobody need be reading */
    return 0;
}

/* The caller frees it. */
static char *listen_address(const struct settings *settings)
{
    const char *colon = strrchr(settings->listen, ':'), *port = getenv(PORT_VARIABLE);
    return port && text_equal(colon, ":0")
               ? xasprintf("%.*s%s", (int)(colon - settings->listen), settings->listen, port)
               : xstrdup(settings->listen);
}

/* The core has locked the data folder, so its files are ours. */
static int serve_clients(struct server *server, const struct settings *settings, struct error *err)
{
    scoped_free char *key = NULL, *address = listen_address(settings);
    if (key_find(settings->data_dir, true, &key, err) < 0 ||
        net_open(&server->loop, address, api_handle, &server->api, &server->net, err) < 0)
        return error_result(err);
    snprintf(server->port, sizeof server->port, "%s", strrchr(net_authority(server->net), ':'));
    api_set_key(&server->api, key);
    api_load_replays(&server->api, settings->data_dir);
    measure_machine(&server->api, settings->data_dir);

    scoped_free char *domain = domain_name(settings->domain);
    server->api.domain = domain;
    scoped_free char *listen_name = domain_name(settings->listen);
    scoped_free char *hosts = xasprintf("%s,%s", listen_name, settings->hosts ? settings->hosts : "");
    server->api.hosts = hosts;
    scoped(tls_identity_free) struct tls_identity *identity = NULL;
    int r = domain_open(settings, net_authority(server->net), &identity, err);
    net_offer_tls(server->net, identity);
    api_serve_sandboxes(&server->api, server->net);
    if (r == 0)
        r = announce(server, settings, err);
    if (r == 0 && !server->is_stopping)
        uv_run(&server->loop, UV_RUN_DEFAULT);
    if (server->failure.code)
        r = error_set(err, server->failure.code, "%s", server->failure.message);

    scoped_free char *url_file = xasprintf("%s/%s", settings->data_dir, URL_FILE);
    unlink(url_file);
    api_serve_sandboxes(&server->api, NULL);
    net_close(server->net);
    api_forget_replays(&server->api);
    server->api.key = NULL;
    return r;
}

static void on_core_closed(void *context, const struct error *failure)
{
    (void)failure;
    struct server *server = context;
    server->api.core = NULL;
}

static enum network_mode network_mode(const char *setting)
{
    if (!setting)
        return NETWORK_IF_POSSIBLE;
    return text_equal(setting, "on") ? NETWORK_ON : NETWORK_OFF;
}

int cli_serve(const struct settings *settings, struct client *client, struct error *err)
{
    (void)client;
    if (text_equal(settings->log_format, "json"))
        log_use_json();
    host_claim_cgroup();
    if (engine_enter_folder(settings->data_dir, err) < 0 || raise_descriptor_limit(err) < 0 ||
        make_directories(settings->data_dir, 0700, err) < 0 ||
        make_directories(settings->cache_dir, 0700, err) < 0)
        return error_result(err);
    signal(SIGPIPE, SIG_IGN);
    scoped_free char *program = realpath("/proc/self/exe", NULL);

    struct server server = {0};
    int r = uv_loop_init(&server.loop);
    if (r < 0)
        return error_set(err, -r, "create the event loop: %s", uv_strerror(r));
    watch_signals(&server);

    struct core_config config = {
        .data_dir = settings->data_dir,
        .cache_dir = settings->cache_dir,
        .packages = settings->packages,
        .pools = settings->pools,
        .network = {network_mode(settings->egress), settings->egress_allow, settings->egress_deny},
        .limits = settings_limits(settings),
        .max_sandboxes = (size_t)settings->max_sandboxes,
        .storage_bytes = (uint64_t)settings->storage_mib * MIB,
        .reserve_mib = settings->reserve_mib,
        .on_ready = on_ready,
        .context = &server,
        .retention_days = settings->retention_days,
        .lineage_bytes = (uint64_t)settings->lineage_mib * MIB,
        .stop_seconds = text_equal(settings->on_stop, "pause") ? settings->stop_seconds : 0,
        .recovery_hours = settings->recovery_hours,
        .audit_days = settings->audit_days,
        .archive_dir = settings->archive_dir,
    };
    r = core_open(&server.loop, &config, &server.api.core, err);
    if (r == 0) {
        r = serve_clients(&server, settings, err);
        demos_stop();
        /* One that could not start leaves what it has adopted as it found it. */
        core_close(server.api.core, server.is_restarting || r < 0, on_core_closed, &server);
    }

    unwatch_signals(&server);
    while (server.api.core)
        uv_run(&server.loop, UV_RUN_ONCE);
    if (server.net)
        net_free(server.net);
    uv_run(&server.loop, UV_RUN_DEFAULT);
    uv_loop_close(&server.loop);
    return r == 0 && server.is_restarting
               ? restart(&server, program ? program : "/proc/self/exe", settings->argv, err)
               : r;
}
