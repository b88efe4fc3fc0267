/* A volume is one sandbox's files, open: a version, and whatever was changed since. See format.h.
 *
 * Calls block, return 0 or -errno, and take one caller at a time. Segments may come from anybody, so nothing
 * in them is trusted. Damage is -EIO: volume_fault then has the cause, and nothing more can be changed. */
#pragma once

#include "coppice/error.h"
#include "coppice/table.h"
#include "volume/format.h"

#include <stdbool.h>

struct volume;

struct volume_options {
    const char *image_dir;
    const char *sealed_dir; /* has the segments that it starts with */
    const char *own_dir;    /* gets those that it makes; NULL if it is only read */
    uint64_t limit_bytes;   /* of what it adds; 0 for none */
    uint64_t reserve_bytes; /* of the host's free space, which it leaves alone */
    bool shares_nodes;      /* with other volumes; all the segments that it starts with must be sealed */
};

struct segment_name {
    char text[24];
};

/* version.c */
struct segment_name segment_name(uint64_t id);
/* NULL if it has none of this number. */
const struct segment *version_segment(const struct version *version, uint32_t number);
/* A version from outside must pass this before it is opened. */
bool version_is_valid(const struct version *version);

/* Touches no file. A zeroed version makes an empty volume, whose first segment is to become an image's. */
struct volume *volume_open(const struct version *version, const struct volume_options *options);
/* What was neither sealed nor committed is lost. Leaves NULL in its place, and accepts that. */
void volume_close(struct volume **slot);
/* NULL while it is sound. */
const char *volume_fault(const struct volume *volume);
/* Puts the cause of a result into words. */
int volume_explain(const struct volume *volume, int result, struct error *err);

struct volume_usage {
    uint64_t used_bytes; /* what counts against its limit */
    uint64_t free_bytes; /* what it may still write */
};
struct volume_usage volume_usage(const struct volume *volume);
/* Gives the space of deleted files back to the host. An idle volume also lets go of memory and descriptors.
 */
void volume_tidy(struct volume *volume, bool is_idle);

/* Makes the present files immutable. Their segments stay in own_dir for as long as the volume needs them. */
int volume_seal(struct volume *volume, struct version *ret);
/* Keeps the present tree readable by others until volume_unpin. Files' contents may still change. */
int volume_pin(struct volume *volume, struct version *ret);
void volume_unpin(struct volume *volume);
void volume_unpin_all(struct volume *volume);

/* merge.c: moves what is left in small or mostly dead segments to the open one, so that they can go. */
int volume_merge(struct volume *volume);

/* commit.c. A commit makes the present files durable, and one runs at a time. The middle step does the
 * waiting, and may run beside any call but volume_close. */
struct commit {
    struct head head;
    int fds[MAX_SEGMENTS + 3];
    unsigned fd_count;
    int head_fd;
    uint32_t first_unsealed_segment;
};
bool volume_has_uncommitted(const struct volume *volume);
/* Space that only a commit can free. */
uint64_t volume_stale_bytes(const struct volume *volume);
int commit_begin(struct volume *volume, struct commit *out);
int commit_write(struct commit *commit);
/* Due if commit_begin succeeded. Returns the result that it is given. */
int commit_end(struct volume *volume, const struct commit *commit, int result);
/* The last commit of a volume that is closed; -ENOENT if it made none. */
int commit_read(const char *own_dir, struct version *ret);

/* An image's segment ends with its head. */
int image_head_append(int fd, const struct version *version);
int image_head_read(const char *image_dir, struct version *ret);
