/* The dialects that share the port. They translate between a wire protocol and the core, and nothing more. */
#pragma once

#include "coppice/engine_kind.h"
#include "coppice/limits.h"

#include <stdint.h>

struct core;
struct http_request;
struct net;

#define VIEW_KEY_LENGTH 45

struct api {
    struct core *core;
    struct net *net; /* while it serves sandboxes */
    const char *key;
    char view_key[VIEW_KEY_LENGTH + 1]; /* opens only what changes nothing */
    const char *domain;                 /* of the sandboxes' host names, without a port */
    const char *hosts;                  /* further names that it answers to, as in --hosts; may be NULL */
    struct replays *replays;            /* of requests with an Idempotency-Key */
    /* The size of a sandbox: its limits, or the machine's size where that is less. */
    int64_t cpu_count;
    int64_t memory_mib;
    int64_t disk_mib;
};

/* What a sandbox that asked for this size really has. */
struct sandbox_size api_granted_size(const struct api *api, enum engine_kind engine,
                                     struct sandbox_size asked);

/* Borrows the key, and derives the view-only key from it. */
void api_set_key(struct api *api, const char *key);

/* Reads the replies that earlier servers kept. Blocks. */
void api_load_replays(struct api *api, const char *data_dir);
/* Ends the requests that have outlived their clients. Due before core_close. */
void api_forget_replays(struct api *api);

/* An http_handler, whose context is a struct api. */
void api_handle(struct http_request *request, void *context);

/* Answers the programs inside sandboxes, with connections of this net. Given NULL it stops, which is due
 * before net_close. */
void api_serve_sandboxes(struct api *api, struct net *net);
