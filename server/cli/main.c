#include "cli/cli.h"
#include "coppice/log.h"
#include "coppice/query.h"
#include "coppice/scope.h"
#include "coppice/text.h"
#include "coppice/version.h"

#include <stdio.h>

#define EXIT_USAGE 2

static const char usage[] =
    "Coppice forks warm sandboxes for AI agents.\n"
    "\n"
    "Usage:\n"
    "  coppice serve [--listen HOST:PORT] [--data DIR] [--cache DIR] [--packages A,B] [--engine process]\n"
    "      Run the server until SIGTERM or SIGINT.\n"
    "  coppice env [--data DIR]\n"
    "      Print the variables that point E2B's SDKs at it: eval \"$(coppice env)\"\n"
    "  coppice --help | --version\n"
    "\n"
    "Settings (a flag wins over its variable):\n"
    "  --listen    COPPICE_LISTEN    default 127.0.0.1:7862; port 0 picks a free one\n"
    "  --data      COPPICE_DATA      snapshots, lineage and key; default ~/.local/share/coppice\n"
    "  --cache     COPPICE_CACHE     root images; default ~/.cache/coppice\n"
    "  --packages  COPPICE_PACKAGES  Debian packages to add to the image; default none\n"
    "  --engine    COPPICE_ENGINE    default process\n"
    "              COPPICE_API_KEY   default: generated, and kept in the data folder\n";

static const struct subcommand {
    const char *name;
    const char *flags;
    int (*run)(const struct settings *settings, struct error *err);
} subcommands[] = {
    {"serve", "ldcpe", command_serve},
    {"env", "d", command_env},
};

static int print(const char *text)
{
    return fputs(text, stdout) < 0 || fflush(stdout) ? EXIT_FAILURE : EXIT_SUCCESS;
}

static int run(const struct subcommand *subcommand, int argc, char **argv)
{
    struct error err;
    scoped(settings_free) struct settings settings = {0};
    if (settings_read(&settings, argc, argv, subcommand->flags, &err) < 0) {
        log_error("%s (see coppice --help)", err.message);
        return EXIT_USAGE;
    }
    if (settings.wants_help)
        return print(usage);
    if (subcommand->run(&settings, &err) < 0) {
        log_error("%s", err.message);
        return EXIT_FAILURE;
    }
    return EXIT_SUCCESS;
}

int main(int argc, char **argv)
{
    if (argc == 3 && text_equal(argv[1], QUERY_PROCESS_WORD))
        return query_process_main(argv[2]);
    if (argc < 2) {
        fputs(usage, stderr);
        return EXIT_USAGE;
    }
    if (text_equal(argv[1], "--help") || text_equal(argv[1], "-h") || text_equal(argv[1], "help"))
        return print(usage);
    if (text_equal(argv[1], "--version"))
        return print("coppice " COPPICE_VERSION "\n");
    for (size_t i = 0; i < ARRAY_LENGTH(subcommands); i++)
        if (text_equal(argv[1], subcommands[i].name))
            return run(&subcommands[i], argc - 1, argv + 1);

    log_error("unknown command \"%s\" (see coppice --help)", argv[1]);
    return EXIT_USAGE;
}
