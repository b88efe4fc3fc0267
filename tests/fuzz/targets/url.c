/* Queries and percent-encoding. */
#include "net/http/url.h"
#include "../support/input.h"
#include "coppice/text.h"

static bool is_text(const char *text)
{
    return utf8_is_valid(text, strlen(text));
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_free char *text = input_copy(data, size);
    struct query query = {0};
    query_parse(text, &query, &(struct error){0});
    assert(query.count <= URL_MAX_ARGUMENTS);
    for (size_t i = 0; i < query.count; i++)
        assert(is_text(query.arguments[i].value) && query_get(&query, query.arguments[i].name));
    query_free(&query);

    if (url_decode(text, false))
        assert(is_text(text));
    return 0;
}
