/* Memory files that a capture has left unwritten. The zygote reads their pages straight from the source's
 * twins, and a fork of it writes each file while the children already run. */
#include "coppice/fs.h"
#include "programs/zygote/zygote.h"

#include <sys/mman.h>
#include <sys/prctl.h>

int deferred_receive(struct zygote *zygote, size_t count, struct error *err)
{
    for (size_t i = 0; i < count && i < ZYGOTE_MAX_DEFERRED; i++) {
        uint32_t row;
        int fds[MESSAGE_MAX_FDS];
        if (message_receive(ZYGOTE_REQUESTS_FD, &row, sizeof row, fds) != sizeof row || fds[1] < 0)
            return error_set(err, EPIPE, "the source's memory did not reach the zygote");
        *table_add(zygote->deferred) =
            (struct deferred_file){.row = row, .pages_fd = fds[0], .file_fd = fds[1]};
    }
    return 0;
}

int deferred_pages_fd(const struct zygote *zygote, const struct saved_extent *extent)
{
    table_for_each (file, zygote->deferred)
        if (file->row == extent->memory_file)
            return file->pages_fd;
    return -1;
}

static bool write_file(const struct zygote *zygote, const struct deferred_file *file)
{
    const struct state *state = &zygote->state;
    table_for_each (mapping, state->mappings)
        range_for_each (extent, state->extents, mapping->extents) {
            if (extent->memory_file != file->row)
                continue;
            char *pages = (char *)zygote->staged_at[table_index(state->mappings, mapping)] +
                          (extent->position - mapping->start);
            if ((!(mapping->protection & PROT_READ) && mprotect(pages, extent->size, PROT_READ) < 0) ||
                pwrite_all(file->file_fd, pages, extent->size, (off_t)extent->stored_at) < 0)
                return false;
        }
    return close(file->file_fd) == 0;
}

int deferred_start_writers(struct zygote *zygote, pid_t writers[ZYGOTE_MAX_DEFERRED], struct error *err)
{
    table_for_each (file, zygote->deferred)
        close_fd(&file->pages_fd);
    table_for_each (file, zygote->deferred) {
        pid_t writer = fork_sibling();
        if (writer < 0)
            return error_errno(err, "start writing the memory file");
        if (writer == 0) {
            close(ZYGOTE_REQUESTS_FD);
            prctl(PR_SET_NAME, "coppice-writer");
            _exit(!write_file(zygote, file));
        }
        writers[table_index(zygote->deferred, file)] = writer;
        close_fd(&file->file_fd);
    }
    return 0;
}
