/* Reads the mounts of each namespace, and finds files among them. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/paths.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/sysmacros.h>

#define MAX_MOUNTS 4096

const char *path_below(const char *path, const char *folder)
{
    if (strcmp(folder, "/") == 0)
        return strcmp(path, "/") == 0 ? "" : path;
    const char *rest = text_after(path, folder);
    return rest && (!*rest || *rest == '/') ? rest : NULL;
}

static char *path_join(const char *folder, const char *rest)
{
    return xasprintf("%s%s", *rest && strcmp(folder, "/") == 0 ? "" : folder, rest);
}

char *mount_own_path(const struct known_mount *mount, const char *path)
{
    const char *rest = mount->own_source ? path_below(path, mount->point) : NULL;
    return rest ? path_join(mount->own_source, rest) : NULL;
}

int namespace_root_fd(const struct capture *capture, uint32_t ns)
{
    return ns ? capture->nesting.namespaces.rows[ns - 1].root_fd : capture->root_fd;
}

static uint64_t mount_id_of(int fd)
{
    struct statx status;
    return statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_MNT_ID, &status) < 0 ? 0
                                                                                        : status.stx_mnt_id;
}

const struct known_mount *mount_of_file(const struct capture *capture, int fd)
{
    const struct nesting *nesting = &capture->nesting;
    const struct index_entry *known =
        nesting->mounts.count ? index_next(&nesting->mounts_by_id, mount_id_of(fd), NULL) : NULL;
    return known ? &nesting->mounts.rows[known->row] : NULL;
}

int mount_open(const struct capture *capture, const struct known_mount *mount)
{
    scoped_fd int fd = open_in_root(namespace_root_fd(capture, mount->ns), mount->point, O_PATH | O_NOFOLLOW);
    return fd >= 0 && mount_id_of(fd) == mount->id ? take_fd(&fd) : -1;
}

/* The kernel writes blanks and backslashes as a backslash and three octal digits. */
static char *next_field(char **rest)
{
    char *field = *rest ? strsep(rest, " ") : (char *)"", *to = strchr(field, '\\');
    for (const char *from = to; from; to++) {
        bool is_escape = from[0] == '\\' && strspn(from + 1, "01234567") >= 3;
        if (!(*to =
                  is_escape ? (char)((from[1] - '0') << 6 | (from[2] - '0') << 3 | (from[3] - '0')) : *from))
            break;
        from += is_escape ? 4 : 1;
    }
    return field;
}

static struct known_mount parse_line(char *rest, uint32_t ns)
{
    struct known_mount mount = {.ns = ns, .tree_fd = -1};
    mount.id = strtoull(next_field(&rest), NULL, 10);
    mount.parent_id = strtoull(next_field(&rest), NULL, 10);
    char *minor;
    unsigned major = (unsigned)strtoul(next_field(&rest), &minor, 10);
    mount.device = makedev(major, (unsigned)strtoul(minor + (*minor == ':'), NULL, 10));
    mount.root = next_field(&rest);
    mount.point = next_field(&rest);
    mount.options = next_field(&rest);
    while (rest && strcmp(next_field(&rest), "-") != 0)
        mount.propagates = true;
    mount.type = next_field(&rest);
    next_field(&rest);
    mount.settings = next_field(&rest);
    return mount;
}

/* The first of the sandbox's own mounts that shows it. */
static char *find_own_source(const struct nesting *nesting, const struct known_mount *mount)
{
    table_for_each (own, nesting->mounts) {
        if (own->ns)
            break;
        const char *rest = own->device == mount->device ? path_below(mount->root, own->root) : NULL;
        if (rest)
            return path_join(own->point, rest);
    }
    return NULL;
}

struct reading {
    struct capture *capture;
    uint32_t ns;
    int proc_fd;
};

static int add_mount(const struct reading *reading, char *line, struct error *err)
{
    struct nesting *nesting = &reading->capture->nesting;
    if (nesting->mounts.count == MAX_MOUNTS)
        return refuse(err, "the sandbox has more than %d mounts", MAX_MOUNTS);
    struct known_mount mount = parse_line(line, reading->ns);
    if (reading->ns && !(mount.own_source = find_own_source(nesting, &mount)) &&
        !strcmp(mount.type, "tmpfs")) {
        scoped_fd int fd = mount_open(reading->capture, &mount);
        mount.tree_fd = open_tree(fd, "", AT_EMPTY_PATH | OPEN_TREE_CLONE | OPEN_TREE_CLOEXEC);
    }
    index_add(&nesting->mounts_by_id, mount.id, nesting->mounts.count);
    *table_add(nesting->mounts) = mount;
    return 0;
}

/* From inside, since a process that has changed its root sees only some of them. */
static int read_inside(void *opaque, struct error *err)
{
    const struct reading *reading = opaque;
    struct nesting *nesting = &reading->capture->nesting;
    if (reading->ns &&
        (nesting->namespaces.rows[reading->ns - 1].root_fd = open("/", O_PATH | O_CLOEXEC)) < 0)
        return error_errno(err, "open its root");
    scoped_buffer struct buffer text = {0};
    int r = read_file_at(reading->proc_fd, "thread-self/mountinfo", 64 * MIB, &text, err);
    char *rest = *table_add(nesting->mount_tables) = r < 0 || !text.length ? NULL : xstrdup(text.data);
    for (char *line; r == 0 && (line = strsep(&rest, "\n")) && *line;)
        r = add_mount(reading, line, err);
    return r;
}

int mount_table_read(struct capture *capture, uint32_t ns, struct error *err)
{
    scoped_fd int fd = namespace_open(capture, NAMESPACE_MOUNT, ns);
    scoped_fd int proc_fd = open("/proc", O_PATH | O_CLOEXEC);
    if (fd < 0 || proc_fd < 0)
        return error_errno(err, "read its mounts");
    return namespace_visit(fd, read_inside, &(struct reading){capture, ns, proc_fd}, err);
}
