#include "coppice/memory.h"
#include "coppice/text.h"
#include "engine/process/bundle/trees.h"

#include <linux/capability.h>
#include <linux/posix_acl.h>
#include <linux/posix_acl_xattr.h>
#include <string.h>

#define CAPABILITY_ATTRIBUTE "security.capability"
/* A rootless overlay keeps its marks under the first, and a sandbox's attributes of that form under the
 * second. */
#define ROOTLESS_MARK_PREFIX "user.overlay."
#define ESCAPED_PREFIX "user.overlay.overlay."
/* libarchive would drop a name that is not text in the current locale. */
#define ENCODED_PREFIX "coppice.base64."

struct id_shift {
    uint32_t from, to;
};

static int shift_id(int64_t id, struct id_shift shift, uint32_t *ret, struct error *err)
{
    if (id < shift.from || id - shift.from >= SANDBOX_ID_COUNT)
        return error_set(err, EINVAL, "it names a user or group outside 0 to %d", SANDBOX_ID_COUNT - 1);
    *ret = (uint32_t)(id - shift.from) + shift.to;
    return 0;
}

static bool is_acl(const char *name)
{
    return text_equal(name, "system.posix_acl_access") || text_equal(name, "system.posix_acl_default");
}

/* The rest, such as a security module's labels, belong to the host. */
static bool is_sandbox_attribute(const char *name)
{
    return text_after(name, "user.") || is_acl(name) || text_equal(name, CAPABILITY_ATTRIBUTE);
}

static int shift_acl(struct buffer *value, struct id_shift shift, struct error *err)
{
    struct posix_acl_xattr_entry rule;
    if (value->length % sizeof rule != sizeof(struct posix_acl_xattr_header))
        return error_set(err, EINVAL, "its access control list is malformed");
    for (size_t at = sizeof(struct posix_acl_xattr_header); at < value->length; at += sizeof rule) {
        memcpy(&rule, value->data + at, sizeof rule);
        if ((rule.e_tag == ACL_USER || rule.e_tag == ACL_GROUP) &&
            shift_id(rule.e_id, shift, &rule.e_id, err) < 0)
            return error_result(err);
        memcpy(value->data + at, &rule, sizeof rule);
    }
    return 0;
}

/* The result always names its root user. Without one, the capabilities would count on the host too. */
static int shift_capabilities(struct buffer *value, struct id_shift shift, struct error *err)
{
    struct vfs_ns_cap_data data = {.rootid = shift.from};
    if (value->length != XATTR_CAPS_SZ_2 && value->length != XATTR_CAPS_SZ_3)
        return error_set(err, EINVAL, "its capabilities are malformed");
    memcpy(&data, value->data, value->length);
    data.magic_etc = VFS_CAP_REVISION_3 | (data.magic_etc & VFS_CAP_FLAGS_EFFECTIVE);
    if (shift_id(data.rootid, shift, &data.rootid, err) < 0)
        return error_result(err);
    buffer_clear(value);
    buffer_append(value, &data, sizeof data);
    return 0;
}

static int shift_value(const char *name, const void *bytes, size_t size, struct id_shift shift,
                       struct buffer *out, struct error *err)
{
    buffer_append(out, size ? bytes : "", size);
    if (text_equal(name, CAPABILITY_ATTRIBUTE))
        return shift_capabilities(out, shift, err);
    return is_acl(name) ? shift_acl(out, shift, err) : 0;
}

static void add_attribute(struct archive_entry *entry, const char *stored_name, const struct buffer *value)
{
    const char *escaped = engine_is_rootless() ? text_after(stored_name, ESCAPED_PREFIX) : NULL;
    scoped_free char *name = escaped ? xasprintf(ROOTLESS_MARK_PREFIX "%s", escaped) : xstrdup(stored_name);
    scoped_buffer struct buffer encoded = {0};
    for (const char *c = name; *c && !encoded.length; c++)
        if (*c <= ' ' || *c > '~') {
            buffer_append_text(&encoded, ENCODED_PREFIX);
            base64_encode(&encoded, name, strlen(name));
        }
    archive_entry_xattr_add_entry(entry, encoded.length ? encoded.data : name, value->data, value->length);
}

int entry_describe(struct archive_entry *entry, const struct attributes *attributes,
                   const struct marks *marks, struct error *err)
{
    const struct id_shift shift = {.from = engine_first_id()};
    struct stat status = attributes->status;
    /* A whiteout belongs to the server. */
    if (S_ISCHR(status.st_mode) && !status.st_rdev)
        status.st_uid = status.st_gid = shift.from;
    if (shift_id(status.st_uid, shift, &status.st_uid, err) < 0 ||
        shift_id(status.st_gid, shift, &status.st_gid, err) < 0)
        return error_result(err);
    if (S_ISSOCK(status.st_mode)) {
        status.st_mode = S_IFIFO | (status.st_mode & ALLPERMS);
        archive_entry_xattr_add_entry(entry, SOCKET_ATTRIBUTE, "y", 1);
    }
    if (!S_ISREG(status.st_mode))
        status.st_size = 0;
    archive_entry_copy_stat(entry, &status);
    archive_entry_unset_ctime(entry);
    if (marks->opaque)
        archive_entry_xattr_add_entry(entry, OPAQUE_ATTRIBUTE, "y", 1);
    if (marks->redirect)
        archive_entry_xattr_add_entry(entry, REDIRECT_ATTRIBUTE, marks->redirect, strlen(marks->redirect));

    const struct buffer *extended = &attributes->extended;
    uint32_t size;
    for (size_t at = 0; at < extended->length; at += size) {
        const char *name = extended->data + at;
        at += strlen(name) + 1;
        memcpy(&size, extended->data + at, sizeof size);
        at += sizeof size;
        scoped_buffer struct buffer value = {0};
        if (!is_sandbox_attribute(name))
            continue;
        if (shift_value(name, extended->data + at, size, shift, &value, err) < 0)
            return error_result(err);
        add_attribute(entry, name, &value);
    }
    return 0;
}

/* One name, or a path from the root, that stays inside the layers. */
static int read_redirect(const char *bytes, size_t size, struct marks *marks, struct error *err)
{
    if (!size || size >= PATH_MAX || memchr(bytes, '\0', size) || (*bytes != '/' && memchr(bytes, '/', size)))
        return error_set(err, EINVAL, "its redirect is neither a name nor a path from the root");
    free(marks->redirect);
    marks->redirect = xstrndup(bytes, size);
    scoped_free char *padded = xasprintf("%s%s/", *bytes == '/' ? "" : "/", marks->redirect);
    if (strstr(padded, "/../") || strstr(padded, "/./") || strstr(padded, "//"))
        return error_set(err, EINVAL, "its redirect could leave the layers");
    if (engine_is_rootless())
        return error_set(err, ENOTSUP,
                         "it is an inherited folder that was renamed, which only a root server can show");
    return 0;
}

static int read_attribute(const char *name, const void *bytes, size_t size, struct buffer *extended,
                          struct error *err)
{
    scoped_buffer struct buffer decoded = {0}, value = {0};
    const char *encoded = text_after(name, ENCODED_PREFIX);
    if (encoded && base64_decode(&decoded, encoded, strlen(encoded)) && decoded.length)
        name = decoded.data;
    if (!is_sandbox_attribute(name))
        return error_set(err, EINVAL, "the attribute \"%.100s\" is not allowed", name);
    if (shift_value(name, bytes, size, (struct id_shift){.to = engine_first_id()}, &value, err) < 0)
        return error_result(err);
    const char *like_a_mark = engine_is_rootless() ? text_after(name, ROOTLESS_MARK_PREFIX) : NULL;
    buffer_printf(extended, "%s%s%c", like_a_mark ? ESCAPED_PREFIX : name, like_a_mark ? like_a_mark : "", 0);
    buffer_append(extended, &(uint32_t){(uint32_t)value.length}, sizeof(uint32_t));
    buffer_append(extended, value.data, value.length);
    return 0;
}

int entry_interpret(struct archive_entry *entry, struct attributes *attributes, struct marks *marks,
                    struct error *err)
{
    const struct id_shift shift = {.to = engine_first_id()};
    struct stat *status = &attributes->status;
    *status = *archive_entry_stat(entry);
    if (shift_id(archive_entry_uid(entry), shift, &status->st_uid, err) < 0 ||
        shift_id(archive_entry_gid(entry), shift, &status->st_gid, err) < 0)
        return error_result(err);

    const char *name;
    const void *bytes;
    int r = 0;
    archive_entry_xattr_reset(entry);
    for (size_t size; r == 0 && archive_entry_xattr_next(entry, &name, &bytes, &size) == ARCHIVE_OK;) {
        if (S_ISDIR(status->st_mode) && text_equal(name, OPAQUE_ATTRIBUTE))
            marks->opaque = true;
        else if (S_ISDIR(status->st_mode) && text_equal(name, REDIRECT_ATTRIBUTE))
            r = read_redirect(bytes, size, marks, err);
        else if (S_ISFIFO(status->st_mode) && text_equal(name, SOCKET_ATTRIBUTE))
            status->st_mode = S_IFSOCK | (status->st_mode & ALLPERMS);
        else if (!text_equal(name, PATH_ATTRIBUTE))
            r = read_attribute(name, bytes, size, &attributes->extended, err);
    }
    return r;
}
