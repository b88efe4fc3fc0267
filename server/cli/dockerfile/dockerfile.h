/* From a Dockerfile and its folder to the requests of builds. */
#pragma once

#include "api/common/json.h"
#include "coppice/pairs.h"
#include "image/sources.h"

#define CONTEXT_MAX_PACKED_BYTES (1024 * MIB)
#define DOCKERFILE_MAX_STAGES 128

/* stages.c: fills an array with an object for each stage, and gives the index of the one to build.
 *
 * A stage has the members that start a build, or a "problem" that matters only if it is needed. Each step has
 * a "serial", which it keeps in the stages that inherit it. A COPY lacks its files, and says where they are:
 *
 *   "stage"     the index of another stage
 *   "url"       with "isGit", and perhaps "checksum" and "keepsGit"
 *   neither     in the folder; with "unpacks" if tar archives stand for their contents */
int dockerfile_read(char *text, const struct pairs *build_args, const char *target, cJSON *stages,
                    int *ret_target, struct error *err);

struct rule {
    char *pattern;
    bool is_exception;
};

/* context.c: a folder, less what its rules leave out. */
struct context {
    int root_fd;
    TABLE(struct rule) rules;
    bool has_exceptions;
};

/* The rules are in DOCKERFILE.dockerignore, or else in the folder's .dockerignore. NULL means none. */
int context_open(struct context *context, const char *folder, const char *dockerfile, struct error *err);
void context_close(struct context *context);
int context_match(const struct context *context, const char *pattern, struct paths *paths, struct error *err);
bool context_is_tar(const struct context *context, const char *path);

/* The files of one COPY. The hash covers names, modes and contents, and not times. */
struct parcel {
    struct buffer archive, hash;
};

void parcel_free(struct parcel *parcel);
int context_pack(const struct context *context, const struct paths *paths, struct parcel *parcel,
                 struct error *err);
/* For a file that is a tar already. */
int context_load(const struct context *context, const char *path, struct parcel *parcel, struct error *err);

/* remote.c: fetches what a step's "url" names into an empty folder. The caller frees its path in there. */
int remote_fetch(const cJSON *step, const char *folder, char **ret_path, struct error *err);
