/* A bundle is a snapshot as one stream of bytes, for another server. docs/transfer.md has the format. Both
 * calls block, and belong to the engine: the rules in engine.h apply. */
#pragma once

#include "coppice/engine_kind.h"
#include "coppice/error.h"

#include <stdbool.h>
#include <stdint.h>

#define BUNDLE_MAX_BYTES ((uint64_t)256 << 30) /* unpacked, without holes */
#define BUNDLE_MAX_ENTRIES 8000000
#define BUNDLE_TEXT_SIZE 256

struct engine_snapshot;

/* What the first server called the snapshot. After an import, these are a stranger's words. */
struct bundle_label {
    char id[BUNDLE_TEXT_SIZE];
    char name[BUNDLE_TEXT_SIZE]; /* empty if it has none */
    uint64_t memory_bytes;
};

int bundle_export(struct engine_snapshot *snapshot, const struct bundle_label *label, bool with_image, int fd,
                  struct error *err);

struct bundle_import {
    const char *id; /* the new snapshot's */
    /* Its image is not unpacked if it is the stock one. One that was left out is looked for in images_dir. */
    const char *stock_image_dir, *images_dir;
    const char *draft_dir;  /* for an image to be unpacked into; the caller removes it whatever the outcome */
    uint64_t reserve_bytes; /* of free space, which it leaves alone */
    uint64_t max_bytes;     /* that it may write, if that is less than BUNDLE_MAX_BYTES; 0 otherwise */

    /* The results. */
    enum engine_kind kind;
    struct bundle_label label;
    struct engine_snapshot *snapshot;  /* not yet synced */
    char image_name[BUNDLE_TEXT_SIZE]; /* in images_dir; empty for the stock image */
    bool has_draft;                    /* which must be given that name before the snapshot is used */
    uint64_t stored_bytes;             /* without the image */
};

/* Reads to the end. Bytes that are damaged or not allowed are -EINVAL, and a snapshot that cannot run here is
 * -ENOTSUP. A failure leaves nothing behind but the draft. */
int bundle_import(struct bundle_import *import, int fd, struct error *err);
