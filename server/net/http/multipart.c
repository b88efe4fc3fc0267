#include "net/http/multipart.h"

#include "coppice/text.h"

#include <string.h>
#include <strings.h>

#define MAX_BOUNDARY_LENGTH 200

/* Reads a bare or quoted value. Browsers and Node send backslashes as they are, and Python doubles them, so
 * only a doubled one, or one before a quote that does not close the value, is an escape. */
static const char *read_value(const char *text, struct buffer *value)
{
    if (*text != '"') {
        size_t length = strcspn(text, "; \t");
        buffer_append(value, text, length);
        return text + length;
    }
    buffer_reserve(value, 0);
    for (text++; *text && *text != '"'; text++) {
        if (text[0] == '\\' && (text[1] == '\\' || (text[1] == '"' && text[2] && text[2] != ';')))
            text++;
        buffer_append(value, text, 1);
    }
    return text;
}

/* The value of `name` in `type; name="value"; ...`, which the caller frees, or NULL. */
static char *header_parameter(const char *header, const char *name)
{
    for (const char *at = header; (at = strchr(at, ';'));) {
        at += 1 + strspn(at + 1, " \t");
        size_t length = strcspn(at, "=;");
        if (at[length] != '=')
            continue;
        bool wanted = length == strlen(name) && strncasecmp(at, name, length) == 0;
        scoped_buffer struct buffer value = {0};
        at = read_value(at + length + 1, &value);
        if (wanted)
            return take_pointer(&value.data);
    }
    return NULL;
}

/* HTML forms escape these three in names, and nothing else: not even the percent sign. */
static char *unescape_name(char *name)
{
    static const char escapes[][4] = {"%22", "%0D", "%0A"}, characters[] = "\"\r\n";
    char *to = name;
    for (const char *from = name; from && (*to = *from); from++, to++)
        for (size_t i = 0; i < ARRAY_LENGTH(escapes); i++)
            if (text_after(from, escapes[i])) {
                *to = characters[i];
                from += 2;
                break;
            }
    return name;
}

int multipart_open(struct multipart *reader, const char *content_type, struct error *err)
{
    scoped_free char *boundary = header_parameter(content_type, "boundary");
    if (!boundary || !*boundary || strlen(boundary) > MAX_BOUNDARY_LENGTH)
        return error_set(err, EINVAL, "Content-Type needs a boundary of 1 to %d characters",
                         MAX_BOUNDARY_LENGTH);
    buffer_printf(&reader->delimiter, "\r\n--%s", boundary);
    /* This makes the first delimiter look like the others. */
    buffer_append_text(&reader->unread, "\r\n");
    return 0;
}

void multipart_free(struct multipart *reader)
{
    free(reader->name);
    free(reader->filename);
    buffer_free(&reader->delimiter);
    buffer_free(&reader->unread);
}

static void drop_delivered_data(struct multipart *reader)
{
    buffer_consume(&reader->unread, reader->data_length);
    reader->data_length = 0;
}

void multipart_feed(struct multipart *reader, const char *bytes, size_t length)
{
    drop_delivered_data(reader);
    if (reader->place != IN_EPILOGUE)
        buffer_append(&reader->unread, bytes, length);
}

/* How many unread bytes surely come before the next delimiter. */
static size_t bytes_before_delimiter(const struct multipart *reader, bool *ret_found)
{
    const struct buffer *unread = &reader->unread, *delimiter = &reader->delimiter;
    const char *found = memmem(unread->data, unread->length, delimiter->data, delimiter->length);
    *ret_found = found != NULL;
    if (found)
        return (size_t)(found - unread->data);
    return unread->length > delimiter->length ? unread->length - delimiter->length : 0;
}

/* What follows a delimiter: "--", or the part's headers. */
static int read_head(struct multipart *reader, struct error *err)
{
    struct buffer *unread = &reader->unread;
    if (text_after(unread->data, "--")) {
        reader->place = IN_EPILOGUE;
        return MULTIPART_END;
    }
    char *end = memmem(unread->data, unread->length, "\r\n\r\n", 4);
    size_t length = end ? (size_t)(end - unread->data) : unread->length;
    if (length > MULTIPART_MAX_HEAD_BYTES)
        return error_set(err, EINVAL, "the headers of a multipart part are larger than 16 KiB");
    if (!end)
        return MULTIPART_NEEDS_INPUT;
    *end = '\0';
    if (strlen(unread->data) != length || !utf8_is_valid(unread->data, length))
        return error_set(err, EINVAL, "the headers of a multipart part must be UTF-8 without NUL");

    char *disposition = strcasestr(unread->data, "\r\nContent-Disposition:");
    if (!disposition)
        return error_set(err, EINVAL, "a multipart part has no Content-Disposition");
    disposition += 2;
    disposition[strcspn(disposition, "\r\n")] = '\0';
    free(reader->name);
    free(reader->filename);
    reader->name = header_parameter(disposition, "name");
    reader->filename = unescape_name(header_parameter(disposition, "filename"));
    buffer_consume(unread, length + 4);
    reader->place = IN_DATA;
    return MULTIPART_PART;
}

int multipart_next(struct multipart *reader, struct error *err)
{
    drop_delivered_data(reader);
    if (reader->place == IN_EPILOGUE)
        return MULTIPART_END;
    if (reader->place == IN_HEAD)
        return read_head(reader, err);

    bool found, in_part = reader->place == IN_DATA;
    size_t length = bytes_before_delimiter(reader, &found);
    if (in_part && length) {
        reader->data = reader->unread.data;
        reader->data_length = length;
        return MULTIPART_DATA;
    }
    buffer_consume(&reader->unread, length);
    if (!found)
        return MULTIPART_NEEDS_INPUT;
    buffer_consume(&reader->unread, reader->delimiter.length);
    reader->place = IN_HEAD;
    return in_part ? MULTIPART_PART_END : read_head(reader, err);
}
