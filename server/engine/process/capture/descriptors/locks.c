/* fdinfo lists locks as "lock: 1: POSIX ADVISORY WRITE 123 00:2f:456 0 EOF". */
#include "engine/process/capture/capture.h"

#include <stdio.h>
#include <string.h>

int locks_save(struct state *state, const struct descriptor *descriptor, bool first, struct error *err)
{
    for (const char *line = descriptor->info; (line = strstr(line, "\nlock:")); line++) {
        char kind[16], access[16], start[24], end[24];
        if (sscanf(line, " lock: %*s %15s %*s %15s %*s %*s %23s %23s", kind, access, start, end) != 4)
            return refuse(err, "a lock of an unknown kind cannot be captured");

        struct saved_lock lock = {.fd = descriptor->number,
                                  .exclusive = strcmp(access, "WRITE") == 0,
                                  .start = strtoll(start, NULL, 10)};
        lock.length = strcmp(end, "EOF") == 0 ? 0 : strtoll(end, NULL, 10) - lock.start + 1;
        if (strcmp(kind, "POSIX") == 0)
            lock.kind = LOCK_KIND_POSIX;
        else if (strcmp(kind, "OFDLCK") == 0)
            lock.kind = LOCK_KIND_OPEN_FILE;
        else if (strcmp(kind, "FLOCK") != 0)
            return refuse(err, "a file lease cannot be captured");
        /* A POSIX lock belongs to a process, and the others to the open file. */
        if (first || lock.kind == LOCK_KIND_POSIX)
            *table_add(state->locks) = lock;
    }
    return 0;
}
