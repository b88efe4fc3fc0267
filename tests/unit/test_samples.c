#include "core/sandbox/record.h"

#include <criterion/criterion.h>

#define SECOND_US 1000000

/* As if the last sample had been taken two seconds ago. */
static void add_later(struct sandbox *sandbox, struct usage usage)
{
    sandbox->samples.at_us -= (int64_t)2 * SECOND_US;
    samples_add(&sandbox->samples, &usage);
}

Test(samples, a_long_life_keeps_few_in_order_and_the_latest)
{
    struct sandbox sandbox = {0};
    samples_begin(&sandbox.samples);
    for (uint64_t taken = 1; taken <= (uint64_t)10 * SAMPLES_MAX; taken++) {
        add_later(&sandbox, (struct usage){.disk_bytes = taken});
        size_t count;
        const struct sample *samples = sandbox_samples(&sandbox, &count);
        cr_assert(count <= SAMPLES_MAX && (count == taken || count > SAMPLES_MAX / 2));
        cr_assert_eq(samples[count - 1].disk_bytes, taken);
        for (size_t i = 1; i < count; i++)
            cr_assert_lt(samples[i - 1].disk_bytes, samples[i].disk_bytes);
    }
    buffer_free(&sandbox.samples.taken);
}

Test(samples, processor_time_that_falls_counts_as_idle)
{
    struct sandbox sandbox = {0};
    samples_begin(&sandbox.samples);
    add_later(&sandbox, (struct usage){.cpu_ms = 1000});
    add_later(&sandbox, (struct usage){.cpu_ms = 10});
    size_t count;
    const struct sample *samples = sandbox_samples(&sandbox, &count);
    cr_assert(count == 2 && samples[0].busy_cpus > 0 && samples[0].busy_cpus <= 0.5);
    cr_assert_eq(samples[1].busy_cpus, 0);
    buffer_free(&sandbox.samples.taken);
}
