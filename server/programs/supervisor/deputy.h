/* The deputy carries out one call for a task of a sandbox. Letting the task's own call go ahead after a look
 * at its memory would not do, since another thread could change that in between. So the deputy copies the
 * arguments, judges the copy, takes on the task's identity and makes the call itself. The kernel then decides
 * whether the task may.
 *
 * Everything here returns like a system call, and an errno becomes the task's. */
#pragma once

#include "coppice/buffer.h"
#include "engine/process/shared/supervisor_protocol.h"

#include <linux/seccomp.h>
#include <stdint.h>

#define DEPUTY_LISTENER_FD 3

/* In a fork of the supervisor. It answers a call that succeeds, and otherwise returns an errno. */
int deputy_main(int listener_fd, const struct seccomp_notif *call);

struct caller {
    struct seccomp_notif call;
    int folder_fd; /* in /proc; it cannot come to mean another task */
    int memory_fd;
    struct buffer status;
};

/* caller.c */
int caller_find(struct caller *caller);
int caller_open(const struct caller *caller, const char *name, int flags);
/* A null pointer gives an empty text. */
int caller_read_text(const struct caller *caller, uint64_t address, char *text, size_t size);
int caller_join(const struct caller *caller, const char *namespace_name);
/* Its IDs, its user namespace and its capabilities. This cannot be undone. */
int caller_impersonate(const struct caller *caller, int user_namespace_fd);
int caller_answer(const struct caller *caller, struct seccomp_notif_resp answer);

/* mount.c */
int mount_file_system(const struct caller *caller);

/* network.c */
int open_route_socket(const struct caller *caller);
int send_route_request(const struct caller *caller);
