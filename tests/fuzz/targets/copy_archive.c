/* The archive of a COPY step. What it is rewritten as must pass the same checks. */
#include "../support/input.h"
#include "coppice/fs.h"
#include "coppice/image.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

/* A sparse or compressed entry may stand for gigabytes. */
#define MAX_OUTPUT_BYTES MIB

enum {
    CHECKSUM_OFFSET = 148,
    MAGIC_OFFSET = 257,
    BLOCK_BYTES = 512,
};

static int repack(int archive_fd, const char *source, int out_fd, struct error *err)
{
    struct copy_plan plan = {.source = source, .mode = -1};
    lseek(archive_fd, 0, SEEK_SET);
    return copy_repack(archive_fd, &plan, out_fd, &(bool){false}, err);
}

static int new_output(void)
{
    int fd = memfd_create("output", MFD_ALLOW_SEALING);
    if (ftruncate(fd, MAX_OUTPUT_BYTES) < 0 || fcntl(fd, F_ADD_SEALS, F_SEAL_GROW) < 0)
        abort();
    return fd;
}

/* Or hardly any change to a header would get past libarchive. */
static void mend_checksums(char *archive, size_t size)
{
    for (char *block = archive; block + BLOCK_BYTES <= archive + size; block += BLOCK_BYTES) {
        if (memcmp(block + MAGIC_OFFSET, "ustar", 5) != 0)
            continue;
        memset(block + CHECKSUM_OFFSET, ' ', 8);
        unsigned sum = 0;
        for (size_t i = 0; i < BLOCK_BYTES; i++)
            sum += (unsigned char)block[i];
        snprintf(block + CHECKSUM_OFFSET, 7, "%06o", sum);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    scoped_fd int upload_fd = memfd_create("upload", 0), once_fd = new_output(), twice_fd = new_output();
    scoped_free char *archive = input_copy(data, size);
    mend_checksums(archive, size);
    if (write_all(upload_fd, archive, size) < 0)
        abort();
    if (repack(upload_fd, "app", once_fd, &err) == 0 && repack(once_fd, ".", twice_fd, &err) < 0) {
        fprintf(stderr, "%s\n", err.message);
        abort();
    }
    return 0;
}
