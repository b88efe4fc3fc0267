/* The files of /proc/PID, in which a sandbox chooses the names. */
#include "engine/process/shared/kernel/procfs.h"
#include "../support/input.h"
#include "engine/process/shared/kernel/maps.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_free char *text = input_copy(data, size);
    const char *end = text + size;
    assert(strlen(procfs_field(text, "Name")) <= size);
    procfs_number(text, "SigBlk", 16);
    procfs_inline_number(text, " ino:", 16);
    procfs_inner_id(text, "NSpid");
    procfs_stat_field(text, 22);

    char *rest = text;
    for (const char *line; (line = strsep(&rest, "\n"));) {
        struct maps_line mapping;
        if (maps_parse_line(line, &mapping) && !maps_is_vdso_part(mapping.name))
            assert(mapping.name >= line && mapping.name + strlen(mapping.name) <= end);
    }
    return 0;
}
