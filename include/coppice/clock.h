#pragma once

#include <stdint.h>
#include <time.h>

static inline int64_t clock_ns(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static inline int64_t monotonic_us(void)
{
    return clock_ns(CLOCK_MONOTONIC) / 1000;
}

static inline int64_t unix_time_ms(void)
{
    return clock_ns(CLOCK_REALTIME) / 1000000;
}
