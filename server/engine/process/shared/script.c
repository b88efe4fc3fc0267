#include "engine/process/shared/script.h"

#include "engine/process/shared/kernel/processor.h"

#include <string.h>

/* Enough for the processor's extended state. */
#define ALIGNMENT 64

void script_begin(struct script *script, uint64_t base)
{
    *script = (struct script){.base = base};
    size_t size;
    const void *interpreter = processor_script_interpreter(&size);
    script_add(script, interpreter, size);
}

void script_free(struct script *script)
{
    buffer_free(&script->image);
}

uint64_t script_add(struct script *script, const void *bytes, size_t size)
{
    uint64_t address = script->base + script->image.length;
    size_t padded = (size + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    char *room = memset(buffer_reserve(&script->image, padded), 0, padded);
    if (bytes)
        memcpy(room, bytes, size);
    buffer_commit(&script->image, padded);
    return address;
}

void *script_at(const struct script *script, uint64_t address)
{
    return script->image.data + (address - script->base);
}
