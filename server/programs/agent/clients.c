/* Who is at the other end of a TCP connection inside the sandbox. TCP has no SO_PEERCRED, and a virtual
 * machine's kernel has no sock_diag, so this looks the client's socket up in /proc. */
#include "programs/agent/agent.h"

#include <netinet/in.h>
#include <stdio.h>
#include <sys/socket.h>

#define ENDS_TEXT_SIZE 96

struct end {
    struct in6_addr ip; /* mapped, if it is IPv4 */
    uint16_t port;
};

static bool read_end(int fd, bool is_peer, struct end *ret)
{
    union {
        struct sockaddr_in6 v6;
        struct sockaddr_in v4;
        struct sockaddr any;
    } address = {0};
    socklen_t size = sizeof address;
    if ((is_peer ? getpeername(fd, &address.any, &size) : getsockname(fd, &address.any, &size)) < 0)
        return false;
    *ret = (struct end){address.v6.sin6_addr, ntohs(address.v6.sin6_port)};
    if (address.any.sa_family == AF_INET)
        ret->ip = (struct in6_addr){.s6_addr32 = {0, 0, htonl(UINT16_MAX), address.v4.sin_addr.s_addr}};
    return true;
}

/* As a row has them: " 0100007F:A3C2 0100007F:C34F", where IPv4's table shows an address's last word. */
static void write_ends(char text[static ENDS_TEXT_SIZE], const struct end ends[static 2], size_t first_word)
{
    for (size_t i = 0; i < 2; i++) {
        *text++ = ' ';
        for (size_t word = first_word; word < 4; word++)
            text += snprintf(text, sizeof "FFFFFFFF", "%08X", ends[i].ip.s6_addr32[word]);
        text += snprintf(text, sizeof ":FFFF", ":%04X", ends[i].port);
    }
}

static bool search_table(const char *path, const struct end ends[static 2], size_t first_word, uid_t *ret)
{
    char wanted[ENDS_TEXT_SIZE], row[256];
    write_ends(wanted, ends, first_word);
    FILE *table = fopen(path, "re");
    if (!table)
        return false;
    /* A socket that has been closed has no inode, and may be shown as root's. */
    unsigned long inode = 0;
    while (!inode && fgets(row, sizeof row, table)) {
        const char *found = strstr(row, wanted);
        if (found) /* NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers */
            sscanf(found + strlen(wanted), "%*s %*s %*s %*s %u %*s %lu", ret, &inode);
    }
    fclose(table);
    return inode != 0;
}

bool client_find_user(int fd, uid_t *ret)
{
    struct end ends[2];
    if (!read_end(fd, true, &ends[0]) || !read_end(fd, false, &ends[1]))
        return false;
    bool found = (IN6_IS_ADDR_V4MAPPED(&ends[0].ip) && search_table("/proc/net/tcp", ends, 3, ret)) ||
                 search_table("/proc/net/tcp6", ends, 0, ret);
    /* Had the connection been reset meanwhile, the row could be another's with the same ports. */
    return found && read_end(fd, true, &ends[0]);
}
