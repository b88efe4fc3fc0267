#include "core/inspect/samples.h"
#include "coppice/clock.h"
#include "core/sandbox/record.h"

/* Processor time comes in steps of 10 ms, which would be most of a shorter interval. */
#define MIN_INTERVAL_MS 1000

const struct sample *sandbox_samples(const struct sandbox *sandbox, size_t *ret_count)
{
    *ret_count = sandbox->samples.taken.length / sizeof(struct sample);
    return (const void *)sandbox->samples.taken.data;
}

void samples_begin(struct samples *samples)
{
    samples->cpu_ms = 0;
    samples->at_us = monotonic_us();
    samples->due_us = samples->at_us + (int64_t)MIN_INTERVAL_MS * 1000;
}

bool sample_is_due(const struct samples *samples)
{
    return monotonic_us() >= samples->due_us;
}

static void thin_out(struct buffer *taken)
{
    struct sample *all = (void *)taken->data;
    for (size_t i = 0; i < SAMPLES_MAX / 2; i++) {
        struct sample earlier = all[2 * i], later = all[2 * i + 1];
        all[i] = later;
        all[i].busy_cpus = (earlier.busy_cpus + later.busy_cpus) / 2;
    }
    taken->length /= 2;
}

void samples_add(struct samples *samples, const struct usage *usage)
{
    int64_t now_us = monotonic_us(), elapsed_us = now_us - samples->at_us;
    if (samples->taken.length && elapsed_us < (int64_t)MIN_INTERVAL_MS * 1000)
        return;
    if (samples->taken.length == SAMPLES_MAX * sizeof(struct sample))
        thin_out(&samples->taken);

    struct sample sample = {unix_time_ms(), usage->private_bytes, usage->shared_bytes, usage->disk_bytes, 0};
    /* The sum falls when a process ends and nobody waits for it. */
    if (usage->cpu_ms > samples->cpu_ms)
        sample.busy_cpus = (double)(usage->cpu_ms - samples->cpu_ms) * 1000 / (double)elapsed_us;
    buffer_append(&samples->taken, &sample, sizeof sample);

    samples->at_us = now_us;
    samples->due_us = now_us + (int64_t)SAMPLE_INTERVAL_MS * 1000;
    samples->cpu_ms = usage->cpu_ms;
}
