/* The files of a COPY step. A client's archive names them from its build context; they leave here named from
 * the destination. tar unpacks them inside the builder, so the host's files are never at stake. */
#include "coppice/image.h"

#include "coppice/memory.h"
#include "coppice/text.h"
#include "image/archives.h"

#include <search.h>
#include <string.h>
#include <sys/stat.h>

#define PATTERN_CHARACTERS "*?[{"

struct repacking {
    const struct copy_plan *plan;
    char base[PATH_MAX]; /* the source, up to the first name that is a pattern */
    struct archive *writer;
    void *links; /* a tsearch tree of the symbolic links so far */
    int out_fd;
    bool one_file;
    size_t count;
};

static int compare_paths(const void *left, const void *right)
{
    return strcmp(left, right);
}

static void cut_at_pattern(char *source)
{
    char *pattern = strpbrk(source, PATTERN_CHARACTERS);
    if (!pattern)
        return;
    *pattern = '\0';
    char *slash = strrchr(source, '/');
    *(slash ? slash : source) = '\0';
}

/* The part of a path below the base, or NULL. */
static const char *below_base(const struct repacking *job, const char *path)
{
    const char *rest = text_after(path, job->base);
    if (!rest || !*job->base || !*rest)
        return rest;
    return *rest == '/' ? rest + 1 : NULL;
}

static int check_links(const struct repacking *job, const char *name, struct error *err)
{
    scoped_free char *path = xstrdup(name);
    for (char *end = path + strlen(path); end; end = strrchr(path, '/')) {
        *end = '\0';
        if (tfind(path, &job->links, compare_paths))
            return error_set(err, EINVAL, "it would be written through the link '%.200s'", path);
    }
    return 0;
}

static int rename_hard_link(const struct repacking *job, struct archive_entry *entry, struct error *err)
{
    char path[PATH_MAX];
    if (path_tidy(archive_entry_hardlink(entry), path, err) < 0)
        return error_result(err);
    const char *target = below_base(job, path);
    if (!target || !*target)
        return error_set(err, EINVAL, "it is a hard link to a file outside the source");
    archive_entry_copy_hardlink(entry, target);
    return check_links(job, target, err);
}

static int write_entry(const struct repacking *job, struct archive *reader, struct archive_entry *entry,
                       struct error *err)
{
    if (!job->plan->keeps_owners) {
        archive_entry_set_uid(entry, job->plan->uid);
        archive_entry_set_gid(entry, job->plan->gid);
    }
    archive_entry_set_uname(entry, NULL);
    archive_entry_set_gname(entry, NULL);
    bool is_folder = archive_entry_filetype(entry) == AE_IFDIR;
    archive_entry_set_perm(entry,
                           (mode_t)copy_change_mode(job->plan->mode, archive_entry_perm(entry), is_folder));
    if (archive_write_header(job->writer, entry) < ARCHIVE_WARN)
        return archive_failure(job->writer, "write it", err);

    char chunk[64 * KIB];
    for (la_ssize_t length; (length = archive_read_data(reader, chunk, sizeof chunk));) {
        if (length < 0)
            return archive_failure(reader, "read it", err);
        if (archive_write_data(job->writer, chunk, (size_t)length) < 0)
            return archive_failure(job->writer, "write it", err);
    }
    return 0;
}

static int repack_entry(void *context, struct archive *reader, struct archive_entry *entry, const char *path,
                        struct error *err)
{
    struct repacking *job = context;
    bool is_hard_link = archive_entry_hardlink(entry);
    mode_t type = is_hard_link ? AE_IFREG : archive_entry_filetype(entry);
    const char *name = below_base(job, path);
    if (!job->plan->source && job->plan->file_name && !job->count && type != AE_IFDIR)
        name = "";
    if (type != AE_IFREG && type != AE_IFDIR && type != AE_IFLNK)
        return error_set(err, EINVAL, "only files, folders and links can be copied");
    if (!name)
        return error_set(err, EINVAL, "it lies outside the source '%.200s'", job->plan->source);
    if (job->one_file || (!*name && type != AE_IFDIR && (job->count || !*path)))
        return error_set(err, EINVAL, "the source is both a file and a folder");
    job->count++;
    if (!*name && type == AE_IFDIR)
        return 0;
    if (!*name) {
        const char *slash = strrchr(path, '/'), *own_name = slash ? slash + 1 : path;
        name = job->plan->file_name ? job->plan->file_name : own_name;
        job->one_file = true;
    }
    if (check_links(job, name, err) < 0 || (is_hard_link && rename_hard_link(job, entry, err) < 0))
        return error_result(err);
    if (type == AE_IFLNK && !tsearch(xstrdup(name), &job->links, compare_paths))
        abort();
    archive_entry_copy_pathname(entry, name);
    return write_entry(job, reader, entry, err);
}

int copy_repack(int upload_fd, const struct copy_plan *plan, int out_fd, bool *ret_one_file,
                struct error *err)
{
    struct repacking job = {.plan = plan, .out_fd = out_fd};
    scoped(free_archive) struct archive *writer = job.writer = archive_write_new();
    if (!writer)
        return error_set(err, ENOMEM, "out of memory");
    if (path_tidy(plan->source ? plan->source : "", job.base, err) < 0)
        return error_wrap(err, "the source");
    cut_at_pattern(job.base);
    /* GNU's format keeps any name's bytes, and BusyBox reads it too. */
    if (archive_write_set_format_gnutar(writer) != ARCHIVE_OK ||
        archive_write_open(writer, &job.out_fd, NULL, archive_write_to_fd, NULL) != ARCHIVE_OK)
        return archive_failure(writer, "write the archive", err);

    struct archive_budget budget = {.max_bytes = COPY_MAX_BYTES, .max_entries = COPY_MAX_ENTRIES};
    int r = archive_visit(upload_fd, &budget, repack_entry, &job, err);
    tdestroy(job.links, free);
    if (r < 0) {
        job.out_fd = -1;             /* or closing would pad the last entry to its stated size */
        archive_write_close(writer); /* after a failed write, freeing alone would leak */
        return r;
    }
    if (archive_write_close(writer) != ARCHIVE_OK)
        return archive_failure(writer, "write the archive", err);
    *ret_one_file = job.one_file;
    return 0;
}
