#include "core/lineage/last_line.h"

#include "coppice/text.h"

#include <string.h>

#define ESCAPE 0x1b
#define DELETE 0x7f
/* Only the end of a chunk is read, so that a flood costs little. */
#define TAIL_BYTES 2048

static void add_text(struct last_line *line, unsigned char byte)
{
    if (byte == '\t')
        byte = ' ';
    if (byte < ' ' || byte == DELETE || (byte == ' ' && !line->is_open))
        return;
    if (!line->is_open)
        line->length = 0;
    line->is_open = true;
    if (line->length < LAST_LINE_MAX_BYTES)
        line->text[line->length++] = (char)byte;
}

/* Escape sequences have the shapes of ECMA-48. The end of a line also ends one that is malformed. */
static void add_byte(struct last_line *line, unsigned char byte)
{
    if (byte == '\n' || byte == '\r') {
        line->is_open = false;
        line->place = IN_TEXT;
    } else if (byte == ESCAPE) {
        line->place = IN_ESCAPE;
    } else if (line->place == IN_TEXT) {
        add_text(line, byte);
    } else if (line->place == IN_ESCAPE && byte == '[') {
        line->place = IN_CONTROL_SEQUENCE;
    } else if (line->place == IN_ESCAPE && byte && strchr("]PX^_", byte)) {
        line->place = IN_CONTROL_STRING;
    } else if (line->place == IN_CONTROL_STRING ? byte == '\a'
                                                : byte >= (line->place == IN_ESCAPE ? '0' : '@')) {
        line->place = IN_TEXT;
    }
}

const char *last_line_add(struct last_line *line, const char *bytes, size_t length)
{
    size_t start = length > TAIL_BYTES ? length - TAIL_BYTES : 0;
    if (start)
        add_byte(line, '\n');
    for (size_t i = start; i < length; i++)
        add_byte(line, (unsigned char)bytes[i]);
    bool is_cut = line->length == LAST_LINE_MAX_BYTES;
    line->text[is_cut ? utf8_complete_length(line->text, line->length) : line->length] = '\0';
    return line->length ? line->text : NULL;
}
