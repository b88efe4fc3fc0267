/* The pages that a guest has written since its Firecracker started.
 *
 * A diff snapshot writes those since the last one into a sparse file. But a file system may report a hole as
 * data, and zeros would then replace pages that were never written. So the file is used only after a boot,
 * when such pages are zero anyway. After a restore, the pages are read from the private mapping itself. */
#include "coppice/memory.h"
#include "coppice/fs.h"
#include "engine/microvm/machine/firecracker/firecracker.h"

#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#define PAGE_BYTES 4096
#define MAX_MAPS_BYTES MIB
/* RAM is split around the addresses of devices, at 3 GiB and at 256. */
#define MAX_REGIONS 3

struct region {
    uint64_t address, offset, size;
};

static int list_data(int fd, off_t size, struct buffer *runs)
{
    for (off_t end = 0; end < size;) {
        off_t start = lseek(fd, end, SEEK_DATA);
        if (start < 0)
            return errno == ENXIO ? 0 : -1;
        if ((end = lseek(fd, start, SEEK_HOLE)) < 0)
            return -1;
        start -= start % PAGE_BYTES;
        end = (end + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
        if (end <= start || end > size) {
            errno = EPROTO;
            return -1;
        }
        struct page_run run = {(uint64_t)start, (uint64_t)(end - start)};
        buffer_append(runs, &run, sizeof run);
    }
    return 0;
}

/* The file stays, so that it gathers every save's pages. */
int firecracker_read_booted(const struct machine *machine, struct pages *out, struct error *err)
{
    scoped_fd int fd =
        openat(machine->folder_fd, FIRECRACKER_DIFF_NAME, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd < 0 || list_data(fd, (off_t)machine->ram_bytes, &out->runs) < 0)
        return error_errno(err, "list the pages that Firecracker saved");
    if (pages_allocate(out, err) < 0)
        return error_result(err);
    const struct page_run *run = (void *)out->runs.data;
    for (uint64_t done = 0; done < out->size; done += run->size, run++)
        if (pread_all(fd, out->bytes + done, run->size, (off_t)run->offset) < 0)
            return error_errno(err, "read the pages that Firecracker saved");
    return 0;
}

/* Returns their number, in the order of their offsets. They cover RAM exactly, or this fails. */
static int find_regions(const struct machine *machine, struct region regions[MAX_REGIONS], struct error *err)
{
    scoped_free char *path = xasprintf("/proc/%d/maps", machine->pid);
    scoped_buffer struct buffer maps = {0};
    if (read_file_at(AT_FDCWD, path, MAX_MAPS_BYTES, &maps, err) < 0)
        return error_result(err);
    int count = 0;
    uint64_t covered = 0;
    for (const char *line = maps.data; line && *line && count < MAX_REGIONS;) {
        uint64_t start = 0, end = 0, offset = 0;
        int length = 0;
        /* NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers */
        sscanf(line, "%" SCNx64 "-%" SCNx64 " rw-p %" SCNx64 " %*s %*s " JAIL_RAM "%n", &start, &end, &offset,
               &length);
        /* The file's name is followed by " (deleted)" once its snapshot has gone. */
        if (length && strchr(" \n", line[length]) && offset == covered) {
            regions[count++] = (struct region){start, offset, end - start};
            covered += end - start;
            line = maps.data;
        } else if ((line = strchr(line, '\n')))
            line++;
    }
    return covered == machine->ram_bytes ? count
                                         : error_set(err, EPROTO, "find the guest's RAM in Firecracker");
}

int firecracker_read_restored(const struct machine *machine, struct pages *out, struct error *err)
{
    struct region regions[MAX_REGIONS];
    int count = find_regions(machine, regions, err);
    if (count < 0)
        return count;
    struct pages parts[MAX_REGIONS] = {0};
    int r = 0;
    for (int i = 0; r == 0 && i < count; i++) {
        const struct region *region = &regions[i];
        r = pages_find_written(&parts[i], machine->pid, region->address, region->offset, region->size, err);
        const struct page_run *runs = (void *)parts[i].runs.data;
        for (size_t j = 0; j < parts[i].runs.length / sizeof *runs; j++) {
            parts[i].size += runs[j].size;
            buffer_append(&out->runs, &runs[j], sizeof *runs);
        }
    }
    if (r == 0)
        r = pages_allocate(out, err);
    uint64_t done = 0;
    for (int i = 0; i < count; done += parts[i++].size) {
        if (r == 0 && parts[i].size) {
            parts[i].bytes = out->bytes + done;
            r = pages_read(&parts[i], machine->pid, regions[i].address - regions[i].offset, err);
        }
        buffer_free(&parts[i].runs);
    }
    return r;
}
