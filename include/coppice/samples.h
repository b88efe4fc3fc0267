/* What a sandbox has used over its life. The rules in core.h apply. */
#pragma once

#include "coppice/core.h"

#include <stdint.h>

/* Unasked, a sandbox is sampled at most this often. */
#define SAMPLE_INTERVAL_MS 5000
/* Beyond this many, every other one is dropped, so they thin out with age. */
#define SAMPLES_MAX 128

struct sandbox;

/* The sizes are those of struct usage. */
struct sample {
    int64_t time_ms;
    uint64_t private_bytes, shared_bytes, disk_bytes;
    double busy_cpus; /* the mean since the sample before, or since it was last restored */
};

/* Oldest first. They outlast a pause, but not the sandbox or the server. */
const struct sample *sandbox_samples(const struct sandbox *sandbox, size_t *ret_count);
