/* The zygote is a process that keeps one snapshot's memory as ordinary private pages. Every process of a
 * child is forked from it, so the child shares those pages copy-on-write and yet each mapping is of its true
 * kind: MADV_DONTNEED, mremap, stack growth and the rest behave as they did in the source, with nothing to
 * intercept.
 *
 * Once, as the server's user:
 *   jail      a mount namespace with only the engine's objects
 *   inherit   if it is a fork of a related zygote's spawner, keep the pages that they have in common
 *   stage     map every private mapping and load its pages, at its final address if that is free
 *   compile   write each process's script
 * For each child, in a forkserver (a fork of the zygote that serves one request at a time):
 *   trampoline     enter the slot's cgroup and namespaces; clone PID 1 into the rest
 *   init      enter the root, open the saved files, fork the tree, exec the agent
 *   script    drop the zygote's memory, start the threads, report, and wait
 *   forkserver      once all have reported, release them together
 *
 * No code of the sandbox runs before that release. From the clone on, nothing may allocate: PID 1 borrows the
 * forkserver's heap and never gives it back. */
#pragma once

#include "engine/process/shared/births.h"
#include "engine/process/shared/script.h"
#include "engine/process/shared/state/state.h"
#include "engine/process/shared/zygote_protocol.h"

#include <sched.h>
#include <signal.h>
#include <stdatomic.h>

#define MAX_VDSO_PARTS 4
#define HUGE_PAGE_BYTES (2 * MIB)
/* Below this lie the descriptors of a forkserver, and those that PID 1 opens in passing. */
#define FIRST_SPARE_FD 24
#define BARE_MOUNTS_FD (FIRST_SPARE_FD - 1)

struct process_plan {
    struct region arena; /* addresses that no process uses: the script, then mappings on their way */
    uint64_t first_step;
    uint32_t birth;
};

/* An arena, or mappings at their final addresses. No birth outside the bounds needs it. */
struct owned_region {
    uint64_t start, end;
    uint32_t first_birth, last_birth;
};

/* What makes an inherited mapping into another process's. Only its pages are staged. */
struct patch {
    TABLE(struct saved_extent) pages;
    TABLE(struct region) holes;
    uint64_t bytes; /* of the pages */
};

/* See migration/sqlite_keys.c. */
struct sqlite_key {
    int32_t pid;
    uint32_t file;
    uint64_t *numbers; /* in the staged memory */
};

/* Descriptor numbers that only a sandbox with nested namespaces has. */
struct nesting_fds {
    int *namespaces;                   /* the sandbox's own, by kind, and then each nested one */
    int *file_systems;                 /* a mount of each */
    int root;                          /* the sandbox's; otherwise AT_FDCWD */
    int proc;                          /* in which settings can be written */
    int workshop;                      /* a mount namespace that has everything that is bound */
    int turn, requests[2], answers[2]; /* see registrar.c */
};

struct zygote {
    struct state state;
    struct births births;
    uid_t first_id;
    bool rootless;
    bool is_lasting;
    bool allows_nesting;

    struct region *memory_files; /* mapped for reading, and left out of every child */
    TABLE(struct deferred_file) deferred;
    struct region vdso[MAX_VDSO_PARTS];
    size_t vdso_parts;
    uint64_t *staged_at;        /* for each mapping */
    struct patch **patches;     /* for each mapping; NULL for most */
    bool *inherited;            /* for each extent: its pages come from a spawner, or from another process */
    struct process_plan *plans; /* for each process */
    TABLE(struct owned_region) owned;
    TABLE(struct sqlite_key) sqlite_keys;

    /* Descriptor numbers that no saved process uses for another file, so that all can be put in place in any
     * order. */
    int report_fd, release_fd, channel_fd, agent_fd;
    int *file_fds, *node_fds, *pipe_fds, *terminal_fds, *socket_fds;
    TABLE(int) spare_pipe_fds; /* those that are no file's */
    int *stand_in_fds;     /* for each socket: -1 unless its peer has closed and left it something to read */
    int *terminal_gap_fds; /* MAX_TERMINALS of them, if there are any terminals */
    struct nesting_fds nesting;
    uint32_t *first_descriptors; /* for each file; NO_ROW if it has none */

    bool processes_must_meet; /* some step needs every process to exist */
    atomic_uint *arrivals;    /* shared by a forkserver and the child that it is building */
};

/* What each process writes to report_fd, once. A step_report with no position means ready. */
struct failure_report {
    struct step_report step;
    struct error error;
};
#define FAILED_BEFORE_SCRIPT 1

static inline bool lies_within(uint64_t start, uint64_t size, uint64_t outer_start, uint64_t outer_size)
{
    return start - outer_start <= outer_size && size <= outer_size - (start - outer_start);
}

/* -1 for a row that the state lacks. */
static inline int file_fd(const struct zygote *zygote, uint32_t file)
{
    return file < zygote->state.files.count ? zygote->file_fds[file] : -1;
}

/* The new process is the server's child too. */
static inline pid_t fork_sibling(void)
{
    return (pid_t)syscall(SYS_clone, CLONE_PARENT | SIGCHLD, 0, 0, 0, 0);
}

/* main.c: reads and closes a memfd of the server's. */
int read_input(int fd, struct buffer *out, struct error *err);

/* filters.c: *ret_listener_fd is left alone unless nesting is allowed. */
int filters_load(const struct zygote *zygote, uint64_t cookie, int *ret_listener_fd, struct error *err);

/* jail.c */
int jail_enter(const struct zygote *zygote, const char *engine_dir, struct error *err);

/* bare_mounts.c */
/* From within the jail. It becomes BARE_MOUNTS_FD, which derived zygotes keep. */
int bare_mounts_create(const struct zygote *zygote, struct error *err);
/* From /dev to dev in the working folder. */
int bare_mounts_bind_devices(struct error *err);

/* contents.c */
int contents_open(struct zygote *zygote, struct error *err);
int contents_load_mapping(const struct zygote *zygote, const struct saved_mapping *mapping, uint64_t address,
                          struct error *err);
/* The same for every staged mapping, on every processor. Unlike the others, this allocates. */
int contents_load_staged(const struct zygote *zygote, struct error *err);
int contents_fill_node(const struct zygote *zygote, const struct saved_node *node, int fd, struct error *err);

/* deferred.c */
int deferred_receive(struct zygote *zygote, size_t count, struct error *err);
/* -1 if the extent is in its memory file. */
int deferred_pages_fd(const struct zygote *zygote, const struct saved_extent *extent);
/* Once the memory is staged. */
int deferred_start_writers(struct zygote *zygote, pid_t writers[ZYGOTE_MAX_DEFERRED], struct error *err);

/* stage.c */
#define SCRIPT_MAX_BYTES (64 * MIB)
/* `base` may be NULL. */
int stage_memory(struct zygote *zygote, const struct zygote *base, int view_fd, struct error *err);
bool mapping_is_staged(const struct saved_mapping *mapping);
uint64_t mapping_staged_bytes(const struct zygote *zygote, const struct saved_mapping *mapping);
void regions_sort(struct region *regions, size_t count);

/* patches.c */
/* `mapping` lies within `base`. NULL if they differ too much. */
struct patch *patch_between(const struct state *state, const struct saved_mapping *base,
                            const struct saved_mapping *mapping);
const struct patch *patch_of(const struct zygote *zygote, const struct saved_mapping *mapping);

/* large_pages.c */
bool mapping_is_large_and_dense(const struct zygote *zygote, const struct saved_mapping *mapping);
/* Puts parts of huge pages in the place of the middling mappings, once they are staged and still empty. */
int large_pages_pack(const struct zygote *zygote, struct error *err);
/* The heap grows with the number of processes, and is copied for each. Call these at the start, and when it
 * is complete. */
void large_pages_gather_heap(void);
void large_pages_collapse_heap(void);

/* spawner.c */
/* Takes the descriptor. Returns like fork, but 0 only in the zygotes that the spawner forks. */
pid_t spawner_start(const struct zygote *zygote, int spawner_fd);
/* Stages the mappings that can be made from the base's, and unmaps the rest of those. */
int spawner_inherit(struct zygote *derived, const struct zygote *base, struct error *err);

/* migration/listings.c: returns like lseek. */
off_t listing_seek_to_rest(int fd, const uint32_t *hashes, size_t count);

/* migration/sqlite_keys.c: once the memory is staged; then in each process of a child. */
bool sqlite_keys_may_be_stale(const struct state *state);
void sqlite_keys_find(struct zygote *zygote);
int sqlite_keys_relocate(const struct zygote *zygote, const struct saved_process *process, struct error *err);

/* compile*.c */
struct compiler {
    const struct zygote *zygote;
    const struct state *state;
    const struct saved_process *process;
    bool has_common_filters; /* so its leader installs them for all its threads */
    struct script script;
    struct error *err;
};
int compile_scripts(struct zygote *zygote, struct error *err);
void raise_flag(struct buffer *steps, uint64_t flag);
void await_flag(struct buffer *steps, uint64_t flag);
int compile_memory(struct compiler *compiler, struct buffer *steps);
void compile_credentials(struct compiler *compiler, const struct saved_credentials *saved,
                         struct buffer *steps);
void compile_thread_state(struct compiler *compiler, const struct saved_thread *thread, struct buffer *steps);
void compile_signals(struct compiler *compiler, struct buffer *steps);
void compile_recipients(struct compiler *compiler, struct buffer *steps);
void compile_timers(struct compiler *compiler, struct buffer *steps);
void compile_pending_signals(struct compiler *compiler, struct range signals, int32_t tid,
                             struct buffer *steps);
/* Adds saved bytes to the script; 0 if the span is bad, which makes the step that uses it fail. */
uint64_t compile_span(struct compiler *compiler, struct span span);

/* What the process calls one of the sandbox's PIDs. One that it cannot see makes the step that uses it fail.
 */
int32_t compile_pid(const struct compiler *compiler, int32_t id);
bool filters_are_common(const struct compiler *compiler);
void compile_filters(struct compiler *compiler, const struct saved_thread *thread, struct buffer *steps);

/* resume_x86_64.c */
int resume_prepare(struct error *err);
uint64_t resume_stack_pointer(const struct state *state, const struct saved_thread *thread);
/* Ends a thread's steps with its return into the saved program. */
int compile_resume(struct compiler *compiler, const struct saved_thread *thread, struct buffer *steps);

/* vdso_x86_64.c: makes the image of another kernel's vDSO call this one's, given where that will be. */
bool vdso_redirect(char *image, size_t size, uint64_t new_address);

/* forkserver.c */
_Noreturn void forkserver_serve(struct zygote *zygote);

/* trampoline.c: fills in the reply's PIDs, and returns a pidfd of PID 1. */
struct init_arguments;
int trampoline_start_init(const struct zygote_request *request, const int fds[MESSAGE_MAX_FDS],
                          struct init_arguments *arguments, struct zygote_reply *reply);

/* init.c */
struct init_arguments {
    const struct zygote *zygote;
    const char *sandbox_id;
    int root_mount_fd, sys_mount_fd, report_fd, release_fd, channel_fd;
    unsigned serial;
    bool has_unified_cgroup;
};
int init_main(void *opaque);
int write_number(int dir_fd, const char *path, int value, struct error *err);
_Noreturn void report_failure(const struct zygote *zygote, const struct error *err);
/* The capabilities that root in a sandbox may hold. */
extern const uint64_t SANDBOX_CAPABILITIES;

/* dontfork.c */
void dontfork_join_neighbours(struct zygote *zygote);
/* Lets the next forks copy the mappings of the births in [first, end) only. */
int dontfork_except(const struct zygote *zygote, uint32_t first, uint32_t end, struct error *err);

/* tree.c: for PID 1. */
int tree_create(const struct zygote *zygote, struct error *err);

/* numbering.c */
int files_plan(struct zygote *zygote, struct error *err);
bool process_holds_first(const struct zygote *zygote, const struct saved_process *process, uint32_t file);

/* files.c */
int files_open(const struct zygote *zygote, unsigned serial, struct error *err);
/* Moves a descriptor to one of the spare numbers. Takes -1, as the result of a failed call. */
int move_fd(int fd, int number);
/* Gives a newly opened file its spare number, flags and offset. Takes -1 too. */
int file_put_in_place(const struct zygote *zygote, const struct saved_file *file, int fd);
/* Like open, for PID 1, which shares the forkserver's memory and so must never be led into /proc. */
int open_saved_path(const char *path, int flags);
/* The same for a NODE_PATH, in its mount namespace. */
int open_saved_node(const struct zygote *zygote, const struct saved_node *node, int flags);
int set_owner(int fd, struct saved_owner owner);

/* nodes.c, pipes.c, sockets.c: create the objects under their spare numbers; open one file of them. */
int nodes_create(const struct zygote *zygote, struct error *err);
/* Makes the next file that is created with an inode's type that inode. Returns like ioctl. */
int reuse_inode(uint64_t inode);
int node_open(const struct zygote *zygote, const struct saved_file *file);
int pipes_create(const struct zygote *zygote, unsigned serial, struct error *err);
int pipe_open(const struct zygote *zygote, const struct saved_file *file);
int sockets_create(const struct zygote *zygote, struct error *err);
/* Once every file is open. */
int pipes_finish(const struct zygote *zygote, struct error *err);
int sockets_finish(const struct zygote *zygote, struct error *err);

/* terminals.c */
int terminals_create(const struct zygote *zygote, struct error *err);
int terminal_open(const struct zygote *zygote, const struct saved_file *file);
/* Once every file is open. */
void terminals_bar_others(const struct zygote *zygote);
/* For a session's leader, before it forks; then for each process, once it is in its group. */
int terminal_take_control(const struct zygote *zygote, const struct saved_process *leader, struct error *err);
int terminal_settle(const struct zygote *zygote, const struct saved_process *process, struct error *err);

/* events.c */
int event_file_open(const struct state *state, const struct saved_file *file);
int inotify_add_watches(const struct zygote *zygote, const struct saved_file *file, struct error *err);
const struct saved_epoll_target *epoll_targets(const struct state *state, const struct saved_file *file,
                                               size_t *ret_count);
bool epoll_target_is_spent(const struct saved_epoll_target *target);
int epoll_add_target(const struct zygote *zygote, const struct saved_file *file,
                     const struct saved_epoll_target *target, struct error *err);

/* late_files.c */
bool file_is_late(const struct saved_file *file);
int late_files_open(const struct zygote *zygote, const struct saved_process *process, struct error *err);

/* ipc.c */
int ipc_create(const struct zygote *zygote, struct error *err);

/* clocks.c */
int clocks_catch_up(const struct saved_sandbox *saved, struct error *err);
