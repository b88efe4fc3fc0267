/* Moving a snapshot to another server, as a stream of bytes. The rules in core.h apply. */
#pragma once

#include "coppice/snapshot.h"

#define TRANSFER_MAX_OPEN 4

struct export_reader {
    void (*on_bytes)(void *context, const char *bytes, size_t length);
    done_callback *on_end;
};

/* operation_pause holds it back. The snapshot may be deleted meanwhile. */
struct operation *snapshot_export(struct snapshot *snapshot, bool with_image,
                                  const struct export_reader *reader, void *context, struct error *err);

struct import_writer {
    void (*on_drain)(void *context);
    snapshot_callback *on_end; /* once it is durable; a failure may come before import_finish */
};

/* Makes a kept snapshot that is a root of the lineage. Without a name, it keeps the one it had. */
struct operation *snapshot_import(struct core *core, const char *name, const struct import_writer *writer,
                                  void *context, struct error *err);
/* False asks the caller to wait for on_drain. */
bool import_append(struct operation *operation, const void *bytes, size_t length);
void import_finish(struct operation *operation);
