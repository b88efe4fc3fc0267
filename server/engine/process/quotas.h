/* Bounds each sandbox's files by a project quota, where the file system enforces those and the server is
 * root. The kernel lets no process in a user namespace change a file's project.
 *
 * A project's ID is random, since other servers may share the file system, and is kept only on its folders.
 */
#pragma once

#include "coppice/error.h"

#include <stdint.h>

struct engine;

/* Sets engine->quota_bytes if quotas work on its folder, and otherwise logs why not. */
void quotas_open(struct engine *engine, uint64_t limit_bytes);

/* These take a berth's or a sandbox's folder, and do nothing without quotas. */

/* It must hold only folders. What is later put beside those, as a capture's copies are, is not charged. */
int quota_impose(const struct engine *engine, int parent_fd, const char *folder, struct error *err);
/* Due before the folder is removed, or the file system keeps a record for ever. */
void quota_lift(const struct engine *engine, int parent_fd, const char *folder);

/* Lifts those of all that an earlier run left in a folder of such folders. */
void quotas_lift_abandoned(const char *path);
