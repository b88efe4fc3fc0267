/* A frame from a sandbox's network, and those that a gateway makes of it. */
#include "host/egress/packet.h"
#include "../support/input.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static uint8_t made[FRAME_MAX_BYTES];
    struct packet packet = packet_parse(data, size);
    if (packet.kind != PACKET_TCP && packet.kind != PACKET_UDP && packet.kind != PACKET_ECHO)
        return 0;
    struct packet refusal = packet_parse(made, packet_make_refusal(made, data, &packet));
    assert(refusal.kind == (packet.kind == PACKET_TCP ? PACKET_TCP : PACKET_ICMP));
    assert(refusal.to.address == packet.from.address);
    if (packet.kind == PACKET_ECHO)
        return 0;

    if (packet.kind == PACKET_UDP) {
        struct packet echo = packet_parse(
            made, packet_make_datagram(made, &packet.to, &packet.from, packet.payload, packet.payload_size));
        assert(echo.kind == PACKET_UDP && echo.payload_size == packet.payload_size);
        return 0;
    }
    scoped_free uint8_t *segment = (uint8_t *)input_copy(data, size);
    packet_readdress(segment, packet.to.address, packet.from.address);
    struct packet turned = packet_parse(segment, size);
    assert(turned.kind == PACKET_TCP && turned.from.address == packet.to.address);
    return 0;
}
