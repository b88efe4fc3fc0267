/* Everything that a snapshot knows about a sandbox, except the contents of its pages and files.
 *
 * These records are the stored format. A later release may append a field to a record, where zero must mean
 * what older snapshots meant, or add a table; it raises STATE_VERSION when it does. Nothing is reordered or
 * reused. PIDs and user IDs are the ones seen inside the sandbox. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/error.h"
#include "engine/process/shared/kernel/boot_id.h"
#include "engine/process/shared/state/saved_events.h"
#include "engine/process/shared/state/saved_ipc.h"
#include "engine/process/shared/state/saved_nesting.h"
#include "engine/process/shared/state/saved_owner.h"
#include "engine/process/shared/state/saved_socket.h"
#include "engine/process/shared/state/saved_terminal.h"
#include "engine/process/shared/state/saved_tracing.h"
#include "volume/volume.h"

#include <stdbool.h>
#include <sys/stat.h>

#define STATE_VERSION 3
#define STATE_MAX_BYTES (512 * MIB)

#define PAGE_BYTES ((uint64_t)4096)
#define SIGNAL_COUNT 64
#define LIMIT_COUNT 16
#define NO_ROW UINT32_MAX

/* The name of the mapping that a restore leaves in each process; a capture leaves it out. */
#define RESTORER_NAME "coppice-restorer"
#define RESTORER_MAPPING "/memfd:" RESTORER_NAME " (deleted)"

static inline uint64_t page_aligned(uint64_t size)
{
    return (size + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
}

struct region {
    uint64_t start, size;
};

/* The only row of its table. */
struct saved_sandbox {
    struct span image_dir, image_id, agent_table;
    struct saved_owner unused;
    int32_t last_pid;
    uint64_t processor_features;
    uint32_t vdso_checksum;
    uint32_t had_rootless_layers;
    int64_t monotonic_ns, boottime_ns;
    struct boot_id boot_id;
    struct span files; /* a struct version; empty in format 2, which has layers */
    uint64_t device;   /* of its files, as its processes know it */
    struct span vdso;  /* the code that its processes call; empty in format 2 */
};

/* Only in format 2; topmost first. See migration/. */
struct saved_layer {
    struct span name; /* among the engine's objects */
    uint64_t unused;
};

/* A memory file, by its name among the engine's objects. */
struct saved_object {
    struct span name;
};

/* A run of pages. Pages in no extent are zero, or as the mapped file has them. */
struct saved_extent {
    uint64_t position; /* an address in a mapping, an offset in a node */
    uint64_t size;
    uint64_t stored_at;
    uint32_t memory_file, unused;
};

enum node_kind {
    NODE_PATH,    /* has a name in the sandbox's files */
    NODE_DELETED, /* lost that name. It is still among the files if it has an inode, or else in extents */
    NODE_MEMFD,   /* in extents; also stands in for shared anonymous memory */
    NODE_DELETED_FOLDER,
    NODE_CONTENTS, /* only extents, for an entry of a nested tmpfs */
};

/* A file that is open or mapped. */
struct saved_node {
    uint32_t kind;
    uint32_t is_device; /* means something only with an inode */
    struct span path;
    struct saved_owner owner;
    uint32_t seals;
    uint64_t size;
    struct range extents;
    uint64_t inode; /* 0 unless it is among the sandbox's files */
    int64_t changed_ns;
    /* Its seals forbid new writable mappings. So if a process has one, it adds them, through this file. */
    int32_t sealing_pid;
    uint32_t sealing_file;

    /* Where a NODE_PATH was opened. Its `path` is the sandbox's name for it, if it has one. */
    struct span nested_path;
    uint32_t mount_namespace, unused;
};

static inline int64_t change_time_ns(const struct stat *status)
{
    return (int64_t)((uint64_t)status->st_ctim.tv_sec * 1000000000 + (uint64_t)status->st_ctim.tv_nsec);
}

enum mapping_kind {
    MAPPING_ANONYMOUS,
    MAPPING_CODE,         /* private, and made once by the zygote; source is a node */
    MAPPING_SHARED_FILE,  /* source is a file */
    MAPPING_KERNEL,       /* the vDSO and its data, in the kernel's order */
    MAPPING_SYSTEM_V,     /* source is a segment's ID */
    MAPPING_PRIVATE_FILE, /* made by each child, so that it sees the child's writes; source is a file */
};

enum mapping_flag {
    MAPPING_GROWS_DOWN = 1 << 0,
    MAPPING_NO_RESERVE = 1 << 1,
    MAPPING_DONT_FORK = 1 << 2,
    MAPPING_WIPE_ON_FORK = 1 << 3,
    MAPPING_DROPPABLE = 1 << 4,
    MAPPING_DONT_DUMP = 1 << 5,
    MAPPING_HUGE = 1 << 6,
    MAPPING_NOT_HUGE = 1 << 7,
    MAPPING_LOCKED = 1 << 8,
    MAPPING_MAY_WRITE = 1 << 9,
};

struct saved_mapping {
    uint64_t start, size, file_offset;
    uint32_t kind, flags, protection, source;
    struct range extents;
};

enum file_kind {
    FILE_NODE,
    FILE_PIPE,
    FILE_SOCKET,
    FILE_EVENTFD,
    FILE_TIMERFD,
    FILE_SIGNALFD,
    FILE_EPOLL,
    FILE_INOTIFY,
    FILE_PIDFD,
    FILE_PROC,
    FILE_TERMINAL_MASTER,
    FILE_TERMINAL,
};

/* Who is signalled about an open file, as F_GETOWN_EX and F_GETSIG tell. */
struct saved_recipient {
    int32_t kind, id; /* nobody, if the ID is 0 */
    int32_t signal;
    uint32_t unused;
};

/* An open file description: what descriptors share after dup or fork. */
struct saved_file {
    uint32_t kind;
    uint32_t flags;      /* as F_GETFL gives them */
    uint32_t object;     /* a row in the table of its kind; for FILE_PROC, a mount namespace */
    uint32_t is_listing; /* only from format 2: see zygote/migration/listings.c */
    int64_t offset;
    struct span details;    /* for kinds that have no table */
    uint32_t awaits_writer; /* a FIFO's reader that sees no hang-up, though there may be no writer yet */
    uint32_t unused;
    uint64_t device, inode, size; /* only from format 2: see zygote/migration/sqlite_keys.c */
    struct saved_recipient recipient;
};

struct saved_descriptor {
    int32_t fd;
    uint32_t file;
    uint32_t close_on_exec;
};

enum lock_kind {
    LOCK_KIND_FLOCK,
    LOCK_KIND_POSIX,
    LOCK_KIND_OPEN_FILE,
};

struct saved_lock {
    int32_t fd;
    uint32_t kind, exclusive, unused;
    int64_t start, length;
};

struct saved_timer {
    int32_t id, clock;
    int32_t notification, signal, tid; /* as in struct sigevent */
    uint32_t unused;
    uint64_t value;
    int64_t setting[4]; /* struct itimerspec */
};

struct saved_pipe {
    struct saved_owner owner;
    uint32_t capacity;
    struct span unread;
    uint32_t fifo_node; /* NO_ROW for an anonymous pipe */
};

struct saved_signal {
    uint8_t info[128];
};

/* The layout that rt_sigaction takes. */
struct saved_action {
    uint64_t handler, flags, restorer, mask;
};

struct saved_credentials {
    uint32_t uid[4], gid[4]; /* real, effective, saved, file system */
    uint64_t inheritable, permitted, effective, bounding, ambient;
    struct span groups;
    uint32_t secure_bits, no_new_privileges;
};

struct saved_thread {
    int32_t tid;
    int32_t parent_death_signal;
    char name[16];
    struct span registers, extended_registers;
    uint64_t blocked_signals;
    struct range pending_signals;
    uint64_t signal_stack[3]; /* a stack_t */
    uint64_t clear_tid_address, robust_list, robust_list_size;
    uint64_t rseq_address;
    uint32_t rseq_size, rseq_signature;
    uint64_t timer_slack_ns;
    uint32_t personality;
    int32_t nice, policy;
    uint32_t unused;
    struct span affinity; /* empty if never narrowed */
    struct saved_credentials credentials;
    struct span seccomp_filters; /* its own, oldest first: see shared/seccomp.h */
};

enum process_state {
    PROCESS_RUNNING,
    PROCESS_ZOMBIE,
    PROCESS_STOPPED,
};

/* The first row is the agent, of which only the descriptors are kept. Parents come before their children. */
struct saved_process {
    int32_t pid, parent_pid, group, session;
    uint32_t state;
    int32_t wait_status; /* of a zombie; of a stopped process, 0 once its parent has collected it */
    int32_t exit_signal;
    uint32_t umask, dumpable, subreaper, huge_pages_disabled;
    int32_t oom_score_adjustment;
    uint32_t executable, working_folder, root_folder; /* files; the last is NO_ROW without a chroot */
    uint32_t continued; /* after a stop, and its parent has not collected that */
    char name[16];
    uint32_t zombie_uid[3], zombie_gid[3]; /* real, effective, saved; a live process has them by thread */
    uint64_t layout[11];                   /* the addresses that PR_SET_MM_MAP takes, in its order */
    struct span auxiliary_vector;
    struct saved_action actions[SIGNAL_COUNT];
    uint64_t limits[LIMIT_COUNT][2];
    int64_t interval_timers[3][4]; /* struct itimerval */
    struct range threads, mappings, descriptors, pending_signals, locks, timers;
    uint32_t has_terminal, terminal, in_foreground;
    uint32_t leader_has_exited; /* so it is not among the threads */
    uint32_t namespaces[NAMESPACE_KINDS];
    uint32_t children_pid_namespace; /* 0 if that is its own */
    uint32_t shares_folders;         /* its root, working folder and umask are its parent's, as by CLONE_FS */
};

/* A table's place in this list is its number in the file. */
#define STATE_TABLES(X) \
    X(struct saved_sandbox, sandbox) \
    X(struct saved_layer, layers) \
    X(struct saved_object, memory_files) \
    X(struct saved_process, processes) \
    X(struct saved_thread, threads) \
    X(struct saved_signal, signals) \
    X(struct saved_mapping, mappings) \
    X(struct saved_extent, extents) \
    X(struct saved_node, nodes) \
    X(struct saved_file, files) \
    X(struct saved_descriptor, descriptors) \
    X(struct saved_pipe, pipes) \
    X(struct saved_lock, locks) \
    X(struct saved_timer, timers) \
    X(struct saved_terminal, terminals) \
    X(struct saved_watch, watches) \
    X(struct saved_segment, segments) \
    X(struct saved_semaphore_set, semaphore_sets) \
    X(struct saved_socket, sockets) \
    X(struct saved_socket_option, socket_options) \
    X(struct saved_message, messages) \
    X(struct saved_passed_file, passed_files) \
    X(struct saved_queue, queues) \
    X(struct saved_queue_message, queue_messages) \
    X(struct saved_namespace, namespaces) \
    X(struct saved_nested_id, nested_ids) \
    X(struct saved_mount, mounts) \
    X(struct saved_file_system, file_systems) \
    X(struct saved_entry, entries) \
    X(struct saved_tracee, tracees)

struct state {
    struct buffer heap;
#define DECLARE_TABLE(type, name) TABLE(type) name;
    STATE_TABLES(DECLARE_TABLE)
#undef DECLARE_TABLE
};

void state_free(struct state *state);

/* Copies bytes into the heap, aligned for any record and followed by a NUL. */
struct span state_keep(struct state *state, const void *bytes, size_t size);
struct span state_keep_text(struct state *state, const char *text);

/* NULL if the span lies outside the heap. */
const void *state_bytes(const struct state *state, struct span span);
/* The same, and NULL unless the span has exactly this size. */
const void *state_record(const struct state *state, struct span span, size_t size);
bool state_spans_equal(const struct state *state, struct span a, struct span b);
/* Empty if the span lies outside the heap. */
const char *state_text(const struct state *state, struct span span);

/* NULL if it has layers instead. */
const struct version *state_files(const struct state *state);
void state_set_files(struct state *state, const struct version *files);
/* Whether a restore gives old inodes new names for a moment: see FILES_REUSE_INODE. */
bool state_reuses_inodes(const struct state *state);

const struct saved_process *state_find_process(const struct state *state, int32_t pid);
/* Its row, or NO_ROW. */
uint32_t state_find_memory_file(const struct state *state, const char *name);
/* A page counts once for each process that has it. */
uint64_t state_memory_bytes(const struct state *state);
/* The bytes that the extents take from each memory file. The caller frees it. */
uint64_t *state_weigh_memory_files(const struct state *state);

void state_encode(const struct state *state, struct buffer *out);
/* Refuses bytes that are cut short, damaged or from a later release, saying which. */
int state_decode(const void *bytes, size_t size, struct state *ret, struct error *err);
