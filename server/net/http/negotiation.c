#include "net/http/negotiation.h"

#include "coppice/memory.h"
#include "coppice/text.h"

#include <string.h>
#include <strings.h>
#include <time.h>

bool range_parse(const char *header, struct byte_range *ret)
{
    const char *numbers = text_after(header, "bytes="), *dash = numbers ? strchr(numbers, '-') : NULL;
    if (!dash)
        return false;
    *ret = (struct byte_range){.last = INT64_MAX};
    if (dash == numbers)
        return parse_integer(numbers, -INT64_MAX, -1, &ret->first);
    scoped_free char *first = xstrndup(numbers, (size_t)(dash - numbers));
    return parse_integer(first, 0, INT64_MAX, &ret->first) &&
           (!dash[1] || parse_integer(dash + 1, ret->first, INT64_MAX, &ret->last));
}

bool range_resolve(struct byte_range *range, int64_t size_bytes)
{
    if (range->first < 0)
        range->first = range->first < -size_bytes ? 0 : size_bytes + range->first;
    if (range->last >= size_bytes)
        range->last = size_bytes - 1;
    return range->first <= range->last;
}

bool asks_for_gzip(const char *header)
{
    scoped_free char *copy = xstrdup(header ? header : "");
    bool gzip = false;
    for (char *rest = copy, *coding; (coding = strsep(&rest, ","));) {
        coding += strspn(coding, " \t");
        const char *weight = strcasestr(coding, "q=");
        if (!*coding || (weight && strtod(weight + 2, NULL) <= 0))
            continue;
        coding[strcspn(coding, "; \t")] = '\0';
        if (strcasecmp(coding, "gzip") != 0)
            return false;
        gzip = true;
    }
    return gzip;
}

struct http_date http_date_format(int64_t unix_ms)
{
    struct http_date date = {0};
    time_t seconds = unix_ms / 1000;
    struct tm utc;
    if (gmtime_r(&seconds, &utc))
        strftime(date.text, sizeof date.text, "%a, %d %b %Y %H:%M:%S GMT", &utc);
    return date;
}
