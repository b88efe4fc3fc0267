#include "programs/agent/agent.h"

void exchanges_add(struct exchanges *exchanges, struct exchange *exchange, uint64_t id)
{
    exchange->id = id;
    list_append(&exchanges->list, &exchange->link);
    exchanges->count++;
}

void exchanges_remove(struct exchanges *exchanges, struct exchange *exchange)
{
    list_remove(&exchange->link);
    exchanges->count--;
}

void *exchanges_find(struct exchanges *exchanges, uint64_t id)
{
    list_for_each (struct exchange, exchange, &exchanges->list, link)
        if (exchange->id == id)
            return exchange;
    return NULL;
}
