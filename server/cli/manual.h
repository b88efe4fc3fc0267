/* The man page and the shell's completion, written from the tables that the command line itself reads. */
#pragma once

#include "cli/cli.h"

struct flag_help {
    const char *name, *help;
    const char *value_name, *variable; /* each may be NULL */
    char letter;                       /* may be NUL */
};

/* settings.c: the flags that a subcommand takes, one by one. Start with *position at 0. */
bool settings_next_flag(const struct subcommand *subcommand, size_t *position, struct flag_help *ret);

/* `notes` is what --help says after its list of commands. */
void print_man_page(const struct subcommand *subcommands, size_t count, const char *notes);
void print_bash_completion(const struct subcommand *subcommands, size_t count);
