/* What lets a sandbox's files outlast its processes. In either engine's folder:
 *
 *   origins/ORDER.FOLDER    a mark: sandboxes/FOLDER is whole, and lies over what this file describes
 *   remains/ID/             such a folder from an earlier run, with its mark as `origin`
 *
 * A mark comes once a sandbox has started, and goes before its files do. A rollback can leave two with one
 * ID, and then the later counts. Nothing is synced here: a mark need only be durable once its files are. */
#pragma once

#include "coppice/engine.h"
#include "coppice/fs.h"
#include "coppice/wire.h"

struct remains {
    int origins_fd, remains_fd;
};
#define REMAINS_CLOSED ((struct remains){-1, -1})

struct mark {
    char name[80]; /* empty if there is none */
    bool is_abandoned;
};

/* Later versions keep the first two fields of the file, which are the version and `objects`. */
struct origin {
    const char *objects; /* the process engine's, a line for each that starts with its name */
    const char *image_dir, *image_id;
    bool is_rootless;
    struct wire_reader table;
    struct wire_reader
        files; /* the process engine's struct version; empty in format 1, whose objects are layers */
};

/* Moves what is marked to remains/, and removes the rest of sandboxes/, but for the folders that are still
 * running. That filter may be NULL. Close *out whatever the outcome. */
int remains_open(const char *engine_dir, name_filter *is_running, void *context, struct remains *out,
                 struct error *err);
/* The same for a process that only reads them. */
int remains_attach(const char *engine_dir, struct remains *out, struct error *err);
void remains_close(struct remains *remains);

/* Writes origins/NAME. */
int origin_write(const struct remains *remains, const char *name, const struct origin *origin,
                 struct error *err);
/* *ret points into *bytes. Its objects are set whatever the outcome. -ENOENT if there are no such remains. */
int origin_read(const struct remains *remains, const char *id, struct buffer *bytes, struct origin *ret,
                struct error *err);

void mark_choose_name(struct mark *mark, const char *folder);
/* Removes a dead sandbox's mark, unless it was abandoned. Returns whether its folder may go. */
bool mark_remove(const struct remains *remains, struct mark *mark);
/* A failure is logged; the next start removes what is left. */
void folder_discard(int dir_fd, const char *folder);
/* Returns whether they had an origin, which is now gone. */
bool remains_remove(const struct remains *remains, const char *id);

/* Makes the stored snapshot, unless an earlier try did. */
typedef int remains_storer(struct engine *engine, const char *id, const char *snapshot_id,
                           const struct origin *origin, struct error *err);
/* What both engines do for engine_remains_store. */
int remains_store(enum engine_kind kind, const struct remains *remains, const char *id,
                  const char *snapshot_id, table_editor *edit, remains_storer *store, struct error *err);
