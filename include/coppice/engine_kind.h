/* The engines. A server offers one or both, and a snapshot's descendants all have its engine. */
#pragma once

#include <stdbool.h>

enum engine_kind {
    ENGINE_PROCESS,
    ENGINE_MICROVM,
    ENGINE_KINDS,
};

static inline const char *engine_name(enum engine_kind kind)
{
    return kind == ENGINE_MICROVM ? "microvm" : "process";
}

/* ENGINE_KINDS if there is none of that name. */
enum engine_kind engine_named(const char *name);
bool engine_is_offered(enum engine_kind kind);
enum engine_kind engine_default(void);
/* Whether its sandboxes can have lower limits than the server's. It must be open, or else this is false. */
bool engine_can_shrink(enum engine_kind kind);
