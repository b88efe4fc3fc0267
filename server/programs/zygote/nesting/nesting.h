/* Nested namespaces, in the order of a restore:
 *
 *   PID 1       makes all but the PID namespaces, with their mounts, and opens the saved files in them
 *   a gate      enters the owner of a PID namespace, and forks its init
 *   registrar   numbers the tasks of nested user namespaces, and mounts each proc once its init is there
 *   a process   enters the rest of its namespaces, its user namespace last
 *
 * Like the rest of a restore, none of this allocates. */
#pragma once

#include "engine/process/shared/nesting.h"
#include "programs/zygote/zygote.h"

/* namespaces.c */
int namespace_fd(const struct zygote *zygote, enum namespace_kind kind, uint32_t ns);
/* Returns like setns. */
int namespace_switch(const struct zygote *zygote, enum namespace_kind kind, uint32_t ns);
int namespaces_create(const struct zygote *zygote, struct error *err);

/* membership.c: where the calling process is, which its forks inherit. */
uint32_t current_namespace(enum namespace_kind kind);
/* What the calling process calls one of the sandbox's PIDs; 0 if it cannot see that. */
pid_t local_pid(const struct zygote *zygote, int32_t id);
/* The same for a user or a group; -1 if that is not mapped. */
uint32_t local_id(const struct zygote *zygote, uint32_t id, bool is_group);
/* Takes on these IDs, with no loss of capabilities, and then enters a user namespace at or below the present
 * one. */
int become_member(const struct zygote *zygote, const struct saved_credentials *ids, uint32_t user_namespace,
                  struct error *err);
/* For a gate, before it forks this init; then for the init. */
int gate_enter(const struct zygote *zygote, const struct saved_process *init, struct error *err);
int init_settle(const struct zygote *zygote, const struct saved_process *init, struct error *err);
/* While every process exists and none has begun its script. All but the user namespace. */
int process_join_namespaces(const struct zygote *zygote, const struct saved_process *process,
                            struct error *err);
int process_enter_user_namespace(const struct zygote *zygote, const struct saved_process *process,
                                 struct error *err);
/* Such a process enters its working folder last of all, unless it is there, and its script leaves that out.
 */
bool process_takes_folder_along(const struct state *state, const struct saved_process *process);
int process_enter_folder(const struct zygote *zygote, const struct saved_process *process, struct error *err);

/* mounts.c */
/* Returns a detached mount of the caller's PID namespace's proc, like open. */
int proc_create(const char *options);
int file_systems_create(const struct zygote *zygote, struct error *err);
int mounts_create(const struct zygote *zygote, struct error *err);
/* Once the proc of every PID namespace has its number. */
int mounts_finish(const struct zygote *zygote, struct error *err);

/* tmpfs.c */
int tmpfs_fill(const struct zygote *zygote, const struct saved_file_system *system, int root_fd,
               struct error *err);
/* Once its mounts are made. */
int tmpfs_finish(const struct zygote *zygote, const struct saved_file_system *system, int root_fd,
                 struct error *err);

/* registrar.c. A turn lasts from before a fork until the new task has ended it. */
struct registrar_request {
    int32_t id;  /* of the task to come, or of a new init */
    uint32_t ns; /* the PID namespace of whoever asks */
    uint32_t is_init;
};
/* For PID 1, before and after it forks the tree. */
int registrar_start(const struct zygote *zygote, struct error *err);
int registrar_await(const struct zygote *zygote, struct error *err);
void turn_begin(const struct zygote *zygote);
void turn_end(const struct zygote *zygote);
/* Within a turn. Returns -1 if the registrar has failed. */
int registrar_ask(const struct zygote *zygote, struct registrar_request request);
