/* Programs tell by the kernel's boot ID whether the PID in a lock file can still be alive. So a sandbox that
 * starts again from its files alone gets a new one, which its descendants keep. Others show the host's. */
#pragma once

#include "coppice/error.h"

#define BOOT_ID_PATH "/proc/sys/kernel/random/boot_id"

struct boot_id {
    unsigned char bytes[16]; /* all zero for the host's */
};

struct boot_id boot_id_new(void);
/* Runs in a new sandbox that can still mount. */
int boot_id_show(const struct boot_id *id, struct error *err);
