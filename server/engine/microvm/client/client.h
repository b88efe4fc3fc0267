/* The server's side of the microvm engine: each call of coppice/engine.h goes to coppice-machines. Those that
 * may not block wait only for it to look something up. */
#pragma once

#include "engine/engines.h"
#include "engine/microvm/protocol.h"
#include "engine/remains.h"

#include <stdatomic.h>

struct engine {
    char *dir;
    int session_fd;
    struct remains remains;
    char *shortfall;
    bool makes_links;
    atomic_size_t sandbox_count;
};

struct engine_snapshot {
    enum engine_kind kind;
    uint64_t handle;
    char id[ENGINE_MAX_ID_LENGTH + 1];
    uint64_t ram_bytes;
    char *image_dir;
    struct buffer table;
};

/* A sandbox's one probe, which lasts until it and all who opened the probe have let go. */
struct engine_probe {
    enum engine_kind kind;
    uint64_t handle;
    atomic_uint users;
};

/* session.c */

struct engine *machines(void);
/* Starts a request, to which more fields may be added. `id` may be NULL. */
struct letter machines_request(enum machines_call type, uint64_t handle, const char *id);
/* Replaces the request with its reply. Given an agent, its `thawed` may be called meanwhile. */
int machines_ask(struct letter *letter, const struct parked_agent *agent, struct error *err);
/* For a call that cannot fail, and whose only field is a flag, if any. */
void machines_tell(enum machines_call type, uint64_t handle, const char *id, bool flag);

/* snapshots.c */

struct engine_snapshot *machines_take_snapshot(struct wire_reader *in, const char *id);
