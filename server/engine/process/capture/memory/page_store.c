#include "engine/process/capture/memory/page_store.h"

#include "coppice/fs.h"
#include "coppice/index.h"
#include "coppice/memory.h"
#include "engine/process/capture/memory/chunk_writer.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/stat.h>
#include <zlib.h>

/* A snapshot refers to at most this many earlier files, the ones that gave most; other pages are stored
 * again. */
#define MAX_EARLIER_FILES 15

struct earlier_file {
    const char *name;
    const char *bytes; /* NULL if it is not to be referred to */
    size_t size;
    uint32_t row; /* in the new state, once it is used */
};

struct page_store {
    struct engine *engine;
    const struct state *earlier;
    struct earlier_file *earlier_files;    /* the earlier state's, and then what the new file has so far */
    uint64_t *used_bytes;                  /* of each of the former */
    TABLE(struct saved_extent) candidates; /* ascending */
    uint32_t next_candidate;

    struct index earlier_nodes; /* those with pages, by path */

    struct state *state;
    uint32_t first_extent;
    bool skip_zeros;

    char name[OBJECT_NAME_SIZE];
    struct earlier_file *written;
    struct chunk_writer file;

    /* One for each process that defers any pages. */
    struct deferred_file deferred[ZYGOTE_MAX_DEFERRED];
    struct {
        char name[OBJECT_NAME_SIZE];
        uint64_t size;
    } reserved[ZYGOTE_MAX_DEFERRED];
    size_t deferred_count;
    bool process_defers; /* into the last of them */
};

static bool gave_enough(const struct page_store *store, uint32_t index)
{
    const uint64_t *used = store->used_bytes;
    unsigned gave_more = 0;
    for (uint32_t i = 0; i < store->earlier->memory_files.count; i++)
        gave_more += used[i] > used[index] || (used[i] == used[index] && i < index);
    return gave_more < MAX_EARLIER_FILES;
}

static void unmap_file(struct earlier_file *file)
{
    if (file->bytes)
        munmap((void *)take_pointer(&file->bytes), file->size);
}

/* A file that cannot be mapped only costs the saving. */
static void map_file(const struct page_store *store, struct earlier_file *file)
{
    unmap_file(file);
    scoped_fd int fd = openat(store->engine->objects_fd, file->name, O_RDONLY | O_CLOEXEC);
    struct stat status;
    if (fd < 0 || fstat(fd, &status) < 0)
        return;
    void *bytes = mmap(NULL, (size_t)status.st_size, PROT_READ, MAP_SHARED, fd, 0);
    file->bytes = bytes == MAP_FAILED ? NULL : bytes;
    file->size = (size_t)status.st_size;
}

static void map_earlier_files(struct page_store *store, bool wait)
{
    const struct state *earlier = store->earlier;
    for (uint32_t i = 0; i < earlier->memory_files.count; i++) {
        struct earlier_file *file = &store->earlier_files[i];
        if (!file->bytes && gave_enough(store, i) && object_is_whole(store->engine, file->name, wait))
            map_file(store, file);
    }
}

static uint64_t path_key(const char *path)
{
    return crc32_z(0, (const Bytef *)path, strlen(path));
}

int page_store_open(const struct engine_snapshot *latest, struct state *state, struct page_store **ret,
                    struct error *err)
{
    struct page_store *store = xcalloc(1, sizeof *store);
    store->engine = latest->engine;
    store->earlier = &latest->state;
    store->state = state;
    store->earlier_files = xcalloc(latest->state.memory_files.count + 1, sizeof *store->earlier_files);
    store->written = store->earlier_files;
    table_for_each (file, latest->state.memory_files)
        *store->written++ =
            (struct earlier_file){.name = state_text(&latest->state, file->name), .row = NO_ROW};
    *store->written = (struct earlier_file){.name = store->name, .row = NO_ROW};
    store->used_bytes = state_weigh_memory_files(&latest->state);
    map_earlier_files(store, false);
    table_for_each (node, latest->state.nodes)
        if (node->extents.count)
            index_add(&store->earlier_nodes, path_key(state_text(&latest->state, node->path)),
                      table_index(latest->state.nodes, node));
    object_make_name(store->name, "memory");
    object_ref(store->engine, store->name);
    *ret = store;

    store->file.fd =
        openat(store->engine->objects_fd, store->name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
    return store->file.fd < 0 ? error_errno(err, "create a memory file") : 0;
}

void page_store_await_earlier(struct page_store *store)
{
    map_earlier_files(store, true);
}

void page_store_close(struct page_store *store)
{
    if (!store)
        return;
    for (struct earlier_file *file = store->earlier_files; file <= store->written; file++)
        unmap_file(file);
    chunk_writer_flush(&store->file);
    close_fd(&store->file.fd);
    object_unref(store->engine, store->name);
    for (size_t i = 0; i < store->deferred_count; i++) {
        close_fd(&store->deferred[i].pages_fd);
        close_fd(&store->deferred[i].file_fd);
        object_unref(store->engine, store->reserved[i].name);
    }
    free(store->earlier_files);
    free(store->used_bytes);
    index_free(&store->earlier_nodes);
    free(store->candidates.rows);
    free(store);
}

static void add_candidate(struct page_store *store, struct saved_extent extent)
{
    const struct earlier_file *file = &store->earlier_files[extent.memory_file];
    const struct saved_extent *last = table_at(store->candidates, store->candidates.count - 1);
    bool ascends = !last || extent.position >= last->position + last->size;
    bool is_whole =
        (extent.position | extent.size) % PAGE_BYTES == 0 && extent.position + extent.size > extent.position;
    if (file->bytes && ascends && is_whole && extent.stored_at <= file->size &&
        extent.size <= file->size - extent.stored_at)
        *table_add(store->candidates) = extent;
}

static void add_candidates(struct page_store *store, struct range extents)
{
    range_for_each (extent, store->earlier->extents, extents)
        if (extent->memory_file < store->earlier->memory_files.count)
            add_candidate(store, *extent);
}

/* For an extent of the new state. One that is deferred has no bytes to compare with. */
static void add_new_candidate(struct page_store *store, struct saved_extent extent)
{
    struct earlier_file *file = store->earlier_files;
    while (file->row != extent.memory_file)
        if (file++ == store->written)
            return;
    if (file == store->written && extent.stored_at + extent.size > file->size &&
        chunk_writer_flush(&store->file) == 0)
        map_file(store, file);
    extent.memory_file = (uint32_t)(file - store->earlier_files);
    add_candidate(store, extent);
}

void page_store_compare_with_process(struct page_store *store, const struct saved_process *process)
{
    store->candidates.count = store->next_candidate = 0;
    store->process_defers = false;
    const struct saved_process *earlier = state_find_process(store->earlier, process->pid);
    if (earlier) {
        range_for_each (mapping, store->earlier->mappings, earlier->mappings)
            add_candidates(store, mapping->extents);
        return;
    }
    const struct saved_process *parent = state_find_process(store->state, process->parent_pid);
    if (parent)
        range_for_each (mapping, store->state->mappings, parent->mappings)
            range_for_each (extent, store->state->extents, mapping->extents)
                add_new_candidate(store, *extent);
}

void page_store_compare_with_node(struct page_store *store, const char *path)
{
    store->candidates.count = store->next_candidate = 0;
    index_for_each (entry, &store->earlier_nodes, path_key(path))
        if (!store->candidates.count)
            add_candidates(store, store->earlier->nodes.rows[entry->row].extents);
}

void page_store_compare_with_segment(struct page_store *store, int32_t id)
{
    store->candidates.count = store->next_candidate = 0;
    table_for_each (segment, store->earlier->segments)
        if (segment->id == id)
            add_candidates(store, segment->extents);
}

static bool is_same_place(const struct page_store *store, const struct saved_extent *candidate,
                          const struct state *base, const struct saved_extent *shared)
{
    const struct saved_object *file = table_at(base->memory_files, shared->memory_file);
    return file && candidate->stored_at - candidate->position == shared->stored_at - shared->position &&
           strcmp(store->earlier_files[candidate->memory_file].name, state_text(base, file->name)) == 0;
}

struct comparison *page_store_compare_ahead(const struct page_store *store, int memory_fd,
                                            const struct shared_pages *shared)
{
    struct comparison *comparison = comparison_new(memory_fd);
    uint32_t next_shared = 0;
    table_for_each (extent, store->candidates) {
        const char *stored = store->earlier_files[extent->memory_file].bytes + extent->stored_at;
        for (uint64_t at = extent->position, end = at + extent->size, until; at < end; at = until) {
            const struct saved_extent *run;
            while ((run = table_at(shared->extents, next_shared)) && run->position + run->size <= at)
                next_shared++;
            bool is_inside = run && run->position <= at;
            until = !run ? end : MIN(end, run->position + (is_inside ? run->size : 0));
            if (is_inside && is_same_place(store, extent, shared->state, run))
                comparison_add_unchanged(comparison, at, until - at);
            else
                comparison_add(comparison, at, stored + (at - extent->position), until - at);
        }
    }
    comparison_start(comparison);
    return comparison;
}

void page_store_begin(struct page_store *store, bool skip_zeros)
{
    store->first_extent = store->state->extents.count;
    store->skip_zeros = skip_zeros;
}

struct range page_store_end(struct page_store *store)
{
    return table_since(store->state->extents, store->first_extent);
}

uint64_t page_store_new_bytes(const struct page_store *store)
{
    uint64_t bytes = store->file.size;
    for (size_t i = 0; i < store->deferred_count; i++)
        bytes += store->reserved[i].size;
    return bytes;
}

static uint32_t use_file(struct page_store *store, uint32_t *row, const char *name)
{
    if (*row == NO_ROW) {
        *row = store->state->memory_files.count;
        struct span kept = state_keep_text(store->state, name);
        table_add(store->state->memory_files)->name = kept;
    }
    return *row;
}

static void add_pages(struct page_store *store, uint64_t position, uint64_t size, uint32_t file,
                      uint64_t stored_at)
{
    struct state *state = store->state;
    struct saved_extent *last =
        state->extents.count > store->first_extent ? &state->extents.rows[state->extents.count - 1] : NULL;
    if (last && last->memory_file == file && last->position + last->size == position &&
        last->stored_at + last->size == stored_at)
        last->size += size;
    else
        *table_add(state->extents) = (struct saved_extent){position, size, stored_at, file, 0};
}

/* The first that ends after the position, or NULL. */
static const struct saved_extent *candidate_from(struct page_store *store, uint64_t position)
{
    const struct saved_extent *extent;
    while ((extent = table_at(store->candidates, store->next_candidate)) &&
           extent->position + extent->size <= position)
        store->next_candidate++;
    return extent;
}

static void add_earlier_pages(struct page_store *store, const struct saved_extent *extent, uint64_t position,
                              uint64_t size)
{
    struct earlier_file *file = &store->earlier_files[extent->memory_file];
    add_pages(store, position, size, use_file(store, &file->row, file->name),
              extent->stored_at + (position - extent->position));
}

void page_store_refer(struct page_store *store, uint64_t position, uint64_t size)
{
    for (uint64_t end = position + size, length; position < end; position += length) {
        const struct saved_extent *extent = candidate_from(store, position);
        length = MIN(end, extent->position + extent->size) - position;
        add_earlier_pages(store, extent, position, length);
    }
}

static bool refer_to_earlier(struct page_store *store, uint64_t position, const char *page)
{
    const struct saved_extent *extent = candidate_from(store, position);
    if (!extent || extent->position > position || extent->size - (position - extent->position) < PAGE_BYTES)
        return false;
    const char *stored = store->earlier_files[extent->memory_file].bytes + extent->stored_at;
    if (memcmp(stored + (position - extent->position), page, PAGE_BYTES) != 0)
        return false;
    add_earlier_pages(store, extent, position, PAGE_BYTES);
    return true;
}

/* Gathers the pages that are new at the front of the chunk, and writes them at once. */
static int store_chunk(struct page_store *store, uint64_t position, size_t size, struct error *err)
{
    static const char zeros[PAGE_BYTES];
    char *chunk = chunk_writer_room(&store->file);
    size_t gathered = 0;
    for (size_t at = 0; at < size; at += PAGE_BYTES) {
        const char *page = chunk + at;
        if ((store->skip_zeros && memcmp(page, zeros, PAGE_BYTES) == 0) ||
            refer_to_earlier(store, position + at, page))
            continue;
        if (gathered != at)
            memcpy(chunk + gathered, page, PAGE_BYTES);
        add_pages(store, position + at, PAGE_BYTES, use_file(store, &store->written->row, store->name),
                  store->file.size + gathered);
        gathered += PAGE_BYTES;
    }
    return chunk_writer_append(&store->file, gathered) < 0 ? error_errno(err, "write the memory file") : 0;
}

static bool add_deferred_file(struct page_store *store, int fd)
{
    int pages_fd = store->deferred_count < ZYGOTE_MAX_DEFERRED ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (pages_fd < 0)
        return false;
    char *name = store->reserved[store->deferred_count].name;
    object_make_name(name, "memory");
    object_ref(store->engine, name);
    store->deferred[store->deferred_count++] =
        (struct deferred_file){use_file(store, &(uint32_t){NO_ROW}, name), pages_fd, -1};
    return store->process_defers = true;
}

bool page_store_defer(struct page_store *store, int fd, uint64_t position, uint64_t size)
{
    const struct saved_extent *earlier = candidate_from(store, position);
    if (!size || (earlier && earlier->position < position + size) ||
        (!store->process_defers && !add_deferred_file(store, fd)))
        return false;
    size_t last = store->deferred_count - 1;
    add_pages(store, position, size, store->deferred[last].row, store->reserved[last].size);
    store->reserved[last].size += size;
    return true;
}

const struct deferred_file *page_store_deferred(const struct page_store *store, size_t *ret_count)
{
    *ret_count = store->deferred_count;
    return store->deferred;
}

int page_store_flush(struct page_store *store, struct error *err)
{
    if (chunk_writer_flush(&store->file) < 0)
        return error_errno(err, "write the memory file");
    for (size_t i = 0; i < store->deferred_count; i++) {
        int fd = store->deferred[i].file_fd = openat(store->engine->objects_fd, store->reserved[i].name,
                                                     O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
        off_t size = (off_t)store->reserved[i].size;
        /* A full disk is found now, while the capture can still fail. */
        if (fd < 0 || (fallocate(fd, 0, 0, size) < 0 && (errno != EOPNOTSUPP || ftruncate(fd, size) < 0)))
            return error_errno(err, "reserve the memory file");
    }
    return 0;
}

int page_store_copy(struct page_store *store, int fd, uint64_t position, uint64_t size, struct error *err)
{
    for (uint64_t done = 0; done < size; done += CHUNK_BYTES) {
        size_t length = size - done < CHUNK_BYTES ? size - done : CHUNK_BYTES;
        if (pread_all(fd, chunk_writer_room(&store->file), length, (off_t)(position + done)) < 0)
            return error_errno(err, "read the pages at %#lx", position + done);
        /* A file may end within a page. */
        size_t padding = (PAGE_BYTES - length % PAGE_BYTES) % PAGE_BYTES;
        memset(chunk_writer_room(&store->file) + length, 0, padding);
        int r = store_chunk(store, position + done, length + padding, err);
        if (r < 0)
            return r;
    }
    return 0;
}

int page_store_copy_bytes(struct page_store *store, const char *bytes, uint64_t position, uint64_t size,
                          struct error *err)
{
    int r = 0;
    for (uint64_t done = 0; r == 0 && done < size; done += CHUNK_BYTES) {
        size_t length = size - done < CHUNK_BYTES ? page_aligned(size - done) : CHUNK_BYTES;
        memcpy(chunk_writer_room(&store->file), bytes + position + done, length);
        r = store_chunk(store, position + done, length, err);
    }
    return r;
}
