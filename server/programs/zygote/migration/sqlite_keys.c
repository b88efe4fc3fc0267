/* Only for a snapshot of format 2, whose files got new device and inode numbers when its layers were
 * converted. Few programs mind, but SQLite keys its table of locks by them. With stale keys an inherited
 * connection refuses to write, and a new one in the same process does not see the old one's locks, so commits
 * vanish without an error.
 *
 * So the keys are relocated, as a loader relocates addresses. A key is changed only if it holds exactly the
 * file's old numbers and is reached from a record that has the file's descriptor and one of SQLite's VFSes.
 */
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define WORD sizeof(uint64_t)
#define SMALLEST_DATABASE_PAGE 512

/* The start of SQLite's unixFile, which is the same in every release since 3.7. */
struct sqlite_file {
    uint64_t methods, vfs;
    uint64_t key; /* the address of a device and an inode number; 0 while the file is being opened */
    int32_t descriptor;
};

/* A thread that was stopped on its way out of fstat has the old numbers this near the top of its stack. */
#define STACK_REACH_BYTES 2048

struct search {
    struct zygote *zygote;
    const struct saved_process *process;
    TABLE(struct saved_descriptor) candidates; /* ascending */
};

static int compare_with_mapping(const void *address, const void *row)
{
    const struct saved_mapping *mapping = row;
    uint64_t at = *(const uint64_t *)address;
    return at < mapping->start ? -1 : at - mapping->start >= mapping->size;
}

static int compare_with_extent(const void *address, const void *row)
{
    const struct saved_extent *extent = row;
    uint64_t at = *(const uint64_t *)address;
    return at < extent->position ? -1 : at - extent->position >= extent->size;
}

static int compare_descriptors(const void *left, const void *right)
{
    const struct saved_descriptor *a = left, *b = right;
    return (a->fd > b->fd) - (a->fd < b->fd);
}

static uint64_t *writable_copy(const struct zygote *zygote, const struct saved_mapping *mapping,
                               uint64_t address)
{
    uint64_t staged = zygote->staged_at[table_index(zygote->state.mappings, mapping)];
    return staged && mapping->protection & PROT_WRITE ? (uint64_t *)(staged + address - mapping->start)
                                                      : NULL;
}

/* Where the zygote has a saved, writable word of the process; or NULL. */
static uint64_t *find_word(const struct search *search, uint64_t address)
{
    const struct state *state = &search->zygote->state;
    struct range mappings = range_clamp(search->process->mappings, state->mappings.count);
    const struct saved_mapping *mapping = bsearch(&address, state->mappings.rows + mappings.first,
                                                  mappings.count, sizeof *mapping, compare_with_mapping);
    if (!mapping || address % WORD)
        return NULL;
    struct range extents = range_clamp(mapping->extents, state->extents.count);
    if (!bsearch(&address, state->extents.rows + extents.first, extents.count, sizeof *state->extents.rows,
                 compare_with_extent))
        return NULL;
    return writable_copy(search->zygote, mapping, address);
}

static uint64_t read_word(const struct search *search, uint64_t address)
{
    const uint64_t *word = find_word(search, address);
    return word ? *word : 0;
}

/* An sqlite3_vfs begins with its version, the size of its files' records and its longest path. */
static bool is_vfs(const struct search *search, uint64_t address)
{
    uint64_t first = read_word(search, address);
    uint32_t version = (uint32_t)first, record_bytes = (uint32_t)(first >> 32);
    return version >= 1 && version <= 3 && record_bytes >= sizeof(struct sqlite_file) &&
           record_bytes <= 4096 && (uint32_t)read_word(search, address + WORD) >= 512;
}

static void note_if_key(const struct search *search, uint64_t address, uint32_t file_row)
{
    const struct saved_file *file = &search->zygote->state.files.rows[file_row];
    uint64_t *device = find_word(search, address);
    if (device && *device == file->device && find_word(search, address + WORD) == device + 1 &&
        device[1] == file->inode)
        *table_add(search->zygote->sqlite_keys) = (struct sqlite_key){search->process->pid, file_row, device};
}

static void examine_record(const struct search *search, uint64_t address, uint32_t file_row)
{
    if (!is_vfs(search, read_word(search, address + offsetof(struct sqlite_file, vfs))))
        return;
    note_if_key(search, read_word(search, address + offsetof(struct sqlite_file, key)), file_row);
    const struct state *state = &search->zygote->state;
    range_for_each (thread, state->threads, search->process->threads)
        for (uint64_t offset = 0; offset < STACK_REACH_BYTES; offset += WORD)
            note_if_key(search, resume_stack_pointer(state, thread) + offset, file_row);
}

static void search_extent(const struct search *search, const uint64_t *words,
                          const struct saved_extent *extent)
{
    const struct saved_descriptor *candidates = search->candidates.rows;
    int32_t lowest = candidates[0].fd, highest = candidates[search->candidates.count - 1].fd;
    for (uint64_t i = 0; i < extent->size / WORD; i++) {
        struct saved_descriptor wanted = {.fd = (int32_t)words[i]};
        if (wanted.fd < lowest || wanted.fd > highest)
            continue;
        const struct saved_descriptor *found =
            bsearch(&wanted, candidates, search->candidates.count, sizeof wanted, compare_descriptors);
        if (found)
            examine_record(search, extent->position + i * WORD - offsetof(struct sqlite_file, descriptor),
                           found->file);
    }
}

/* Not by its header, which a new or an encrypted database lacks. */
static bool may_be_database(const struct saved_file *file)
{
    return file->kind == FILE_NODE && file->inode && file->size % SMALLEST_DATABASE_PAGE == 0 &&
           (file->flags & O_ACCMODE) != O_WRONLY && !(file->flags & (O_APPEND | O_PATH));
}

bool sqlite_keys_may_be_stale(const struct state *state)
{
    table_for_each (file, state->files)
        if (may_be_database(file))
            return true;
    return false;
}

static void search_process(struct search *search)
{
    const struct state *state = &search->zygote->state;
    range_for_each (descriptor, state->descriptors, search->process->descriptors)
        if (descriptor->fd > STDERR_FILENO && may_be_database(&state->files.rows[descriptor->file]))
            *table_add(search->candidates) = *descriptor;
    if (!search->candidates.count)
        return;
    qsort(search->candidates.rows, search->candidates.count, sizeof *search->candidates.rows,
          compare_descriptors);
    range_for_each (mapping, state->mappings, search->process->mappings)
        range_for_each (extent, state->extents, mapping->extents) {
            const uint64_t *words = writable_copy(search->zygote, mapping, extent->position);
            if (words)
                search_extent(search, words, extent);
        }
}

void sqlite_keys_find(struct zygote *zygote)
{
    table_for_each (process, zygote->state.processes) {
        struct search search = {.zygote = zygote, .process = process};
        search_process(&search);
        free(search.candidates.rows);
    }
}

int sqlite_keys_relocate(const struct zygote *zygote, const struct saved_process *process, struct error *err)
{
    table_for_each (key, zygote->sqlite_keys) {
        struct stat status;
        if (key->pid != process->pid)
            continue;
        if (fstat(zygote->file_fds[key->file], &status) < 0)
            return error_errno(err, "examine its SQLite database");
        key->numbers[0] = status.st_dev;
        key->numbers[1] = status.st_ino;
    }
    return 0;
}
