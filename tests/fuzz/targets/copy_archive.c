/* The archive of a COPY step. What it is rewritten as must pass the same checks. */
#include "../support/input.h"
#include "coppice/fs.h"
#include "coppice/image.h"

#include <fcntl.h>
#include <stdio.h>
#include <sys/mman.h>

/* A sparse or compressed entry may stand for gigabytes. */
#define MAX_OUTPUT_BYTES MIB

static int repack(int archive_fd, const char *source, int out_fd, struct error *err)
{
    struct copy_plan plan = {.source = source, .mode = "go=u-w,a+X"};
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

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct error err;
    scoped_fd int upload_fd = memfd_create("upload", 0), once_fd = new_output(), twice_fd = new_output();
    scoped_free char *archive = input_copy(data, size);
    mend_tar_checksums(archive, size);
    if (write_all(upload_fd, archive, size) < 0)
        abort();
    if (repack(upload_fd, "app", once_fd, &err) == 0 && repack(once_fd, ".", twice_fd, &err) < 0) {
        fprintf(stderr, "%s\n", err.message);
        abort();
    }
    return 0;
}
