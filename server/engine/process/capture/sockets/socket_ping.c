/* A ping socket is usually connected to port 0, for which no call gives the peer. /proc lists it. */
#include "coppice/fs.h"
#include "engine/process/capture/sockets/sockets.h"

#include <stdio.h>
#include <string.h>

#define DIGITS_PER_WORD 8

int ping_save_peer(struct state *state, ino_t inode, struct saved_socket *socket, struct error *err)
{
    bool is_v4 = socket->family == AF_INET;
    scoped_buffer struct buffer text = {0};
    if (read_file_at(AT_FDCWD, is_v4 ? "/proc/thread-self/net/icmp" : "/proc/thread-self/net/icmp6", 16 * MIB,
                     &text, err) < 0)
        return error_result(err);
    for (char *rest = text.data, *line; !socket->peer_address.size && (line = strsep(&rest, "\n"));) {
        char digits[4 * DIGITS_PER_WORD + 1] = "", number[21];
        if (sscanf(line, "%*s %*s %32[0-9A-F]:%*s %*s %*s %*s %*s %*s %*s %20s", digits, number) != 2 ||
            strtoull(number, NULL, 10) != inode || !digits[strspn(digits, "0")])
            continue;
        struct address peer = {.size = is_v4 ? sizeof peer.v4 : sizeof peer.v6, .room = {0}};
        peer.any.sa_family = (sa_family_t)socket->family;
        uint32_t *words = is_v4 ? &peer.v4.sin_addr.s_addr : peer.v6.sin6_addr.s6_addr32;
        for (size_t i = is_v4 ? 1 : 4; i-- > 0; digits[i * DIGITS_PER_WORD] = '\0')
            words[i] = (uint32_t)strtoul(digits + i * DIGITS_PER_WORD, NULL, 16);
        socket->peer_address = address_keep(state, &peer);
    }
    return 0;
}
