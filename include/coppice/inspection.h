/* What an engine can tell about a sandbox without its help: the files it changed, and what it uses. */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>
#include <stdint.h>

enum change_kind {
    CHANGE_NONE,
    CHANGE_ADDED,
    CHANGE_MODIFIED, /* in contents, type, mode or owner; times do not count */
    CHANGE_DELETED,
};

enum file_type {
    FILE_REGULAR,
    FILE_DIRECTORY,
    FILE_SYMLINK,
    FILE_OTHER,
};

/* The type and size are the parent's if it was deleted. Only regular files and links have a size. */
struct file_change {
    const char *path;
    enum change_kind kind;
    enum file_type type;
    uint64_t size_bytes;
};

/* One path in the parent and now. A link's contents are its target, and other types have none. */
struct file_versions {
    enum change_kind kind;
    bool too_large; /* so the contents are cut short */
    bool has_before, has_after;
    struct buffer before, after;
};

struct usage {
    uint64_t private_bytes; /* resident, and mapped by one process alone */
    uint64_t shared_bytes;  /* resident, and mapped by others too; counted for each process */
    uint64_t cpu_ms;        /* since it was last restored */
    uint64_t disk_bytes;    /* likewise */
    uint64_t processes;
};
