/* A sandbox's network namespace, and the user namespace that owns it. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/error.h"

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct network {
    int namespace_fd;
    int link_fd; /* a tap in it, or -1 */
};

/* The user namespace allows no more than max_tasks processes and threads, unless that is 0. */
int network_make(bool with_link, uint64_t max_tasks, struct network *ret, struct error *err);
/* That of a running sandbox, without its link. */
struct network network_of(pid_t agent);
/* Does nothing if it was made without one. Leaves the calling thread in the namespace. */
int network_reopen_link(struct network *network, struct error *err);
void network_close(struct network *network);

/* Appends its counts of packets and its flow labels, and returns 1 if it has sockets, 0 if not, or -1. That
 * is all that a sandbox can have left: it has no right to change a setting, and without a packet no
 * connection lingers and no gateway has the tap. */
int network_read_traces(const struct network *network, struct buffer *out);
