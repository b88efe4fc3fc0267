/* A copy's name in the index is, in hex, a header and then the file handle of its original. */
#include "engine/overlay/copies.h"

#include "coppice/fs.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <string.h>
#include <sys/xattr.h>

/* Version, magic number, length, flags, type and the file system's UUID. */
#define HEADER_DIGITS ((size_t)2 * 21)

/* The overlay notes how far a file's count of names is from that of its copy, which has one in the index. */
bool copy_has_stray_names(int index_fd, const struct dirent *entry)
{
    if (entry->d_name[0] == '#' || entry->d_type == DT_DIR) /* the overlay's scratch */
        return false;
    char difference[16] = "";
    scoped_free char *path = xasprintf("/proc/thread-self/fd/%d/%s", index_fd, entry->d_name);
    return lgetxattr(path, "trusted.overlay.nlink", difference, sizeof difference - 1) <= 0 ||
           strcmp(difference, "U-1") != 0;
}

static char **names_of(const struct copies *copies)
{
    return (char **)(void *)copies->names.data;
}

static int compare_with_name(const void *handle_digits, const void *name)
{
    return strcmp(handle_digits, *(char *const *)name + HEADER_DIGITS);
}

static int compare_names(const void *left, const void *right)
{
    return compare_with_name(*(char *const *)left + HEADER_DIGITS, right);
}

int copies_open(int dir_fd, const char *index_path, struct copies *out)
{
    out->index = open_dir_at(dir_fd, index_path);
    if (!out->index)
        return errno == ENOENT ? 0 : -1;
    for (struct dirent *entry; (entry = next_entry(out->index));) {
        if (strlen(entry->d_name) <= HEADER_DIGITS || !copy_has_stray_names(dirfd(out->index), entry))
            continue;
        buffer_append(&out->names, (void *)&(char *){xstrdup(entry->d_name)}, sizeof(char *));
        out->count++;
    }
    if (errno)
        return -1;
    if (out->count)
        qsort(out->names.data, out->count, sizeof(char *), compare_names);
    return 0;
}

void copies_close(struct copies *copies)
{
    for (size_t i = 0; i < copies->count; i++)
        free(names_of(copies)[i]);
    buffer_free(&copies->names);
    if (copies->index)
        closedir(copies->index);
}

const char *copies_find(const struct copies *copies, int fd, const char *name)
{
    if (!copies->count)
        return NULL;
    scoped_free struct file_handle *handle = xcalloc(1, sizeof *handle + MAX_HANDLE_SZ);
    handle->handle_bytes = MAX_HANDLE_SZ;
    if (name_to_handle_at(fd, name, handle, &(int){0}, AT_EMPTY_PATH) < 0)
        return NULL;
    char digits[2 * MAX_HANDLE_SZ + 1] = "";
    for (size_t i = 0; i < (size_t)2 * handle->handle_bytes; i++)
        digits[i] = "0123456789abcdef"[handle->f_handle[i / 2] >> (i % 2 ? 0 : 4) & 15];
    char *const *found =
        bsearch(digits, copies->names.data, copies->count, sizeof(char *), compare_with_name);
    return found ? *found : NULL;
}
