/* Request targets. Text is split first and decoded once, so an escaped separator stays data. */
#pragma once

#include "coppice/error.h"
#include "net/http/parser.h"

#define URL_MAX_ARGUMENTS 100

struct query {
    struct http_field *arguments;
    size_t count;
};

/* Undoes percent-encoding in place. False for a bad escape, a NUL or invalid UTF-8. */
bool url_decode(char *text, bool plus_is_space);

/* Parses "a=1&b=2". The caller frees *query whatever the outcome. */
int query_parse(const char *text, struct query *query, struct error *err);
/* The first value of that name, or NULL. */
const char *query_get(const struct query *query, const char *name);
void query_free(struct query *query);
