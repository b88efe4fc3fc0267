#include "cli/manual.h"

#include "coppice/embed.h"
#include "coppice/version.h"

#include <stdio.h>

EMBED_FILE(completion_script, "server/cli/completion.sh");

/* So that it prints as it is, and an example can be copied from the page. */
static void print_roff(const char *before, const char *text, const char *after)
{
    static const char *const escapes[128] = {
        ['\\'] = "\\e",  ['-'] = "\\-",   ['\''] = "\\(aq", ['"'] = "\\(dq",
        ['~'] = "\\(ti", ['`'] = "\\(ga", ['\n'] = "\n\\&"};
    printf("%s\\&", before);
    for (const unsigned char *c = (const unsigned char *)text; *c; c++) {
        if (*c < ARRAY_LENGTH(escapes) && escapes[*c])
            fputs(escapes[*c], stdout);
        else
            putchar(*c);
    }
    fputs(after, stdout);
}

static void print_subcommand(const struct subcommand *subcommand)
{
    printf(".SS coppice %s", subcommand->name);
    print_roff(" ", subcommand->operands, "\n");
    print_roff("", subcommand->summary, ".\n");
    struct flag_help flag;
    for (size_t position = 0; settings_next_flag(subcommand, &position, &flag);) {
        fputs(".TP\n", stdout);
        if (flag.letter)
            printf("\\fB\\-%c\\fR, ", flag.letter);
        print_roff("\\fB\\-\\-", flag.name, "\\fR");
        print_roff(" \\fI", flag.value_name ? flag.value_name : "", "\\fR\n");
        print_roff("", flag.help, ".\n");
        if (flag.variable)
            printf("Also \\fB%s\\fR.\n", flag.variable);
    }
    print_roff(".PP\nExample: \\fB", subcommand->example, "\\fR\n");
}

void print_man_page(const struct subcommand *subcommands, size_t count, const char *notes)
{
    fputs(".TH COPPICE 1 \"\" \"Coppice " COPPICE_VERSION "\"\n.nh\n.ad l\n"
          ".SH NAME\ncoppice \\- fork warm sandboxes for AI agents\n"
          ".SH SYNOPSIS\n\\fBcoppice\\fR \\fICOMMAND\\fR [\\fIOPTION\\fR...] [\\fIARGUMENT\\fR...]\n"
          ".SH DESCRIPTION\nCoppice is a sandbox server and its client.\n"
          "It forks running sandboxes copy\\-on\\-write, with their memory, processes and files.\n",
          stdout);
    print_roff(".PP\n", notes, "\n.SH COMMANDS\n");
    for (size_t i = 0; i < count; i++)
        print_subcommand(&subcommands[i]);
    fputs(".SH FILES\n.TP\n.I /etc/default/coppice\nVariables for \\fBcoppice.service\\fR.\n"
          ".TP\n.IR /var/lib/coppice \", \" /var/cache/coppice\nThat service's data folder and cache.\n"
          ".SH SEE ALSO\nThe manual, in \\fIshare/doc/coppice\\fR beside the program's folder.\n",
          stdout);
}

void print_bash_completion(const struct subcommand *subcommands, size_t count)
{
    fputs("declare -gA _coppice_operands _coppice_flags\n", stdout);
    for (const struct subcommand *each = subcommands; each < subcommands + count; each++) {
        printf("_coppice_operands[%s]='%s'\n_coppice_flags[%s]='", each->name, each->operands, each->name);
        struct flag_help flag;
        for (size_t position = 0; settings_next_flag(each, &position, &flag);) {
            printf(" --%s=%s", flag.name, flag.value_name ? flag.value_name : "");
            if (flag.letter)
                printf(" -%c=%s", flag.letter, flag.value_name ? flag.value_name : "");
        }
        fputs("'\n", stdout);
    }
    fputs(completion_script, stdout);
}
