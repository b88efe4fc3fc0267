/* A cursor is the serial of the last item of a page, so paging neither skips nor repeats when items come and
 * go. */
#pragma once

#include "api/common/call.h"
#include "coppice/table.h"

#define MAX_PAGE_ITEMS 100

struct page_item {
    uint64_t serial;
    const void *info;
};

struct page {
    int64_t limit;
    int64_t cursor; /* -1 on the first page */
    bool ascending;
    TABLE(struct page_item) items; /* all that lie beyond the cursor */
};

typedef cJSON *item_describer(struct call *call, const void *info);

int page_open(struct page *page, const struct query *query, int64_t default_limit, struct error *err);
void page_offer(struct page *page, uint64_t serial, const void *info);
/* The page as an array. The reply gets the next one's cursor. */
cJSON *page_json(struct page *page, struct call *call, item_describer *describe);
void page_free(struct page *page);
