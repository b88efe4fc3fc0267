/* The sources of a COPY in a folder of the host's: a build's context, or an image. Links are followed only
 * inside that folder. */
#pragma once

#include "coppice/table.h"
#include "image/archives.h"

enum source_verdict {
    SOURCE_TAKEN,
    SOURCE_LEFT_OUT,
    SOURCE_SEARCHED, /* left out, but something in it may be taken */
};

struct sources {
    int root_fd;
    uid_t first_id;                                                      /* taken off every owner */
    enum source_verdict (*judge)(const void *context, const char *path); /* may be NULL */
    const void *context;
};

struct paths {
    TABLE(char *) list;
};

void paths_free(struct paths *paths);

/* Adds what a path or a pattern names, in order. Only a pattern may name nothing. */
int sources_match(struct sources sources, const char *pattern, struct paths *paths, struct error *err);
/* Writes a compressed tar in COPY_FORM_ARRANGED, and appends a hash of all but its times and owners. */
int sources_pack(struct sources sources, const struct paths *paths, archive_write_callback *write,
                 void *context, struct buffer *hash, struct error *err);
