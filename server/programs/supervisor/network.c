/* Route sockets in a nested network namespace. Its owner could reach traffic control, and every kind of link,
 * through a real one, and a filter cannot read messages. So it gets a socket of a lookalike namespace, in
 * which nobody may change anything: questions are answered, and changes are refused by the kernel. The one
 * change that sandboxing programs insist on, bringing the loopback up, is made by the deputy. */
#include "coppice/fs.h"
#include "engine/process/shared/kernel/loopback.h"
#include "engine/process/shared/kernel/outermost.h"
#include "engine/process/shared/kernel/procfs.h"
#include "programs/supervisor/deputy.h"

#include <fcntl.h>
#include <linux/rtnetlink.h>
#include <net/if.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

int open_route_socket(const struct caller *caller)
{
    int type = (int)caller->call.data.args[1];
    /* Made there, the lookalike counts against the sandbox's limit. */
    scoped_fd int pids_fd = caller_open(caller, "ns/pid", O_RDONLY),
                  user_fd = sandbox_user_namespace_open(pids_fd);
    int is_up = user_fd < 0 || caller_join(caller, "ns/net") < 0 ? -1 : loopback_is_up();
    if (is_up < 0 || setns(user_fd, CLONE_NEWUSER) < 0 || setresgid(0, 0, 0) < 0 || setresuid(0, 0, 0) < 0 ||
        unshare(CLONE_NEWNET) < 0 || (is_up && loopback_bring_up() < 0))
        return -1;
    scoped_fd int fd = socket(AF_NETLINK, type, NETLINK_ROUTE);
    struct seccomp_notif_addfd answer = {.id = caller->call.id,
                                         .flags = SECCOMP_ADDFD_FLAG_SEND,
                                         .srcfd = (uint32_t)fd,
                                         .newfd_flags = type & SOCK_CLOEXEC ? O_CLOEXEC : 0};
    return fd < 0 ? -1 : ioctl(DEPUTY_LISTENER_FD, SECCOMP_IOCTL_NOTIF_ADDFD, &answer);
}

struct route_request {
    struct nlmsghdr header;
    union {
        struct ifinfomsg link;
        struct {
            struct ifaddrmsg head;
            struct {
                struct rtattr head;
                in_addr_t value;
            } local, peer;
        } address;
    };
};
_Static_assert(sizeof(struct route_request) == ADDRESS_REQUEST_BYTES, "as the filter has it");

/* A loopback gets its usual address as it comes up. */
static bool brings_loopback_up(const struct route_request *request, size_t size)
{
    if (size == LINK_REQUEST_BYTES)
        return (request->header.nlmsg_type == RTM_NEWLINK || request->header.nlmsg_type == RTM_SETLINK) &&
               request->link.ifi_index == LOOPBACK_INDEX && request->link.ifi_flags & IFF_UP;
    return request->header.nlmsg_type == RTM_NEWADDR && request->address.head.ifa_index == LOOPBACK_INDEX &&
           request->address.local.value == htonl(INADDR_LOOPBACK);
}

static bool is_route_socket(int fd)
{
    int family = 0, protocol = 0;
    return getsockopt(fd, SOL_SOCKET, SO_DOMAIN, &family, &(socklen_t){sizeof family}) == 0 &&
           getsockopt(fd, SOL_SOCKET, SO_PROTOCOL, &protocol, &(socklen_t){sizeof protocol}) == 0 &&
           family == AF_NETLINK && protocol == NETLINK_ROUTE;
}

int send_route_request(const struct caller *caller)
{
    const __u64 *arguments = caller->call.data.args;
    struct route_request request = {0};
    size_t size = (uint32_t)arguments[2] == LINK_REQUEST_BYTES ? LINK_REQUEST_BYTES : ADDRESS_REQUEST_BYTES;
    scoped_fd int fd =
        task_borrow_fd((pid_t)procfs_number(caller->status.data, "Tgid", 10), (int)arguments[0]);
    /* Whatever else the task sends, its socket has no rights. */
    if (!is_route_socket(fd) || pread_all(caller->memory_fd, &request, size, (off_t)arguments[1]) < 0 ||
        !brings_loopback_up(&request, size))
        return caller_answer(caller, (struct seccomp_notif_resp){.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE});

    /* The kernel acknowledges this in the request's place. */
    struct nlmsghdr nothing = {sizeof nothing, NLMSG_NOOP, request.header.nlmsg_flags,
                               request.header.nlmsg_seq, 0};
    scoped_fd int user_fd = caller_open(caller, "ns/user", O_RDONLY);
    if (user_fd < 0 || caller_join(caller, "ns/net") < 0 || caller_impersonate(caller, user_fd) < 0 ||
        loopback_bring_up() < 0 || send(fd, &nothing, sizeof nothing, MSG_DONTWAIT) < 0)
        return -1;
    return caller_answer(caller, (struct seccomp_notif_resp){.val = (int64_t)size});
}
