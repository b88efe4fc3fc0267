/* coppice snapshot export and import. */
#include "cli/client/display.h"
#include "cli/client/nodes.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <fcntl.h>
#include <sys/stat.h>

static bool is_standard_stream(const char *file)
{
    return !file || text_equal(file, "-");
}

/* The file gets its name when it is whole, so a failure leaves an earlier one as it was. */
static int export_to_file(struct client *client, const char *path, const char *file, struct error *err)
{
    struct stat status;
    bool is_special = stat(file, &status) == 0 && !S_ISREG(status.st_mode);
    scoped_free char *draft = is_special ? NULL : xasprintf("%s.XXXXXX", file);
    scoped_fd int fd = draft ? mkostemp(draft, O_CLOEXEC) : open(file, O_WRONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "write %s", file);
    int r = client_download(client, path, fd, err);
    if (r == 0 && draft && (fsync(fd) < 0 || rename(draft, file) < 0))
        r = error_errno(err, "write %s", file);
    if (r < 0 && draft)
        unlink(draft);
    return r;
}

static int export(const struct settings *settings, struct client *client, const char *file, struct error *err)
{
    if (is_standard_stream(file) && isatty(STDOUT_FILENO))
        return error_set(err, ERROR_USAGE, "an archive is not for a terminal: name a FILE, or use a pipe");
    scoped_free char *id = NULL;
    if (node_resolve(client, settings->operands[1], &id, err) < 0)
        return error_result(err);
    if (id_is_sandbox(id))
        return error_set(err, EINVAL, "%s is a sandbox: make a snapshot of it with coppice branch", id);
    scoped_free char *path =
        xasprintf("/v1/snapshots/%s/export%s", id, settings->without_image ? "?image=false" : "");
    if (is_standard_stream(file))
        return client_download(client, path, STDOUT_FILENO, err);
    if (export_to_file(client, path, file, err) < 0)
        return error_result(err);
    scoped_json cJSON *json = cJSON_CreateObject();
    json_add_text(json, "id", id);
    json_add_text(json, "file", file);
    if (settings->json)
        print_json(json);
    return 0;
}

static int import(const struct settings *settings, struct client *client, const char *tag, struct error *err)
{
    const char *file = settings->operands[1];
    scoped_fd int fd = is_standard_stream(file) ? dup(STDIN_FILENO) : open(file, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return error_errno(err, "read %s", file);
    scoped_buffer struct buffer path = {0};
    buffer_append_text(&path, tag ? "/v1/snapshots/import?tag=" : "/v1/snapshots/import");
    append_escaped(&path, tag);
    scoped_json cJSON *snapshot = NULL;
    if (client_upload(client, path.data, fd, &snapshot, err) < 0)
        return error_result(err);
    print_snapshot(settings, snapshot);
    return 0;
}

int cli_snapshot(const struct settings *settings, struct client *client, struct error *err)
{
    const char *verb = settings->operands[0],
               *last = settings->operand_count > 2 ? settings->operands[2] : NULL;
    if (text_equal(verb, "export"))
        return export(settings, client, last, err);
    if (!text_equal(verb, "import"))
        return error_set(err, ERROR_USAGE, "snapshot needs export SNAPSHOT [FILE], or import FILE [TAG]");
    if (settings->without_image)
        return error_set(err, ERROR_USAGE, "only snapshot export takes --without-image");
    return import(settings, client, last, err);
}
