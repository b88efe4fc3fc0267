/* The file is a header, the heap, then each table as its row size, its row count and its rows. */
#include "engine/process/shared/state/state.h"

#include "coppice/memory.h"
#include "engine/process/shared/nesting.h"
#include "engine/process/shared/socket_calls.h"

#include <string.h>
#include <zlib.h>

static const char MAGIC[8] = "COPPICE";

struct file_header {
    char magic[8];
    uint32_t version;
    uint32_t checksum; /* CRC-32 of all that follows the header */
    uint64_t body_size;
    uint64_t heap_size;
};

struct table_header {
    uint32_t row_size, count;
};

void state_free(struct state *state)
{
    buffer_free(&state->heap);
#define FREE_TABLE(type, name) free(state->name.rows);
    STATE_TABLES(FREE_TABLE)
    *state = (struct state){0};
}

struct span state_keep(struct state *state, const void *bytes, size_t size)
{
    static const char padding[8];
    struct span span = {(uint32_t)state->heap.length, (uint32_t)size};
    buffer_append(&state->heap, bytes, size);
    buffer_append(&state->heap, padding, sizeof padding - size % sizeof padding);
    return span;
}

struct span state_keep_text(struct state *state, const char *text)
{
    return state_keep(state, text, strlen(text));
}

const void *state_bytes(const struct state *state, struct span span)
{
    if (!span.size)
        return "";
    bool inside = span.offset % 8 == 0 && (uint64_t)span.offset + span.size < state->heap.length;
    return inside ? state->heap.data + span.offset : NULL;
}

const void *state_record(const struct state *state, struct span span, size_t size)
{
    return span.size == size ? state_bytes(state, span) : NULL;
}

bool state_spans_equal(const struct state *state, struct span a, struct span b)
{
    const void *left = state_bytes(state, a), *right = state_record(state, b, a.size);
    return left && right && memcmp(left, right, a.size) == 0;
}

const char *state_text(const struct state *state, struct span span)
{
    const char *text = state_bytes(state, span);
    return text && !text[span.size] ? text : "";
}

const struct version *state_files(const struct state *state)
{
    return state_record(state, state->sandbox.rows->files, sizeof(struct version));
}

void state_set_files(struct state *state, const struct version *files)
{
    state->sandbox.rows->files = state_keep(state, files, sizeof *files);
}

bool state_reuses_inodes(const struct state *state)
{
    table_for_each (node, state->nodes)
        if (node->kind == NODE_DELETED || node->kind == NODE_DELETED_FOLDER)
            return true;
    /* A message's sender is bound again too. */
    table_for_each (message, state->messages)
        if (message->sender.size)
            return true;
    table_for_each (socket, state->sockets) {
        struct address address = address_load(state, socket->address);
        if (address_is_path(&address))
            return true;
    }
    return false;
}

static bool has_valid_files(const struct state *state)
{
    const struct version *files = state_files(state);
    return files ? version_is_valid(files) && !state->layers.count : !state->sandbox.rows->files.size;
}

uint32_t state_find_memory_file(const struct state *state, const char *name)
{
    table_for_each (file, state->memory_files)
        if (strcmp(state_text(state, file->name), name) == 0)
            return table_index(state->memory_files, file);
    return NO_ROW;
}

uint64_t state_memory_bytes(const struct state *state)
{
    uint64_t bytes = 0;
    table_for_each (extent, state->extents)
        bytes += extent->size;
    return bytes;
}

uint64_t *state_weigh_memory_files(const struct state *state)
{
    uint64_t *bytes = xcalloc(state->memory_files.count, sizeof *bytes);
    table_for_each (extent, state->extents)
        if (extent->memory_file < state->memory_files.count)
            bytes[extent->memory_file] += extent->size;
    return bytes;
}

const struct saved_process *state_find_process(const struct state *state, int32_t pid)
{
    table_for_each (process, state->processes)
        if (process->pid == pid)
            return process;
    return NULL;
}

static uint32_t checksum(const char *bytes, size_t size)
{
    return (uint32_t)crc32_z(0, (const Bytef *)bytes, size);
}

static void encode_table(struct buffer *out, const void *rows, uint32_t count, size_t row_size)
{
    struct table_header header = {(uint32_t)row_size, count};
    buffer_append(out, &header, sizeof header);
    buffer_append(out, rows, count * row_size);
}

void state_encode(const struct state *state, struct buffer *out)
{
    struct file_header header = {.version = STATE_VERSION, .heap_size = state->heap.length};
    memcpy(header.magic, MAGIC, sizeof MAGIC);

    buffer_clear(out);
    buffer_append(out, &header, sizeof header);
    buffer_append(out, state->heap.data, state->heap.length);
#define ENCODE_TABLE(type, name) encode_table(out, state->name.rows, state->name.count, sizeof(type));
    STATE_TABLES(ENCODE_TABLE)

    header.body_size = out->length - sizeof header;
    header.checksum = checksum(out->data + sizeof header, header.body_size);
    memcpy(out->data, &header, sizeof header);
}

struct reader {
    const char *next;
    size_t left;
    bool failed;
};

static const char *take(struct reader *reader, uint64_t size)
{
    if (reader->failed || size > reader->left) {
        reader->failed = true;
        return NULL;
    }
    reader->left -= size;
    reader->next += size;
    return reader->next - size;
}

/* An older file may end before a table, or have shorter rows; what it lacks stays zero. */
static void decode_table(struct reader *reader, void *rows_address, uint32_t *count, uint32_t *capacity,
                         size_t row_size)
{
    struct table_header header;
    const char *stored = reader->left ? take(reader, sizeof header) : NULL;
    if (!stored)
        return;
    memcpy(&header, stored, sizeof header);
    if (header.row_size > row_size || header.row_size < row_size / 4)
        reader->failed = true;
    for (uint32_t i = 0; i < header.count && (stored = take(reader, header.row_size)); i++)
        memcpy(table_grow(rows_address, count, capacity, row_size), stored, header.row_size);
}

int state_decode(const void *bytes, size_t size, struct state *ret, struct error *err)
{
    struct reader reader = {.next = bytes, .left = size};
    struct file_header header;
    if (!take(&reader, sizeof header))
        return error_set(err, EBADMSG, "its state file is truncated");
    memcpy(&header, bytes, sizeof header);
    if (memcmp(header.magic, MAGIC, sizeof MAGIC) != 0)
        return error_set(err, EBADMSG, "its state file is damaged: the signature is wrong");
    if (header.version > STATE_VERSION)
        return error_set(err, ENOTSUP, "it has format %u, and this release reads up to %d", header.version,
                         STATE_VERSION);
    if (header.body_size > reader.left)
        return error_set(err, EBADMSG, "its state file is truncated");
    if (header.body_size != reader.left || header.checksum != checksum(reader.next, reader.left))
        return error_set(err, EBADMSG, "its state file is damaged: the checksum is wrong");

    struct state state = {0};
    const char *heap = take(&reader, header.heap_size);
    if (heap)
        buffer_append(&state.heap, heap, header.heap_size);
#define DECODE_TABLE(type, name) \
    decode_table(&reader, &state.name.rows, &state.name.count, &state.name.capacity, sizeof(type));
    STATE_TABLES(DECODE_TABLE)

    if (reader.failed || reader.left || !nesting_is_valid(&state) || state.sandbox.count != 1 ||
        !state.processes.count || !has_valid_files(&state)) {
        state_free(&state);
        return error_set(err, EBADMSG, "its state file is damaged: the tables do not fit");
    }
    *ret = state;
    return 0;
}
