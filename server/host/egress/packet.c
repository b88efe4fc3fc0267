#include "host/egress/packet.h"

#include <netinet/ip.h>
#include <netinet/ip_icmp.h>
#include <netinet/tcp.h>
#include <netinet/udp.h>
#include <string.h>

#define IP_OFFSET ETH_HLEN
#define TRANSPORT_OFFSET (IP_OFFSET + sizeof(struct iphdr))

/* Headers are copied in and out, since a frame does not align them. */

static void parse_transport(struct packet *packet, uint8_t protocol, const uint8_t *bytes, size_t size)
{
    struct tcphdr tcp;
    struct udphdr udp;
    if (protocol == IPPROTO_TCP && size >= sizeof tcp) {
        memcpy(&tcp, bytes, sizeof tcp);
        packet->kind = PACKET_TCP;
        packet->from.port = ntohs(tcp.source);
        packet->to.port = ntohs(tcp.dest);
        packet->opens = tcp.syn;
    } else if (protocol == IPPROTO_UDP && size >= sizeof udp) {
        memcpy(&udp, bytes, sizeof udp);
        packet->kind = ntohs(udp.len) == size ? PACKET_UDP : PACKET_OTHER;
        packet->from.port = ntohs(udp.source);
        packet->to.port = ntohs(udp.dest);
        packet->payload = bytes + sizeof udp;
        packet->payload_size = size - sizeof udp;
    } else if (protocol == IPPROTO_ICMP) {
        bool is_echo = size >= sizeof(struct icmphdr) && (*bytes == ICMP_ECHO || *bytes == ICMP_ECHOREPLY);
        packet->kind = is_echo ? PACKET_ECHO : PACKET_ICMP;
    }
}

struct packet packet_parse(const uint8_t *frame, size_t size)
{
    struct packet packet = {.kind = PACKET_OTHER};
    struct ether_header ethernet;
    struct iphdr ip;
    if (size < TRANSPORT_OFFSET)
        return packet;
    memcpy(&ethernet, frame, sizeof ethernet);
    memcpy(&ip, frame + IP_OFFSET, sizeof ip);
    if (ntohs(ethernet.ether_type) == ETHERTYPE_ARP)
        packet.kind = PACKET_ARP;
    size_t length = ntohs(ip.tot_len);
    if (ntohs(ethernet.ether_type) != ETHERTYPE_IP || ip.version != IPVERSION || ip.ihl != sizeof ip / 4 ||
        ntohs(ip.frag_off) & (IP_MF | IP_OFFMASK) || length < sizeof ip || length > size - IP_OFFSET)
        return packet;

    memcpy(packet.from.mac, ethernet.ether_shost, ETH_ALEN);
    memcpy(packet.to.mac, ethernet.ether_dhost, ETH_ALEN);
    packet.from.address = ntohl(ip.saddr);
    packet.to.address = ntohl(ip.daddr);
    parse_transport(&packet, ip.protocol, frame + TRANSPORT_OFFSET, length - sizeof ip);
    return packet;
}

static uint32_t sum_of_address(uint32_t address)
{
    return (address >> 16) + (address & UINT16_MAX);
}

/* RFC 1071, for an even size. The result is in network order. */
static uint16_t checksum(const void *data, size_t size, uint32_t sum)
{
    const uint8_t *bytes = data;
    for (size_t i = 0; i < size; i += 2)
        sum += (uint32_t)bytes[i] << 8 | bytes[i + 1];
    while (sum > UINT16_MAX)
        sum = sum_of_address(sum);
    return htons((uint16_t)~sum);
}

static void put_ip_header(uint8_t *frame, struct iphdr ip)
{
    ip.check = 0;
    ip.check = checksum(&ip, sizeof ip, 0);
    memcpy(frame + IP_OFFSET, &ip, sizeof ip);
}

/* Puts the headers in front of `size` bytes that are already at TRANSPORT_OFFSET. */
static size_t finish_frame(uint8_t *out, const struct packet_end *from, const struct packet_end *to,
                           uint8_t protocol, size_t size)
{
    struct ether_header ethernet = {.ether_type = htons(ETHERTYPE_IP)};
    memcpy(ethernet.ether_shost, from->mac, ETH_ALEN);
    memcpy(ethernet.ether_dhost, to->mac, ETH_ALEN);
    memcpy(out, &ethernet, sizeof ethernet);
    put_ip_header(out, (struct iphdr){.version = IPVERSION,
                                      .ihl = sizeof(struct iphdr) / 4,
                                      .tot_len = htons((uint16_t)(sizeof(struct iphdr) + size)),
                                      .ttl = IPDEFTTL,
                                      .protocol = protocol,
                                      .saddr = htonl(from->address),
                                      .daddr = htonl(to->address)});
    return TRANSPORT_OFFSET + size;
}

size_t packet_make_datagram(uint8_t *out, const struct packet_end *from, const struct packet_end *to,
                            const uint8_t *payload, size_t size)
{
    /* Over IPv4 the checksum may be left out. */
    struct udphdr udp = {
        .source = htons(from->port), .dest = htons(to->port), .len = htons((uint16_t)(sizeof udp + size))};
    memcpy(out + TRANSPORT_OFFSET, &udp, sizeof udp);
    memcpy(out + UDP_FRAME_HEADER_BYTES, payload, size);
    return finish_frame(out, from, to, IPPROTO_UDP, sizeof udp + size);
}

static size_t make_reset(uint8_t *out, const uint8_t *frame, const struct packet *packet)
{
    struct tcphdr syn;
    memcpy(&syn, frame + TRANSPORT_OFFSET, sizeof syn);
    struct tcphdr reset = {.source = syn.dest,
                           .dest = syn.source,
                           .ack_seq = htonl(ntohl(syn.seq) + 1),
                           .doff = sizeof reset / 4,
                           .rst = 1,
                           .ack = 1};
    reset.check = checksum(&reset, sizeof reset,
                           sum_of_address(packet->from.address) + sum_of_address(packet->to.address) +
                               IPPROTO_TCP + sizeof reset);
    memcpy(out + TRANSPORT_OFFSET, &reset, sizeof reset);
    return finish_frame(out, &packet->to, &packet->from, IPPROTO_TCP, sizeof reset);
}

size_t packet_make_refusal(uint8_t *out, const uint8_t *frame, const struct packet *packet)
{
    if (packet->kind == PACKET_TCP)
        return make_reset(out, frame, packet);
    struct {
        struct icmphdr icmp;
        uint8_t quoted[sizeof(struct iphdr) + sizeof(struct udphdr)];
    } message = {.icmp = {.type = ICMP_DEST_UNREACH,
                          .code = packet->kind == PACKET_ECHO ? ICMP_PKT_FILTERED : ICMP_PORT_UNREACH}};
    memcpy(message.quoted, frame + IP_OFFSET, sizeof message.quoted);
    message.icmp.checksum = checksum(&message, sizeof message, 0);
    memcpy(out + TRANSPORT_OFFSET, &message, sizeof message);
    return finish_frame(out, &packet->to, &packet->from, IPPROTO_ICMP, sizeof message);
}

void packet_readdress(uint8_t *frame, uint32_t from, uint32_t to)
{
    struct iphdr ip;
    struct tcphdr tcp;
    memcpy(&ip, frame + IP_OFFSET, sizeof ip);
    memcpy(&tcp, frame + TRANSPORT_OFFSET, sizeof tcp);
    /* RFC 1624: take the old addresses out of the sum, and put the new ones in. */
    tcp.check = checksum(NULL, 0,
                         (uint16_t)~ntohs(tcp.check) + sum_of_address(~ntohl(ip.saddr)) +
                             sum_of_address(~ntohl(ip.daddr)) + sum_of_address(from) + sum_of_address(to));
    memcpy(frame + TRANSPORT_OFFSET, &tcp, sizeof tcp);
    ip.saddr = htonl(from);
    ip.daddr = htonl(to);
    put_ip_header(frame, ip);
}
