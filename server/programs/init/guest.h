/* The parts of a guest's init. */
#pragma once

#include "coppice/wire.h"

#define IMAGE_MOUNT "/image"
#define OWN_MOUNT "/own"
#define SECOND_MOUNT "/second"

#define VIRTIO_CONSOLE 3
#define VIRTIO_VSOCK 19

/* init.c: ends the guest, naming the action and errno, unless it succeeded. */
void must(bool succeeded, const char *action);

/* setup.c */
void kernel_prepare(void);
bool has_virtio_device(unsigned type);
void network_set_link(bool is_up);
void mount_disks(void);
/* Since the first call. A kernel remembers where things lay, so another disk of the same files would corrupt
 * it. */
bool image_disk_is_unchanged(void);
/* Mounts the root, and returns the agent's channel. */
int agent_start(void);

/* connections.c: once the link is up. */
void connections_reset_outside(void);

/* compare.c: appends the answer. */
void compare_disks(struct wire_frame *request, struct buffer *out);
