/* Segments and memory files: their reference counts, checksums and durability. */
#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/kernel/procfs.h"

#include <fcntl.h>
#include <search.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/pidfd.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <zlib.h>

struct object {
    char name[OBJECT_NAME_SIZE]; /* first, so that a name serves as the key */
    unsigned references;
    bool durable; /* and the checksum is known to be true */
    uint32_t checksum;
    pid_t writer; /* until it is reaped */
    bool spoilt;  /* its writer failed */
};

static int compare_names(const void *left, const void *right)
{
    return strncmp(left, right, OBJECT_NAME_SIZE - 1);
}

static struct object *find(struct engine *engine, const char *name)
{
    struct object **slot = tfind(name, &engine->objects, compare_names);
    return slot ? *slot : NULL;
}

void object_make_name(char name[OBJECT_NAME_SIZE], const char *suffix)
{
    snprintf(name, OBJECT_NAME_SIZE, "%08x%08x.%s", arc4random(), arc4random(), suffix);
}

void object_ref(struct engine *engine, const char *name)
{
    pthread_mutex_lock(&engine->objects_lock);
    struct object *object = find(engine, name);
    if (!object) {
        object = xcalloc(1, sizeof *object);
        snprintf(object->name, sizeof object->name, "%s", name);
        if (!tsearch(object, &engine->objects, compare_names))
            abort();
    }
    object->references++;
    pthread_mutex_unlock(&engine->objects_lock);
}

bool object_ref_existing(struct engine *engine, const char *name)
{
    pthread_mutex_lock(&engine->objects_lock);
    struct object *object = find(engine, name);
    if (object)
        object->references++;
    pthread_mutex_unlock(&engine->objects_lock);
    return object;
}

void objects_visit_list(struct engine *engine, const char *lines,
                        void (*visit)(struct engine *, const char *))
{
    scoped_free char *copy = xstrdup(lines ? lines : "");
    for (char *rest = copy, *line; (line = strsep(&rest, "\n"));)
        if (*line)
            visit(engine, strsep(&line, " "));
}

#define STAT_EXIT_STATUS 52

/* Returns whether it wrote all. A capture's process is not its parent, and leaves it for the server to reap.
 */
static bool reap_writer(struct object *object)
{
    int status = -1;
    scoped_buffer struct buffer stat = {0};
    if (TEMP_FAILURE_RETRY(waitpid(object->writer, &status, 0)) < 0)
        return procfs_read(object->writer, "stat", &stat, &(struct error){0}) == 0 &&
               procfs_stat_field(stat.data, STAT_EXIT_STATUS) == 0;
    object->writer = 0;
    object->spoilt = status != 0;
    return !object->spoilt;
}

void object_set_writer(struct engine *engine, const char *name, pid_t writer)
{
    pthread_mutex_lock(&engine->objects_lock);
    find(engine, name)->writer = writer;
    pthread_mutex_unlock(&engine->objects_lock);
}

bool object_is_whole(struct engine *engine, const char *name, bool wait)
{
    pthread_mutex_lock(&engine->objects_lock);
    struct object *object = find(engine, name);
    scoped_fd int pidfd = object && object->writer ? pidfd_open(object->writer, 0) : -1;
    bool whole = false;
    if (pidfd >= 0) {
        pthread_mutex_unlock(&engine->objects_lock);
        bool exited = process_exits_within(pidfd, wait ? -1 : 0);
        pthread_mutex_lock(&engine->objects_lock);
        whole = exited && object->writer && reap_writer(object);
    }
    whole |= !object || (!object->writer && !object->spoilt);
    pthread_mutex_unlock(&engine->objects_lock);
    return whole;
}

int object_await(struct engine *engine, const char *name, struct error *err)
{
    return object_is_whole(engine, name, true) ? 0 : error_set(err, EIO, "%s could not be written", name);
}

void object_unref(struct engine *engine, const char *name)
{
    pthread_mutex_lock(&engine->objects_lock);
    struct object *object = find(engine, name);
    bool last = object && --object->references == 0;
    if (last)
        tdelete(name, &engine->objects, compare_names);
    pthread_mutex_unlock(&engine->objects_lock);
    if (!last)
        return;

    if (object->writer) {
        kill(object->writer, SIGKILL);
        reap_writer(object);
    }
    struct error err;
    bool is_plain_name = name[0] != '.' && !strchr(name, '/');
    if (is_plain_name && remove_tree_at(engine->objects_fd, name, &err) < 0)
        log_error("%s", err.message);
    free(object);
}

int objects_remove_unused(struct engine *engine, struct error *err)
{
    scoped_dir DIR *dir = open_dir_at(engine->objects_fd, ".");
    if (!dir)
        return error_errno(err, "list the stored objects");
    for (struct dirent *entry; (entry = next_entry(dir));) {
        int r = find(engine, entry->d_name) ? 0 : remove_tree_at(engine->objects_fd, entry->d_name, err);
        if (r < 0)
            return r;
    }
    return 0;
}

void objects_forget(struct engine *engine)
{
    tdestroy(engine->objects, free);
    engine->objects = NULL;
}

struct walk {
    bool sync;
    char *chunk;
};

#define CHUNK_BYTES (256 * KIB)

/* Pages of zeros count for nothing, so a copy that fills or punches holes has the same checksum. */
static int add_contents(struct walk *walk, int fd, uint32_t *checksum)
{
    static const char zeros[PAGE_BYTES];
    for (off_t offset = 0;; offset += (off_t)CHUNK_BYTES) {
        if ((offset = lseek(fd, offset, SEEK_DATA)) < 0)
            return errno == ENXIO ? 0 : -1;
        offset -= offset % (off_t)PAGE_BYTES;
        ssize_t size = pread(fd, walk->chunk, CHUNK_BYTES, offset);
        if (size < 0)
            return -1;
        for (size_t at = 0; at < (size_t)size; at += PAGE_BYTES) {
            size_t length = (size_t)size - at < PAGE_BYTES ? (size_t)size - at : PAGE_BYTES;
            if (memcmp(walk->chunk + at, zeros, length) != 0)
                *checksum += (uint32_t)crc32_z((uint32_t)(((size_t)offset + at) / PAGE_BYTES),
                                               (const Bytef *)walk->chunk + at, length);
        }
    }
}

/* Covers names, modes, sizes and contents. A layer that awaits its migration is a tree, whose entries are
 * summed. */
static int checksum_entry(struct walk *walk, int dir_fd, const char *name, uint32_t *ret_checksum)
{
    struct stat status;
    if (fstatat(dir_fd, name, &status, AT_SYMLINK_NOFOLLOW) < 0)
        return -1;
    uint32_t sum = status.st_mode;
    bool sync = walk->sync;

    if (S_ISREG(status.st_mode)) {
        scoped_fd int fd = openat(dir_fd, name, O_RDONLY | O_NOFOLLOW | O_NOATIME | O_CLOEXEC);
        sum += (uint32_t)status.st_size;
        if (fd < 0 || (sync && sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE) < 0) ||
            add_contents(walk, fd, &sum) < 0 || (sync && fsync(fd) < 0))
            return -1;
    } else if (S_ISLNK(status.st_mode)) {
        ssize_t length = readlinkat(dir_fd, name, walk->chunk, CHUNK_BYTES);
        if (length < 0)
            return -1;
        sum = (uint32_t)crc32_z(sum, (const Bytef *)walk->chunk, (size_t)length);
    } else if (S_ISDIR(status.st_mode)) {
        scoped_dir DIR *dir = open_dir_at(dir_fd, name);
        if (!dir)
            return -1;
        for (struct dirent *entry; (entry = next_entry(dir));) {
            uint32_t entry_sum;
            if (checksum_entry(walk, dirfd(dir), entry->d_name, &entry_sum) < 0)
                return -1;
            sum += entry_sum;
        }
        if (errno)
            return -1;
    }
    *ret_checksum = (uint32_t)crc32_z(sum, (const Bytef *)name, strlen(name));
    return 0;
}

/* Reads an object once in a run of the server, unless it turns out to be damaged. */
static int examine(struct engine *engine, const char *name, const uint32_t *expected, uint32_t *ret_checksum,
                   struct error *err)
{
    pthread_mutex_lock(&engine->objects_lock);
    struct object *object = find(engine, name);
    struct object known = object ? *object : (struct object){0};
    pthread_mutex_unlock(&engine->objects_lock);

    if (!known.durable) {
        scoped_free char *chunk = xcalloc(1, CHUNK_BYTES);
        struct walk walk = {.sync = !expected, .chunk = chunk};
        if (checksum_entry(&walk, engine->objects_fd, name, &known.checksum) < 0)
            return error_errno(err, "%s %s", expected ? "read" : "store", name);
    }
    if (expected && *expected != known.checksum)
        return error_set(err, EBADMSG, "%s is truncated or damaged: the checksum is wrong", name);

    pthread_mutex_lock(&engine->objects_lock);
    /* Anew, since one that is being opened has no reference yet, and may have been discarded meanwhile. */
    object = find(engine, name);
    if (object) {
        object->durable = true;
        object->checksum = known.checksum;
    }
    pthread_mutex_unlock(&engine->objects_lock);
    *ret_checksum = known.checksum;
    return 0;
}

int object_sync(struct engine *engine, const char *name, uint32_t *ret_checksum, struct error *err)
{
    int r = object_await(engine, name, err);
    return r < 0 ? r : examine(engine, name, NULL, ret_checksum, err);
}

int object_verify(struct engine *engine, const char *name, uint32_t checksum, struct error *err)
{
    uint32_t found;
    return examine(engine, name, &checksum, &found, err);
}
