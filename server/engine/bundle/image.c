/* A bundle's root image. One that is unpacked is named by a digest of what it holds, never by the ID that it
 * claims, so no bundle can change the image that another brings. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/bundle/bundle.h"
#include "engine/engines.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define MAX_ID_BYTES 64

int bundle_put_image(struct bundle_writer *writer, const char *image_dir, const char *part, part_packer *pack,
                     struct error *err)
{
    scoped_buffer struct buffer id = {0};
    if (image_read_id(image_dir, &id, err) < 0 || bundle_put_bytes(writer, IMAGE_ID_ENTRY, &id, err) < 0)
        return error_result(err);
    scoped_free char *path = xasprintf("image/%s", part), *source = xasprintf("%s/%s", image_dir, part);
    return writer->with_image ? pack(writer, path, AT_FDCWD, source, err) : 0;
}

/* The stock one, or else one that an earlier release or other packages put beside it. The end of its name
 * says whose IDs own its files. NULL if there is none. */
static char *find_cached_image(const char *stock_dir, const char *part, const char *id)
{
    if (image_is_whole(stock_dir, part, id))
        return xstrdup(stock_dir);
    const char *name = strrchr(stock_dir, '/'), *owner = name ? strrchr(name, '-') : NULL;
    scoped_free char *folder = owner ? xstrndup(stock_dir, (size_t)(name - stock_dir)) : NULL;
    scoped_dir DIR *dir = folder ? open_dir_at(AT_FDCWD, folder) : NULL;
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        scoped_free char *image_dir = xasprintf("%s/%s", folder, entry->d_name);
        if (text_equal(strrchr(entry->d_name, '-'), owner) && image_is_whole(image_dir, part, id))
            return take_pointer(&image_dir);
    }
    return NULL;
}

static int find_image(struct bundle_import *import, const char *part, const char *id, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, import->images_dir);
    size_t count = 0;
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        scoped_free char *image_dir = xasprintf("%s/%s", import->images_dir, entry->d_name);
        bool is_draft = entry->d_name[0] == '.';
        if (!is_draft && image_is_whole(image_dir, part, id) && !count++)
            snprintf(import->image_name, sizeof import->image_name, "%s", entry->d_name);
    }
    if (count != 1)
        return error_set(err, ENOTSUP, "it was exported without its root image, and this server has %s",
                         count ? "several that claim to be it" : "not got that; export it with the image");
    return 0;
}

static int unpack_image(struct bundle_reader *reader, const char *path, const char *part,
                        part_unpacker *unpack, const struct buffer *id, struct error *err)
{
    struct bundle_import *import = reader->import;
    /* A private folder keeps the host's users away from the tree's setuid programs. */
    if (make_directories(import->draft_dir, 0700, err) < 0)
        return error_result(err);
    scoped_fd int draft_fd = open(import->draft_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (draft_fd < 0)
        return error_errno(err, "open %s", import->draft_dir);
    reader->image_digest = digest_new();
    digest_add(reader->image_digest, id->data, id->length + 1);
    if (write_file_at(draft_fd, "id", id->data, id->length, 0644, err) < 0 ||
        unpack(reader, path, draft_fd, part, err) < 0)
        return error_result(err);

    scoped_buffer struct buffer name = {0};
    hex_encode(&name, digest_seal(reader->image_digest).digest, SHA256_DIGEST_LENGTH);
    EVP_MD_CTX_free(take_pointer(&reader->image_digest));
    snprintf(import->image_name, sizeof import->image_name, "%s", name.data);
    import->has_draft = true;
    return 0;
}

int bundle_get_image(struct bundle_reader *reader, const char *part, part_unpacker *unpack, struct buffer *id,
                     char **ret_image_dir, struct error *err)
{
    struct bundle_import *import = reader->import;
    if (bundle_get_bytes(reader, IMAGE_ID_ENTRY, MAX_ID_BYTES, id, err) < 0)
        return error_result(err);
    if (!id->length || strspn(id->data, "0123456789abcdef") != id->length)
        return error_set(err, EINVAL, "its image's ID is not hexadecimal");

    scoped_free char *cached_dir = find_cached_image(import->stock_image_dir, part, id->data);
    if (cached_dir) {
        while (text_after(reader->path, "image/"))
            if (bundle_advance(reader, err) < 0)
                return error_result(err);
        *ret_image_dir = image_locate(import->kind, cached_dir, id->data);
        return 0;
    }
    scoped_free char *path = xasprintf("image/%s", part);
    uint64_t stored_before = reader->stored_bytes;
    int r = text_after(reader->path, path) ? unpack_image(reader, path, part, unpack, id, err)
                                           : find_image(import, part, id->data, err);
    reader->image_bytes = reader->stored_bytes - stored_before;
    if (r == 0)
        *ret_image_dir = xasprintf("%s/%s", import->images_dir, import->image_name);
    return r;
}
