#include "engine/process/slots/demand.h"

#include <sys/param.h>

static void note_peak(struct demand *demand, int64_t now_us)
{
    if (demand->in_use < demand->peak && now_us < demand->peak_ends_us)
        return;
    demand->peak = demand->in_use;
    demand->peak_ends_us = now_us + DEMAND_MEMORY_US;
}

void demand_rise(struct demand *demand, int64_t now_us)
{
    demand->in_use++;
    note_peak(demand, now_us);
}

void demand_fall(struct demand *demand, int64_t now_us)
{
    note_peak(demand, now_us);
    demand->in_use--;
}

size_t demand_spare(const struct demand *demand, int64_t now_us)
{
    return MAX(DEMAND_MIN_SPARE, now_us < demand->peak_ends_us ? demand->peak - demand->in_use : 0);
}
