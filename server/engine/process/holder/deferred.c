/* Memory files that a capture has left unwritten. The holder reads their pages straight from the source's
 * twins, and a fork of it writes each file while the children already run. */
#include "coppice/fs.h"
#include "engine/process/holder/holder.h"

#include <sys/mman.h>
#include <sys/prctl.h>

int deferred_receive(struct holder *holder, size_t count, struct error *err)
{
    for (size_t i = 0; i < count && i < HOLDER_MAX_DEFERRED; i++) {
        uint32_t row;
        int fds[MESSAGE_MAX_FDS];
        if (message_receive(HOLDER_REQUESTS_FD, &row, sizeof row, fds) != sizeof row || fds[1] < 0)
            return error_set(err, EPIPE, "the source's memory did not reach the holder");
        *table_add(holder->deferred) =
            (struct deferred_file){.row = row, .pages_fd = fds[0], .file_fd = fds[1]};
    }
    return 0;
}

int deferred_pages_fd(const struct holder *holder, const struct saved_extent *extent)
{
    table_for_each (file, holder->deferred)
        if (file->row == extent->memory_file)
            return file->pages_fd;
    return -1;
}

static bool write_file(const struct holder *holder, const struct deferred_file *file)
{
    const struct state *state = &holder->state;
    table_for_each (mapping, state->mappings)
        range_for_each (extent, state->extents, mapping->extents) {
            if (extent->memory_file != file->row)
                continue;
            char *pages = (char *)holder->staged_at[table_index(state->mappings, mapping)] +
                          (extent->position - mapping->start);
            if ((!(mapping->protection & PROT_READ) && mprotect(pages, extent->size, PROT_READ) < 0) ||
                pwrite_all(file->file_fd, pages, extent->size, (off_t)extent->stored_at) < 0)
                return false;
        }
    return close(file->file_fd) == 0;
}

int deferred_start_writers(struct holder *holder, pid_t writers[HOLDER_MAX_DEFERRED], struct error *err)
{
    table_for_each (file, holder->deferred)
        close_fd(&file->pages_fd);
    table_for_each (file, holder->deferred) {
        pid_t writer = fork_sibling();
        if (writer < 0)
            return error_errno(err, "start writing the memory file");
        if (writer == 0) {
            close(HOLDER_REQUESTS_FD);
            prctl(PR_SET_NAME, "coppice-writer");
            _exit(!write_file(holder, file));
        }
        writers[table_index(holder->deferred, file)] = writer;
        close_fd(&file->file_fd);
    }
    return 0;
}
