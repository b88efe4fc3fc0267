#pragma once

#include "coppice/error.h"

#include <stdbool.h>

/* Once in a zygote, while it has the host's /proc. */
void sys_mounts_prepare(void);
/* In PID 1, once it has entered its root and has /proc. `sys_fd` is a detached mount of its slot's folder.
 */
int sys_mounts_attach(int sys_fd, bool has_unified_cgroup, struct error *err);
