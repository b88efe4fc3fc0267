/* The dialects that share the port. They translate between a wire protocol and the core, and nothing more. */
#pragma once

#include <stdint.h>

struct core;
struct http_request;

struct api {
    struct core *core;
    const char *key;
    /* Sandboxes share the machine, so E2B's description of one gives the machine's size. */
    int64_t cpu_count;
    int64_t memory_mib;
    int64_t disk_mib;
};

/* An http_handler, whose context is a struct api. */
void api_handle(struct http_request *request, void *context);
