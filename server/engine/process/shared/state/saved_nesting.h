/* The stored records of the namespaces that a sandbox's programs have made. The rules in state.h apply.
 *
 * A namespace is named by its row plus one, so that 0 is the sandbox's own. */
#pragma once

#include "coppice/table.h"
#include "engine/process/shared/state/saved_owner.h"

enum namespace_kind {
    NAMESPACE_USER,
    NAMESPACE_PID,
    NAMESPACE_MOUNT,
    NAMESPACE_NETWORK,
    NAMESPACE_IPC,
    NAMESPACE_UTS,
    NAMESPACE_CGROUP,
    NAMESPACE_KINDS,
};

/* Owners and parents come first. */
struct saved_namespace {
    uint32_t kind;
    uint32_t owner;  /* a user namespace: of one of that kind, its parent */
    uint32_t parent; /* of a PID namespace */

    uint32_t creator_uid, denies_setgroups;
    int32_t max_user_namespaces;
    struct span uid_map, gid_map; /* texts, in the IDs of the owner */

    uint32_t loopback_is_up;
    uint32_t has_own_domain_name; /* or else it is the sandbox's ID */
    struct span host_name, domain_name;
    struct range mounts; /* in an order in which they can be made, so the root is first */
};

/* What a thread, process, group or session is called in a PID namespace. Sorted by the first two fields. */
struct saved_nested_id {
    int32_t id;
    uint32_t ns;
    int32_t number;
};

struct saved_mount {
    uint32_t file_system; /* NO_ROW for one of the sandbox's own */
    uint32_t attributes;  /* MOUNT_ATTR_* */
    struct span source;   /* a path in that file system, or in the sandbox */
    struct span target;
    uint32_t is_late; /* it is of a proc, or lies on one, and so waits for a PID namespace */
};

enum file_system_kind {
    FILE_SYSTEM_TMPFS,
    FILE_SYSTEM_PROC,
    FILE_SYSTEM_DEVPTS,
};

struct saved_file_system {
    uint32_t kind;
    uint32_t pid_namespace;
    struct span options;  /* a text with commas */
    struct range entries; /* folders come before what is in them */
};

/* A name in a tmpfs. */
struct saved_entry {
    struct span path;
    struct span target;       /* of a symbolic link */
    struct saved_owner owner; /* with the type in its mode */
    uint32_t contents;        /* a node, for a regular file */
    uint32_t first_name;      /* an earlier entry with the same inode, or else this one */
    uint32_t by_inode;        /* the entry that would be in this place, were they sorted by inode */
    uint32_t is_deleted;      /* only a mount still has it */
    uint32_t unused;
    uint64_t inode;
    int64_t times[4]; /* access and modification, as utimensat takes them */
};
