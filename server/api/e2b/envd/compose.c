/* POST /files/compose: joins files into one, and removes them.
 *
 * They are joined beside the destination and removed before the result is moved into place, so that the
 * destination may be one of them under any name. */
#include "api/e2b/e2b.h"
#include "coppice/files.h"
#include "coppice/memory.h"

#include <string.h>
#include <sys/stat.h>

/* The call's operation is whatever it does beside the write. */
struct composition {
    const char **sources;
    size_t count, opened, removed;
    const char *destination, *user;
    char *joined;
    struct operation *write;
    bool meets_folder;
    cJSON *entry;
};

static void composition_free(void *state)
{
    struct composition *composition = state;
    operation_cancel(composition->write);
    free(composition->sources);
    free(composition->joined);
    cJSON_Delete(composition->entry);
    free(composition);
}

static void await_step(struct call *call, struct operation *step, const struct error *err)
{
    if (!(call->operation = step))
        call_fail(call, err);
}

static void on_result(void *context, const struct file_entry *entry)
{
    struct composition *composition = ((struct call *)context)->state;
    composition->entry = cJSON_CreateObject();
    json_add_text(composition->entry, "name", entry->name);
    json_add_text(composition->entry, "path", entry->path);
    json_add_text(composition->entry, "type", "file");
}

static void on_moved(void *context, const struct error *failure)
{
    struct call *call = context;
    struct composition *composition = call->state;
    if (call_settle(call, failure))
        call_reply(call, 200, take_pointer(&composition->entry));
}

static void remove_next(void *context, const struct error *failure)
{
    static const struct entry_reader removal = {NULL, remove_next}, move = {on_result, on_moved};
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    struct composition *it = call->state;
    struct error err;
    struct sandbox *sandbox = call_sandbox(call, &err);
    if (!sandbox)
        call_fail(call, &err);
    else if (it->removed < it->count)
        await_step(call, file_remove(sandbox, it->sources[it->removed++], it->user, &removal, call, &err),
                   &err);
    else
        await_step(call, file_move(sandbox, it->joined, it->destination, it->user, &move, call, &err), &err);
}

static void on_written(void *context, const char *path, const struct error *failure)
{
    (void)path;
    struct call *call = context;
    struct composition *composition = call->state;
    composition->write = NULL;
    operation_cancel(call->operation);
    remove_next(call, failure);
}

static void on_room(void *context)
{
    struct call *call = context;
    if (call->operation)
        operation_resume(call->operation);
}

static void on_open(void *context, uint64_t size_bytes)
{
    (void)context, (void)size_bytes;
}

static void on_data(void *context, const char *bytes, size_t length)
{
    struct call *call = context;
    struct composition *composition = call->state;
    if (!file_write_append(composition->write, bytes, length))
        operation_pause(call->operation);
}

static void read_next(void *context, const struct error *failure)
{
    static const struct file_reader reader = {on_open, on_data, read_next};
    struct call *call = context;
    if (!call_settle(call, failure))
        return;
    struct composition *it = call->state;
    struct error err;
    struct sandbox *sandbox = call_sandbox(call, &err);
    if (it->opened == it->count)
        file_write_finish(it->write);
    else
        await_step(call,
                   sandbox ? file_read(sandbox, it->sources[it->opened++], it->user, &reader, call, &err)
                           : NULL,
                   &err);
}

static void on_destination(void *context, const struct file_entry *entry)
{
    struct composition *composition = ((struct call *)context)->state;
    composition->meets_folder = S_ISDIR(entry->mode);
}

static void start_writing(void *context, const struct error *failure)
{
    static const struct file_writer writer = {on_room, on_written};
    struct call *call = context;
    if (!call_settle(call, failure && failure->code != ENOENT ? failure : NULL))
        return;
    struct composition *it = call->state;
    struct error err;
    struct sandbox *sandbox = call_sandbox(call, &err);
    if (it->meets_folder)
        error_describe(&err, EISDIR, "path '%.1000s' is a directory", it->destination);
    else if (sandbox)
        it->write = file_write(sandbox, it->joined, it->user, &writer, call, &err);
    read_next(call, it->write ? NULL : &err);
}

int files_compose(struct call *call, struct error *err)
{
    static const struct entry_reader reader = {on_destination, start_writing};
    struct composition *it = call->state = xcalloc(1, sizeof *it);
    call->free_state = composition_free;
    struct fields fields = call_fields(call, err);
    it->sources = fields_texts(&fields, "source_paths", 0, &it->count);
    it->destination = fields_text(&fields, "destination", REQUIRED);
    it->user = fields_text(&fields, "username", OPTIONAL);
    if (!it->count)
        fields_reject(&fields, "source_paths", "must name at least one file");
    if (!*it->destination || it->destination[strlen(it->destination) - 1] == '/')
        fields_reject(&fields, "destination", "must name a file");
    it->joined = xasprintf("%s.%08x", it->destination, arc4random());
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_sandbox(call, err);
    return call_await(
        call, sandbox ? file_stat(sandbox, it->destination, it->user, &reader, call, err) : NULL, err);
}
