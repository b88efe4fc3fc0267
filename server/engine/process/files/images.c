/* An image's segment lies beside its tree. The same tree always gives the same bytes, so servers that have
 * one image can exchange snapshots without it. Snapshots know the segment by its checksum. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/engines.h"
#include "engine/process/files/files.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <zlib.h>

static int compute_id(int fd, uint64_t *ret_id)
{
    scoped_free Bytef *chunk = xreallocarray(NULL, 1, MIB);
    uint64_t checksum = 0, bytes = 0;
    ssize_t size;
    for (; (size = read(fd, chunk, MIB)) > 0; bytes += (uint64_t)size)
        checksum = crc32_z(checksum, chunk, (size_t)size);
    *ret_id = bytes / BLOCK_BYTES << 32 | checksum;
    return (int)size;
}

static int convert(const char *image_dir, int dir_fd, const char *draft_dir, struct error *err)
{
    scoped_free char *tree = xasprintf("%s/root", image_dir);
    scoped(volume_close) struct volume *volume =
        volume_open(&(struct version){0}, &(struct volume_options){.own_dir = draft_dir});
    struct version version;
    int r = make_directories(draft_dir, 0700, err);
    if (r < 0 || (r = copy_in(volume, NULL, tree, err)) < 0)
        return r;
    if ((r = volume_seal(volume, &version)) < 0)
        return volume_explain(volume, r, err);

    scoped_free char *path = xasprintf("%s/%s", draft_dir, segment_name(version.segments[0].id).text);
    scoped_fd int fd = open(path, O_RDWR | O_CLOEXEC);
    if (fd < 0 || compute_id(fd, &version.segments[0].id) < 0 || image_head_append(fd, &version) < 0 ||
        fsync(fd) < 0 || renameat(AT_FDCWD, path, dir_fd, IMAGE_SEGMENT_NAME) < 0 || fsync(dir_fd) < 0)
        return error_errno(err, "write " IMAGE_SEGMENT_NAME);
    return 0;
}

static int convert_once(const char *image_dir, struct error *err)
{
    scoped_free char *draft_dir = xasprintf("%s/draft", image_dir);
    scoped_fd int dir_fd = open(image_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (dir_fd < 0 || TEMP_FAILURE_RETRY(flock(dir_fd, LOCK_EX)) < 0)
        return error_errno(err, "lock it");
    if (faccessat(dir_fd, IMAGE_SEGMENT_NAME, F_OK, 0) == 0)
        return 0;
    int r = remove_tree_at(AT_FDCWD, draft_dir, err);
    if (r == 0)
        r = convert(image_dir, dir_fd, draft_dir, err);
    remove_tree_at(AT_FDCWD, draft_dir, &(struct error){0});
    return r;
}

int image_version(const char *image_dir, struct version *ret, struct error *err)
{
    int r = image_head_read(image_dir, ret);
    if (r == -ENOENT) {
        if (convert_once(image_dir, err) < 0)
            return error_wrap(err, "prepare the image %s", image_dir);
        r = image_head_read(image_dir, ret);
    }
    if (r == -EBADMSG)
        return error_set(err, EBADMSG,
                         "%s/" IMAGE_SEGMENT_NAME " is damaged; delete it to have it made again", image_dir);
    return r < 0 ? error_set(err, -r, "read %s/" IMAGE_SEGMENT_NAME ": %s", image_dir, strerror(-r)) : 0;
}

int process_engine_prepare_image(const char *image_dir, struct error *err)
{
    return image_version(image_dir, &(struct version){0}, err);
}
