/* No call lists a socket's multicast groups. So it is asked about each that any socket of the sandbox has
 * joined. */
#include "coppice/fs.h"
#include "engine/process/capture/sockets/sockets.h"

#include <linux/sock_diag.h>
#include <stdio.h>
#include <string.h>

/* A membership takes some of the memory that a socket has for options. */
static bool may_have_groups(int fd)
{
    uint32_t memory[SK_MEMINFO_VARS] = {0};
    getsockopt(fd, SOL_SOCKET, SO_MEMINFO, memory, &(socklen_t){sizeof memory});
    return memory[SK_MEMINFO_OPTMEM] != 0;
}

/* An interface's line starts with its number, and its groups follow on indented lines. */
static bool parse_v4(const char *line, struct group_req *group)
{
    struct sockaddr_in address = {.sin_family = AF_INET};
    if (*line != '\t') {
        group->gr_interface = (uint32_t)strtoul(line, NULL, 10);
        return false;
    }
    address.sin_addr.s_addr = (in_addr_t)strtoul(line, NULL, 16);
    memcpy(&group->gr_group, &address, sizeof address);
    return true;
}

/* "1    lo    ff020000000000000000000000000001 ..." */
static bool parse_v6(const char *line, struct group_req *group)
{
    struct sockaddr_in6 address = {.sin6_family = AF_INET6};
    char digits[33];
    if (sscanf(line, "%*s %*s %32s", digits) != 1 || strlen(digits) != 32)
        return false;
    for (size_t i = 0; i < sizeof address.sin6_addr; i++)
        address.sin6_addr.s6_addr[i] =
            (uint8_t)strtoul((char[]){digits[2 * i], digits[2 * i + 1], 0}, NULL, 16);
    group->gr_interface = (uint32_t)strtoul(line, NULL, 10);
    memcpy(&group->gr_group, &address, sizeof address);
    return true;
}

int multicast_save(struct state *state, int fd, struct saved_socket *socket, struct error *err)
{
    static const struct {
        const char *path;
        int level;
        bool (*parse)(const char *line, struct group_req *group);
    } lists[] = {{"/proc/thread-self/net/igmp", SOL_IP, parse_v4},
                 {"/proc/thread-self/net/igmp6", SOL_IPV6, parse_v6}};
    if (!may_have_groups(fd))
        return 0;
    scoped_buffer struct buffer text = {0}, joined = {0};
    for (size_t i = 0; i < (socket->family == AF_INET6 ? 2 : 1); i++) {
        if (read_file_at(AT_FDCWD, lists[i].path, 16 * MIB, &text, err) < 0)
            return error_result(err);
        struct group_req group = {0};
        for (char *rest = text.data, *line; (line = strsep(&rest, "\n"));) {
            if (!lists[i].parse(line, &group))
                continue;
            struct group_filter filter = {.gf_interface = group.gr_interface, .gf_group = group.gr_group};
            if (getsockopt(fd, lists[i].level, MCAST_MSFILTER, &filter, &(socklen_t){sizeof filter}) < 0)
                continue;
            if (filter.gf_fmode != MCAST_EXCLUDE || filter.gf_numsrc)
                return refuse(err,
                              "a multicast group that is joined for some sources only cannot be captured");
            buffer_append(&joined, &group, sizeof group);
        }
    }
    socket->groups = state_keep(state, joined.data, joined.length);
    return 0;
}
