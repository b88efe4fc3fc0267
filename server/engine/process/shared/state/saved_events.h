/* The stored records of descriptors that deliver events, kept in a file's details. The rules in state.h
 * apply. */
#pragma once

#include "coppice/table.h"

struct saved_eventfd {
    uint64_t count;
    uint32_t is_semaphore, unused;
};

struct saved_timerfd {
    int32_t clock;
    uint32_t flags; /* of timerfd_settime; with TFD_TIMER_ABSTIME the value is a deadline */
    uint64_t unread_ticks;
    int64_t setting[4]; /* struct itimerspec */
};

/* An epoll instance has an array of these. */
struct saved_epoll_target {
    uint64_t data;
    uint32_t events;
    int32_t fd; /* the number that it was added under, which may since have been closed */
    uint32_t file, unused;
};

/* An inotify instance has a range of these. */
struct saved_watch {
    int32_t number;
    uint32_t mask;
    struct span path; /* empty if the file is deleted */
    uint32_t file;    /* and then one that has it open */
    uint32_t unused;
};

/* A signalfd has its mask as a uint64_t, a pidfd its PID as an int32_t (0 once reaped), a file in /proc its
 * path. */
