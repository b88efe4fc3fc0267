#include "api/e2b/control/paging.h"

#include "coppice/memory.h"
#include "coppice/text.h"

#include <inttypes.h>

void page_free(struct page *page)
{
    free(page->items.rows);
}

int page_open(struct page *page, const struct query *query, int64_t default_limit, struct error *err)
{
    const char *limit = query_get(query, "limit"), *cursor = query_get(query, "nextToken");
    const char *order = query_get(query, "order");
    *page = (struct page){.limit = default_limit, .cursor = -1, .ascending = text_equal(order, "asc")};
    if (limit && !parse_integer(limit, 1, MAX_PAGE_ITEMS, &page->limit))
        return error_set(err, EINVAL, "\"limit\" must be an integer from 1 to %d", MAX_PAGE_ITEMS);
    if (cursor && *cursor && !parse_integer(cursor, 0, INT64_MAX, &page->cursor))
        return error_set(err, EINVAL, "\"nextToken\" must come from an X-Next-Token header");
    if (order && !page->ascending && !text_equal(order, "desc"))
        return error_set(err, EINVAL, "\"order\" must be asc or desc");
    return 0;
}

void page_offer(struct page *page, uint64_t serial, const void *info)
{
    uint64_t cursor = (uint64_t)page->cursor;
    if (page->cursor < 0 || (page->ascending ? serial > cursor : serial < cursor))
        *table_add(page->items) = (struct page_item){serial, info};
}

static int compare_serials(const void *left, const void *right)
{
    const struct page_item *a = left, *b = right;
    return (a->serial > b->serial) - (a->serial < b->serial);
}

cJSON *page_json(struct page *page, struct call *call, item_describer *describe)
{
    struct page_item *items = page->items.rows;
    size_t count = page->items.count;
    if (count)
        qsort(items, count, sizeof *items, compare_serials);
    cJSON *list = cJSON_CreateArray();
    for (size_t i = 0; i < count && i < (size_t)page->limit; i++) {
        const struct page_item *item = &items[page->ascending ? i : count - 1 - i];
        cJSON_AddItemToArray(list, describe(call, item->info));
        if (i + 1 == (size_t)page->limit && i + 1 < count) {
            scoped_free char *cursor = xasprintf("%" PRIu64, item->serial);
            http_add_header(call->http, "X-Next-Token", cursor);
        }
    }
    return list;
}
