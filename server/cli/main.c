#include "cli/cli.h"
#include "cli/client/client.h"
#include "cli/client/display.h"
#include "cli/manual.h"
#include "coppice/egress.h"
#include "coppice/engine.h"
#include "coppice/text.h"
#include "coppice/version.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>

#define EXIT_USAGE 2
#define EXIT_UNREACHABLE 3
#define EXIT_KEY_REFUSED 4
#define EXIT_NOT_FOUND 5
#define EXIT_NOT_RUN 125

#define ANY SIZE_MAX
#define SERVER_FLAGS \
    "listen data cache packages archives pool engine firecracker accel retention-days domain tls-cert " \
    "tls-key hosts egress nesting audit-days log-format " \
    "lineage-mib on-stop stop-seconds recovery-hours " \
    "memory-mib cpus processes disk-mib storage-mib reserve-mib max-sandboxes egress-allow egress-deny"

static const struct subcommand subcommands[] = {
    {"serve", cli_serve, SUBCOMMAND_LOCAL, "", 0, 0, SERVER_FLAGS,
     "Run the server until SIGTERM or SIGINT; SIGUSR2 restarts it in place",
     "coppice serve --packages golang-go,sqlite3"},
    {"env", cli_env, SUBCOMMAND_LOCAL, "", 0, 0, "data tls",
     "Print the variables that point the SDKs at the server", "eval \"$(coppice env)\""},
    {"doctor", cli_doctor, SUBCOMMAND_LOCAL, "", 0, 0, SERVER_FLAGS,
     "Check that this user can serve on this host, and say how to fix what is missing",
     "coppice doctor --data /srv/coppice"},
    {"prefetch", cli_prefetch, SUBCOMMAND_LOCAL, "[TEMPLATE...]", 0, ANY, "cache packages",
     "Build the images of stock templates now, instead of on first use",
     "coppice prefetch code-interpreter-v1 desktop"},
    {"backup", cli_backup, SUBCOMMAND_LOCAL, "FOLDER", 1, 1, "data",
     "Copy the data folder to a new one, even while it is being served",
     "coppice backup /mnt/backups/coppice-$(date +%F)"},
    {"df", cli_df, SUBCOMMAND_LOCAL, "", 0, 0, "data cache", "Say what takes the disk's space",
     "coppice df --data /var/lib/coppice"},
    {"prune", cli_prune, SUBCOMMAND_CLIENT, "", 0, 0, "",
     "Remove cached build steps, uploads and unused images", "coppice prune"},
    {"demo", cli_demo, SUBCOMMAND_CLIENT, "", 0, 0, "step-ms",
     "Watch a tree search repair a repository with failing tests", "coppice demo --step-ms 2000"},
    {"ls", cli_ls, SUBCOMMAND_CLIENT, "", 0, 0, "snapshots", "List the running and paused sandboxes",
     "coppice ls --json | jq -r '.[].id'"},
    {"tree", cli_tree, SUBCOMMAND_CLIENT, "[NODE]", 0, 1, "live",
     "Draw the lineage, or the part under a node", "coppice tree --live python"},
    {"run", cli_run, SUBCOMMAND_RUNNER, "TEMPLATE [COMMAND...]", 1, ANY,
     "stdin keep env metadata cwd user timeout",
     "Run a command in a new sandbox; with no command, start one and print its ID",
     "coppice run python python3 -c 'print(6 * 7)'"},
    {"exec", cli_exec, SUBCOMMAND_RUNNER, "SANDBOX COMMAND...", 2, ANY, "stdin env cwd user timeout",
     "Run a command in a sandbox", "tar c src | coppice exec -i $id tar x"},
    {"shell", cli_shell, SUBCOMMAND_RUNNER, "SANDBOX [COMMAND...]", 1, ANY, "env cwd user",
     "Open a terminal in a sandbox", "coppice shell --user root $id"},
    {"fork", cli_fork, SUBCOMMAND_CLIENT, "NODE", 1, 1, "count env metadata timeout",
     "Start children of a running sandbox, a snapshot or a template", "coppice fork -n 100 $id"},
    {"branch", cli_branch, SUBCOMMAND_CLIENT, "SANDBOX [TAG]", 1, 2, "files-only",
     "Keep a snapshot of a sandbox, which runs on", "coppice branch $id before-upgrade"},
    {"snapshot", cli_snapshot, SUBCOMMAND_CLIENT, "export SNAPSHOT [FILE] | import FILE [TAG]", 2, 3,
     "without-image", "Move a snapshot to another server; a FILE of - is stdout or stdin",
     "coppice snapshot export warm | ssh other coppice snapshot import -"},
    {"logs", cli_logs, SUBCOMMAND_CLIENT, "SANDBOX", 1, 1, "follow", "Print a sandbox's output",
     "coppice logs -f $id"},
    {"diff", cli_diff, SUBCOMMAND_CLIENT, "SANDBOX [PATH...]", 1, ANY, "patch",
     "List the files changed since a sandbox's parent, or show how some changed",
     "coppice diff $id /home/user/main.py"},
    {"sql", cli_sql, SUBCOMMAND_CLIENT, "QUERY [PARAMETER...]", 1, ANY, "audit",
     "Query the lineage; a QUERY of - is read from stdin",
     "coppice sql 'SELECT id, state FROM nodes WHERE depth > ?' 2"},
    {"template", cli_template, SUBCOMMAND_CLIENT, "build NAME[:TAG] [FOLDER] | ls | rm NAME[:TAG]...", 1, ANY,
     "file target build-arg start ready no-cache",
     "Build a template from a Dockerfile, list templates, or remove some",
     "coppice template build web --start 'npm start' --ready 'curl -sf localhost:3000'"},
    {"kill", cli_kill, SUBCOMMAND_CLIENT, "SANDBOX...", 1, ANY, "subtree", "End sandboxes",
     "coppice kill --subtree $id"},
};

static const char notes[] =
    "Every command takes --help and --json. Any unique beginning of an ID will do for it.\n"
    "Clients find the server through COPPICE_URL and COPPICE_API_KEY, or else its data folder.\n\n"
    "Exit status: 0 done, 1 failed, 2 bad usage, 3 no server, 4 key refused, 5 not found.\n"
    "run, exec and shell give their command's status, 124 after --timeout, or 125 if they fail.\n";

static void describe_all(FILE *to)
{
    fputs("Coppice forks warm sandboxes for AI agents.\n\nUsage:\n", to);
    for (size_t i = 0; i < ARRAY_LENGTH(subcommands); i++)
        fprintf(to, "  coppice %-8s %s\n", subcommands[i].name, subcommands[i].summary);
    fprintf(to, "  coppice --help | --version | --man-page | --bash-completion\n\n%s", notes);
}

static void describe(const struct subcommand *subcommand)
{
    scoped_buffer struct buffer flags = {0};
    settings_describe(subcommand, &flags);
    printf("%s.\n\nUsage: coppice %s [OPTION...]%s%s\n\n%s\nExample: %s\n", subcommand->summary,
           subcommand->name, *subcommand->operands ? " " : "", subcommand->operands, flags.data,
           subcommand->example);
}

static int report(enum subcommand_kind kind, const struct error *failure)
{
    if (failure->code == EPIPE && kind != SUBCOMMAND_LOCAL)
        return 128 + SIGPIPE; /* as after `| head`, which needs no comment */
    print_failure(failure->message);
    if (failure->code == ERROR_USAGE)
        return EXIT_USAGE;
    if (kind != SUBCOMMAND_CLIENT)
        return kind == SUBCOMMAND_RUNNER ? EXIT_NOT_RUN : EXIT_FAILURE;
    switch (failure->code) {
    case ERROR_UNREACHABLE:
        return EXIT_UNREACHABLE;
    case ERROR_KEY_REFUSED:
        return EXIT_KEY_REFUSED;
    case ERROR_NOT_FOUND:
        return EXIT_NOT_FOUND;
    default:
        return EXIT_FAILURE;
    }
}

static int finish(enum subcommand_kind kind, int status)
{
    struct error err;
    return flush_output(&err) < 0 ? report(kind, &err) : status;
}

static int run(const struct subcommand *subcommand, int argc, char **argv, char **program_argv)
{
    struct error err;
    scoped(settings_free) struct settings settings = {0};
    if (settings_read(&settings, subcommand, argc, argv, &err) < 0) {
        struct error usage;
        error_describe(&usage, ERROR_USAGE, "%s (see coppice %s --help)", err.message, subcommand->name);
        return report(subcommand->kind, &usage);
    }
    settings.argv = program_argv;
    if (settings.wants_help) {
        describe(subcommand);
        return finish(subcommand->kind, EXIT_SUCCESS);
    }
    scoped(client_free) struct client *client = NULL;
    if (subcommand->kind != SUBCOMMAND_LOCAL && client_open(&settings, &client, &err) < 0)
        return report(subcommand->kind, &err);
    int status = subcommand->run(&settings, client, &err);
    return status < 0 ? report(subcommand->kind, &err) : finish(subcommand->kind, status);
}

/* Or the next file to be opened would be taken for one. Reads find the end, and writes still fail. */
static void plug_closed_streams(void)
{
    for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; fd++)
        if (fcntl(fd, F_GETFD) < 0 && open("/dev/null", O_RDONLY) < 0)
            abort();
}

int main(int argc, char **argv)
{
    plug_closed_streams();
    if (argc == 5 && text_equal(argv[1], EGRESS_PROCESS_WORD))
        return egress_process_main(argv + 2);
    if (argc > 1 && text_equal(argv[1], ENGINE_MACHINES_WORD))
        return engine_machines_main(argc - 2, argv + 2);
    if (argc < 2) {
        describe_all(stderr);
        return EXIT_USAGE;
    }
    bool asks_for_help =
        text_equal(argv[1], "--help") || text_equal(argv[1], "-h") || text_equal(argv[1], "help");
    if (asks_for_help && argc == 2) {
        describe_all(stdout);
        return finish(SUBCOMMAND_LOCAL, EXIT_SUCCESS);
    }
    if (text_equal(argv[1], "--version")) {
        puts("coppice " COPPICE_VERSION);
        return finish(SUBCOMMAND_LOCAL, EXIT_SUCCESS);
    }
    if (text_equal(argv[1], "--man-page")) {
        print_man_page(subcommands, ARRAY_LENGTH(subcommands), notes);
        return finish(SUBCOMMAND_LOCAL, EXIT_SUCCESS);
    }
    if (text_equal(argv[1], "--bash-completion")) {
        print_bash_completion(subcommands, ARRAY_LENGTH(subcommands));
        return finish(SUBCOMMAND_LOCAL, EXIT_SUCCESS);
    }
    const char *name = argv[asks_for_help ? 2 : 1];
    for (size_t i = 0; i < ARRAY_LENGTH(subcommands); i++) {
        if (!text_equal(name, subcommands[i].name))
            continue;
        if (!asks_for_help)
            return run(&subcommands[i], argc - 1, argv + 1, argv);
        describe(&subcommands[i]);
        return finish(SUBCOMMAND_LOCAL, EXIT_SUCCESS);
    }
    struct error err;
    error_describe(&err, ERROR_USAGE, "unknown command \"%s\" (see coppice --help)", name);
    return report(SUBCOMMAND_LOCAL, &err);
}
