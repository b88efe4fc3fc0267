/* Firecracker's network card is always a tap, whose descriptor it keeps. So each gets a network namespace
 * that holds a tap without an address, and the link is a packet socket on the tap's other side. */
#include "coppice/egress.h"
#include "coppice/scope.h"
#include "engine/microvm/machine/firecracker/firecracker.h"
#include "host/egress/tap.h"

#include <arpa/inet.h>
#include <fcntl.h>
#include <linux/if_packet.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <pthread.h>
#include <sched.h>
#include <sys/ioctl.h>

/* Frames beyond this are dropped until the gateway has caught up. */
#define BACKLOG_BYTES ((int)(4 * MIB))

struct link_job {
    struct machine *machine;
    struct error *err;
    int result;
};

#define REQUEST(...) (&(struct ifreq){.ifr_name = FIRECRACKER_TAP, __VA_ARGS__})

/* Returns its index. It persists, for Firecracker to open, and goes with the namespace. */
static int make_tap(uid_t owner, struct error *err)
{
    scoped(tap_close) struct tap tap = TAP_CLOSED;
    struct ifreq *query = REQUEST();
    if (tap_open(&tap) != 0 ||
        ioctl(tap.frames_fd, TUNSETIFF, REQUEST(.ifr_flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR)) < 0 ||
        ioctl(tap.frames_fd, TUNSETOWNER, (unsigned long)owner) < 0 ||
        ioctl(tap.frames_fd, TUNSETPERSIST, 1) < 0 || tap_silence_ipv6(&tap, FIRECRACKER_TAP) < 0 ||
        ioctl(tap.socket_fd, SIOCSIFMTU, REQUEST(.ifr_mtu = EGRESS_MTU)) < 0 ||
        ioctl(tap.socket_fd, SIOCSIFFLAGS, REQUEST(.ifr_flags = IFF_UP | IFF_NOARP)) < 0 ||
        ioctl(tap.socket_fd, SIOCGIFINDEX, query) < 0)
        return error_errno(err, "make Firecracker's tap with /dev/net/tun");
    return query->ifr_ifindex;
}

static int open_frames(int tap_index, struct error *err)
{
    struct sockaddr_ll address = {
        .sll_family = AF_PACKET, .sll_protocol = htons(ETH_P_ALL), .sll_ifindex = tap_index};
    scoped_fd int fd = socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) < 0)
        return error_errno(err, "open a packet socket on Firecracker's tap");
    /* An ordinary user gets no more than net.core.rmem_max. */
    if (setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &(int){BACKLOG_BYTES}, sizeof(int)) < 0)
        setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &(int){BACKLOG_BYTES}, sizeof(int));
    return take_fd(&fd);
}

static int make_link(struct machine *machine, struct error *err)
{
    if (unshare(CLONE_NEWNET) < 0)
        return error_errno(err, "create Firecracker's network namespace");
    scoped_fd int network_fd = open("/proc/thread-self/ns/net", O_RDONLY | O_CLOEXEC);
    if (network_fd < 0)
        return error_errno(err, "open Firecracker's network namespace");
    int tap_index = make_tap(machine->user, err);
    int frames_fd = tap_index < 0 ? tap_index : open_frames(tap_index, err);
    if (frames_fd < 0)
        return error_result(err);
    machine->link_fd = frames_fd;
    return take_fd(&network_fd);
}

static void *run_job(void *context)
{
    struct link_job *job = context;
    job->result = make_link(job->machine, job->err);
    return NULL;
}

/* On a thread of its own, since an ordinary user's cannot return to the host's network. */
int firecracker_make_link(struct machine *machine, struct error *err)
{
    struct link_job job = {.machine = machine, .err = err};
    pthread_t thread;
    errno = pthread_create(&thread, NULL, run_job, &job);
    if (errno)
        return error_errno(err, "start a thread");
    pthread_join(thread, NULL);
    return job.result;
}
