/* A sandbox's measurements over time. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/inspection.h"
#include "coppice/samples.h"

struct samples {
    struct buffer taken;   /* of struct sample */
    int64_t at_us, due_us; /* monotonic */
    uint64_t cpu_ms;
    uint64_t disk_bytes; /* at its last measurement, sample or not */
};

/* For each runtime, whose processor time starts at zero. */
void samples_begin(struct samples *samples);
bool sample_is_due(const struct samples *samples);
/* Keeps a measurement as a sample, unless it comes too soon after the last. */
void samples_add(struct samples *samples, const struct usage *usage);
