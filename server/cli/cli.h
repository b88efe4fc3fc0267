/* The command line. main.c has the table of subcommands, and settings.c that of their flags. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/limits.h"
#include "coppice/pairs.h"

#include <stdbool.h>
#include <stdint.h>

/* The failures that have an exit status of their own. */
#define ERROR_USAGE EBADRQC
#define ERROR_UNREACHABLE ECONNREFUSED
#define ERROR_KEY_REFUSED EKEYREJECTED
#define ERROR_NOT_FOUND ENXIO

/* Each comes from a flag, else from its COPPICE_ variable, else from its default. Folders are absolute. Text
 * that has no default may be NULL. */
struct settings {
    char **argv; /* all of the command line */
    char *listen;
    char *engine;
    char *firecracker, *accelerator;
    char *data_dir;
    char *cache_dir;
    char *pools;
    char *packages;
    int64_t retention_days, lineage_mib;
    char *on_stop;
    int64_t stop_seconds, recovery_hours;
    int64_t audit_days;
    char *log_format;
    int64_t memory_mib, cpus, processes, max_sandboxes;
    int64_t disk_mib, storage_mib, reserve_mib;
    char *archive_dir;
    char *egress, *egress_allow, *egress_deny;
    char *nesting;
    char *url;
    char *domain, *hosts;
    char *tls_cert, *tls_key; /* both or neither */
    bool tls;

    char *cwd;
    char *user;
    char *dockerfile, *target, *start_command, *ready_command;
    bool no_cache, without_image, audit;
    struct pairs env, build_args;
    struct pairs metadata;
    int64_t count;
    int64_t timeout_secs;
    int64_t step_ms; /* -1 if it was not given, as for the two above */
    bool wants_help, json, forwards_stdin, keep, follow, files_only, subtree, snapshots, live, patch;

    char **operands; /* the strings are borrowed */
    size_t operand_count;
};

enum subcommand_kind {
    SUBCOMMAND_LOCAL,
    SUBCOMMAND_CLIENT, /* talks to a server, so it also takes --url and --data */
    SUBCOMMAND_RUNNER, /* a client whose second operand starts a command, and whose status is that command's
                        */
};

struct client;

/* Returns an exit status, or a failure. `client` is NULL for a local subcommand. */
typedef int subcommand_handler(const struct settings *settings, struct client *client, struct error *err);

struct subcommand {
    const char *name;
    subcommand_handler *run;
    enum subcommand_kind kind;
    const char *operands; /* as the help shows them */
    size_t min_operands, max_operands;
    const char *flags; /* their names, separated by spaces */
    const char *summary;
    const char *example;
};

/* Reads a subcommand's arguments; argv[0] is its name. The caller frees a zeroed *settings whatever the
 * outcome. */
int settings_read(struct settings *settings, const struct subcommand *subcommand, int argc, char **argv,
                  struct error *err);
struct limits settings_limits(const struct settings *settings);
void settings_free(struct settings *settings);
void settings_describe(const struct subcommand *subcommand, struct buffer *out);

/* Both drop what an editor leaves around a value: a byte-order mark, spaces and line ends. The caller frees
 * the result. An empty variable counts as unset, which is NULL. */
char *value_trimmed(const char *text);
char *variable_trimmed(const char *name);

/* The API key and the address, which a server leaves in its data folder for clients. The caller frees *ret.
 */
#define KEY_FILE "api-key"
#define URL_FILE "url"
/* COPPICE_API_KEY, else the one in the data folder, else a new one if `create` is set. */
int key_find(const char *data_dir, bool create, char **ret, struct error *err);
int url_find(const char *data_dir, char **ret, struct error *err);
int data_file_read(const char *data_dir, const char *name, char **ret, struct error *err);
int data_file_write(const char *data_dir, const char *name, const char *line, struct error *err);

subcommand_handler cli_serve, cli_env, cli_doctor, cli_prefetch, cli_demo, cli_ls, cli_tree, cli_run,
    cli_exec, cli_shell;
subcommand_handler cli_fork, cli_branch, cli_kill, cli_logs, cli_diff, cli_sql, cli_template;
subcommand_handler cli_snapshot, cli_backup, cli_df, cli_prune;
