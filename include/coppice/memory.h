/* Allocation that cannot fail: out of memory aborts. Bound every size that comes from outside first. */
#pragma once

#include "coppice/error.h"

#include <stddef.h>

#define never_null __attribute__((returns_nonnull))

void *xcalloc(size_t count, size_t size) never_null;
void *xreallocarray(void *pointer, size_t count, size_t size) never_null;
char *xstrdup(const char *text) never_null;
char *xstrndup(const char *text, size_t length) never_null;
char *xasprintf(const char *format, ...) printf_like(1) never_null;
