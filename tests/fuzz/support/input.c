#include "input.h"

#include "coppice/memory.h"

#include <ctype.h>
#include <stdio.h>

#define MAX_DEPTH 8

/* In a tar. */
enum {
    CHECKSUM_OFFSET = 148,
    MAGIC_OFFSET = 257,
    BLOCK_BYTES = 512,
};

char *input_copy(const void *data, size_t size)
{
    char *copy = xcalloc(size + 1, 1);
    return size ? memcpy(copy, data, size) : copy;
}

bool buffers_equal(const struct buffer *left, const struct buffer *right)
{
    return left->length == right->length &&
           (!left->length || memcmp(left->data, right->data, left->length) == 0);
}

void mend_tar_checksums(char *archive, size_t size)
{
    for (char *block = archive; block + BLOCK_BYTES <= archive + size; block += BLOCK_BYTES) {
        if (memcmp(block + MAGIC_OFFSET, "ustar", 5) != 0)
            continue;
        memset(block + CHECKSUM_OFFSET, ' ', 8);
        unsigned sum = 0;
        for (size_t i = 0; i < BLOCK_BYTES; i++)
            sum += (unsigned char)block[i];
        snprintf(block + CHECKSUM_OFFSET, 7, "%06o", sum);
    }
}

static unsigned char take(struct wire_reader *in)
{
    if (!in->left)
        return 0;
    in->left--;
    return (unsigned char)*in->next++;
}

unsigned char step_take(struct step *step)
{
    return take(&step->text);
}

bool step_next(struct wire_reader *script, struct step *ret)
{
    while (script->left && take(script) != '%')
        continue;
    if (!script->left)
        return false;
    ret->letter = (char)take(script);
    const char *end = memmem(script->next, script->left, "\n%", 2);
    size_t length = end ? (size_t)(end - script->next) : script->left;
    ret->text = (struct wire_reader){.next = script->next, .left = length};
    if (!end && length && script->next[length - 1] == '\n')
        ret->text.left--;
    script->next += length;
    script->left -= length;
    return true;
}

static uint64_t take_number(struct wire_reader *in)
{
    bool is_negative = in->left && *in->next == '-' && take(in);
    uint64_t number = 0;
    while (in->left && isdigit((unsigned char)*in->next))
        number = number * 10 + (take(in) - '0');
    return is_negative ? -number : number;
}

static void translate(struct buffer *out, struct wire_reader *in, int depth)
{
    while (in->left) {
        scoped_buffer struct buffer inner = {0};
        unsigned char byte = take(in);
        if (byte == '>' && depth)
            return;
        if (byte == '#') {
            wire_put_number(out, take_number(in));
        } else if (byte == '`') {
            while (in->left && (byte = take(in)) != '`')
                buffer_append(&inner, &byte, 1);
            wire_put_text(out, inner.data);
        } else if (byte == '<' && depth < MAX_DEPTH) {
            translate(&inner, in, depth + 1);
            wire_put_blob(out, inner.data, inner.length);
        } else {
            buffer_append(out, &(unsigned char){byte == '^' ? take(in) : byte}, 1);
        }
    }
}

void fields_from_notation(struct buffer *out, struct wire_reader notation)
{
    translate(out, &notation, 0);
}
