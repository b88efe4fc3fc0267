/* Template builds. On disk, under DATA/builds:
 *
 *   steps/KEY.SNAPSHOT   an empty file, which says that a stored snapshot has the files after a step
 *   uploads/HASH.ID      the archive of a COPY step
 *   images/NAME/         a pulled image; its users/ folder names the templates that stand on it */
#pragma once

#include "coppice/image.h"
#include "coppice/memory.h"
#include "coppice/store.h"
#include "coppice/template.h"
#include "core/build/builds.h"

#define KEY_LENGTH UPLOAD_MAX_HASH_LENGTH

/* shelf.c: a cache of things on disk, which drops those that were used longest ago. */

struct shelved {
    struct list link;
    struct shelf *shelf;
    char key[KEY_LENGTH + 1];
    char id[ID_LENGTH + 1];
    uint64_t bytes;
    int64_t used_at_ms; /* orders them at start-up */
    size_t holds;       /* being on the shelf is one */
};

struct shelf {
    struct core *core;
    int dir_fd;
    bool names_snapshots; /* each ID is a stored snapshot, which goes with its entry */
    size_t max_count, count;
    uint64_t max_bytes, bytes;
    struct list entries; /* the least recently used first */
};

struct shelf_name {
    char text[KEY_LENGTH + 1 + ID_LENGTH + 1];
};

struct shelf_name shelf_name(const char *key, const char *id);
/* Blocks. Removes the files that are not entries. */
int shelf_open(struct shelf *shelf, const char *dir, struct error *err);
void shelf_empty(struct shelf *shelf);
void shelf_close(struct shelf *shelf);
/* Both count as a use, and hold the entry for the caller. shelf_take gives NULL if there is none. shelf_put
 * replaces an entry of that key; the new one's file must exist. */
struct shelved *shelf_take(struct shelf *shelf, const char *key);
struct shelved *shelf_put(struct shelf *shelf, const char *key, const char *id, uint64_t bytes);
/* Accepts NULL. */
void shelved_release(struct shelved *entry);

/* builds.c */

struct builds {
    struct list all; /* oldest first */
    size_t count, running;
    size_t open_uploads;
    size_t commits; /* of changes to tags, under way */
    struct shelf steps, uploads;
    char *images_dir;
    char *archive_dir;
    struct workers *pulls; /* one thread, which owns images_dir */
};

typedef void build_function(struct build *build);

struct build {
    struct build_info info;
    struct core *core;
    struct list link;
    size_t log_bytes;

    /* The rest is used while it runs. */
    struct build_recipe recipe; /* owns all that it points to */
    struct snapshot *source;    /* held; NULL if it starts from an image */
    struct pulled_image image;
    bool skips_cache;
    char key[KEY_LENGTH + 1];            /* of the current step */
    struct shelved *layer;               /* the files after the last step */
    struct engine_snapshot *layer_files; /* NULL until that is opened */
    struct manifest manifest;            /* of what the builder starts from */
    struct started_sandbox started;
    struct runtime *admitted; /* for that, until it has started */
    struct sandbox *builder;
    struct captured captured;
    struct snapshot *result;

    build_function *next;    /* after the script that is running */
    struct feeding *feeding; /* until that has started */
    bool wants_answer;
    struct buffer answer;
    struct buffer unfinished_lines[2];
    char last_line[200];
    struct operation *start_watch;
    const char **args; /* of the step, with variables expanded; the texts lie in expanded_args */
    struct buffer expanded_args;
};

void build_log(struct build *build, const char *format, ...) printf_like(2);
void build_log_output(struct build *build, enum output_stream stream, const char *bytes, size_t length);
void build_flush_output(struct build *build);
/* Records the outcome, which is a failure if info.failure is set, and frees the recipe. */
void build_end(struct build *build);

/* recipe.c */

int recipe_check(const struct build_recipe *recipe, struct error *err);
void recipe_copy(const struct build_recipe *recipe, struct build_recipe *ret);
void recipe_release(struct build_recipe *recipe);
/* Fills `out` with a line such as "[2/5] RUN make". */
void build_describe_step(const struct build *build, struct buffer *out);

/* run.c */

void build_run(struct build *build);
/* Nothing may be under way for it but the start command. A failure that is already recorded wins. */
void build_fail(struct build *build, const struct error *failure);
/* Captures the builder, and goes on to the next step. */
void build_keep_step(struct build *build);
/* Ends a build whose upload is on the shelf, under its key. */
void build_packed(struct build *build);

/* pack.c: each ends the build. */

void pack_in_builder(struct build *build);
void pack_from_image(struct build *build);

/* script.c: the commands of a build. Each calls `next` after a success, and otherwise fails the build. */

struct script {
    const char *user;        /* NULL for the template's */
    const char *const *args; /* a function of steps.sh and its arguments, up to a NULL */
    bool answers;            /* its stdout goes to build->answer, and not to the log */
    int *input_fd;           /* a file for its stdin, which is taken over; may be NULL */
    struct pairs env;
};

/* For a caller that takes the output itself, and asks script_failure about the end. */
struct operation *script_start(struct build *build, const struct script *script,
                               const struct command_watcher *watcher, void *context, struct error *err);
/* NULL if it succeeded. */
const struct error *script_failure(struct build *build, const struct command_exit *exit,
                                   const struct error *failure, struct error *room);
void script_run(struct build *build, const struct script *script, build_function *next);
void script_install_hooks(struct build *build, build_function *next);
/* Runs a function of steps.sh as root, with the template's user and working folder before its arguments. */
void script_ask(struct build *build, const char *function, const char *first, const char *second,
                build_function *next);
/* Splits build->answer, which must be `count` texts that each end in a NUL. Otherwise it fails the build. */
bool script_read_answer(struct build *build, const char **texts, size_t count);
/* Starts a command that stays. If it fails, so does whatever the build is waiting for. */
int script_start_service(struct build *build, const char *command, struct error *err);

/* steps.c and copy.c */

/* Does the current step in a new builder, and then calls build_keep_step. */
void step_run(struct build *build);
void step_copy(struct build *build);

/* images.c */

/* Removes, in the background, the images on which nothing in the lineage stands any more. */
void images_sweep(struct core *core);
/* Notes that a template stands on the image of this name, or else on the same one as another root. Blocks. */
int images_note_user(const char *images_dir, const char *image_name, const char *root_id,
                     const char *template_id, struct error *err);
/* Notes that a root of the lineage stands on this image. A draft, if given, becomes the image unless that is
 * there already. Blocks. */
int images_adopt(const char *images_dir, const char *image_name, const char *draft_dir, const char *root_id,
                 struct error *err);

/* catalog.c */

/* Fills in the ID, the name and the tags of a zeroed *ret. */
int template_parse_name(struct core *core, const char *name, const char *const *tags, size_t tag_count,
                        struct template_info *ret, struct error *err);
/* Whether the name and the tags are not those of a stock template or a snapshot. */
int template_check_free(struct core *core, const struct template_info *template, struct error *err);
/* The node's `resumption`, with no tags yet. Release it with cJSON_free. */
char *template_describe_untagged(const struct template_info *template);
/* Lists a build, and moves the tags of `wanted` to it. */
void template_publish(struct snapshot *build, const struct template_info *wanted, done_callback *done,
                      void *context);
void template_info_release(struct template_info *template);
