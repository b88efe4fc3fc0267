/* Writes the audit trail in batches, on a thread of its own. Call everything from the loop thread; only
 * trail_open blocks. */
#pragma once

#include "coppice/audit.h"

struct trail;

/* With 0 days it records nothing, and leaves what is there. */
int trail_open(uv_loop_t *loop, const char *data_dir, int64_t retention_days, struct trail **ret,
               struct error *err);
void trail_add(struct trail *trail, const struct audit_entry *entry);
/* Reports once what has been added can be read, or could not be written. */
void trail_catch_up(struct trail *trail, done_callback *done, void *context);
const char *trail_path(const struct trail *trail);
/* Whether it has nothing left to write or report. Having been asked, it stops retrying failed writes. */
bool trail_drain(struct trail *trail);
/* trail_drain must hold, unless the loop has not run since trail_open. Accepts NULL. */
void trail_close(struct trail *trail);
