/* A capture, on a thread of its own that has joined the sandbox's network and IPC namespaces:
 *
 *   RUNNING -> FROZEN -> RUNNING
 *
 * FROZEN: no task runs, so processes, descriptors and files describe one instant. Small memory is copied now.
 * A large process forks a twin, which keeps its pages as they are and is read once the source runs again.
 * Nothing in the source is changed for good, and every way out thaws it.
 *
 * Whatever is not understood is refused with ENOTSUP, never dropped. */
#pragma once

#include "engine/process/capture/freeze.h"
#include "engine/process/capture/kcmp.h"
#include "engine/process/capture/nesting/nesting.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/clocks.h"
#include "engine/process/shared/kernel/procfs.h"

#include <sys/stat.h>

/* How to know a file, a node, a pipe or a socket when it turns up again. */
struct identity {
    dev_t device;
    ino_t inode;
    pid_t pid; /* a descriptor that has it open */
    int fd;
};

struct known_node {
    dev_t device;
    ino_t inode;
    char *link;               /* its name as /proc gives it */
    struct region known_part; /* empty if the whole file was read */
    bool is_code;             /* it has an executable private mapping */
    bool may_have_dirty_pages;
};

struct twin {
    pid_t pid; /* on the host */
    int pidfd;
    uint32_t process;
    uint64_t private_bytes;
};

/* A descriptor with something to read that cannot be saved, such as events or a client's request. */
struct obstacle {
    pid_t pid;
    int fd;
};

/* What failed attempts tell the next. */
struct obstacles {
    TABLE(struct obstacle) list;
    int64_t patience_us, spent_us;
};

struct page_store;
struct socket_survey;

struct capture {
    struct engine_sandbox *sandbox;
    struct engine_snapshot *base; /* with which it may share pages; may be NULL */
    const struct parked_agent *agent;
    bool use_twins;
    atomic_bool is_thawed;            /* for good: the source no longer depends on the capture */
    bool is_last_attempt;             /* since the agent runs again and its table is stale */
    struct clock_offsets clock_shift; /* from the server's clocks to the sandbox's */

    struct obstacles *obstacles;
    struct freezer freezer;
    struct state state;
    struct page_store *pages;
    int root_fd;                  /* the sandbox's */
    struct socket_survey *survey; /* NULL until the first socket */
    struct nesting nesting;
    unsigned given_filters; /* how many seccomp filters every task starts with; 0 until it is needed */

    /* Each has a row for each row of the state's table of that name. */
    TABLE(struct identity) files;
    TABLE(struct identity) pipes;
    TABLE(struct identity) sockets;
    TABLE(struct known_node) nodes;
    TABLE(struct socket_note) socket_notes;
    TABLE(int) passed_fds; /* for passed_files: the server's descriptors of them, until the thaw */

    struct kcmp_set kernel_objects; /* open files, and what processes must not share */
    struct index files_by_node, nodes_by_inode, pipes_by_inode, sockets_by_inode, watches_by_inode;
    struct index earlier_threads; /* those of the sandbox's latest snapshot, by ID */

    TABLE(struct twin) twins;
    struct capture_report report;
};

/* One frozen process while it is being saved. */
struct subject {
    pid_t pid; /* on the host: that of its first task */
    uint32_t row;
    int memory_fd;
    TABLE(struct task *) tasks; /* the leader first if it lives, in the order of its saved threads */
    uint64_t vdso_address;
    bool has_filters; /* some thread has seccomp filters of its own */
    bool has_twin;
    bool twin_is_partial; /* it lacks some mapping, or the flags that say which are locked */
    uint64_t private_bytes;
};

/* Leaves room in the state for everything else. */
#define MAX_QUEUED_BYTES (STATE_MAX_BYTES / 2)

#define refuse(err, ...) error_set(err, ENOTSUP, __VA_ARGS__)
/* For what a running program soon leaves behind: the capture is tried again, and refused if it lasts. */
#define refuse_for_now(err, ...) error_set(err, EAGAIN, __VA_ARGS__)

static inline uint32_t inner_id(uint64_t host_id)
{
    return (uint32_t)(host_id - engine_first_id());
}

static inline struct saved_owner owner_of(const struct stat *status)
{
    /* Pipes and sockets of the server's own making belong to nobody in the sandbox. */
    uint32_t uid = inner_id(status->st_uid), gid = inner_id(status->st_gid);
    return (struct saved_owner){uid < SANDBOX_ID_COUNT ? uid : 0, gid < SANDBOX_ID_COUNT ? gid : 0,
                                status->st_mode & ALLPERMS};
}

/* capture.c: a clock as the sandbox sees it. */
int64_t sandbox_clock_ns(const struct capture *capture, clockid_t clock);

/* obstacles.c */
void obstacle_note(struct capture *capture, pid_t pid, int fd);
/* For every descriptor of a saved socket. */
void obstacle_note_socket(struct capture *capture, uint32_t socket);
/* While frozen. Leaves some processes running, so another freeze must follow. */
void obstacles_wait_out(struct capture *capture);

/* process.c */
int process_save(struct capture *capture, const struct frozen_process *frozen, struct error *err);

/* thread.c */
int thread_save(struct capture *capture, struct subject *subject, struct task *task, struct error *err);
/* Also aborts the restartable sequence that the task is in. */
int rseq_save(const struct subject *subject, struct task *task, struct saved_thread *thread,
              struct error *err);
/* The signals queued for a thread, or for its whole process. */
int signals_save(struct capture *capture, pid_t tid, bool shared, struct range *ret, struct error *err);

/* probe.c: asks the process itself for what /proc does not show. */
int probe_process(struct capture *capture, struct subject *subject, bool want_twin, struct error *err);

/* borrow.c: lets a stopped process that has not run since it was restored get as far as its own code. */
int leave_restorer(struct capture *capture, struct subject *subject, struct error *err);

/* mappings.c */
int mappings_save(struct capture *capture, struct subject *subject, struct error *err);
/* Once every process is saved. */
void mappings_finish(struct capture *capture);

/* memory.c */
enum which_pages {
    PAGES_ALL,
    PAGES_OF_TWIN,
    PAGES_OF_TWIN_OR_DEFERRED, /* a large twin's, which the zygote may read for itself */
    PAGES_NOT_INHERITED,       /* those that a twin lacks */
};
int memory_save(struct capture *capture, pid_t pid, uint32_t process, enum which_pages which,
                struct error *err);

/* tracer.c */
typedef int tracer_work(struct capture *capture, struct error *err);
/* Does the work on a thread that then exits, and that a kill of the server does not end. */
int tracer_run(struct capture *capture, tracer_work *work, struct error *err);

/* twins.c */
#define TWIN_NAME "coppice-twin"
/* Finds the twin that a probe has just made, given its PID inside the sandbox. */
int twin_adopt(struct capture *capture, struct subject *subject, int32_t inner_pid, struct error *err);
int twins_save(struct capture *capture, struct error *err);
void twins_end(struct capture *capture);
/* A large twin takes a while to die, and the next pause should not wait for it. */
void twins_await_earlier(pid_t agent_pid);

/* descriptors.c */
struct descriptor {
    pid_t pid;
    int number;
    int fd; /* the same open file, in the server */
    struct stat status;
    const char *link, *info; /* from /proc/PID/fd and fdinfo */
};
static inline struct identity identity_of(const struct descriptor *descriptor)
{
    return (struct identity){descriptor->status.st_dev, descriptor->status.st_ino, descriptor->pid,
                             descriptor->number};
}
int descriptors_save(struct capture *capture, pid_t pid, uint32_t process, struct error *err);
int descriptors_save_agent(struct capture *capture, struct error *err);
/* Once every process is saved: the files that are on their way through sockets. */
int descriptors_save_passed(struct capture *capture, struct error *err);
/* Adds a file that no descriptor has, for a mapping or a working folder, or finds an equal one. */
uint32_t file_for_node(struct capture *capture, uint32_t node, uint32_t flags);

/* nodes.c */
/* The path by which `fd` was opened. One that is too long to open again is refused. */
int node_read_link(int fd, char link[PATH_MAX], struct error *err);
/* `fd` has the file open in any way. */
int node_save(struct capture *capture, int fd, const char *link, uint32_t *ret_node, struct error *err);
int node_save_link(struct capture *capture, pid_t pid, const char *name, uint32_t *ret_node,
                   struct error *err);
/* The contents alone, for an entry of a tmpfs. */
int node_save_contents(struct capture *capture, int fd, const struct stat *status, const char *name,
                       uint32_t *ret_node, struct error *err);
bool path_leads_to(const struct capture *capture, const char *path, const struct stat *file);
struct maps_line;
int node_save_mapped(struct capture *capture, const struct subject *subject, const struct maps_line *line,
                     uint32_t *ret_node, struct error *err);

/* pipes.c, sockets.c: fill in the kind and the object of a file. */
int pipe_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
              struct error *err);
int socket_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                struct error *err);
/* Once every descriptor is saved. */
int sockets_join(struct capture *capture, struct error *err);
void socket_survey_free(struct socket_survey *survey);

/* events.c */
int event_file_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                    struct error *err);

/* timerfds.c */
int timerfd_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                 struct error *err);
/* Once every descriptor is saved. */
int timerfds_finish(struct capture *capture, struct error *err);

/* epoll.c: once every descriptor is saved. */
int epolls_finish(struct capture *capture, struct error *err);

/* inotify.c */
int inotify_save(struct capture *capture, const struct descriptor *descriptor, struct saved_file *file,
                 struct error *err);
/* Once every descriptor and mapping is saved. */
int watches_finish(struct capture *capture, struct error *err);

/* terminals.c */
bool is_terminal_device(dev_t device);
int terminal_save(const struct descriptor *descriptor, struct saved_file *file, struct error *err);
int terminals_finish(struct capture *capture, struct error *err);

/* locks.c: those that a descriptor holds. `first` says that its open file was not seen before. */
int locks_save(struct state *state, const struct descriptor *descriptor, bool first, struct error *err);

/* timers.c: a process's POSIX timers, except their settings, which the probe asks for. */
int timers_save(struct capture *capture, const struct subject *subject, struct error *err);

/* ipc.c */
int ipc_save(struct capture *capture, struct error *err);

/* files.c, in the order of use */
int files_prepare(struct engine_sandbox *sandbox, struct error *err);
/* While frozen, once every mapped file is in the state. */
int files_seal(struct capture *capture, struct error *err);
/* After the thaw. */
int files_publish(struct capture *capture, struct error *err);
