/* A restored guest's connections to the outside ended with its old gateway. One that only waits for input
 * would never find out. So each is sent a SYN in its peer's name. TCP answers that with an acknowledgement
 * (RFC 5961), and the new gateway answers that with a reset. */
#include "coppice/egress.h"
#include "coppice/fs.h"
#include "programs/init/guest.h"

#include <netinet/ip.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <string.h>

#define IPV4_DIGITS 8

struct packet {
    struct iphdr ip;
    struct tcphdr tcp;
};

/* Of the addresses, which end the IP header, and all after them. */
static uint16_t tcp_checksum(const struct packet *packet)
{
    uint16_t words[(sizeof *packet - offsetof(struct iphdr, saddr)) / 2];
    memcpy(words, (const char *)packet + offsetof(struct iphdr, saddr), sizeof words);
    uint32_t sum = htons(IPPROTO_TCP + sizeof packet->tcp);
    for (size_t i = 0; i < ARRAY_LENGTH(words); i++)
        sum += words[i];
    while (sum >> 16)
        sum = (sum & UINT16_MAX) + (sum >> 16);
    return (uint16_t)~sum;
}

static void send_syn(uint32_t peer, uint16_t peer_port, uint16_t own_port)
{
    struct sockaddr_in own = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(EGRESS_GUEST)};
    struct packet packet = {
        .ip = {.version = IPVERSION,
               .ihl = sizeof packet.ip / 4,
               .ttl = IPDEFTTL,
               .protocol = IPPROTO_TCP,
               .saddr = peer,
               .daddr = own.sin_addr.s_addr},
        .tcp = {.source = htons(peer_port), .dest = htons(own_port), .doff = sizeof packet.tcp / 4, .syn = 1},
    };
    packet.tcp.check = tcp_checksum(&packet);
    scoped_fd int fd = socket(AF_INET, SOCK_RAW | SOCK_CLOEXEC, IPPROTO_RAW);
    sendto(fd, &packet, sizeof packet, 0, (struct sockaddr *)&own, sizeof own);
}

/* An IPv6 socket's IPv4 address is at the end of its digits. The result is in network order. */
static uint32_t ipv4_of(const char *digits)
{
    size_t length = strlen(digits);
    return length < IPV4_DIGITS ? 0 : (uint32_t)strtoul(digits + length - IPV4_DIGITS, NULL, 16);
}

/* In the other states, a connection sends something by itself or has had all its input. */
static void probe_table(const char *path)
{
    FILE *table = fopen(path, "re");
    if (!table)
        return;
    for (char line[256], own[33], peer[33]; fgets(line, sizeof line, table);) {
        uint16_t own_port, peer_port, state;
        /* NOLINTNEXTLINE(cert-err34-c): the kernel wrote these numbers */
        if (sscanf(line, "%*s %32[^:]:%hx %32[^:]:%hx %hx", own, &own_port, peer, &peer_port, &state) == 5 &&
            (state == TCP_ESTABLISHED || state == TCP_FIN_WAIT2) && ipv4_of(own) == htonl(EGRESS_GUEST) &&
            ipv4_of(peer) != ipv4_of(own))
            send_syn(ipv4_of(peer), peer_port, own_port);
    }
    fclose(table);
}

void connections_reset_outside(void)
{
    probe_table("/proc/net/tcp");
    probe_table("/proc/net/tcp6");
}
