/* The request headers that choose a part or a coding of a reply. Each argument may be NULL. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct byte_range {
    int64_t first; /* negative for that many bytes at the end */
    int64_t last;  /* INT64_MAX if it is left open */
};

/* False for anything but one range of bytes. A server may then send the whole. */
bool range_parse(const char *header, struct byte_range *ret);
/* Makes both ends positions in a body of that size. False if the range holds none of its bytes. */
bool range_resolve(struct byte_range *range, int64_t size_bytes);

/* Whether Accept-Encoding names gzip and no other coding that it would take. Clients send a list by habit,
 * and compressing for them would cut a local download to a tenth of its speed. */
bool asks_for_gzip(const char *header);

struct http_date {
    char text[32];
};
struct http_date http_date_format(int64_t unix_ms);
