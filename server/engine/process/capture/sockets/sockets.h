/* Sockets are saved in two rounds: each by itself as its descriptor turns up, and then, when all are known,
 * what joins them. A child makes its connections anew, so what is saved is what a program can see: addresses,
 * options and the bytes still to be read, but no sequence numbers. */
#pragma once

#include "engine/process/capture/capture.h"
#include "engine/process/shared/socket_calls.h"

#define refuse_queued_bytes(err) \
    refuse(err, "sockets and pipes hold more than %zu MiB of unread data", MAX_QUEUED_BYTES / MIB)

/* What the first round tells the second. */
struct socket_note {
    uint32_t peer_inode;           /* Unix: 0 if the other end is closed or not yet accepted */
    uint32_t waiting;              /* connections in a listener's queue */
    struct endpoint local, remote; /* TCP */
    uint8_t tcp_state;
    bool holds_written; /* TCP: some of what it wrote is not yet acknowledged */
};

struct unix_diagnosis {
    bool listening, connected;
    uint8_t shutdown;
    uint32_t peer_inode, backlog;
    struct range waiting;
};

/* What is known of the sandbox's sockets as a whole. */
struct socket_survey {
    uint64_t own_cookie; /* of the sandbox's network namespace */
    uint32_t network;    /* the one that the capture is in */
    int diagnostics_fd;
    bool has_unix; /* the kernel was asked there */
    TABLE(struct unix_diagnosis) unix_sockets;
    TABLE(uint32_t) waiting; /* the inodes of listeners' clients, 0 for one that has closed */
    struct index unix_by_inode;
    struct index by_address; /* rows of the state: Unix sockets by their name, TCP ones by both ports */
};

/* sockets.c */
/* A new descriptor of a saved socket. Returns like open. */
int socket_borrow(const struct capture *capture, uint32_t row);
/* Names the process and the descriptor in front of an error. */
int socket_blame(struct capture *capture, uint32_t row, struct error *err);
/* Whether it is a TCP socket of the network that the capture is in. */
bool socket_is_tcp_here(const struct capture *capture, uint32_t row);
/* Adds the server's end of a connection that waits to be accepted. Pointers to sockets go stale. */
uint32_t socket_add_unaccepted(struct capture *capture, struct saved_socket socket, uint32_t client);
struct span address_keep(struct state *state, const struct address *address);

/* socket_queue.c: copies what waits to be read, and leaves it there. */
int socket_peek_bytes(int fd, size_t size, struct buffer *out);
int socket_save_unix_stream(struct capture *capture, const struct descriptor *descriptor, size_t size,
                            struct saved_socket *socket, struct error *err);
int socket_save_datagrams(struct capture *capture, const struct descriptor *descriptor,
                          struct saved_socket *socket, struct error *err);
void socket_keep_bytes(struct state *state, const char *bytes, size_t size);

/* socket_diagnostics.c: what only the kernel's sock_diag tells. */
int diagnose_unix(struct capture *capture, ino_t inode, struct unix_diagnosis *ret, struct error *err);

struct tcp_diagnosis {
    struct endpoint local, remote;
    uint8_t state; /* 0 if there is no such socket */
    bool is_open;  /* some process has a descriptor of it */
    uint32_t unread_bytes;
};
struct tcp_diagnoses {
    struct tcp_diagnosis *rows;
    uint32_t count, capacity;
};
int diagnose_tcp(struct capture *capture, const struct endpoint *local, const struct endpoint *remote,
                 struct tcp_diagnosis *ret, struct error *err);
int diagnose_unaccepted_tcp(struct capture *capture, struct tcp_diagnoses *ret, struct error *err);

/* socket_multicast.c */
int multicast_save(struct state *state, int fd, struct saved_socket *socket, struct error *err);

/* socket_ping.c */
int ping_save_peer(struct state *state, ino_t inode, struct saved_socket *socket, struct error *err);

/* socket_unix.c */
int unix_save(struct capture *capture, const struct descriptor *descriptor, struct saved_socket *socket,
              struct socket_note *note, struct error *err);
int unix_join(struct capture *capture, struct error *err);

/* socket_tcp.c */
int tcp_save(struct state *state, int fd, struct saved_socket *socket, struct socket_note *note,
             struct error *err);
/* Those of the network that the capture is in. */
int tcp_join(struct capture *capture, struct error *err);
/* The connected socket with these addresses, or NO_ROW. */
uint32_t tcp_find(const struct capture *capture, const struct endpoint *local, const struct endpoint *remote);

/* socket_tcp_backlog.c */
int tcp_save_unaccepted(struct capture *capture, struct error *err);
/* Leaves the client's row alone unless its handshake is still to be completed by a listener. */
int tcp_save_half_open(struct capture *capture, uint32_t client, struct error *err);

/* socket_tcp_stream.c */
/* The values of tcpi_state. glibc has them in a header that clashes with the kernel's struct tcp_info. */
enum tcp_state {
    STATE_ESTABLISHED = 1,
    STATE_SYN_SENT,
    STATE_SYN_RECEIVED,
    STATE_FIN_WAIT_1,
    STATE_FIN_WAIT_2,
    STATE_TIME_WAIT,
    STATE_CLOSED,
    STATE_CLOSE_WAIT,
    STATE_LAST_ACK,
    STATE_LISTENING,
    STATE_CLOSING,
};
struct tcp_info tcp_info_of(int fd);
bool tcp_state_sent_end(uint8_t state);
bool tcp_state_received_end(uint8_t state);
bool tcp_closed_after_end(int fd);
/* Saves all that the sender has written and the receiver has not read. Either may be -1. */
int tcp_save_stream(struct state *state, int sender_fd, int receiver_fd, struct range *ret,
                    struct error *err);
/* Has a receiver take in all that its closed peer still holds, which nothing else can reach. */
int tcp_pull_remainder(int fd, struct error *err);
