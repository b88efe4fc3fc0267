#pragma once

#include "coppice/files.h"
#include "coppice/wire.h"

/* What the agent need not be asked. `user` may be NULL. */
int file_request_check(const struct sandbox *sandbox, const char *path, const char *user, struct error *err);

/* Each takes a whole record, and borrows its text from it. The caller frees the metadata of the entry, which
 * it zeroed, whatever the outcome. */
bool file_entry_decode(struct wire_reader record, struct file_entry *ret);
bool file_event_decode(struct wire_reader record, struct file_event *ret, struct file_entry *ret_entry);
