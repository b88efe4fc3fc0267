#include "engine/microvm/protocol.h"

#include "coppice/fs.h"

#include <stdio.h>
#include <sys/socket.h>

void letter_free(struct letter *letter)
{
    buffer_free(&letter->bytes);
    while (letter->fd_count)
        close_fd(&letter->fds[--letter->fd_count]);
}

bool letter_send(int fd, const struct letter *letter)
{
    struct wire_header header = {(uint32_t)letter->bytes.length, letter->type, letter->handle};
    return message_send(fd, &header, sizeof header, letter->fds, letter->fd_count) == sizeof header &&
           write_all(fd, letter->bytes.data, letter->bytes.length) == 0;
}

bool letter_receive(int fd, struct letter *out)
{
    struct wire_header header;
    letter_free(out);
    out->fd_count = MESSAGE_MAX_FDS;
    if (message_receive(fd, &header, sizeof header, out->fds) != sizeof header)
        return false;
    for (size_t left = header.payload_bytes; left;) {
        ssize_t size = TEMP_FAILURE_RETRY(read(fd, buffer_reserve(&out->bytes, left), left));
        if (size <= 0)
            return false;
        buffer_commit(&out->bytes, (size_t)size);
        left -= (size_t)size;
    }
    out->type = header.type;
    out->handle = header.id;
    out->in = (struct wire_reader){.next = out->bytes.data, .left = out->bytes.length};
    return true;
}

struct sockaddr_un machines_address(int dir_fd)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/" MACHINES_SOCKET, dir_fd);
    return address;
}
