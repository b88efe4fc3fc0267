/* An exported snapshot, given as its tar: the label, one layer and one memory file. It is compressed and
 * sealed here, since whoever forges one can do that too. It is imported in an empty root, where nothing but
 * the folder of objects may change. */
#include "../support/confine.h"
#include "../support/input.h"
#include "coppice/fs.h"
#include "engine/engines.h"
#include "engine/process/migration/trees.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/mount.h>

#define ROOT "/dev/shm"
#define OWN_FDS "/proc/thread-self/fd" /* through which attributes are set */
#define MAX_BLOCK_BYTES (128 * KIB)

static int objects_fd = -1;

enum engine_kind engine_named(const char *name)
{
    return strcmp(name, "process") == 0 ? ENGINE_PROCESS : ENGINE_KINDS;
}

bool engine_is_offered(enum engine_kind kind)
{
    return kind == ENGINE_PROCESS;
}

enum engine_kind engine_default(void)
{
    return ENGINE_PROCESS;
}

uid_t engine_first_id(void)
{
    return 0;
}

void engine_snapshot_delete(struct engine_snapshot *snapshot)
{
    (void)snapshot;
}

int process_engine_unpack(struct bundle_reader *reader, struct engine_snapshot **ret, struct error *err)
{
    (void)ret;
    int r = layer_unpack(reader, "layers/0", objects_fd, "layer", err);
    return r < 0 ? r : bundle_get_file(reader, "memory/0", objects_fd, "memory", err);
}

__attribute__((used)) static void never_called(void)
{
    abort();
}

#define NEVER_CALLED(call) __typeof__(call) call __attribute__((alias("never_called")));
/* NOLINTBEGIN(readability-redundant-declaration) */
NEVER_CALLED(engine_of_snapshot)
NEVER_CALLED(process_engine_pack)
NEVER_CALLED(machines_pack)
NEVER_CALLED(machines_unpack)
/* NOLINTEND(readability-redundant-declaration) */

/* One zstd frame, of one block that is stored as it is. */
static int seal_as_file(const char *tar, size_t size)
{
    scoped_buffer struct buffer out = {0};
    buffer_append(&out, "\x28\xb5\x2f\xfd\x00\x38", 6);
    buffer_append(&out, &(uint32_t){(uint32_t)size << 3 | 1}, 3);
    buffer_append(&out, tar, size);
    EVP_MD_CTX *digest = digest_new();
    digest_add(digest, out.data, out.length);
    struct seal seal = digest_seal(digest);
    EVP_MD_CTX_free(digest);
    buffer_append(&out, &seal, sizeof seal);
    int fd = memfd_create("bundle", 0);
    must(pwrite_all(fd, out.data, out.length, 0) == 0, "write the bundle");
    return fd;
}

int LLVMFuzzerInitialize(int *argc, char ***argv)
{
    (void)argc, (void)argv;
    enter_namespaces();
    return 0;
}

static bool is_unchanged(const char *path, const struct stat *before)
{
    struct stat now;
    return stat(path, &now) == 0 && now.st_mode == before->st_mode && now.st_uid == before->st_uid &&
           now.st_size == before->st_size && now.st_nlink == before->st_nlink;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size > MAX_BLOCK_BYTES)
        return 0;
    scoped_free char *tar = input_copy(data, size);
    mend_tar_checksums(tar, size);
    scoped_fd int fd = seal_as_file(tar, size);

    /* The working folder stays outside, as the way back and the place for libFuzzer's files. */
    struct error err;
    struct stat root = {0}, other = {0};
    scoped_fd int outside_fd = open("/", O_PATH), work_fd = open(".", O_PATH);
    must(mount("fuzz", ROOT, "tmpfs", MS_NODEV | MS_NOSUID, "size=64m") == 0 &&
             make_directories(ROOT OWN_FDS, 0700, &err) == 0 &&
             mount(OWN_FDS, ROOT OWN_FDS, NULL, MS_BIND, NULL) == 0 && chroot(ROOT) == 0 &&
             mkdir("/objects", 0700) == 0 && (objects_fd = open("/objects", O_RDONLY)) >= 0,
         "enter an empty root");
    put_file("/other", "another's");
    must(stat("/", &root) == 0 && stat("/other", &other) == 0, "look at the root");

    if (bundle_import(&(struct bundle_import){.max_bytes = MIB}, fd, &err) < 0 && getenv("SHOW_REPLIES"))
        puts(err.message);
    bool kept_inside = is_unchanged("/", &root) && is_unchanged("/other", &other);

    close_fd(&objects_fd);
    must(fchdir(outside_fd) == 0 && chroot(".") == 0 && fchdir(work_fd) == 0 && umount(ROOT OWN_FDS) == 0 &&
             umount(ROOT) == 0,
         "leave the empty root, in which nothing may still be open");
    assert(kept_inside);
    return 0;
}
