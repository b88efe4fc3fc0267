/* Images from registries and archives, fetched by skopeo, which checks their digests.
 *
 *   IMAGES/work/           the one pull that is under way
 *   IMAGES/NAME/root, id   as for the stock image */
#include "coppice/image.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/sandbox.h"
#include "coppice/text.h"
#include "image/archives.h"
#include "image/steps.h"

#include <cjson/cJSON.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/sha.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define MAX_REFERENCE_LENGTH 400
#define MAX_DOCUMENT_BYTES (4 * MIB)
#define LETTERS_AND_DIGITS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789"

struct pull {
    char *location; /* in skopeo's form */
    char *work_dir;
    int work_fd;
    uid_t first_id;
    cJSON *diff_ids; /* what the configuration says that each layer's tar hashes to */
    char configuration_digest[IMAGE_NAME_LENGTH + 1];
};

static void free_document(cJSON **document)
{
    cJSON_Delete(*document);
}

static const char *archive_name(const char *reference)
{
    const char *name = text_after(reference, "oci-archive:");
    return name ? name : text_after(reference, "docker-archive:");
}

static bool is_made_of(const char *text, const char *characters)
{
    return *text && strchr(LETTERS_AND_DIGITS, *text) && !text[strspn(text, characters)];
}

static int check_source(const struct image_source *source, struct error *err)
{
    const char *reference = source->reference, *file = archive_name(reference);
    if (file && !source->archive_dir)
        return error_set(err, EACCES, "image archives are not allowed: start the server with --archives DIR");
    if (file && !is_made_of(file, LETTERS_AND_DIGITS "._-"))
        return error_set(err, EINVAL,
                         "an image archive is named by letters, digits and \"._-\", with no folder");
    if (strlen(reference) > MAX_REFERENCE_LENGTH || !is_made_of(reference, LETTERS_AND_DIGITS "._-/:@") ||
        strstr(reference, ":/"))
        return error_set(err, EINVAL, "'%.200s' is not the name of an image", reference);
    return 0;
}

/* Always written, so that no client pulls with the credentials of the server's user. */
static int write_credentials(const struct pull *pull, const struct image_source *source, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    buffer_append_text(&text, "{\"auths\":{");
    if (source->username) {
        scoped_free char *host = xstrndup(source->reference, strcspn(source->reference, "/"));
        scoped_free char *pair = xasprintf("%s:%s", source->username, source->password);
        bool is_host =
            strchr(source->reference, '/') && (strpbrk(host, ".:") || text_equal(host, "localhost"));
        buffer_printf(&text, "\"%s\":{\"auth\":\"", is_host ? host : "docker.io");
        base64_encode(&text, pair, strlen(pair));
        buffer_append_text(&text, "\"}");
    }
    buffer_append_text(&text, "}}");
    return write_file_at(pull->work_fd, "auth.json", text.data, text.length, 0600, err);
}

static int start_skopeo(const struct pull *pull, const char *const *argv, pid_t *ret, struct error *err)
{
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_addfchdir_np(&files, pull->work_fd);
    posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
    posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "stdout", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawn_file_actions_addopen(&files, STDERR_FILENO, "stderr", O_WRONLY | O_CREAT | O_TRUNC, 0600);
    posix_spawn_file_actions_addclosefrom_np(&files, STDERR_FILENO + 1);
    posix_spawnattr_t attributes;
    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    errno = posix_spawnp(ret, argv[0], &files, &attributes, (char *const *)argv, environ);
    int r = errno ? error_errno(err, "run skopeo, which 'apt-get install skopeo' provides") : 0;
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&files);
    return r;
}

static int check_progress(const struct pull *pull, int64_t started_us, struct error *err)
{
    uint64_t bytes = 0;
    struct stat status;
    scoped_dir DIR *dir = open_dir_at(pull->work_fd, "blobs");
    for (struct dirent *entry; dir && (entry = next_entry(dir));)
        if (fstatat(dirfd(dir), entry->d_name, &status, AT_SYMLINK_NOFOLLOW) == 0)
            bytes += (uint64_t)status.st_size;
    if (bytes > IMAGE_MAX_BYTES)
        return error_set(err, E2BIG, "it is larger than the limit of %" PRIu64 " GiB", IMAGE_MAX_BYTES >> 30);
    if (monotonic_us() - started_us > (int64_t)IMAGE_PULL_DEADLINE_S * 1000000)
        return error_set(err, ETIMEDOUT, "it did not arrive within %d minutes", IMAGE_PULL_DEADLINE_S / 60);
    return image_check_cancelled(err);
}

/* skopeo's last line is `time="..." level=fatal msg="..."`. */
static int describe_failure(const struct pull *pull, struct error *err)
{
    scoped_buffer struct buffer text = {0};
    if (read_file_at(pull->work_fd, "stderr", MIB, &text, err) < 0 || !text.length)
        return error_set(err, EIO, "skopeo failed");
    const char *quoted = text_after(strstr(text.data, "level=fatal msg="), "level=fatal msg=");
    scoped(free_document) cJSON *message = quoted ? cJSON_Parse(quoted) : NULL;
    return error_set(err, EIO, "%s", message && cJSON_IsString(message) ? message->valuestring : text.data);
}

static int run_skopeo(const struct pull *pull, const char *const *argv, struct error *err)
{
    pid_t pid;
    int r = start_skopeo(pull, argv, &pid, err), status = 0;
    if (r < 0)
        return r;
    scoped_fd int pid_fd = (int)syscall(SYS_pidfd_open, pid, 0);
    int64_t started_us = monotonic_us();
    while (waitpid(pid, &status, r < 0 ? 0 : WNOHANG) == 0) {
        poll(&(struct pollfd){.fd = pid_fd, .events = POLLIN}, 1, CANCEL_CHECK_MS);
        if ((r = check_progress(pull, started_us, err)) < 0)
            kill(pid, SIGKILL);
    }
    return r < 0 || status == 0 ? r : describe_failure(pull, err);
}

static const cJSON *member_of(const cJSON *object, const char *name)
{
    return cJSON_GetObjectItemCaseSensitive(object, name);
}

static char *copy_member(const cJSON *object, const char *name)
{
    const char *text = cJSON_GetStringValue(member_of(object, name));
    return text && *text ? xstrdup(text) : NULL;
}

static void digest_of(const char *bytes, size_t length, char ret[static IMAGE_NAME_LENGTH + 1])
{
    unsigned char digest[SHA256_DIGEST_LENGTH];
    scoped_buffer struct buffer digits = {0};
    hex_encode(&digits, SHA256((const unsigned char *)bytes, length, digest), sizeof digest);
    memcpy(ret, digits.data, IMAGE_NAME_LENGTH + 1);
}

static int repository_length(const char *reference)
{
    const char *slash = strrchr(reference, '/'), *last_part = slash ? slash + 1 : reference;
    return (int)(last_part + strcspn(last_part, ":@") - reference);
}

/* What was pulled stands only for its own repository, or a copy of a private image's configuration would open
 * its files. */
static void name_image(const struct pull *pull, const char *reference, struct pulled_image *image)
{
    scoped_free char *identity =
        xasprintf("%.*s %s", repository_length(reference), reference, pull->configuration_digest);
    digest_of(identity, strlen(identity), image->name);
}

static int read_configuration(struct pull *pull, struct pulled_image *image, struct error *err)
{
    const char *argv[] = {"skopeo",   "--tmpdir", pull->work_dir, "inspect", "--authfile=auth.json",
                          "--config", "--raw",    pull->location, NULL};
    scoped_buffer struct buffer text = {0};
    if (run_skopeo(pull, argv, err) < 0 ||
        read_file_at(pull->work_fd, "stdout", MAX_DOCUMENT_BYTES, &text, err) < 0)
        return error_result(err);
    digest_of(text.data, text.length, pull->configuration_digest);

    scoped(free_document) cJSON *document = cJSON_ParseWithLength(text.data, text.length);
    if (!text_equal(cJSON_GetStringValue(member_of(document, "architecture")), "amd64") ||
        !text_equal(cJSON_GetStringValue(member_of(document, "os")), "linux"))
        return error_set(err, EINVAL, "it is not an image for linux/amd64");
    const cJSON *config = member_of(document, "config"), *env = member_of(config, "Env"), *variable;
    if (cJSON_GetArraySize(env) > SANDBOX_MAX_PAIRS)
        return error_set(err, E2BIG, "it sets more than %d variables", SANDBOX_MAX_PAIRS);
    cJSON_ArrayForEach (variable, env) {
        char *equals = cJSON_IsString(variable) ? strchr(variable->valuestring, '=') : NULL;
        if (!equals)
            continue;
        *equals = '\0';
        pairs_set(&image->env, variable->valuestring, equals + 1);
    }
    pull->diff_ids = cJSON_Duplicate(member_of(member_of(document, "rootfs"), "diff_ids"), true);
    image->user = copy_member(config, "User");
    image->workdir = copy_member(config, "WorkingDir");
    return 0;
}

/* The name of the file that a descriptor in the manifest points to, or NULL. */
static const char *blob_name(const cJSON *descriptor)
{
    const char *name = text_after(cJSON_GetStringValue(member_of(descriptor, "digest")), "sha256:");
    return name && is_made_of(name, "0123456789abcdef") ? name : NULL;
}

/* skopeo checks a layer against the manifest alone, and it is the configuration that names the image. */
static int check_layer(int fd, const cJSON *diff_id, struct archive_budget *budget, struct error *err)
{
    scoped_buffer struct buffer digest = {0};
    buffer_append_text(&digest, "sha256:");
    if (archive_digest(fd, budget, &digest, err) < 0)
        return error_result(err);
    if (!text_equal(cJSON_GetStringValue(diff_id), digest.data))
        return error_set(err, EBADMSG, "it is %s, and not what the configuration's diff_ids list",
                         digest.data);
    return 0;
}

static int apply_layers(const struct pull *pull, const cJSON *layers, int root_fd, struct error *err)
{
    if (cJSON_GetArraySize(layers) > IMAGE_MAX_LAYERS)
        return error_set(err, E2BIG, "it has more than %d layers", IMAGE_MAX_LAYERS);
    if (cJSON_GetArraySize(layers) != cJSON_GetArraySize(pull->diff_ids))
        return error_set(err, EBADMSG, "it has %d layers, but its configuration's diff_ids list %d",
                         cJSON_GetArraySize(layers), cJSON_GetArraySize(pull->diff_ids));
    struct archive_budget budget = {.max_bytes = IMAGE_MAX_BYTES, .max_entries = IMAGE_MAX_ENTRIES};
    struct archive_budget hashed = budget;
    int number = 0;
    const cJSON *layer;
    cJSON_ArrayForEach (layer, layers) {
        const char *name = blob_name(layer);
        scoped_free char *path = xasprintf("blobs/%s", name ? name : "missing");
        scoped_fd int fd = openat(pull->work_fd, path, O_RDONLY | O_CLOEXEC);
        const cJSON *diff_id = cJSON_GetArrayItem(pull->diff_ids, number++);
        if (fd < 0)
            return error_errno(err, "open layer %d", number);
        if (check_layer(fd, diff_id, &hashed, err) < 0 ||
            layer_apply(fd, root_fd, pull->first_id, &budget, err) < 0)
            return error_wrap(err, "layer %d", number);
    }
    return layers_finish(root_fd, pull->first_id, err);
}

static int download(const struct pull *pull, const char *image_dir, struct error *err)
{
    const char *argv[] = {"skopeo",  "--tmpdir",     pull->work_dir, "copy", "--authfile=auth.json",
                          "--quiet", pull->location, "dir:blobs",    NULL};
    scoped_buffer struct buffer text = {0};
    if (run_skopeo(pull, argv, err) < 0 ||
        read_file_at(pull->work_fd, "blobs/manifest.json", MAX_DOCUMENT_BYTES, &text, err) < 0)
        return error_result(err);
    scoped(free_document) cJSON *manifest = cJSON_ParseWithLength(text.data, text.length);
    if (!text_equal(blob_name(member_of(manifest, "config")), pull->configuration_digest))
        return error_set(err, EAGAIN, "it changed while it was being fetched");

    scoped_free char *draft = xasprintf("%s/image", pull->work_dir), *root = xasprintf("%s/root", draft);
    if (make_directories(root, 0700, err) < 0)
        return error_result(err);
    scoped_fd int root_fd = open(root, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (root_fd < 0)
        return error_errno(err, "open %s", root);
    if (apply_layers(pull, member_of(manifest, "layers"), root_fd, err) < 0)
        return error_result(err);
    return image_publish(draft, image_dir, err);
}

static char *locate(const struct image_source *source)
{
    const char *file = archive_name(source->reference);
    if (!file) {
        /* The digest decides, and skopeo refuses a tag beside it. */
        const char *reference = source->reference, *digest = strchr(reference, '@');
        return xasprintf("docker://%.*s%s", digest ? repository_length(reference) : INT_MAX, reference,
                         digest ? digest : "");
    }
    return xasprintf("%.*s%s/%s", (int)(file - source->reference), source->reference, source->archive_dir,
                     file);
}

static int pull_in_work_dir(struct pull *pull, const struct image_source *source, const char *images_dir,
                            struct pulled_image *image, struct error *err)
{
    scoped_fd int work_fd = pull->work_fd = open(pull->work_dir, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (work_fd < 0)
        return error_errno(err, "open %s", pull->work_dir);
    if (write_credentials(pull, source, err) < 0 || read_configuration(pull, image, err) < 0)
        return error_result(err);
    name_image(pull, source->reference, image);
    scoped_free char *image_dir = xasprintf("%s/%s", images_dir, image->name);
    return access(image_dir, F_OK) == 0 ? 0 : download(pull, image_dir, err);
}

int image_pull(const struct image_source *source, const char *images_dir, uid_t first_id,
               struct pulled_image *ret, struct error *err)
{
    scoped_free char *work_dir = xasprintf("%s/work", images_dir);
    if (check_source(source, err) < 0 || remove_tree_at(AT_FDCWD, work_dir, err) < 0 ||
        make_directories(work_dir, 0700, err) < 0)
        return error_result(err);
    scoped_free char *location = locate(source);
    struct pull pull = {.location = location, .work_dir = work_dir, .first_id = first_id};
    int r = pull_in_work_dir(&pull, source, images_dir, ret, err);
    cJSON_Delete(pull.diff_ids);
    remove_tree_at(AT_FDCWD, work_dir, &(struct error){0});
    return r;
}

void pulled_image_free(struct pulled_image *image)
{
    pairs_free(&image->env);
    free(image->user);
    free(image->workdir);
}
