/* Flags and their variables. A new one is a field of struct settings, a row here, and its name in the rows of
 * main.c that take it. */
#include "api/common/callers.h"
#include "cli/cli.h"
#include "cli/manual.h"
#include "cli/operator/domain.h"
#include "coppice/demo.h"
#include "coppice/engine.h"
#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/sandbox.h"
#include "coppice/text.h"

#include <getopt.h>
#include <inttypes.h>
#include <pwd.h>
#include <stdio.h>
#include <string.h>

#define DEFAULT_ENGINE "process"
#define MAX_RETENTION_DAYS 36500
#define MAX_STOP_SECONDS 86400
#define MAX_RECOVERY_HOURS 87600
#define NOT_GIVEN (-1)
#define MIN_VM_MIB 128
#define FIRST_LONG_FLAG 256 /* above getopt's letters */
#define OPERAND 1           /* what getopt returns for one */

enum flag_kind {
    FLAG_SWITCH,
    FLAG_TEXT,
    FLAG_NUMBER,
    FLAG_PAIR, /* may be repeated */
};

#define FIELD(name) .offset = offsetof(struct settings, name)

static const struct flag {
    const char *name;
    const char *value_name;
    const char *help;
    enum flag_kind kind;
    char letter;
    size_t offset;
    const char *variable, *fallback;
    int64_t min, max; /* for a number */
} flags[] = {
    {"count", "N", "How many children; default 1", FLAG_NUMBER, 'n', FIELD(count), .min = 1,
     .max = SANDBOX_MAX_BATCH},
    {"stdin", NULL, "Send stdin to the command", FLAG_SWITCH, 'i', FIELD(forwards_stdin)},
    {"keep", NULL, "Leave the sandbox running, and print its ID on stderr", FLAG_SWITCH, FIELD(keep)},
    {"env", "NAME=VALUE", "Set a variable; may be repeated", FLAG_PAIR, 'e', FIELD(env)},
    {"metadata", "KEY=VALUE", "Label the new sandboxes; may be repeated", FLAG_PAIR, 'm', FIELD(metadata)},
    {"cwd", "DIR", "Where the command starts; default the user's home", FLAG_TEXT, FIELD(cwd)},
    {"user", "NAME", "Who runs the command; default user", FLAG_TEXT, 'u', FIELD(user)},
    {"timeout", "SECONDS", "Kill it after this long; default never", FLAG_NUMBER, FIELD(timeout_secs),
     .min = 1, .max = SANDBOX_MAX_TIMEOUT_MS / 1000},
    {"follow", NULL, "Keep printing until the sandbox ends", FLAG_SWITCH, 'f', FIELD(follow)},
    {"files-only", NULL, "Leave out memory and processes", FLAG_SWITCH, FIELD(files_only)},
    {"subtree", NULL, "Also end every descendant; any node will do", FLAG_SWITCH, 'r', FIELD(subtree)},
    {"snapshots", NULL, "List templates and snapshots instead", FLAG_SWITCH, 's', FIELD(snapshots)},
    {"live", NULL, "Leave out the branches in which everything has ended", FLAG_SWITCH, FIELD(live)},
    {"patch", NULL, "Show how every file changed", FLAG_SWITCH, 'p', FIELD(patch)},
    {"file", "PATH", "The Dockerfile; default the one in FOLDER", FLAG_TEXT, FIELD(dockerfile)},
    {"target", "STAGE", "The stage to build; default the last", FLAG_TEXT, FIELD(target)},
    {"build-arg", "NAME=VALUE", "Give an ARG a value; may be repeated", FLAG_PAIR, FIELD(build_args)},
    {"start", "COMMAND", "What runs in every sandbox; default CMD", FLAG_TEXT, FIELD(start_command)},
    {"ready", "COMMAND", "Succeeds once that is ready; default HEALTHCHECK", FLAG_TEXT, FIELD(ready_command)},
    {"no-cache", NULL, "Run every step again", FLAG_SWITCH, FIELD(no_cache)},
    {"without-image", NULL, "Leave out the root image, which the other server has", FLAG_SWITCH,
     FIELD(without_image)},
    {"audit", NULL, "Query the audit trail instead", FLAG_SWITCH, FIELD(audit)},
    {"step-ms", "MS", "How long to rest before each fork; default 700", FLAG_NUMBER, FIELD(step_ms),
     .max = DEMO_MAX_STEP_MS},
    {"listen", "HOST:PORT", "Default 127.0.0.1:7862; port 0 picks a free one", FLAG_TEXT, FIELD(listen),
     "COPPICE_LISTEN", "127.0.0.1:7862"},
    {"url", "URL", "The server; default the one on the data folder", FLAG_TEXT, FIELD(url), "COPPICE_URL"},
    {"data", "DIR", "Snapshots, lineage and key; default ~/.local/share/coppice", FLAG_TEXT, FIELD(data_dir),
     "COPPICE_DATA"},
    {"cache", "DIR", "Root images; default ~/.cache/coppice", FLAG_TEXT, FIELD(cache_dir), "COPPICE_CACHE"},
    {"packages", "A,B", "Debian packages to add to the image", FLAG_TEXT, FIELD(packages),
     "COPPICE_PACKAGES"},
    {"retention-days", "N", "Prune the history of nodes that ended this long ago; default never", FLAG_NUMBER,
     FIELD(retention_days), "COPPICE_RETENTION_DAYS", "0", .max = MAX_RETENTION_DAYS},
    {"lineage-mib", "N",
     "Beyond this size, drop the oldest output of ended sandboxes; default 4096, 0 for none", FLAG_NUMBER,
     FIELD(lineage_mib), "COPPICE_LINEAGE_MIB", "4096", .max = INT32_MAX},
    {"on-stop", "pause|end", "What a stop does to running sandboxes; default pause", FLAG_TEXT,
     FIELD(on_stop), "COPPICE_ON_STOP", "pause"},
    {"stop-seconds", "N", "How long those pauses may take in all; default 60", FLAG_NUMBER,
     FIELD(stop_seconds), "COPPICE_STOP_SECONDS", "60", .min = 1, .max = MAX_STOP_SECONDS},
    {"recovery-hours", "N", "Keep the files of sandboxes that a crash has ended; default 72", FLAG_NUMBER,
     FIELD(recovery_hours), "COPPICE_RECOVERY_HOURS", "72", .max = MAX_RECOVERY_HOURS},
    {"audit-days", "N", "Keep the audit trail for this long; default 90, 0 to record nothing", FLAG_NUMBER,
     FIELD(audit_days), "COPPICE_AUDIT_DAYS", "90", .max = MAX_RETENTION_DAYS},
    {"log-format", "text|json", "Lines on stderr; default text", FLAG_TEXT, FIELD(log_format),
     "COPPICE_LOG_FORMAT", "text"},
    {"memory-mib", "N", "Memory of each sandbox; default 4096, 0 for no limit", FLAG_NUMBER,
     FIELD(memory_mib), "COPPICE_MEMORY_MIB", "4096", .max = LIMIT_MAX_MEMORY_MIB},
    {"cpus", "N", "Processors' time for each sandbox; default 2, 0 for no limit", FLAG_NUMBER, FIELD(cpus),
     "COPPICE_CPUS", "2", .max = LIMIT_MAX_CPUS},
    {"processes", "N", "Processes and threads in each sandbox; default 2048, 0 for no limit", FLAG_NUMBER,
     FIELD(processes), "COPPICE_PROCESSES", "2048", .max = LIMIT_MAX_PROCESSES},
    {"disk-mib", "N", "Files that each sandbox may add or change; default 16384, 0 for no limit", FLAG_NUMBER,
     FIELD(disk_mib), "COPPICE_DISK_MIB", "16384", .max = LIMIT_MAX_DISK_MIB},
    {"storage-mib", "N", "Disk for all snapshots; default 0, for no limit", FLAG_NUMBER, FIELD(storage_mib),
     "COPPICE_STORAGE_MIB", "0", .max = LIMIT_MAX_DISK_MIB},
    {"reserve-mib", "N", "Free space kept for the database; default 1024, or 5% of a small disk", FLAG_NUMBER,
     FIELD(reserve_mib), "COPPICE_RESERVE_MIB", .max = LIMIT_MAX_DISK_MIB},
    {"max-sandboxes", "N", "How many may run at once; default 4000", FLAG_NUMBER, FIELD(max_sandboxes),
     "COPPICE_MAX_SANDBOXES", "4000", .min = 1, .max = SANDBOX_MAX_LIVE},
    {"pool", "TEMPLATE=N,...", "Keep N children of a template ready; default none", FLAG_TEXT, FIELD(pools),
     "COPPICE_POOL"},
    {"archives", "DIR", "Image archives that builds may start from; default none", FLAG_TEXT,
     FIELD(archive_dir), "COPPICE_ARCHIVES"},
    {"engine", "process|microvm",
     "What runs sandboxes; or both, with a comma and the default first; default " DEFAULT_ENGINE, FLAG_TEXT,
     FIELD(engine), "COPPICE_ENGINE", DEFAULT_ENGINE},
    {"firecracker", "FILE", "The monitor for microvm; default the one on PATH, else QEMU", FLAG_TEXT,
     FIELD(firecracker), "COPPICE_FIRECRACKER"},
    {"accel", "kvm|tcg", "Emulation (tcg) is slow and no boundary; default kvm", FLAG_TEXT,
     FIELD(accelerator), "COPPICE_ACCEL"},
    {"domain", "NAME[:PORT]", "Sandboxes are PORT-ID.NAME; default " DEFAULT_DOMAIN, FLAG_TEXT, FIELD(domain),
     "COPPICE_DOMAIN", DEFAULT_DOMAIN},
    {"hosts", "A,*.B", "Names to answer to, beside addresses, localhost and the domain", FLAG_TEXT,
     FIELD(hosts), "COPPICE_HOSTS"},
    {"tls-cert", "FILE", "Certificates for *.NAME; default from a local authority", FLAG_TEXT,
     FIELD(tls_cert), "COPPICE_TLS_CERT"},
    {"tls-key", "FILE", "Their key", FLAG_TEXT, FIELD(tls_key), "COPPICE_TLS_KEY"},
    {"tls", NULL, "Use wildcard names and TLS, and trust the server", FLAG_SWITCH, FIELD(tls)},
    {"egress", "on|off", "The sandboxes' outbound network; default on, if the host allows", FLAG_TEXT,
     FIELD(egress), "COPPICE_EGRESS"},
    {"nesting", "on|off", "Namespaces, seccomp and Landlock inside sandboxes; default on", FLAG_TEXT,
     FIELD(nesting), "COPPICE_NESTING"},
    {"egress-allow", "A,B", "Private ranges that sandboxes may reach", FLAG_TEXT, FIELD(egress_allow),
     "COPPICE_EGRESS_ALLOW"},
    {"egress-deny", "A,B", "Ranges that no sandbox may reach", FLAG_TEXT, FIELD(egress_deny),
     "COPPICE_EGRESS_DENY"},
    {"json", NULL, "Print JSON", FLAG_SWITCH, FIELD(json)},
    {"help", NULL, "Print this", FLAG_SWITCH, 'h', FIELD(wants_help)},
};

static bool takes(const struct subcommand *subcommand, const char *name)
{
    scoped_free char *word = xasprintf(" %s ", name);
    scoped_free char *words = xasprintf(" %s json help %s", subcommand->flags,
                                        subcommand->kind == SUBCOMMAND_LOCAL ? "" : "url data ");
    return strstr(words, word) != NULL;
}

static void *field_of(struct settings *settings, const struct flag *flag)
{
    return (char *)settings + flag->offset;
}

static void set(char **setting, const char *value)
{
    free(*setting);
    *setting = xstrdup(value);
}

static int store(struct settings *settings, const struct flag *flag, const char *value, struct error *err)
{
    void *field = field_of(settings, flag);
    if (flag->kind == FLAG_SWITCH) {
        *(bool *)field = true;
        return 0;
    }
    if (!*value)
        return error_set(err, EINVAL, "--%s needs a value", flag->name);
    if (flag->kind == FLAG_TEXT)
        set(field, value);
    if (flag->kind == FLAG_NUMBER && !parse_integer(value, flag->min, flag->max, field))
        return error_set(err, EINVAL,
                         "--%s must be a whole number from %" PRId64 " to %" PRId64 ", not \"%s\"",
                         flag->name, flag->min, flag->max, value);
    if (flag->kind == FLAG_PAIR) {
        scoped_free char *key = xstrndup(value, strcspn(value, "="));
        if (!*key || !value[strlen(key)])
            return error_set(err, EINVAL, "--%s must be %s, not \"%s\"", flag->name, flag->value_name, value);
        pairs_set(field, key, value + strlen(key) + 1);
    }
    return 0;
}

static const struct flag *flag_for(int code)
{
    for (size_t i = 0; i < ARRAY_LENGTH(flags); i++)
        if (code == FIRST_LONG_FLAG + (int)i || code == flags[i].letter)
            return &flags[i];
    return NULL;
}

static int read_arguments(struct settings *settings, const struct subcommand *subcommand, int argc,
                          char **argv, struct error *err)
{
    struct option options[ARRAY_LENGTH(flags) + 1] = {0};
    scoped_buffer struct buffer letters = {0};
    buffer_append_text(&letters, "-:");
    for (size_t i = 0; i < ARRAY_LENGTH(flags); i++) {
        bool has_value = flags[i].kind != FLAG_SWITCH;
        options[i] = (struct option){flags[i].name, has_value, NULL, FIRST_LONG_FLAG + (int)i};
        if (flags[i].letter)
            buffer_printf(&letters, "%c%s", flags[i].letter, has_value ? ":" : "");
    }

    settings->operands = xcalloc((size_t)argc, sizeof *settings->operands);
    optind = 0;
    for (int code, at = 1; (code = getopt_long(argc, argv, letters.data, options, NULL)) != -1; at = optind) {
        const struct flag *flag = flag_for(code);
        if (code == OPERAND) {
            settings->operands[settings->operand_count++] = optarg;
            if (subcommand->kind == SUBCOMMAND_RUNNER && settings->operand_count == 2)
                break; /* the rest is the command's */
        } else if (!flag) {
            return error_set(err, EINVAL, code == ':' ? "%s needs a value" : "unknown option \"%s\"",
                             argv[at]);
        } else if (!takes(subcommand, flag->name)) {
            return error_set(err, EINVAL, "%s does not take --%s", subcommand->name, flag->name);
        } else if (store(settings, flag, optarg, err) < 0) {
            return error_result(err);
        }
    }
    while (optind < argc)
        settings->operands[settings->operand_count++] = argv[optind++];
    return 0;
}

static int check_operands(const struct settings *settings, const struct subcommand *subcommand,
                          struct error *err)
{
    if (settings->operand_count > subcommand->max_operands)
        return error_set(err, EINVAL, "unexpected argument \"%s\"",
                         settings->operands[subcommand->max_operands]);
    if (settings->operand_count < subcommand->min_operands)
        return error_set(err, EINVAL, "%s needs %s", subcommand->name, subcommand->operands);
    return 0;
}

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static int fall_back(struct settings *settings, const struct subcommand *subcommand, struct error *err)
{
    /* --data names a server too, and a flag wins. */
    bool keeps_url = settings->data_dir != NULL;
    for (const struct flag *flag = flags; flag < flags + ARRAY_LENGTH(flags); flag++) {
        scoped_free char *given = flag->variable ? variable_trimmed(flag->variable) : NULL;
        const char *value = given ? given : flag->fallback;
        void *field = field_of(settings, flag);
        bool is_wanted = flag->kind == FLAG_NUMBER
                             ? *(int64_t *)field == NOT_GIVEN && takes(subcommand, flag->name)
                             : value && !*(char **)field && !(keeps_url && field == &settings->url);
        if (value && is_wanted && store(settings, flag, value, err) < 0)
            return error_result(err);
    }
    return 0;
}

static int make_absolute(char **folder, struct error *err)
{
    if (!*folder || **folder == '/')
        return 0;
    scoped_free char *current = getcwd(NULL, 0);
    if (!current)
        return error_errno(err, "find the current folder");
    scoped_free char *absolute = xasprintf("%s/%s", current, *folder);
    set(folder, absolute);
    return 0;
}

static int resolve_folder(char **folder, const char *xdg_name, const char *under_home, struct error *err)
{
    const char *xdg = variable(xdg_name, NULL);
    if (!*folder && xdg)
        *folder = xasprintf("%s/coppice", xdg);
    if (!*folder) {
        const struct passwd *user = getpwuid(getuid());
        const char *home = variable("HOME", user ? user->pw_dir : NULL);
        if (!home)
            return error_set(err, ENOENT, "there is no home folder: set HOME or %s", xdg_name);
        *folder = xasprintf("%s/%s/coppice", home, under_home);
    }
    return make_absolute(folder, err);
}

static int check_switch(const char *flag, const char *value, struct error *err)
{
    if (value && !text_equal(value, "on") && !text_equal(value, "off"))
        return error_set(err, EINVAL, "%s must be on or off, not \"%s\"", flag, value);
    return 0;
}

static int choose_engine(struct settings *settings, struct error *err)
{
    const char *accelerator = settings->accelerator;
    if (accelerator && !text_equal(accelerator, "kvm") && !text_equal(accelerator, "tcg"))
        return error_set(err, EINVAL, "--accel must be kvm or tcg, not \"%s\"", accelerator);
    if (make_absolute(&settings->firecracker, err) < 0 ||
        check_switch("--nesting", settings->nesting, err) < 0)
        return error_result(err);
    struct engine_options options = {.forbids_nesting = text_equal(settings->nesting, "off"),
                                     .cache_dir = settings->cache_dir,
                                     .firecracker = settings->firecracker,
                                     .accelerator = accelerator};
    if (engine_choose(settings->engine, &options, err) < 0)
        return error_result(err);
    if (engine_is_offered(ENGINE_MICROVM) && settings->memory_mib < MIN_VM_MIB)
        return error_set(err, EINVAL, "--memory-mib is a microvm's RAM, and must be at least %d", MIN_VM_MIB);
    return 0;
}

static int check_egress(const struct settings *settings, struct error *err)
{
    if (check_switch("--egress", settings->egress, err) < 0 ||
        egress_check_list(settings->egress_allow, false, "--egress-allow", err) < 0)
        return error_result(err);
    return egress_check_list(settings->egress_deny, false, "--egress-deny", err);
}

int settings_read(struct settings *settings, const struct subcommand *subcommand, int argc, char **argv,
                  struct error *err)
{
    for (const struct flag *flag = flags; flag < flags + ARRAY_LENGTH(flags); flag++)
        if (flag->kind == FLAG_NUMBER)
            *(int64_t *)field_of(settings, flag) = NOT_GIVEN;
    if (read_arguments(settings, subcommand, argc, argv, err) < 0)
        return error_result(err);
    if (settings->wants_help)
        return 0;
    if (check_operands(settings, subcommand, err) < 0)
        return error_result(err);
    if (fall_back(settings, subcommand, err) < 0)
        return error_result(err);
    if (takes(subcommand, "packages") && image_check_packages(settings->packages, err) < 0)
        return error_result(err);
    if (takes(subcommand, "pool") && core_check_pools(settings->pools, err) < 0)
        return error_result(err);
    if (takes(subcommand, "domain") && domain_check_settings(settings, err) < 0)
        return error_result(err);
    if (takes(subcommand, "hosts") && callers_check_host_list(settings->hosts, err) < 0)
        return error_result(err);
    if (takes(subcommand, "on-stop") && !text_equal(settings->on_stop, "pause") &&
        !text_equal(settings->on_stop, "end"))
        return error_set(err, EINVAL, "--on-stop must be pause or end, not \"%s\"", settings->on_stop);
    if (takes(subcommand, "log-format") && !text_equal(settings->log_format, "text") &&
        !text_equal(settings->log_format, "json"))
        return error_set(err, EINVAL, "--log-format must be text or json, not \"%s\"", settings->log_format);
    if (takes(subcommand, "egress") && check_egress(settings, err) < 0)
        return error_result(err);
    if (resolve_folder(&settings->data_dir, "XDG_DATA_HOME", ".local/share", err) < 0)
        return error_result(err);
    if (make_absolute(&settings->archive_dir, err) < 0)
        return error_result(err);
    if (resolve_folder(&settings->cache_dir, "XDG_CACHE_HOME", ".cache", err) < 0)
        return error_result(err);
    return takes(subcommand, "engine") ? choose_engine(settings, err) : 0;
}

struct limits settings_limits(const struct settings *settings)
{
    return (struct limits){.memory_bytes = (uint64_t)settings->memory_mib * MIB,
                           .disk_bytes = (uint64_t)settings->disk_mib * MIB,
                           .millicpus = (uint32_t)settings->cpus * 1000,
                           .processes = (uint32_t)settings->processes};
}

void settings_free(struct settings *settings)
{
    for (const struct flag *flag = flags; flag < flags + ARRAY_LENGTH(flags); flag++) {
        if (flag->kind == FLAG_TEXT)
            free_pointer(field_of(settings, flag));
        if (flag->kind == FLAG_PAIR)
            pairs_free(field_of(settings, flag));
    }
    free(settings->operands);
}

bool settings_next_flag(const struct subcommand *subcommand, size_t *position, struct flag_help *ret)
{
    while (*position < ARRAY_LENGTH(flags) && !takes(subcommand, flags[*position].name))
        ++*position;
    if (*position == ARRAY_LENGTH(flags))
        return false;
    const struct flag *flag = &flags[(*position)++];
    *ret = (struct flag_help){flag->name, flag->help, flag->value_name, flag->variable, flag->letter};
    return true;
}

void settings_describe(const struct subcommand *subcommand, struct buffer *out)
{
    for (const struct flag *flag = flags; flag < flags + ARRAY_LENGTH(flags); flag++) {
        if (!takes(subcommand, flag->name))
            continue;
        scoped_free char *form = xasprintf("--%s %s", flag->name, flag->value_name ? flag->value_name : "");
        char letter[] = {'-', flag->letter, ',', '\0'};
        buffer_printf(out, "  %3s %-24s %s", flag->letter ? letter : "", form, flag->help);
        if (flag->variable)
            buffer_printf(out, " [%s]", flag->variable);
        buffer_append_text(out, "\n");
    }
    if (takes(subcommand, "data"))
        buffer_append_text(out, "\nThe key is COPPICE_API_KEY, or else the one in the data folder.\n");
}
