#pragma once

#include "coppice/error.h"

/* In PID 1, once it has entered its root and has /proc. `sys_fd` is a detached mount of its berth's folder.
 */
int sys_mounts_attach(int sys_fd, struct error *err);
