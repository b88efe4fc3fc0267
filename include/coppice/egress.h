/* The outbound network, for any engine that can give a sandbox's Ethernet frames as a descriptor.
 *
 *   sandbox -- frames --> gateway: policy, then libslirp --> ordinary sockets of the host
 *
 * A link costs one watched descriptor until its first frame. That frame waits in the descriptor while a
 * gateway starts: a confined process that serves this link alone. The server never looks into a frame.
 * Call everything from the loop thread; nothing blocks. */
#pragma once

#include "coppice/error.h"

#include <stdbool.h>
#include <sys/types.h>

/* Every sandbox has the same addresses, from a range that is never routed. There is no DHCP and no IPv6. */
#define EGRESS_NETWORK 0xc0000000U /* 192.0.0.0/29 */
#define EGRESS_NETMASK 0xfffffff8U
#define EGRESS_GATEWAY (EGRESS_NETWORK + 1) /* also the name server */
#define EGRESS_GUEST (EGRESS_NETWORK + 2)
/* Large enough that nothing is fragmented. Fragments are dropped. */
#define EGRESS_MTU 65520
#define EGRESS_RESOLV_CONF "nameserver 192.0.0.1\noptions edns0\n"

/* For each list. */
#define EGRESS_MAX_ENTRIES 1024
#define EGRESS_MAX_LIST_BYTES 32768

/* What a sandbox's owner lets it reach. A list is entries joined by commas, or NULL. Zeroed, it allows all
 * that the operator does. */
struct egress_rules {
    bool no_internet; /* like 0.0.0.0/0 in `deny` */
    char *allow;      /* addresses, ranges, names and *.names; wins over the other two */
    char *deny;       /* addresses and ranges */
};

/* `what` names the list in the message. */
int egress_check_list(const char *list, bool takes_names, const char *what, struct error *err);
/* Replaces what *to held. */
void egress_rules_copy(struct egress_rules *to, const struct egress_rules *from);
void egress_rules_free(struct egress_rules *rules);

/* The operator's side, which no sandbox's rules can widen. The lists are of addresses and ranges. */
struct egress_config {
    const char *allow; /* private ranges to open; an address of the host must be given singly */
    const char *deny;  /* wins over everything */
    uid_t user;        /* gateways run under this user and group ID */
};

struct uv_loop_s;
struct egress;
struct egress_link;

/* Whether this process may make taps. A failure names the remedy. */
int egress_check_host(struct error *err);

int egress_open(struct uv_loop_s *loop, const struct egress_config *config, struct egress **ret,
                struct error *err);
/* Every link must be closed. The loop must run once more. Accepts NULL. */
void egress_close(struct egress *egress);

/* Each read and write of frames_fd is one frame, as with a tap or a SOCK_SEQPACKET socket. The descriptor and
 * the rules are borrowed until the link is closed. */
struct egress_link *egress_link_open(struct egress *egress, int frames_fd, const struct egress_rules *rules);
/* Says that the rules have changed. They hold for every frame sent from now on, and connections that they
 * forbid are reset. This and the next two calls accept NULL. */
void egress_link_update(struct egress_link *link);
/* While a link is held, frames that are sent wait in the descriptor, and connections stay open. */
void egress_link_hold(struct egress_link *link, bool held);
void egress_link_close(struct egress_link *link);

/* Gateways are forked from this program, run with this word and three arguments. Its main must call this. */
#define EGRESS_PROCESS_WORD "start-gateways"
int egress_process_main(char *const arguments[static 3]);
