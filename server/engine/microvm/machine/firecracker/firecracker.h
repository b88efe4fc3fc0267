/* The parts of the Firecracker driver. Firecracker makes its own sockets and files in the machine's folder,
 * and a guest that has taken it over may put anything there instead. */
#pragma once

#include "engine/microvm/machine/monitor.h"

#define FIRECRACKER_API_NAME "api"
#define FIRECRACKER_VSOCK_NAME "vsock"
#define FIRECRACKER_DIFF_NAME "ram.diff"
#define FIRECRACKER_TAP "tap0"

/* sockets.c */

/* Makes one request of its API, which must succeed. `body` is JSON or NULL, and `answer` may be NULL. */
int firecracker_call(const struct machine *machine, const char *method, const char *path, const char *body,
                     struct buffer *answer, struct error *err);
/* As monitor_driver.connect. */
int firecracker_connect(struct machine *machine, int64_t deadline_us, struct error *err);

/* link.c */

/* Sets machine->link_fd, and returns the network namespace that holds FIRECRACKER_TAP. */
int firecracker_make_link(struct machine *machine, struct error *err);

/* memory.c: both follow a snapshot into FIRECRACKER_DIFF_NAME, and are as monitor_driver.save. */

int firecracker_read_booted(const struct machine *machine, struct pages *out, struct error *err);
int firecracker_read_restored(const struct machine *machine, struct pages *out, struct error *err);
