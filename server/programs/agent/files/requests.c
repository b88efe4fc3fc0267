/* WIRE_FILE_REQUEST: stat, list, make a folder, move and remove, each as a job. */
#include "programs/agent/files/files.h"

#include "coppice/fs.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <stdio.h>

struct request {
    struct job job;
    uint64_t id;
    enum wire_file_action action;
    struct user user;
    char path[PATH_MAX];
    char destination[PATH_MAX];
    uint64_t depth;

    struct describer describer;
    struct buffer entry;
    struct buffer records;
    struct error failure;
    bool failed;
};

static int add_entry(struct request *request, const char *path, mode_t *ret_mode)
{
    buffer_clear(&request->entry);
    if (describe_entry(&request->describer, path, &request->entry, ret_mode) < 0)
        return -1;
    wire_put_blob(&request->records, request->entry.data, request->entry.length);
    return 0;
}

static int answer_with(struct request *request, const char *path, struct error *err)
{
    if (add_entry(request, path, &(mode_t){0}) == 0)
        return 0;
    if (errno == ENOTDIR)
        errno = ENOENT;
    return path_error(err, "examine", path);
}

static int compare_names(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

static int is_not_dots(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

/* Files come and go during a listing, and a part of /proc is closed even to root. */
static bool is_out_of_reach(void)
{
    return errno == ENOENT || errno == ENOTDIR || errno == EACCES || errno == ESRCH;
}

static int list_folder(struct request *request, uint64_t depth, struct error *err);

static int list_entry(struct request *request, const char *name, uint64_t depth, struct error *err)
{
    mode_t mode;
    if (!path_append(request->path, name))
        return error_set(err, ENAMETOOLONG, "a path in the listing is longer than %d bytes", PATH_MAX - 1);
    if (add_entry(request, request->path, &mode) < 0)
        return is_out_of_reach() ? 0 : path_error(err, "examine", request->path);
    if (request->records.length > WIRE_MAX_LISTING_BYTES)
        return error_set(err, E2BIG, "the listing is larger than the limit of %zu MiB: ask for less depth",
                         WIRE_MAX_LISTING_BYTES / MIB);
    return S_ISDIR(mode) && depth > 1 ? list_folder(request, depth - 1, err) : 0;
}

/* The length of a path bounds the recursion. */
static int list_folder(struct request *request, uint64_t depth, struct error *err)
{
    scoped_free struct dirent **entries = NULL;
    int count = scandir(request->path, &entries, is_not_dots, compare_names);
    if (count < 0)
        return depth < request->depth && is_out_of_reach() ? 0 : path_error(err, "list", request->path);
    size_t length = strlen(request->path);
    int r = 0;
    for (int i = 0; i < count; i++) {
        if (r == 0)
            r = list_entry(request, entries[i]->d_name, depth, err);
        request->path[length] = '\0';
        free(entries[i]);
    }
    return r;
}

static int make_folder(struct request *request, struct error *err)
{
    const char *path = request->path;
    if (make_parents(path, &request->user, err) < 0)
        return error_result(err);
    if (mkdir(path, 0755) == 0 && lchown(path, request->user.uid, request->user.gid) == 0)
        return answer_with(request, path, err);
    if (errno != EEXIST)
        return error_errno(err, "create directory '%s'", path);
    if (check_folder(path, err) < 0)
        return error_set(err, ENOTDIR, "path '%s' already exists and is not a directory", path);
    return error_set(err, EEXIST, "directory '%s' already exists", path);
}

static int move(struct request *request, struct error *err)
{
    const char *from = request->path, *to = request->destination;
    if (lstat(from, &(struct stat){0}) < 0)
        return path_error(err, "examine", from);
    if (strncmp(to, from, strlen(from)) == 0 && to[strlen(from)] == '/')
        return error_set(err, EINVAL, "cannot move '%s' into itself", from);
    if (make_parents(to, &request->user, err) < 0)
        return error_result(err);
    if (rename(from, to) == 0)
        return answer_with(request, to, err);
    error_describe_errno(err, "move '%s' to '%s'", from, to);
    if (err->code == ENOTEMPTY || err->code == EXDEV || err->code == EBUSY)
        err->code = EINVAL;
    return error_result(err);
}

static void let_a_capture_in(void)
{
    change_end();
    change_begin();
}

static int remove_path(struct request *request, struct error *err)
{
    if (strcmp(request->path, "/") == 0)
        return error_set(err, EINVAL, "the root directory cannot be removed");
    if (lstat(request->path, &(struct stat){0}) < 0 && errno == ENOTDIR)
        return 0;
    return remove_tree_in_steps(AT_FDCWD, request->path, let_a_capture_in, err);
}

static int perform(struct request *request, struct error *err)
{
    if (request->action == WIRE_FILE_STAT)
        return answer_with(request, request->path, err);
    if (request->action == WIRE_FILE_LIST)
        return check_folder(request->path, err) < 0 ? error_result(err)
                                                    : list_folder(request, request->depth, err);
    change_begin();
    int r = request->action == WIRE_FILE_MAKE_FOLDER ? make_folder(request, err)
            : request->action == WIRE_FILE_MOVE      ? move(request, err)
                                                     : remove_path(request, err);
    change_end();
    return r;
}

static void run(struct job *job)
{
    struct request *request = container_of(job, struct request, job);
    request->failed = perform(request, &request->failure) < 0;
}

static void finish(struct job *job)
{
    struct request *request = container_of(job, struct request, job);
    if (request->failed)
        send_failure(request->id, &request->failure);
    else
        send_records(request->id, &request->records);
    buffer_free(&request->entry);
    buffer_free(&request->records);
    free(request);
}

static int start(struct wire_frame *frame, struct error *err)
{
    struct wire_reader *in = &frame->payload;
    enum wire_file_action action = wire_get_number(in, WIRE_FILE_LAST_ACTION);
    const char *user = wire_get_text(in);
    const char *path = wire_get_text(in);
    const char *destination = wire_get_text(in);
    uint64_t watcher_id = wire_get_number(in, UINT64_MAX);
    uint64_t number = wire_get_number(in, UINT32_MAX);
    require(wire_is_complete(in));
    if (action == WIRE_FILE_EVENTS)
        return watchers_take_events(frame->id, watcher_id, number, err);
    if (action == WIRE_FILE_UNWATCH)
        return watchers_remove(frame->id, watcher_id, err);

    scoped_free struct request *request = xcalloc(1, sizeof *request);
    if (user_find(user, &request->user, err) < 0 ||
        user_resolve_path(&request->user, path, request->path, err) < 0 ||
        user_resolve_path(&request->user, destination, request->destination, err) < 0)
        return error_result(err);
    if (action == WIRE_FILE_WATCH)
        return watchers_add(frame->id, watcher_id, request->path, (unsigned)number, err);

    request->job = (struct job){.run = run, .finish = finish};
    request->id = frame->id;
    request->action = action;
    request->depth = number;
    job_submit(take_pointer(&request));
    return 0;
}

void files_request(struct wire_frame *frame)
{
    struct error err;
    if (start(frame, &err) < 0)
        send_failure(frame->id, &err);
}
