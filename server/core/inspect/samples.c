#include "coppice/clock.h"
#include "core/state.h"

/* Processor time comes in steps of 10 ms, which would be most of a shorter interval. */
#define MIN_INTERVAL_MS 1000

const struct sample *sandbox_samples(const struct sandbox *sandbox, size_t *ret_count)
{
    static const struct buffer none; /* a template's builder has no node to keep them in */
    const struct buffer *samples = sandbox->entry ? &sandbox->entry->samples : &none;
    *ret_count = samples->length / sizeof(struct sample);
    return (const void *)samples->data;
}

void samples_begin(struct sandbox *sandbox)
{
    sandbox->sampled.at_us = monotonic_us();
    sandbox->sampled.due_us = sandbox->sampled.at_us + (int64_t)MIN_INTERVAL_MS * 1000;
}

bool sample_is_due(const struct sandbox *sandbox)
{
    return monotonic_us() >= sandbox->sampled.due_us;
}

static void thin_out(struct buffer *samples)
{
    struct sample *all = (void *)samples->data;
    for (size_t i = 0; i < SAMPLES_MAX / 2; i++) {
        struct sample earlier = all[2 * i], later = all[2 * i + 1];
        all[i] = later;
        all[i].busy_cpus = (earlier.busy_cpus + later.busy_cpus) / 2;
    }
    samples->length /= 2;
}

void samples_add(struct sandbox *sandbox, const struct usage *usage)
{
    int64_t now_us = monotonic_us(), elapsed_us = now_us - sandbox->sampled.at_us;
    struct buffer *samples = &sandbox->entry->samples;
    if (samples->length && elapsed_us < (int64_t)MIN_INTERVAL_MS * 1000)
        return;
    if (samples->length == SAMPLES_MAX * sizeof(struct sample))
        thin_out(samples);

    struct sample sample = {unix_time_ms(), usage->private_bytes, usage->shared_bytes, usage->disk_bytes, 0};
    /* The sum falls when a process ends and nobody waits for it. */
    if (usage->cpu_ms > sandbox->sampled.cpu_ms)
        sample.busy_cpus = (double)(usage->cpu_ms - sandbox->sampled.cpu_ms) * 1000 / (double)elapsed_us;
    buffer_append(samples, &sample, sizeof sample);

    sandbox->sampled.at_us = now_us;
    sandbox->sampled.due_us = now_us + (int64_t)SAMPLE_INTERVAL_MS * 1000;
    sandbox->sampled.cpu_ms = usage->cpu_ms;
}
