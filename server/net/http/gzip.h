/* gzip streams, in constant memory. */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>

#define GUNZIP_STEP_BYTES (64 * KIB)

struct gzip;
struct gunzip;

/* Favours speed. Both of the writing calls append to *out. */
struct gzip *gzip_new(void);
void gzip_write(struct gzip *gzip, const void *bytes, size_t length, struct buffer *out);
void gzip_finish(struct gzip *gzip, struct buffer *out);
void gzip_free(struct gzip *gzip); /* accepts NULL, as does gunzip_free */

struct gunzip *gunzip_new(void);
void gunzip_feed(struct gunzip *gunzip, const void *bytes, size_t length);
/* Returns how many bytes are at *ret until the next call, at most GUNZIP_STEP_BYTES however well they were
 * compressed; 0 if it needs input; or -EINVAL. */
int gunzip_next(struct gunzip *gunzip, const char **ret, struct error *err);
/* Whether all that was fed has been read, and ended with a matching checksum. */
bool gunzip_is_complete(const struct gunzip *gunzip);
void gunzip_free(struct gunzip *gunzip);
