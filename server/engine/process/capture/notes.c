/* What one capture of a sandbox must tell the next, even under another server: the calls that its threads
 * will restart (see registers_x86_64.c), and the sockets that were peeked at (see socket_queue.c). The file
 * is in the sandbox's folder, and is no use after the host has stopped. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/wire.h"
#include "engine/process/capture/capture.h"

static char *path_of(const struct engine_sandbox *sandbox)
{
    return xasprintf("%s/notes", sandbox->id);
}

int capture_notes_save(struct engine_sandbox *sandbox, const struct state *state, struct error *err)
{
    scoped_buffer struct buffer notes = {0};
    wire_put_number(&notes, sandbox->peeked_sockets.count);
    table_for_each (inode, sandbox->peeked_sockets)
        wire_put_number(&notes, *inode);
    table_for_each (thread, state->threads) {
        const struct registers *registers = state_record(state, thread->registers, sizeof *registers);
        if (!registers || !registers_may_hide_call(registers))
            continue;
        wire_put_number(&notes, (uint64_t)thread->tid);
        wire_put_blob(&notes, registers, sizeof *registers);
    }
    sandbox->has_notes |= notes.length > sizeof(uint64_t);
    scoped_free char *path = path_of(sandbox);
    return sandbox->has_notes
               ? write_file_at(sandbox->engine->sandboxes_fd, path, notes.data, notes.length, 0600, err)
               : 0;
}

void capture_notes_load(struct engine_sandbox *sandbox)
{
    scoped_free char *path = xasprintf("%s/sandboxes/%s/notes", sandbox->engine->dir, sandbox->id);
    scoped_buffer struct buffer notes = {0};
    sandbox->has_notes = read_file_at(AT_FDCWD, path, STATE_MAX_BYTES, &notes, &(struct error){0}) == 0;
    struct wire_reader in = {.next = notes.data, .left = notes.length};
    for (uint64_t count = wire_get_number(&in, in.left); count; count--)
        *table_add(sandbox->peeked_sockets) = wire_get_number(&in, UINT64_MAX);
    struct state *state = &sandbox->latest->state;
    while (in.left && !in.failed) {
        int32_t tid = (int32_t)wire_get_number(&in, INT32_MAX);
        struct wire_reader registers = wire_get_blob(&in);
        struct span kept = state_keep(state, registers.next, registers.left);
        *table_add(state->threads) = (struct saved_thread){.tid = tid, .registers = kept};
    }
}
