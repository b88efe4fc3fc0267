#include "engine/process/slots/demand.h"

#include <criterion/criterion.h>

static void move_to(struct demand *demand, size_t in_use, int64_t now_us)
{
    while (demand->in_use < in_use)
        demand_rise(demand, now_us);
    while (demand->in_use > in_use)
        demand_fall(demand, now_us);
}

Test(demand, the_spare_make_up_the_last_peak_until_it_is_forgotten)
{
    struct demand demand = {0};
    move_to(&demand, 1000, 1);
    cr_assert_eq(demand_spare(&demand, 1), DEMAND_MIN_SPARE);
    move_to(&demand, 300, 2);
    cr_assert_eq(demand_spare(&demand, 1 + DEMAND_MEMORY_US), 700);
    cr_assert_eq(demand_spare(&demand, 2 + DEMAND_MEMORY_US), DEMAND_MIN_SPARE);
}

Test(demand, a_peak_is_remembered_from_its_end)
{
    struct demand demand = {0};
    move_to(&demand, 1000, 1);
    move_to(&demand, 0, 10 * DEMAND_MEMORY_US);
    cr_assert_eq(demand_spare(&demand, 10 * DEMAND_MEMORY_US + 1), 1000);
}

Test(demand, steady_churn_neither_adds_up_nor_keeps_an_old_peak)
{
    struct demand demand = {0};
    move_to(&demand, 1000, 0);
    for (int64_t i = 0; i <= 4000; i++)
        move_to(&demand, i % 2 ? 4 : 0, i * DEMAND_MEMORY_US / 2000);
    cr_assert_eq(demand_spare(&demand, 2 * DEMAND_MEMORY_US), DEMAND_MIN_SPARE);
}
