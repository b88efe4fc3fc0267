#include "cli/client/display.h"
#include "coppice/clock.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "coppice/text.h"

#include <locale.h>
#include <stdarg.h>
#include <string.h>
#include <wchar.h>

#define MAX_COLOUR_BYTES 64
#define COLUMN_GAP 2

struct cell {
    char *text;
    size_t width;
};

struct character {
    size_t size;
    uint32_t code; /* the byte itself, if it is not UTF-8 */
    bool is_safe;
};

static struct character read_character(const char *bytes, size_t length)
{
    size_t size = utf8_character_size(bytes, length);
    uint32_t code = (unsigned char)bytes[0];
    if (!size)
        return (struct character){1, code, false};
    if (size > 1)
        code &= 0x7fU >> size;
    for (size_t i = 1; i < size; i++)
        code = code << 6 | ((unsigned char)bytes[i] & 0x3f);

    bool is_control = code < ' ' || (code >= 0x7f && code < 0xa0);
    bool breaks_or_reorders = code == 0x61c || code == 0x200e || code == 0x200f ||
                              (code >= 0x2028 && code <= 0x202e) || (code >= 0x2066 && code <= 0x2069);
    return (struct character){size, code, !is_control && !breaks_or_reorders};
}

/* Appends a character or its escape, and returns the columns that it takes. */
static size_t append_character(struct buffer *out, const char *bytes, struct character character)
{
    size_t before = out->length;
    if (character.is_safe)
        buffer_append(out, bytes, character.size);
    else if (character.code == '\n' || character.code == '\t')
        buffer_append_text(out, character.code == '\n' ? "\\n" : "\\t");
    else
        buffer_printf(out, character.size == 1 ? "\\x%02x" : "\\u%04x", character.code);
    if (!character.is_safe || character.size == 1)
        return out->length - before;

    /* The text is UTF-8 whatever the user's locale. */
    static locale_t utf8;
    if (!utf8)
        utf8 = newlocale(LC_CTYPE_MASK, "C.UTF-8", NULL);
    locale_t usual = uselocale(utf8);
    int width = wcwidth((wchar_t)character.code);
    uselocale(usual);
    return width < 0 ? 1 : (size_t)width;
}

size_t append_visible(struct buffer *out, const char *text, size_t max_width)
{
    size_t width = 0;
    buffer_append_text(out, "");
    for (const char *end = text + strlen(text); text < end;) {
        if (width >= max_width) {
            buffer_append_text(out, "…");
            return width + 1;
        }
        struct character character = read_character(text, (size_t)(end - text));
        width += append_character(out, text, character);
        text += character.size;
    }
    return width;
}

void print_visible(const char *text)
{
    scoped_buffer struct buffer line = {0};
    append_visible(&line, text, SIZE_MAX);
    puts(line.data);
}

void print_failure(const char *message)
{
    if (log_is_json()) {
        log_error("%s", message);
        return;
    }
    scoped_buffer struct buffer line = {0};
    append_visible(&line, message, SIZE_MAX);
    fflush(stdout);
    fprintf(stderr, "coppice: error: %s\n", line.data);
}

void print_json_text(const char *text)
{
    for (const char *end = text + strlen(text); text < end;) {
        struct character character = read_character(text, (size_t)(end - text));
        if (character.is_safe)
            fwrite(text, 1, character.size, stdout);
        else if (character.code >= ' ') /* the others can only be space between values */
            printf("\\u%04x", character.code);
        text += character.size;
    }
    putchar('\n');
}

void print_json(const cJSON *json)
{
    scoped_free char *text = cJSON_PrintUnformatted(json);
    if (!text)
        abort(); /* out of memory */
    print_json_text(text);
}

/* The size of the colour sequence that starts here, 0 if none does, or -1 if more bytes must decide. */
static ssize_t colour_size(const char *bytes, size_t length)
{
    if (bytes[0] != '\033')
        return 0;
    if (length > 1 && bytes[1] != '[')
        return 0;
    size_t size = length > 1 ? 2 + strspn(bytes + 2, "0123456789;:") : 1;
    if (size >= MAX_COLOUR_BYTES)
        return 0;
    if (size == length)
        return -1;
    return bytes[size] == 'm' ? (ssize_t)size + 1 : 0;
}

static void release_held(struct text_stream *stream, bool is_last)
{
    scoped_buffer struct buffer out = {0};
    struct buffer *held = &stream->held;
    size_t at = 0, ready = is_last ? held->length : utf8_complete_length(held->data, held->length);
    while (at < ready) {
        const char *next = held->data + at;
        ssize_t colour = colour_size(next, held->length - at);
        if (colour < 0 && !is_last)
            break;
        struct character character = read_character(next, ready - at);
        stream->coloured |= colour > 0;
        if (colour > 0)
            character.size = (size_t)colour;
        if (colour > 0 || *next == '\n' || *next == '\t' || *next == '\r')
            buffer_append(&out, next, character.size);
        else
            append_character(&out, next, character);
        at += character.size;
    }
    buffer_consume(held, at);
    if (out.length)
        fwrite(out.data, 1, out.length, stream->file);
}

void text_stream_write(struct text_stream *stream, const char *bytes, size_t length)
{
    if (!length)
        return;
    if (isatty(fileno(stream->file))) {
        buffer_append(&stream->held, bytes, length);
        release_held(stream, false);
    } else {
        fwrite(bytes, 1, length, stream->file);
    }
    fflush(stream->file);
}

void text_stream_end(struct text_stream *stream)
{
    if (stream->held.length)
        release_held(stream, true);
    if (stream->coloured)
        fputs("\033[0m", stream->file);
    buffer_free(&stream->held);
}

void table_add(struct table *table, const char *format, ...)
{
    scoped_free char *text = NULL;
    va_list arguments;
    va_start(arguments, format);
    if (vasprintf(&text, format, arguments) < 0)
        abort(); /* out of memory */
    va_end(arguments);

    if (table->count == table->capacity) {
        table->capacity = 2 * table->capacity + 64;
        table->cells = xreallocarray(table->cells, table->capacity, sizeof *table->cells);
    }
    struct buffer visible = {0};
    size_t width = append_visible(&visible, text, table->max_width ? table->max_width : SIZE_MAX);
    table->cells[table->count++] = (struct cell){visible.data, width};
}

void table_add_size(struct table *table, double bytes)
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB"};
    size_t unit = 0;
    for (; bytes >= 1024 && unit + 1 < ARRAY_LENGTH(units); unit++)
        bytes /= 1024;
    table_add(table, "%.*f %s", unit > 0, bytes, units[unit]);
}

void table_add_age(struct table *table, double unix_seconds)
{
    static const struct {
        double seconds;
        char name;
    } units[] = {{86400, 'd'}, {3600, 'h'}, {60, 'm'}, {1, 's'}};
    double age = (double)unix_time_ms() / 1000 - unix_seconds;
    size_t i = 0;
    while (age < 2 * units[i].seconds && i + 1 < ARRAY_LENGTH(units))
        i++;
    table_add(table, "%.0f%c", age > 0 ? age / units[i].seconds : 0, units[i].name);
}

void table_print(struct table *table)
{
    scoped_free size_t *widths = xcalloc(table->columns + 1, sizeof *widths);
    for (size_t i = 0; i < table->count; i++)
        if (table->cells[i].width > widths[i % table->columns])
            widths[i % table->columns] = table->cells[i].width;

    size_t owed = 0; /* padding is printed only before more text */
    for (size_t i = 0; i < table->count; i++) {
        const struct cell *cell = &table->cells[i];
        if (*cell->text) {
            printf("%*s%s", (int)owed, "", cell->text);
            owed = 0;
        }
        owed += widths[i % table->columns] - cell->width + COLUMN_GAP;
        if ((i + 1) % table->columns == 0) {
            putchar('\n');
            owed = 0;
        }
        free(cell->text);
    }
    free(table->cells);
    *table = (struct table){0};
}

int flush_output(struct error *err)
{
    return fflush(stdout) || ferror(stdout) ? error_errno(err, "write to stdout") : 0;
}
