#include "engine/process/shared/kernel/loopback.h"

#include "coppice/scope.h"

#include <net/if.h>
#include <sys/ioctl.h>

static int ask(unsigned long request, struct ifreq *loopback)
{
    scoped_fd int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    return fd < 0 ? -1 : ioctl(fd, request, loopback);
}

int loopback_is_up(void)
{
    struct ifreq loopback = {.ifr_name = "lo"};
    return ask(SIOCGIFFLAGS, &loopback) < 0 ? -1 : loopback.ifr_flags & IFF_UP;
}

int loopback_bring_up(void)
{
    return ask(SIOCSIFFLAGS,
               &(struct ifreq){.ifr_name = "lo", .ifr_flags = IFF_UP | IFF_LOOPBACK | IFF_RUNNING});
}
