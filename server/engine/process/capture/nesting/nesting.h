/* The namespaces that a sandbox's programs have made. They are all saved before any process is, since a file
 * that one has open may lie in another's. */
#pragma once

#include "coppice/index.h"
#include "engine/process/shared/nesting.h"

#include <sys/stat.h>

struct capture;
struct subject;

struct known_namespace {
    int fd;
    int root_fd; /* of a mount namespace */
};

/* A line of mountinfo. */
struct known_mount {
    uint64_t id, parent_id;
    uint32_t ns;
    dev_t device;
    char *root, *point, *options, *type, *settings;
    bool propagates;
    char *own_source; /* where the sandbox's own mounts show its root; NULL if they do not */
    int tree_fd;      /* of a tmpfs that can be reached: a copy without the mounts upon it */
};

struct membership {
    uint32_t namespaces[NAMESPACE_KINDS], children_pid_namespace;
};

struct nesting {
    ino_t own[NAMESPACE_KINDS];               /* the sandbox's; each is 0 until it is needed */
    TABLE(struct known_namespace) namespaces; /* as in the state */
    struct index namespaces_by_inode;
    TABLE(struct membership) memberships; /* for each frozen process */

    TABLE(struct known_mount) mounts; /* none, or else the sandbox's own and then all others */
    struct index mounts_by_id, file_systems_by_device;
    TABLE(char *) mount_tables; /* which the mounts point into */
};

/* namespaces.c */
int namespaces_save(struct capture *capture, struct error *err);
/* Adds the namespace behind a descriptor, unless it is known. */
int namespace_save(struct capture *capture, int fd, enum namespace_kind kind, uint32_t *ret,
                   struct error *err);
/* 0 if it is not a nested one that is known. */
uint32_t namespace_by_inode(const struct capture *capture, ino_t inode);
/* Returns like open. */
int namespace_open(const struct capture *capture, enum namespace_kind kind, uint32_t ns);
/* Calls `run` on a thread that has joined the namespace. */
int namespace_visit(int fd, int (*run)(void *context, struct error *err), void *context, struct error *err);
/* `key` names a line such as NSpid. */
void nested_ids_save(struct state *state, const struct saved_process *process, const char *status,
                     const char *key);
/* Once its threads are saved. */
int nesting_check_process(struct capture *capture, const struct subject *subject, struct error *err);
/* Once every process is saved. */
int nesting_finish(struct capture *capture, struct error *err);
void nesting_free(struct nesting *nesting);

/* user_namespaces.c */
int user_namespace_describe(struct state *state, int fd, struct saved_namespace *saved, struct error *err);

/* mount_tables.c */
int mount_table_read(struct capture *capture, uint32_t ns, struct error *err);
/* Returns like open, and fails if another mount hides it. */
int mount_open(const struct capture *capture, const struct known_mount *mount);
int namespace_root_fd(const struct capture *capture, uint32_t ns);
/* The mount that a file was opened through. NULL if there are no nested ones, or it is in no namespace. */
const struct known_mount *mount_of_file(const struct capture *capture, int fd);
/* What the sandbox's own mounts call a path on a nested one, or NULL. The caller frees it. */
char *mount_own_path(const struct known_mount *mount, const char *path);
/* What follows `folder` in a path: empty, or starting with a slash. NULL if the path lies elsewhere. */
const char *path_below(const char *path, const char *folder);

/* mounts.c: once every namespace is known. */
int mounts_save(struct capture *capture, struct error *err);

/* tmpfs.c */
#define DELETED_ROOT_MARK "//deleted"
int tmpfs_save(struct capture *capture, dev_t device, struct range *ret_entries, struct error *err);

/* seccomp.c */
bool has_own_filters(struct capture *capture, const char *status);
/* `previous` is the thread that was saved last, or NULL. */
int filters_save(struct capture *capture, pid_t tid, const char *status, const struct saved_thread *previous,
                 struct span *ret, struct error *err);
/* Until the thaw. The sandbox's filters are suspended with them, so each call must be checked. */
int filters_suspend(pid_t tid, struct error *err);
