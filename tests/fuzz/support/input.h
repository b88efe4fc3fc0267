/* What fuzz targets share: their entry points, and ways to read an input. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/wire.h"

#include <assert.h>

int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* A copy with a NUL after it and no spare room, so that a read past that is caught. */
char *input_copy(const void *data, size_t size);
bool buffers_equal(const struct buffer *left, const struct buffer *right);
/* Or hardly any change to a header would get past libarchive. */
void mend_tar_checksums(char *archive, size_t size);

/* A script is a row of steps. Each starts a line with % and a letter, and its text runs up to the next. */
struct step {
    char letter;
    struct wire_reader text;
};

bool step_next(struct wire_reader *script, struct step *ret);
/* Takes one byte, or gives 0 at the end. */
unsigned char step_take(struct step *step);

/* Appends the fields of coppice/wire.h from a notation in which seeds can be read, and in which a mutation
 * keeps lengths right: #12 is a number, `abc` a text and <...> a blob. Any other byte stands for itself, as
 * does one that follows a ^. */
void fields_from_notation(struct buffer *out, struct wire_reader notation);
