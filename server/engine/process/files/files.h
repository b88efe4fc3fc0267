/* The server's side of coppice-files, the daemon that serves every sandbox's files. See programs/files. */
#pragma once

#include "coppice/error.h"
#include "engine/process/shared/kernel/boot_id.h"
#include "volume/daemon_protocol.h"

#include <sys/types.h>

struct cgroup_trees;
struct cgroups;
struct engine;
struct files;

/* A volume that the daemon has open. */
struct volume_handle {
    int top_fd;      /* borrowed: the top folder of its mount */
    uint32_t number; /* 0 if there is none */
};

/* daemon.c */
/* A pidfd of the daemon that has this folder, or -1. */
int files_find_daemon(const char *engine_dir, pid_t *ret_pid, int *ret_version);
/* Takes over the daemon that an earlier server left, with its cgroups; or waits until that has made its last
 * commits, and sets *ret to NULL. If the daemon dies, so does the server. */
int files_attach(const char *engine_dir, struct files **ret, struct cgroup_trees *ret_trees,
                 struct error *err);
/* Starts a new one, once there is none. */
int files_start(const char *engine_dir, const struct cgroups *cgroups, struct files **ret, struct error *err);
/* Has the daemon keep these cgroups for the next server. */
int files_deposit(const struct files *files, const struct cgroups *cgroups, struct error *err);
/* Every volume must be closed. Accepts NULL. */
void files_stop(struct files *files);
/* The device of new lineages. */
dev_t files_default_device(const struct files *files);
/* The top folder of the mount with this device number, which is made if need be. Borrowed. */
int files_mount(struct files *files, dev_t device, struct error *err);
/* Likewise, of the mount that has each slot's /sys. */
int files_sys_top(const struct files *files);

/* sys_folders.c: each takes a slot's name. */
void sys_folder_prepare(const struct files *files, const char *name);
/* Returns a detached, read-only mount of it. */
int sys_folder_mount(const struct files *files, const char *name, struct error *err);
/* Accepts one that was never made. */
void sys_folder_remove(const struct files *files, const char *name);
int sys_folder_report(const struct files *files, const char *name, struct sys_report report,
                      struct error *err);

/* device_number.c: each mounts a FUSE connection, and returns the detached mount. */
#define MAX_DEVICE_MINOR 4096
int mount_as_any_device(int *ret_connection_fd, dev_t *ret_device, struct error *err);
int mount_as_device(const char *mounts_dir, dev_t device, int *ret_connection_fd, struct error *err);

/* What a volume is opened with, for a later server to know it by. */
struct volume_note {
    uint64_t device, inherited_bytes;
    struct boot_id boot_id;
    char image_id[72];
};

/* handles.c */
/* `call` has what FILES_OPEN takes. */
int handle_open(int top_fd, struct files_call *call, struct volume_handle *ret, struct error *err);
/* Has the kernel drop what it has cached of it. Accepts one that was never opened. */
void handle_close(struct volume_handle *handle, bool commits);
int handle_call(const struct volume_handle *handle, enum files_operation operation, struct files_call *out,
                struct error *err);
/* A detached mount of its root. */
int handle_mount(const struct volume_handle *handle, struct error *err);
/* Its root, as O_PATH. Returns like open. */
int handle_open_root(const struct volume_handle *handle);
/* Has the kernel hand over what was written through mappings: to one file, or by one process. */
int handle_flush_file(const struct volume_handle *handle, uint64_t inode, struct error *err);
int handle_flush_process(const struct volume_handle *handle, dev_t device, pid_t pid, struct error *err);

/* versions.c: each segment of a version but the image's is an object. */
void version_ref(struct engine *engine, const struct version *version);
void version_unref(struct engine *engine, const struct version *version);
/* Appends a line "NAME 0" for each. */
struct buffer;
void version_list(const struct version *version, struct buffer *out);
/* Gives those from `first_number` on, which lie in `dir`, their names among the objects. On success the
 * caller owns a reference to the version. */
int version_publish(struct engine *engine, const struct version *version, const char *dir,
                    uint32_t first_number, struct error *err);
/* For reading. Segments that are not yet objects are looked for in own_dir, which may be NULL. */
struct volume *version_open(const struct engine *engine, const struct version *version, const char *image_dir,
                            const char *own_dir);

/* images.c: the files of an image, whose tree is made into a segment on first use. */
int image_version(const char *image_dir, struct version *ret, struct error *err);

/* copy_in.c: applies a folder of the host to a volume. With `lower`, which is what the volume held before, it
 * is a layer of an overlay; without, it is an image's tree. */
int copy_in(struct volume *volume, struct volume *lower, const char *path, struct error *err);
