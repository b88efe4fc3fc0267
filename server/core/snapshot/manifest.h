/* What the server keeps inside a snapshot, as the engine's "agent table": all that a child inherits apart
 * from its processes and files. Environment values live here and never in the lineage database. */
#pragma once

#include "coppice/command.h"
#include "coppice/interpreter.h"
#include "coppice/wire.h"

/* For commands and file calls that name none. NULL stands for "user", and for the user's home. */
struct defaults {
    const char *user;
    const char *workdir;
    struct sandbox_size size; /* of its children; a running sandbox has its own in its info */
};

struct saved_context {
    struct code_context_info info;
    const char *loss;    /* how its kernel died, if nobody has been told yet */
    uint64_t command_id; /* its kernel's entry in the table; 0 for none */
};

/* Points into the encoded bytes. */
struct manifest {
    struct wire_reader env;      /* pairs */
    const char *prelude;         /* Python that a new interpreter runs first */
    struct wire_reader contexts; /* for manifest_get_context */
    struct wire_reader table;    /* the agent's own */
    struct defaults defaults;
};

/* A table of no commands, as a sandbox has after a cold start. */
struct wire_reader manifest_empty_table(void);
void manifest_encode(struct buffer *out, const struct pairs *env, struct defaults defaults,
                     const char *prelude, struct wire_reader contexts, struct wire_reader table);
/* Checks all of it, the table and its commands included. */
int manifest_decode(const void *bytes, size_t length, struct manifest *ret, struct error *err);
/* The entries of a table that has been checked, for wire_get_command. */
struct wire_reader manifest_commands(const struct manifest *manifest);
void manifest_put_context(struct buffer *out, const struct saved_context *context);
/* False at the end, and if the entry is malformed. */
bool manifest_get_context(struct wire_reader *in, struct saved_context *ret);

/* Each refuses what is over the limits of coppice/sandbox.h, naming `what`. */
int pairs_check(const struct pairs *pairs, const char *what, struct error *err);
int pairs_check_env(const struct pairs *env, struct error *err);
void pairs_encode(struct buffer *out, const struct pairs *pairs);
/* Fills an empty *ret. */
void pairs_decode(struct wire_reader *in, struct pairs *ret);

int config_check(const struct command_config *config, struct error *err);
void config_encode(struct buffer *out, const struct command_config *config);
/* The texts point into the encoded bytes. Call config_release whatever the outcome. */
bool config_decode(struct wire_reader in, struct command_config *ret);
void config_release(struct command_config *config);
bool command_is_valid(const struct wire_command *entry);
