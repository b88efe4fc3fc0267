/* Templates that users build. The rules in core.h apply.
 *
 * A template has a name, an ID that follows from the name, and tags. Each tag points to a build, which is a
 * durable snapshot and a root of the lineage. A build lasts while it has a tag. */
#pragma once

#include "coppice/core.h"
#include "coppice/image.h"
#include "coppice/pairs.h"

#include <stdint.h>

#define TEMPLATE_MAX_NAME_LENGTH 128 /* and a tag's */
#define TEMPLATE_MAX_TAGS 64         /* of one build */
#define TEMPLATE_DEFAULT_TAG "default"
#define TEMPLATE_ID_LENGTH 21
#define BUILD_ID_LENGTH 36
#define BUILD_MAX_STEPS 256
#define BUILD_MAX_RUNNING 16
#define BUILD_MAX_REMEMBERED 128 /* that are waiting or have ended; their logs are in memory only */
#define BUILD_MAX_LOG_BYTES (2 * MIB)
#define UPLOAD_MAX_BYTES ((uint64_t)4 << 30)
#define UPLOAD_MAX_HASH_LENGTH 64
#define UPLOAD_MAX_OPEN 256

struct snapshot;

struct template_info {
    char id[TEMPLATE_ID_LENGTH + 1];
    char name[TEMPLATE_MAX_NAME_LENGTH + 1];
    char build_id[BUILD_ID_LENGTH + 1]; /* a UUID */
    struct pairs tags;                  /* each with the time when it was given, in RFC 3339 */
    char *start_command;                /* NULL if there is none, as for the next */
    char *ready_command;
    struct sandbox_size size; /* of its sandboxes */
    bool is_stock;
    enum engine_kind engine;
    struct sandbox_size max_size; /* that one may ask for; 0 for any */
};

/* The engine that a name asks for by ending in -process or -microvm; ENGINE_KINDS if it does not. */
enum engine_kind template_name_engine(const char *name);

/* The next build of the template with this name or ID: the first if `after` is NULL, and NULL at the end. */
struct snapshot *template_next_build(struct core *core, const char *name_or_id, struct snapshot *after);

/* These take effect at once, and answer when that is durable. */

/* Moves tags to a build. A tag may be written NAME:TAG. */
struct operation *template_add_tags(struct snapshot *build, const char *const *tags, size_t count,
                                    done_callback *done, void *context, struct error *err);
/* With no tags it removes them all, and so the template. */
struct operation *template_remove_tags(struct core *core, const char *name_or_id, const char *const *tags,
                                       size_t count, done_callback *done, void *context, struct error *err);

enum step_kind {
    STEP_RUN,     /* command, and optionally a user and variables as NAME=VALUE */
    STEP_COPY,    /* source, destination, and optionally an owner, an octal mode and a form */
    STEP_ENV,     /* names and values in turn */
    STEP_WORKDIR, /* folder, and optionally the only one that it is to replace, or "" for none */
    STEP_USER,    /* name */
    STEP_KINDS,
};

/* Without a form, a COPY's archive names its files as the source does. An arranged one names them from the
 * destination, and begins with "." unless it is one file. */
#define COPY_FORM_ARRANGED "arranged"
#define COPY_FORM_OWNED "owned" /* arranged, and its owners stay unless one is given */
#define COPY_FORM_TEXT \
    "text" /* there is no archive: the source is one file's name, and its contents follow */

/* "RUN" and so on. */
const char *step_kind_name(enum step_kind kind);

struct build_step {
    enum step_kind kind;
    const char **args;
    size_t arg_count;
    const char *files_hash; /* of an upload, for STEP_COPY */
    bool force;             /* it runs even if it is cached, and so does all that follows */
};

/* Any text may be NULL. With neither a template nor an image, it starts from "base". */
struct build_recipe {
    const char *from_template;
    const char *from_image;
    const char *username, *password; /* for the image's registry */
    struct build_step *steps;
    size_t step_count;
    const char *start_command;
    const char *ready_command;
    const char
        *pack; /* a path or a pattern: it ends in an upload of that, in COPY_FORM_OWNED, and no template */
    bool force;
};

enum build_status {
    BUILD_WAITING,
    BUILD_RUNNING,
    BUILD_READY,
    BUILD_FAILED,
};

struct build_line {
    int64_t time_ms;
    size_t step; /* 0 for the base; then the steps; then one more for the start command and the capture */
    bool is_warning;
    char *text;
};

struct build_info {
    struct template_info template;
    enum build_status status;
    uint64_t serial; /* in one order with those of snapshots */
    int64_t created_at_ms;
    size_t step, step_count; /* where it is, or where it failed */
    struct error failure;
    char files_hash[UPLOAD_MAX_HASH_LENGTH + 1]; /* of what it has packed */
    struct build_line *lines;
    size_t line_count;
};

struct build;

/* Announces a build of NAME or NAME:TAG, which waits for its uploads and for build_start. */
struct build *build_request(struct core *core, const char *name, const char *const *tags, size_t tag_count,
                            struct sandbox_size size, struct sandbox_size max_size, struct error *err);
/* It goes on whatever becomes of the caller. */
int build_start(struct build *build, const struct build_recipe *recipe, struct error *err);
/* NULL if it is not remembered. */
struct build *build_find(struct core *core, const char *build_id);
/* The next that is remembered: the first if `after` is NULL, and NULL at the end. */
struct build *build_next(struct core *core, struct build *after);
const struct build_info *build_info(const struct build *build);
void build_warn(struct build *build, const char *text);

/* The archives of COPY steps, under names that clients derive from their contents. */

int upload_check_hash(const char *hash, struct error *err);
bool upload_exists(struct core *core, const char *hash);

struct upload_writer {
    void (*on_drain)(void *context); /* there is room again, after upload_append returned false */
    done_callback *on_end;           /* last; a failure may come at any time */
};

/* Cancelling leaves nothing of it. */
struct operation *upload_start(struct core *core, const char *hash, const struct upload_writer *writer,
                               void *context, struct error *err);
/* Always takes the bytes. False asks the caller to hold back until on_drain. */
bool upload_append(struct operation *operation, const void *bytes, size_t length);
void upload_finish(struct operation *operation);

/* Needs no core. */
int stock_template_layer(const char *name, enum stock_layer *ret, struct error *err);
