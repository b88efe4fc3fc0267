/* Reads and makes the few kinds of frame that a gateway handles itself. Pure functions. */
#pragma once

#include "coppice/egress.h"

#include <net/ethernet.h>
#include <stddef.h>
#include <stdint.h>

#define FRAME_MAX_BYTES (ETH_HLEN + EGRESS_MTU)
#define UDP_FRAME_HEADER_BYTES 42

enum packet_kind {
    PACKET_OTHER, /* malformed, fragmented, with IP options, or of another protocol */
    PACKET_ARP,
    PACKET_ECHO, /* a request or its reply */
    PACKET_ICMP, /* any other */
    PACKET_TCP,
    PACKET_UDP,
};

struct packet_end {
    uint8_t mac[ETH_ALEN];
    uint32_t address; /* in host order, like the port */
    uint16_t port;
};

struct packet {
    enum packet_kind kind;
    struct packet_end from, to;
    bool opens; /* a TCP segment with SYN */
    const uint8_t *payload;
    size_t payload_size;
};

struct packet packet_parse(const uint8_t *frame, size_t size);

/* Both fill `out`, which has room for FRAME_MAX_BYTES, and return the frame's size. */
size_t packet_make_datagram(uint8_t *out, const struct packet_end *from, const struct packet_end *to,
                            const uint8_t *payload, size_t size);
/* What a closed port would answer to a SYN or a datagram, or a firewall to an echo. */
size_t packet_make_refusal(uint8_t *out, const uint8_t *frame, const struct packet *packet);

/* Gives a TCP segment other addresses. */
void packet_readdress(uint8_t *frame, uint32_t from, uint32_t to);
