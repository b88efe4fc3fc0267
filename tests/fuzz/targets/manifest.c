/* A snapshot's manifest, in the notation of input.h. What passes the check is then used without any. */
#include "core/snapshot/manifest.h"
#include "../support/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    scoped_buffer struct buffer fields = {0}, encoded = {0};
    fields_from_notation(&fields, (struct wire_reader){.next = (const char *)data, .left = size});
    scoped_free char *bytes = input_copy(fields.data, fields.length);
    struct manifest manifest, again;
    if (manifest_decode(bytes, fields.length, &manifest, &err) < 0)
        return 0;

    struct wire_reader table = manifest_commands(&manifest);
    for (struct wire_command entry; wire_get_command(&table, &entry);) {
        struct command_config config;
        assert(config_decode(entry.config, &config) || entry.flags & WIRE_INTERPRETER);
        config_release(&config);
    }
    assert(wire_is_complete(&table));

    scoped_pairs struct pairs env = {0};
    pairs_decode(&manifest.env, &env);
    manifest_encode(&encoded, &env, manifest.defaults, manifest.prelude, manifest.contexts, manifest.table);
    assert(manifest_decode(encoded.data, encoded.length, &again, &err) == 0);
    return 0;
}
