/* coppice-files speaks the kernel's FUSE protocol itself. Debian's libfuse lacks O_TMPFILE and birth times,
 * and the flag without which every write costs a second request.
 *
 * Every sandbox lies in one mount, so a fork keeps its device number. A node's ID is its volume's number and
 * its inode, so the kernel keeps each sandbox's caches, locks and watches apart. Nothing changes a volume
 * except through the kernel, which may therefore cache names and attributes for ever. Opening and closing
 * send no request. Writes are not cached, so that one beyond a limit fails when it is made.
 *
 * The daemon must never touch its own mounts. */
#pragma once

#include "coppice/list.h"
#include "coppice/scope.h"
#include "volume/daemon_protocol.h"
#include "volume/inodes.h"

#include <linux/fuse.h>
#include <pthread.h>
#include <stdatomic.h>

#define MAX_TRANSFER_BYTES MIB
#define FOR_EVER_S ((uint64_t)1 << 32)

struct settings {
    const char *sealed_dir;
    uid_t first_id;
    atomic_bool is_ending; /* which agents learn from statfs */
};
extern struct settings settings;

/* Where an answer goes. */
struct caller {
    int fd;
    uint64_t unique;
};

struct inode_list {
    TABLE(uint64_t) numbers;
};

/* An open volume. The lock guards all that follows it. */
struct served {
    uint32_t number;
    atomic_uint references;
    struct files_call opening;

    pthread_mutex_t lock;
    struct volume *volume;
    bool is_closed, is_restoring;
    bool was_used;            /* since it was last tidied */
    unsigned prefetch_credit; /* see folders.c */
    uint64_t reused_inode;
    struct inode_list shown;    /* in the top folder */
    void *lookups;              /* see lookups.c */
    struct inode_list spoilt;   /* files with mapped pages that could not be stored */
    struct inode_list unloaded; /* files of its view that none of its processes has loaded any more */

    TABLE(struct caller) awaiting_commit;
    bool has_committer, has_committed;
    pthread_cond_t committer_left;
    int64_t commit_due_us; /* 0 if it has not been seen with uncommitted changes */
};

struct request {
    struct connection *connection;
    struct caller caller;
    const struct fuse_in_header *header;
    const char *body; /* followed by a NUL */
    size_t body_size;
    struct served *served; /* locked; NULL for the top folder */
    struct inode inode;    /* the one that it is about, in a volume */

    char *answer; /* has room for MAX_TRANSFER_BYTES */
    size_t answer_size;
};

/* A handler returns 0, -errno, or this if the request gets its answer later, or none. */
#define NO_ANSWER 1
typedef int handler(struct request *request);

/* Appends a zeroed struct to the answer. */
#define answer_add(request, type) ((type *)answer_extend(request, sizeof(type)))
void *answer_extend(struct request *request, size_t size);

static inline uint64_t node_id(const struct served *served, uint64_t inode)
{
    return (uint64_t)served->number << INODE_BITS | inode;
}

static inline uint64_t node_inode(uint64_t id)
{
    return id & (((uint64_t)1 << INODE_BITS) - 1);
}

/* main.c */
void start_thread(void *(*run)(void *), void *argument);

/* servers.c */

/* Serves one server after another, until it is time to exit. */
void servers_serve(void);
/* Says that some sandbox has made a request. */
void servers_note_life(void);

/* connection.c */
void connection_start(int fd, handler *serve_request);
/* Has another thread take requests, since this one is about to wait. */
void connection_hand_over(struct connection *connection);
/* Has the kernel write those that are dirty first. That takes other requests, so this lets go of the volume's
 * lock meanwhile. A size of 0 means all. */
void drop_cached_pages(struct request *request, uint64_t inode, uint64_t offset, uint64_t size);
unsigned connections_open(void);
void answer_send(struct caller caller, int result, const void *bytes, size_t size);

/* dispatch.c */
int answer_init(struct request *request, uint32_t wanted_flags);
handler volumes_serve;

/* sys_files.c */
void sys_files_set_limits(const struct limits *limits);
/* Takes the descriptors, which may be -1. */
void sys_files_prepare(int memory_cgroups_fd, int pids_cgroups_fd);
handler sys_files_serve;

/* served.c */
uint32_t served_open(const struct files_call *call);
/* Replaces a call with the opening of the volume that follows call->volume. */
void served_find_next(struct files_call *call);
/* Locks it; NULL if no such volume is open. */
struct served *served_enter(uint32_t number);
void served_leave(struct served **slot);
void served_unref(struct served *served);
void served_close(struct served *served);
/* Calls `visit` for each, locked. */
void served_visit_all(void (*visit)(struct served *served));
bool inode_list_has(const struct inode_list *list, uint64_t inode);
/* Once, if it is there. */
void inode_list_remove(struct inode_list *list, uint64_t inode);

/* committer.c, all with the volume's lock */
void commit_in_background(struct served *served);
int commit_and_wait(struct served *served);
/* The same, if there is anything to commit. */
void commit_changes(struct served *served);
/* To be called about once a second. */
void commit_if_due(struct served *served);
handler serve_fsync;

/* lookups.c */
void lookups_add(struct served *served, uint64_t inode);
bool lookups_hold(const struct served *served, uint64_t inode);
void lookups_free(struct served *served);
/* Frees every inode that has no name and that the kernel does not hold. */
void orphans_destroy(struct served *served);
handler serve_forget, serve_batch_forget;

/* attributes.c */
void describe(const struct inode *inode, struct fuse_attr *out);
/* Fills in a name's answer, which the kernel then holds until it forgets it. */
void describe_entry(struct served *served, const struct inode *inode, struct fuse_entry_out *out);
void drop_set_id_bits(struct inode *inode);
handler serve_getattr, serve_statx, serve_setattr, serve_statfs;
handler serve_getxattr, serve_listxattr, serve_setxattr, serve_removexattr;

/* folders.c */
handler serve_lookup, serve_mknod, serve_mkdir, serve_symlink, serve_tmpfile, serve_link, serve_readlink;
handler serve_remove, serve_rename, serve_readdir;

/* data.c */
handler serve_read, serve_write, serve_fallocate, serve_lseek;

/* loaded_code.c: before a change to a file's contents. It may let go of the volume's lock meanwhile. */
int check_not_loaded(struct request *request);

/* control.c */
handler serve_top_lookup, serve_top_getattr, serve_top_ioctl, serve_ioctl;

/* What is newer than Debian 12's headers. */
#if FUSE_KERNEL_MINOR_VERSION < 39
#define FUSE_STATX 52
struct fuse_statx_out {
    uint64_t attr_valid;
    uint32_t attr_valid_nsec, flags;
    uint64_t spare[2];
    char stat[256]; /* laid out as struct statx */
};
#endif

/* following.c */

/* The one thread of a connection that may be following. Only that thread changes it. */
struct follower {
    _Atomic pid_t tid;
};

void following_prepare(void);
/* Call it again now and then, since the caller may move. */
void follow_caller(struct follower *follower, pid_t caller);
void stop_following(struct follower *follower);
/* From any thread, without a lock: gives it its usual priority and every processor. */
void follower_rescue(const struct follower *follower);
/* For a thread that a follower may start. */
void thread_attributes_unfollow(pthread_attr_t *attributes);
