/* After a reboot the host's monotonic clocks may be behind the snapshot's. The zygote then enters a time
 * namespace that makes up the difference, and every child inherits it. */
#include "engine/process/shared/kernel/clocks.h"

#include "coppice/clock.h"
#include "coppice/fs.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <sched.h>

#ifndef CLONE_NEWTIME
#define CLONE_NEWTIME 0x80
#endif

static void print_offset(struct buffer *text, const char *clock, int64_t own_offset_ns, int64_t behind_ns)
{
    int64_t offset_ns = own_offset_ns + (behind_ns > 0 ? behind_ns : 0);
    int64_t fraction_ns = (offset_ns % 1000000000 + 1000000000) % 1000000000;
    buffer_printf(text, "%s %ld %ld\n", clock, (offset_ns - fraction_ns) / 1000000000, fraction_ns);
}

int clocks_catch_up(const struct saved_sandbox *saved, struct error *err)
{
    int64_t monotonic_behind_ns = saved->monotonic_ns - clock_ns(CLOCK_MONOTONIC);
    int64_t boottime_behind_ns = saved->boottime_ns - clock_ns(CLOCK_BOOTTIME);
    if (monotonic_behind_ns <= 0 && boottime_behind_ns <= 0)
        return 0;

    struct clock_offsets own = clock_offsets_of(getpid());
    scoped_buffer struct buffer text = {0};
    print_offset(&text, "monotonic", own.monotonic_ns, monotonic_behind_ns);
    print_offset(&text, "boottime", own.boottime_ns, boottime_behind_ns);
    if (unshare(CLONE_NEWTIME) < 0)
        return error_errno(err, "keep its clocks from going back (the kernel needs CONFIG_TIME_NS)");
    int r = write_file_at(AT_FDCWD, "/proc/self/timens_offsets", text.data, text.length, 0, err);
    scoped_fd int ns = r < 0 ? -1 : open("/proc/self/ns/time_for_children", O_RDONLY | O_CLOEXEC);
    if (r == 0 && (ns < 0 || setns(ns, CLONE_NEWTIME) < 0))
        return error_errno(err, "enter a time namespace");
    return r;
}
