/* A monitor runs one virtual machine. Its driver knows how to ask it for that, and nothing of sandboxes.
 *
 * Every machine has one processor, a serial console on the monitor's stdout, virtio disks (the root,
 * read-only, then its own, then perhaps a second), a network card, and one byte stream to the guest's init: a
 * virtio console port, or else vsock port GUEST_VSOCK_PORT. The monitor must exit when the guest reboots.
 *
 * Every call may block, though not for ever, and a machine takes one at a time. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/clock.h"
#include "coppice/error.h"

#include <errno.h>
#include <poll.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>
#include <unistd.h>

#define MONITOR_DEADLINE_MS 60000 /* for any one answer */
#define GUEST_MAC "02:00:c0:00:00:02"
/* A driver adds how its guest reboots, and whatever else it needs. */
#define GUEST_KERNEL_ARGUMENTS "console=ttyS0 quiet panic=-1 transparent_hugepage=madvise"

/* What a monitor sees, besides the host's /usr. The names are the same for every machine, so saved devices
 * may hold them. All is read-only but JAIL_FOLDER. */
#define JAIL_KERNEL "/kernel" /* an ELF file; at a boot */
#define JAIL_INITRD "/initrd"
#define JAIL_RAM "/ram" /* at a restore */
#define JAIL_DEVICES "/devices"
#define JAIL_ROOT_DISK "/root-disk"
#define JAIL_FOLDER "/vm"
#define MAX_DISKS 2
#define DISK_NAME "disk" /* raw; a flush in the guest must sync it */
#define SECOND_DISK_NAME "disk2"
#define SAVED_DEVICES_NAME "devices.next" /* absent before each save */

struct cgroups;

struct machine {
    /* Set by the engine. Paths are the host's, and last until `start` returns. */
    const char *program;
    bool uses_kvm;
    uint64_t ram_bytes;
    const char *kernel, *initrd; /* to boot; or NULL, and */
    const char *ram, *devices;   /* to restore */
    const char *root_disk;
    bool has_second_disk;          /* at a boot */
    int disk_mount_fds[MAX_DISKS]; /* detached mounts that jail_start puts on the disks' names; or -1 */
    const char *folder;
    int folder_fd; /* the monitor owns the folder, so trust nothing in it */
    uid_t user;    /* and group */
    const struct cgroups *cgroups;
    const char *cgroup;
    int console_fd; /* for jail_start */

    _Atomic pid_t pid; /* set by jail_start; the engine kills and reaps it */

    /* Set by the driver. */
    int link_fd; /* the card's frames, as coppice/egress.h wants them; the engine closes it */
    void *driver_state;
};

/* Pages of guest memory, by their place in the RAM file. */
struct page_run {
    uint64_t offset, size;
};

struct pages {
    struct buffer runs; /* of struct page_run */
    char *bytes;        /* of every run, one after another; from mmap */
    uint64_t size;
};

struct monitor_driver {
    const char *name;
    /* Boots, or maps JAIL_RAM privately and resumes. The calling thread outlives the monitor. */
    int (*start)(struct machine *machine, struct error *err);
    /* Returns the stream, which the caller owns. It may have to wait for the guest to boot, and gives up at
     * the deadline, on the monotonic clock, or when the monitor exits. Called once after `start`. */
    int (*connect)(struct machine *machine, int64_t deadline_us, struct error *err);
    /* If so, `connect` is called again after each `resume`. The stream is idle throughout. */
    bool pause_breaks_stream;
    /* If so, an earlier release told its guests that their disks had no cache, and their memory still says
     * so. */
    bool once_hid_flushes;
    /* Optional: what a pause needs that can be done while the guest runs. */
    int (*prepare_pause)(struct machine *machine, struct error *err);
    /* Stops the processor, and finishes the disk's writes. */
    int (*pause)(struct machine *machine, struct error *err);
    /* Of a paused machine: writes SAVED_DEVICES_NAME in its folder, and adds to a zeroed *out at least the
     * pages written since `start`. The caller frees it whatever the outcome. */
    int (*save)(struct machine *machine, struct pages *out, struct error *err);
    int (*resume)(struct machine *machine, struct error *err);
    /* Frees driver_state once the monitor is dead, even if `start` failed. */
    void (*release)(struct machine *machine);
};

extern const struct monitor_driver firecracker_driver, qemu_driver;

/* False at the deadline, which is on the monotonic clock. */
static inline bool await_ready(int fd, short event, int64_t deadline_us)
{
    int64_t left_ms = (deadline_us - monotonic_us()) / 1000;
    return left_ms > 0 && TEMP_FAILURE_RETRY(poll(&(struct pollfd){fd, event, 0}, 1, (int)left_ms)) > 0;
}

/* jail.c */

#define JAIL_FIRST_FD 3
#define JAIL_MAX_FDS 4

struct jail_plan {
    char *const *arguments; /* of machine->program */
    const int *fds;         /* become JAIL_FIRST_FD and so on */
    size_t fd_count;
    int stdin_fd;                /* -1 for /dev/null */
    int network_fd;              /* a network namespace, which brings /dev/net/tun; -1 for an empty one */
    const struct buffer *filter; /* a compiled seccomp filter, or NULL */
};

/* Runs the monitor without privileges, in its cgroup and in namespaces of its own. */
int jail_start(struct machine *machine, const struct jail_plan *plan, struct error *err);

/* pages.c */

void pages_free(struct pages *pages);
/* Lists the pages that a process has written in a private mapping, which holds RAM from `offset` on. */
int pages_find_written(struct pages *pages, pid_t pid, uint64_t address, uint64_t offset, uint64_t size,
                       struct error *err);
/* Makes room for the bytes of the runs listed. */
int pages_allocate(struct pages *pages, struct error *err);
/* Fills that room from a process that has all RAM at one address. */
int pages_read(struct pages *pages, pid_t pid, uint64_t address, struct error *err);
