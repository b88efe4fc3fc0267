#include "cli/cli.h"
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <ctype.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#define KEY_RANDOM_BYTES 20
#define MAX_KEY_LENGTH 256
#define MAX_FILE_BYTES (4 * KIB)

char *value_trimmed(const char *text)
{
    static const char blanks[] = " \t\r\n";
    const char *after_mark = text_after(text, "\ufeff"), *start = after_mark ? after_mark : text;
    start += strspn(start, blanks);
    size_t length = strlen(start);
    while (length && strchr(blanks, start[length - 1]))
        length--;
    return xstrndup(start, length);
}

char *variable_trimmed(const char *name)
{
    const char *given = getenv(name);
    scoped_free char *value = value_trimmed(given ? given : "");
    return *value ? take_pointer(&value) : NULL;
}

int data_file_read(const char *data_dir, const char *name, char **ret, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%s", data_dir, name);
    scoped_buffer struct buffer text = {0};
    int r = read_file_at(AT_FDCWD, path, MAX_FILE_BYTES, &text, err);
    if (r < 0)
        return r;
    if (text.length && strlen(text.data) < text.length)
        return error_set(err, EINVAL, "%s holds a NUL, as UTF-16 does: save it as UTF-8", path);
    *ret = value_trimmed(text.length ? text.data : "");
    (*ret)[strcspn(*ret, "\r\n")] = '\0';
    return 0;
}

/* A reader sees all of the line or none of it, also after a crash. */
int data_file_write(const char *data_dir, const char *name, const char *line, struct error *err)
{
    scoped_free char *path = xasprintf("%s/%s", data_dir, name);
    scoped_free char *draft = xasprintf("%s.new", path);
    scoped_fd int fd = open(draft, O_WRONLY | O_CREAT | O_TRUNC | O_NOFOLLOW | O_CLOEXEC, 0600);
    if (fd < 0 || dprintf(fd, "%s\n", line) < 0 || fdatasync(fd) < 0 || rename(draft, path) < 0)
        return error_errno(err, "write %s", path);
    return 0;
}

static int generate_key(char **ret, struct error *err)
{
    unsigned char random[KEY_RANDOM_BYTES];
    if (getrandom(random, sizeof random, 0) != sizeof random)
        return error_errno(err, "generate the API key");
    struct buffer key = {0};
    buffer_append_text(&key, "e2b_"); /* some releases of E2B's SDKs insist on this form */
    for (size_t i = 0; i < sizeof random; i++)
        buffer_printf(&key, "%02x", random[i]);
    *ret = key.data;
    return 0;
}

/* A key must pass unescaped through a header and an address. */
static bool is_valid_key(const char *key)
{
    for (const char *c = key; *c; c++)
        if (!isalnum((unsigned char)*c) && !strchr("._~-", *c))
            return false;
    return *key && strlen(key) <= MAX_KEY_LENGTH;
}

int key_find(const char *data_dir, bool create, char **ret, struct error *err)
{
    scoped_free char *key = variable_trimmed("COPPICE_API_KEY");
    bool from_variable = key != NULL;
    int r = key ? 0 : data_file_read(data_dir, KEY_FILE, &key, err);
    if (r == -ENOENT && !create)
        return error_set(err, ENOENT, "%s holds no API key: set COPPICE_API_KEY to the server's", data_dir);
    if (r == -ENOENT)
        r = generate_key(&key, err) < 0 ? error_result(err) : data_file_write(data_dir, KEY_FILE, key, err);
    if (r < 0)
        return r;

    if (!is_valid_key(key))
        return error_set(err, EINVAL, "%s must hold 1 to %d letters, digits or \"._~-\"",
                         from_variable ? "COPPICE_API_KEY" : "the data folder's " KEY_FILE, MAX_KEY_LENGTH);
    *ret = take_pointer(&key);
    return 0;
}

int url_find(const char *data_dir, char **ret, struct error *err)
{
    int r = data_file_read(data_dir, URL_FILE, ret, err);
    if (r == -ENOENT)
        return error_set(err, ERROR_UNREACHABLE,
                         "no server is running on %s: start `coppice serve`, or give its --data", data_dir);
    return r;
}
