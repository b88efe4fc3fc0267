/* A limit on the namespaces that can be made within a user namespace. The host's own limits are shared with
 * its root and with every other sandbox. */
#pragma once

#include "coppice/error.h"

/* Returns a descriptor for namespaces_limit. */
int namespace_settings_open(struct error *err);
/* For the caller's user namespace. Allocates nothing. */
int namespaces_limit(int settings_fd, struct error *err);
