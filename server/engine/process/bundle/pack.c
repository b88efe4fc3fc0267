#include "coppice/fs.h"
#include "coppice/text.h"
#include "engine/process/bundle/trees.h"
#include "engine/process/shared/paths.h"

#include <string.h>

struct packer {
    struct bundle_writer *writer;
    struct archive_entry_linkresolver *links;
    struct buffer path;
    bool is_image;
};

static void packer_free(struct packer *packer)
{
    archive_entry_linkresolver_free(packer->links);
    buffer_free(&packer->path);
}

static int put_entry(struct packer *packer, int handle, bool *ret_is_folder, struct error *err)
{
    scoped(attributes_free) struct attributes attributes = {0};
    scoped(marks_free) struct marks marks = {0};
    if (attributes_read(handle, engine_is_rootless(), &attributes) < 0)
        return error_errno(err, "read its attributes");
    mode_t mode = attributes.status.st_mode;
    bool opens = S_ISDIR(mode) || S_ISREG(mode);
    scoped_fd int fd = opens ? reopen(handle, O_RDONLY | O_NOATIME) : -1;
    char target[PATH_MAX + 1] = "";
    if ((opens && fd < 0) || (S_ISDIR(mode) && marks_read(fd, &marks) < 0) ||
        (S_ISLNK(mode) && readlinkat(handle, "", target, PATH_MAX) < 0))
        return error_errno(err, "read it");

    scoped(free_entry) struct archive_entry *entry = archive_entry_new();
    if (!entry)
        return error_set(err, ENOMEM, "out of memory");
    archive_entry_copy_pathname(entry, packer->path.data);
    if (entry_describe(entry, &attributes, &marks, err) < 0)
        return error_result(err);
    archive_entry_linkify(packer->links, &entry, &(struct archive_entry *){NULL});
    if (S_ISLNK(mode) && !archive_entry_hardlink(entry))
        archive_entry_copy_symlink(entry, target);
    *ret_is_folder = S_ISDIR(mode);
    return bundle_put_entry(packer->writer, entry, fd, err);
}

static int pack(struct packer *packer, int dir_fd, const char *name, unsigned depth, struct error *err)
{
    bool is_folder = false;
    scoped_fd int handle = openat(dir_fd, name, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    int r = handle < 0 ? error_errno(err, "open it") : put_entry(packer, handle, &is_folder, err);
    if (r == 0 && is_folder && depth > MAX_TREE_DEPTH)
        r = error_set(err, ENOTSUP, "it lies more than %d folders deep", MAX_TREE_DEPTH);
    if (r < 0 || !is_folder)
        return r < 0 ? error_wrap(err, "%.200s", packer->path.data) : 0;

    scoped_dir DIR *dir = open_dir_at(handle, ".");
    close_fd(&handle);
    size_t length = packer->path.length;
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        if (packer->is_image && depth == 0 && text_equal(entry->d_name, "dev"))
            continue;
        buffer_printf(&packer->path, "/%s", entry->d_name);
        if (pack(packer, dirfd(dir), entry->d_name, depth + 1, err) < 0)
            return error_result(err);
        packer->path.data[packer->path.length = length] = '\0';
    }
    return !dir || errno ? error_errno(err, "list %.200s", packer->path.data) : 0;
}

static int pack_tree(struct bundle_writer *writer, bool is_image, const char *path, int dir_fd,
                     const char *name, struct error *err)
{
    scoped(packer_free) struct packer packer = {writer, archive_entry_linkresolver_new(),
                                                .is_image = is_image};
    if (!packer.links)
        return error_set(err, ENOMEM, "out of memory");
    archive_entry_linkresolver_set_strategy(packer.links, ARCHIVE_FORMAT_TAR_PAX_INTERCHANGE);
    buffer_append_text(&packer.path, path);
    return pack(&packer, dir_fd, name, 0, err);
}

int layer_pack(struct bundle_writer *writer, const char *path, int dir_fd, const char *name,
               struct error *err)
{
    return pack_tree(writer, false, path, dir_fd, name, err);
}

int image_pack(struct bundle_writer *writer, const char *path, int dir_fd, const char *name,
               struct error *err)
{
    return pack_tree(writer, true, path, dir_fd, name, err);
}
