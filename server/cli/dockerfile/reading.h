/* What the files that read a Dockerfile share. */
#pragma once

#include "cli/dockerfile/dockerfile.h"
#include "coppice/table.h"

#define BLANKS " \t"
#define MAX_HEREDOCS 32 /* of one instruction */

/* syntax.c */

struct heredoc {
    char *name;
    struct buffer raw;  /* its lines as they stand, with the one that ends it */
    struct buffer body; /* without that one, and without the tabs that <<- strips */
    bool expands;
};

struct instruction {
    int line;
    struct buffer text;
    const char *name, *rest; /* in that */
    struct heredoc heredocs[MAX_HEREDOCS];
    size_t heredoc_count;
};

struct lexer {
    char *rest;
    int line;
    char escape;
};

/* Reads the directives at the top. The lexer changes the text. */
int lexer_open(struct lexer *lexer, char *text, struct error *err);
/* Fills a zeroed instruction, or returns 0 at the end. */
int lexer_next(struct lexer *lexer, struct instruction *instruction, struct error *err);
void instruction_free(struct instruction *instruction);
/* Cuts the next word off *text, with its quotes and escapes still in it. NULL at the end. */
char *next_word(const char **text, char escape);
/* The JSON form of an instruction's arguments, or NULL. */
cJSON *parse_list(const char *text);

/* variables.c
 *
 * Only the builder knows the variables of the base image, so an expanded text may still refer to some. */

struct variables {
    struct pairs env, args;
    struct pairs declared; /* the keys: every ARG, with a value or not */
    bool is_global;        /* there is no image, so what is not here is unset */
    char escape;
};

enum expansion {
    EXPAND_WORD,    /* removes quotes and escapes */
    EXPAND_AT_ONCE, /* likewise, and fails where it would leave a reference */
    EXPAND_HEREDOC, /* quotes are ordinary characters */
};

/* NULL after a failure. The caller frees the result. */
char *expand(const struct variables *variables, const char *text, enum expansion how, struct error *err);
/* The same text as a step's argument, in which the builder expands what is left. The caller frees it. */
char *for_builder(const char *expanded);
int variables_set_env(struct variables *variables, const char *name, const char *expanded, struct error *err);
/* `expanded` is NULL for none. */
int variables_set_arg(struct variables *variables, const char *name, const char *expanded, struct error *err);
void variables_copy(struct variables *to, const struct variables *from);
void variables_free(struct variables *variables);

/* stages.c */

struct stage {
    char *name; /* may be NULL */
    cJSON *json, *steps;
    struct variables variables;
    char *shell;                /* from SHELL, as words for bash; may be NULL */
    char *entrypoint, *command; /* likewise */
    bool entrypoint_is_list, command_is_list, has_own_command;
    bool is_from_image, sets_user, sets_workdir, has_mounts;
    bool is_hidden; /* it stands for an image that a --from names */
};

struct reading {
    const struct pairs *build_args;
    struct variables globals;
    cJSON *json;
    struct stage stages[DOCKERFILE_MAX_STAGES];
    int stage_count, serial;
    struct stage *stage; /* the current one; NULL before FROM */
};

/* The options at the start of an instruction, in order, as the keys and values of an object. */
struct arguments {
    cJSON *options;
    const char *rest;
    const struct instruction *instruction;
};

typedef int instruction_reader(struct reading *reading, const struct arguments *arguments, struct error *err);

/* Borrowed. The arguments are ready for the builder. */
cJSON *add_step(struct reading *reading, const char *type, const char *const *args, int count);
/* The index of the stage with this name or number, or else of one that stands for the image. */
int find_source_stage(struct reading *reading, const char *name, struct error *err);
/* NULL if it is absent. */
const char *option_of(const struct arguments *arguments, const char *name);

/* commands.c */

instruction_reader read_run, read_cmd, read_entrypoint, read_healthcheck, read_shell, read_volume;
/* Adds the start command, and clears the mounts away. */
void commands_finish(struct reading *reading);

/* copies.c */

instruction_reader read_copy, read_add;
/* An array of the expanded words, from either form. NULL after a failure. */
cJSON *expand_list(const struct reading *reading, const char *rest, struct error *err);
/* `from` may be NULL. The destination is ready for the builder. NULL after a failure. */
cJSON *add_copy(struct reading *reading, const char *from, const char *source, const char *destination,
                const char *owner, const char *mode, struct error *err);
