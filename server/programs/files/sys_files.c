/* The tree that sys_files.h describes. The server makes a slot's folder by looking it up, since mkdir would
 * take the top folder's lock, and removes it with rmdir. */
#include "programs/files/sys_files.h"

#include "coppice/memory.h"

#include <dirent.h>
#include <limits.h>
#include <search.h>
#include <stdio.h>
#include <string.h>
#include <sys/param.h>
#include <sys/stat.h>

/* Older JVMs need all of these in /proc/cgroups, where newer kernels list only those built for version 1. */
#define CONTROLLERS \
    "#subsys_name\thierarchy\tnum_cgroups\tenabled\n" \
    "cpuset\t0\t1\t1\ncpu\t0\t1\t1\ncpuacct\t0\t1\t1\nblkio\t0\t1\t1\nmemory\t0\t1\t1\npids\t0\t1\t1\n"

/* A row's place gives its inode number, which snapshots keep: add rows only at the end. */
static const struct sys_entry {
    const char *path;
    const char *text; /* a folder has neither this nor a writer */
    text_writer *write;
    void (*sample)(struct figures *figures);
    size_t cached_bytes; /* its size, if it never changes and the kernel is to cache it */
} ENTRIES[] = {
    {.path = ""},
    {.path = "/coppice"},
    {"/coppice/generation", NULL, write_generation, figures_draw_generation, GENERATION_BYTES},
    {"/coppice/meminfo", .write = write_meminfo, figures_sample_memory},
    {"/coppice/cpuinfo", .write = write_cpuinfo},
    {"/coppice/cgroups", .text = CONTROLLERS},
    {.path = "/devices"},
    {.path = "/devices/system"},
    {.path = "/devices/system/cpu"},
    {"/devices/system/cpu/online", .write = write_online_processors},
    {"/devices/system/cpu/present", .write = write_online_processors},
    {"/devices/system/cpu/possible", .write = write_possible_processors},
    {.path = "/fs"},
    {.path = "/fs/cgroup"},
    {"/fs/cgroup/cgroup.controllers", .text = "cpu memory pids\n"},
    {"/fs/cgroup/cpu.max", .write = write_cpu_max},
    {"/fs/cgroup/cpu.weight", .text = "100\n"},
    {"/fs/cgroup/memory.current", .write = write_memory_current, figures_sample_memory},
    {"/fs/cgroup/memory.high", .text = "max\n"},
    {"/fs/cgroup/memory.max", .write = write_memory_max},
    {"/fs/cgroup/memory.stat", .write = write_memory_stat, figures_sample_memory},
    {"/fs/cgroup/memory.swap.current", .text = "0\n"},
    {"/fs/cgroup/memory.swap.max", .text = "0\n"},
    {"/fs/cgroup/pids.current", .write = write_pids_current, figures_sample_processes},
    {"/fs/cgroup/pids.max", .write = write_pids_max},
    /* For programs that go by /proc/self/cgroup, on a host with version 1. */
    {.path = "/fs/cgroup/cpu"},
    {"/fs/cgroup/cpu/cpu.cfs_period_us", .text = "100000\n"},
    {"/fs/cgroup/cpu/cpu.cfs_quota_us", .write = write_cpu_quota},
    {.path = "/fs/cgroup/memory"},
    {"/fs/cgroup/memory/memory.limit_in_bytes", .write = write_memory_limit},
    {"/fs/cgroup/memory/memory.soft_limit_in_bytes", .write = write_memory_limit},
    {"/fs/cgroup/memory/memory.usage_in_bytes", .write = write_memory_current, figures_sample_memory},
    /* For those that go by /proc/self/mountinfo there. */
    {"/fs/cgroup/cpu.cfs_period_us", .text = "100000\n"},
    {"/fs/cgroup/cpu.cfs_quota_us", .write = write_cpu_quota},
    {"/fs/cgroup/memory.limit_in_bytes", .write = write_memory_limit},
    {"/fs/cgroup/memory.usage_in_bytes", .write = write_memory_current, figures_sample_memory},
};

/* A node's ID is laid out as a volume's, with the folder's number and the row. */
struct folder {
    uint32_t number;
    struct figures figures;
};

static struct limits usual_limits;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *folders; /* a tsearch tree */

void sys_files_set_limits(const struct limits *limits)
{
    usual_limits = *limits;
}

void sys_files_prepare(int memory_cgroups_fd, int pids_cgroups_fd)
{
    figures_prepare(memory_cgroups_fd, pids_cgroups_fd);
    texts_prepare();
}

static int compare_folders(const void *left, const void *right)
{
    uint32_t a = *(const uint32_t *)left, b = *(const uint32_t *)right;
    return (a > b) - (a < b);
}

static struct folder *find_folder(uint32_t number)
{
    struct folder **found = tfind(&number, &folders, compare_folders);
    return found ? *found : NULL;
}

static uint32_t number_of(const char *name)
{
    return (uint32_t)(strtoul(name, NULL, 10) % ((1U << (64 - INODE_BITS)) - 1) + 1);
}

static uint64_t inode_of(const struct sys_entry *entry)
{
    return ROOT_INODE + (uint64_t)(entry - ENTRIES);
}

static bool is_folder(const struct sys_entry *entry)
{
    return !entry->text && !entry->write;
}

/* NULL unless it lies directly in the folder. */
static const char *name_within(const struct sys_entry *entry, const struct sys_entry *folder)
{
    const char *slash = strrchr(entry->path, '/');
    size_t length = strlen(folder->path);
    return slash == entry->path + length && strncmp(entry->path, folder->path, length) == 0 ? slash + 1
                                                                                            : NULL;
}

static struct fuse_attr attributes_of(const struct sys_entry *entry)
{
    return (struct fuse_attr){.ino = inode_of(entry),
                              .size = entry->cached_bytes,
                              .mode = is_folder(entry) ? S_IFDIR | 0555 : S_IFREG | 0444,
                              .nlink = 1,
                              .uid = settings.first_id,
                              .gid = settings.first_id,
                              .blksize = BLOCK_BYTES};
}

static int answer_entry(struct request *request, const struct folder *folder, const struct sys_entry *entry)
{
    *answer_add(request, struct fuse_entry_out) =
        (struct fuse_entry_out){.nodeid = (uint64_t)folder->number << INODE_BITS | inode_of(entry),
                                .entry_valid = FOR_EVER_S,
                                .attr_valid = FOR_EVER_S,
                                .attr = attributes_of(entry)};
    return 0;
}

static int look_up(struct request *request, const struct folder *folder, const struct sys_entry *parent)
{
    for (const struct sys_entry *entry = parent; entry < ENTRIES + ARRAY_LENGTH(ENTRIES); entry++) {
        const char *name = name_within(entry, parent);
        if (name && strcmp(name, request->body) == 0)
            return answer_entry(request, folder, entry);
    }
    return -ENOENT;
}

static int list(struct request *request, const struct sys_entry *parent)
{
    const struct fuse_read_in *in = (const void *)request->body;
    for (uint64_t row = in->offset; row < ARRAY_LENGTH(ENTRIES); row++) {
        const struct sys_entry *entry = &ENTRIES[row];
        const char *name = name_within(entry, parent);
        if (!name)
            continue;
        size_t length = strlen(name), size = FUSE_DIRENT_ALIGN(FUSE_NAME_OFFSET + length);
        if (request->answer_size + size > in->size)
            break;
        struct fuse_dirent *out = answer_extend(request, size);
        *out = (struct fuse_dirent){inode_of(entry), row + 1, (uint32_t)length,
                                    is_folder(entry) ? DT_DIR : DT_REG};
        memcpy(out->name, name, length);
    }
    return 0;
}

/* The kernel may take a while to add up a cgroup's figures, so this lets go of the lock meanwhile. */
static struct folder *sample(const struct folder *folder, const struct sys_entry *entry)
{
    struct folder copy = *folder;
    pthread_mutex_unlock(&lock);
    entry->sample(&copy.figures);
    pthread_mutex_lock(&lock);
    struct folder *found = find_folder(copy.number);
    if (found) {
        found->figures.memory = copy.figures.memory;
        found->figures.processes = copy.figures.processes;
        if (!found->figures.generation)
            found->figures.generation = copy.figures.generation;
    }
    return found;
}

/* Only a read from the start takes a new sample, so that one in pieces sees a single text. */
static int read_entry(struct request *request, const struct folder *folder, const struct sys_entry *entry)
{
    const struct fuse_read_in *in = (const void *)request->body;
    scoped_buffer struct buffer text = {0};
    if (entry->sample && !in->offset && !(folder = sample(folder, entry)))
        return -ESTALE;
    if (entry->write)
        entry->write(&folder->figures, &text);
    else if (entry->text)
        buffer_append_text(&text, entry->text);
    if (in->offset < text.length) {
        size_t size = MIN(text.length - in->offset, MIN(in->size, MAX_TRANSFER_BYTES));
        memcpy(answer_extend(request, size), text.data + in->offset, size);
    }
    return 0;
}

static int serve_in_folder(struct request *request)
{
    const struct fuse_in_header *header = request->header;
    struct folder *folder = find_folder((uint32_t)(header->nodeid >> INODE_BITS));
    if (!folder)
        return -ESTALE;
    const struct sys_entry *entry = &ENTRIES[node_inode(header->nodeid) - ROOT_INODE];
    switch (header->opcode) {
    case FUSE_LOOKUP:
        return look_up(request, folder, entry);
    case FUSE_GETATTR:
        *answer_add(request, struct fuse_attr_out) =
            (struct fuse_attr_out){.attr_valid = FOR_EVER_S, .attr = attributes_of(entry)};
        return 0;
    case FUSE_OPEN:
        answer_add(request, struct fuse_open_out)->open_flags =
            entry->cached_bytes ? FOPEN_KEEP_CACHE : FOPEN_DIRECT_IO;
        return 0;
    case FUSE_READ:
        return read_entry(request, folder, entry);
    case FUSE_READDIR:
        return list(request, entry);
    case FUSE_IOCTL:
        return -ENOTTY;
    default:
        return -ENOSYS;
    }
}

static int add_folder(struct request *request, const char *name)
{
    struct folder *folder = xcalloc(1, sizeof *folder);
    *folder = (struct folder){number_of(name), {.limits = usual_limits}};
    snprintf(folder->figures.name, sizeof folder->figures.name, "%s", name);
    if (!tsearch(folder, &folders, compare_folders))
        abort();
    return answer_entry(request, folder, ENTRIES);
}

static int take_report(struct request *request)
{
    const struct fuse_ioctl_in *in = (const void *)request->body;
    if (in->cmd != SYS_FILES_REPORT)
        return -ENOTTY;
    const struct sys_report *report = (const void *)(in + 1);
    struct folder *folder = find_folder(number_of(report->name));
    if (!folder)
        return -ENOENT;
    folder->figures.limits = report->limits;
    folder->figures.memory =
        (struct memory_use){.total = report->used_bytes, .anonymous = report->used_bytes};
    folder->figures.processes = report->processes;
    answer_add(request, struct fuse_ioctl_out);
    return 0;
}

static int serve_top(struct request *request)
{
    uint32_t opcode = request->header->opcode;
    struct folder *named =
        opcode == FUSE_LOOKUP || opcode == FUSE_RMDIR ? find_folder(number_of(request->body)) : NULL;
    switch (opcode) {
    case FUSE_LOOKUP:
        return named ? answer_entry(request, named, ENTRIES) : add_folder(request, request->body);
    case FUSE_RMDIR:
        if (named)
            tdelete(named, &folders, compare_folders);
        free(named);
        return 0;
    case FUSE_GETATTR:
        return serve_top_getattr(request);
    case FUSE_IOCTL:
        return take_report(request);
    default:
        return -ENOSYS;
    }
}

int sys_files_serve(struct request *request)
{
    switch (request->header->opcode) {
    case FUSE_INIT:
        return answer_init(request, FUSE_PARALLEL_DIROPS);
    case FUSE_FORGET:
    case FUSE_BATCH_FORGET:
        return NO_ANSWER;
    case FUSE_RELEASE:
    case FUSE_DESTROY:
        return 0;
    case FUSE_STATFS:
        answer_add(request, struct fuse_statfs_out)->st =
            (struct fuse_kstatfs){.bsize = BLOCK_BYTES, .namelen = NAME_MAX, .frsize = BLOCK_BYTES};
        return 0;
    case FUSE_INTERRUPT:
        return -ENOSYS;
    default:
        break;
    }
    pthread_mutex_lock(&lock);
    int r = request->header->nodeid == FUSE_ROOT_ID ? serve_top(request) : serve_in_folder(request);
    pthread_mutex_unlock(&lock);
    return r;
}
