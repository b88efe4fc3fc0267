/* The folder of a build, and its .dockerignore. */
#include "cli/cli.h"
#include "cli/dockerfile/dockerfile.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <fcntl.h>
#include <fnmatch.h>
#include <openssl/sha.h>
#include <string.h>

/* Whether the pattern names the path, or a folder above it. "**" stands for any number of folders. */
static bool covers(const char *pattern, const char *path)
{
    if (!*pattern)
        return true;
    if (!*path)
        return false;
    scoped_free char *part = xstrndup(pattern, strcspn(pattern, "/")),
                     *name = xstrndup(path, strcspn(path, "/"));
    const char *later_parts = pattern + strlen(part), *later_names = path + strlen(name);
    later_parts += *later_parts == '/';
    later_names += *later_names == '/';
    if (text_after(part, "**") && covers(pattern, later_names))
        return true;
    if (text_equal(part, "**"))
        return covers(later_parts, path);
    return fnmatch(part, name, 0) == 0 && covers(later_parts, later_names);
}

static enum source_verdict judge(const void *opaque, const char *path)
{
    const struct context *context = opaque;
    bool is_ignored = false;
    table_for_each (rule, context->rules)
        if (is_ignored == rule->is_exception && covers(rule->pattern, path))
            is_ignored = !rule->is_exception;
    return !is_ignored ? SOURCE_TAKEN : context->has_exceptions ? SOURCE_SEARCHED : SOURCE_LEFT_OUT;
}

static int read_rules(struct context *context, const char *dockerfile, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    scoped_free char *own = xasprintf("%s.dockerignore", dockerfile);
    int r = read_file_at(AT_FDCWD, own, MIB, &text, err);
    r = r == -ENOENT ? read_file_at(context->root_fd, ".dockerignore", MIB, &text, err) : r;
    if (r < 0 || !text.length)
        return r == -ENOENT ? 0 : r;
    if (strlen(text.data) < text.length)
        return error_set(err, EINVAL, ".dockerignore holds a NUL, as UTF-16 does: save it as UTF-8");
    scoped_free char *lines = value_trimmed(text.data);
    for (char *rest = lines, *line; (line = strsep(&rest, "\r\n"));) {
        scoped_free char *rule = value_trimmed(line);
        bool is_exception = *rule == '!';
        char pattern[PATH_MAX];
        if (*rule == '#' || path_tidy(rule + is_exception, pattern, &(struct error){0}) < 0 || !*pattern)
            continue;
        *table_add(context->rules) = (struct rule){xstrdup(pattern), is_exception};
        context->has_exceptions |= is_exception;
    }
    return 0;
}

int context_open(struct context *context, const char *folder, const char *dockerfile, struct error *err)
{
    if ((context->root_fd = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        return error_errno(err, "open %s", folder);
    return dockerfile ? read_rules(context, dockerfile, err) : 0;
}

void context_close(struct context *context)
{
    close_fd(&context->root_fd);
    table_for_each (rule, context->rules)
        free(rule->pattern);
    free(context->rules.rows);
}

static struct sources sources_of(const struct context *context)
{
    return (struct sources){.root_fd = context->root_fd, .judge = judge, .context = context};
}

int context_match(const struct context *context, const char *pattern, struct paths *paths, struct error *err)
{
    return sources_match(sources_of(context), pattern, paths, err);
}

bool context_is_tar(const struct context *context, const char *path)
{
    scoped_fd int fd = open_inside(context->root_fd, path, O_RDONLY | O_NONBLOCK);
    return fd >= 0 && archive_is_tar(fd);
}

void parcel_free(struct parcel *parcel)
{
    buffer_free(&parcel->archive);
    buffer_free(&parcel->hash);
}

static la_ssize_t collect(struct archive *writer, void *context, const void *bytes, size_t length)
{
    struct buffer *archive = context;
    if (archive->length + length > CONTEXT_MAX_PACKED_BYTES) {
        archive_set_error(writer, EFBIG, "one source may have %zu MiB when packed",
                          CONTEXT_MAX_PACKED_BYTES / MIB);
        return -1;
    }
    buffer_append(archive, bytes, length);
    return (la_ssize_t)length;
}

int context_pack(const struct context *context, const struct paths *paths, struct parcel *parcel,
                 struct error *err)
{
    return sources_pack(sources_of(context), paths, collect, &parcel->archive, &parcel->hash, err);
}

int context_load(const struct context *context, const char *path, struct parcel *parcel, struct error *err)
{
    scoped_fd int fd = open_inside(context->root_fd, path, O_PATH);
    scoped_free char *handle = xasprintf("/proc/self/fd/%d", fd);
    if (read_file_at(AT_FDCWD, handle, CONTEXT_MAX_PACKED_BYTES, &parcel->archive, err) < 0)
        return error_wrap(err, "%s", path);
    unsigned char digest[SHA256_DIGEST_LENGTH];
    hex_encode(&parcel->hash,
               SHA256((const unsigned char *)parcel->archive.data, parcel->archive.length, digest),
               sizeof digest);
    return 0;
}
