/* A bundle is a pax archive, compressed with zstd, and then a seal: the SHA-256 of all those bytes, in a
 * frame that zstd skips. Its entries come in a fixed order, so each side needs one pass and no index. The
 * label is first, and the rest is the engine's. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/bundle.h"
#include "coppice/table.h"
#include "image/archives.h"

#include <openssl/evp.h>
#include <openssl/sha.h>
#include <sys/stat.h>

#define BUNDLE_FORMAT 2
#define BUNDLE_CHUNK_BYTES (128 * KIB)
#define LABEL_ENTRY "coppice.json"
#define IMAGE_ID_ENTRY "image/id"
/* libarchive 3.6 cuts the long path of a file with holes short, so this extended attribute repeats it. */
#define PATH_ATTRIBUTE "coppice.path"

struct seal {
    unsigned char frame[8]; /* a magic number and a length */
    unsigned char digest[SHA256_DIGEST_LENGTH];
};

/* digest.c */
EVP_MD_CTX *digest_new(void);
void digest_add(EVP_MD_CTX *digest, const void *bytes, size_t length);
struct seal digest_seal(EVP_MD_CTX *digest);

/* writer.c */

struct bundle_writer {
    int fd;
    bool with_image;
    struct archive *tar;
    EVP_MD_CTX *digest;
    char *chunk;
};

/* bundle_writer_free is due whatever the outcome. */
int bundle_writer_open(struct bundle_writer *writer, struct error *err);
int bundle_writer_finish(struct bundle_writer *writer, struct error *err);
void bundle_writer_free(struct bundle_writer *writer);
int bundle_put_bytes(struct bundle_writer *writer, const char *path, const struct buffer *bytes,
                     struct error *err);
int bundle_put_file(struct bundle_writer *writer, const char *path, int dir_fd, const char *name,
                    struct error *err);

struct file_run {
    off_t start, end;
};

struct file_runs {
    TABLE(struct file_run) list;
};
/* The same for an open file, or -1 from a failed open. All outside the runs reads as zeros. They come in any
 * order, and NULL means the file's data. */
int bundle_put_runs(struct bundle_writer *writer, const char *path, int fd, struct file_runs *runs,
                    struct error *err);

/* reader.c */

struct bundle_reader {
    struct bundle_import *import;
    struct archive_entry *entry;        /* the next to be taken; NULL at the end */
    const char *path;                   /* its path, or "" at the end */
    uint64_t stored_bytes, image_bytes; /* all that was written, and the part that is the image */
    EVP_MD_CTX *image_digest;           /* of the entries that are taken while this is set */

    int fd;
    struct archive *zstd, *tar;
    EVP_MD_CTX *digest;
    struct buffer input;
    size_t input_lent;
    uint64_t unpacked_bytes, unpacked_limit, entries;
    uint64_t look_at_disk_bytes;
    struct error failure; /* of a callback, which libarchive would not pass on */
};

/* bundle_reader_free is due whatever the outcome. */
int bundle_reader_open(struct bundle_reader *reader, struct error *err);
/* Checks that nothing is left but the seal, and that it is right. Until then nothing read can be trusted. */
int bundle_reader_finish(struct bundle_reader *reader, struct error *err);
void bundle_reader_free(struct bundle_reader *reader);
/* Moves on to the next entry. */
int bundle_advance(struct bundle_reader *reader, struct error *err);
/* Makes a new file of the entry's contents, and returns it, open. */
int bundle_store_contents(struct bundle_reader *reader, int dir_fd, const char *name, struct error *err);
/* Fails unless the disk that `fd` is on has room for more. */
int bundle_charge(struct bundle_reader *reader, int fd, uint64_t bytes, struct error *err);
/* Both take the next entry, which must be a regular file with this path. */
int bundle_get_bytes(struct bundle_reader *reader, const char *path, size_t max_bytes, struct buffer *out,
                     struct error *err);
int bundle_get_file(struct bundle_reader *reader, const char *path, int dir_fd, const char *name,
                    struct error *err);

/* image.c. `part` is what the engine uses of an image's folder. It travels as image/PART. */

typedef int part_packer(struct bundle_writer *writer, const char *path, int dir_fd, const char *name,
                        struct error *err);
typedef int part_unpacker(struct bundle_reader *reader, const char *path, int dir_fd, const char *name,
                          struct error *err);

int bundle_put_image(struct bundle_writer *writer, const char *image_dir, const char *part, part_packer *pack,
                     struct error *err);
/* Gives the image's ID, and the folder that it has or will have. The caller frees both. */
int bundle_get_image(struct bundle_reader *reader, const char *part, part_unpacker *unpack, struct buffer *id,
                     char **ret_image_dir, struct error *err);

/* Each engine's entries. */
typedef int snapshot_packer(struct engine_snapshot *snapshot, struct bundle_writer *writer,
                            struct error *err);
typedef int snapshot_unpacker(struct bundle_reader *reader, struct engine_snapshot **ret, struct error *err);
snapshot_packer process_engine_pack, machines_pack;
snapshot_unpacker process_engine_unpack, machines_unpack;

static inline void free_entry(struct archive_entry **entry)
{
    archive_entry_free(*entry);
}
