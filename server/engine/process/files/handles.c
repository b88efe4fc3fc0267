#include "coppice/log.h"
#include "engine/process/files/files.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/kernel/procfs.h"

#include <fcntl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>

struct top_name {
    char text[40];
};

static struct top_name name_of(const struct volume_handle *handle, uint64_t inode)
{
    struct top_name name;
    snprintf(name.text, sizeof name.text, inode ? "%u.%" PRIu64 : "%u", handle->number, inode);
    return name;
}

/* Looking for a name that has gone is what makes the kernel drop it. */
static void drop_name(const struct volume_handle *handle, uint64_t inode)
{
    fstatat(handle->top_fd, name_of(handle, inode).text, &(struct stat){0}, 0);
}

static int send_call(int top_fd, struct files_call *call, struct error *err)
{
    if (ioctl(top_fd, FILES_CALL, call) < 0)
        return error_errno(err, "reach coppice-files");
    if (!call->error.code)
        return 0;
    *err = call->error;
    return error_result(err);
}

int handle_open(int top_fd, struct files_call *call, struct volume_handle *ret, struct error *err)
{
    call->operation = FILES_OPEN;
    int r = send_call(top_fd, call, err);
    if (r == 0)
        *ret = (struct volume_handle){top_fd, call->volume};
    return r;
}

int handle_call(const struct volume_handle *handle, enum files_operation operation, struct files_call *out,
                struct error *err)
{
    *out = (struct files_call){.operation = operation, .volume = handle->number};
    return send_call(handle->top_fd, out, err);
}

void handle_close(struct volume_handle *handle, bool commits)
{
    struct files_call call;
    struct error err;
    if (!handle->number)
        return;
    if (handle_call(handle, commits ? FILES_ABANDON : FILES_CLOSE, &call, &err) < 0)
        log_error("close a sandbox's files: %s", err.message);
    drop_name(handle, 0);
    handle->number = 0;
}

int handle_mount(const struct volume_handle *handle, struct error *err)
{
    int fd = open_tree(handle->top_fd, name_of(handle, 0).text, OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    return fd < 0 ? error_errno(err, "mount its files") : fd;
}

int handle_open_root(const struct volume_handle *handle)
{
    return openat(handle->top_fd, name_of(handle, 0).text, O_PATH | O_DIRECTORY | O_CLOEXEC);
}

static int expose(const struct volume_handle *handle, uint64_t inode, bool is_shown, struct error *err)
{
    struct files_call call = {
        .operation = is_shown ? FILES_SHOW : FILES_HIDE, .volume = handle->number, .inode = inode};
    return send_call(handle->top_fd, &call, err);
}

/* By its number, since it may have no name. Pages that cannot be stored fail the next seal. */
int handle_flush_file(const struct volume_handle *handle, uint64_t inode, struct error *err)
{
    int r = expose(handle, inode, true, err);
    if (r < 0)
        return r;
    int fd = openat(handle->top_fd, name_of(handle, inode).text, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        r = error_errno(err, "write back its mapped pages");
    else
        fsync(fd);
    close_fd(&fd);
    expose(handle, inode, false, &(struct error){0});
    drop_name(handle, inode);
    return r;
}

int handle_flush_process(const struct volume_handle *handle, dev_t device, pid_t pid, struct error *err)
{
    scoped_buffer struct buffer maps = {0};
    char *rest = procfs_read(pid, "maps", &maps, &(struct error){0}) < 0 ? NULL : maps.data;
    int r = 0;
    struct maps_line line;
    for (const char *text; r == 0 && (text = strsep(&rest, "\n"));)
        if (maps_parse_line(text, &line) && line.shared && line.device == device)
            r = handle_flush_file(handle, line.inode, err);
    return r;
}
