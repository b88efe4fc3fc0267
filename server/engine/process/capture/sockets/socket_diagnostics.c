/* Questions to the kernel's sock_diag, about the network namespace that this thread has joined. */
#include "engine/process/capture/sockets/sockets.h"
#include "engine/process/shared/kernel/loopback.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <linux/unix_diag.h>
#include <string.h>

typedef void answer_handler(const struct nlmsghdr *answer, void *context);

/* Fails with ENOENT if the kernel knows no such socket. */
static int ask(struct capture *capture, void *question, size_t size, bool dump, answer_handler *handle,
               void *context)
{
    int *fd = &capture->survey->diagnostics_fd;
    struct nlmsghdr header = {.nlmsg_len = NLMSG_LENGTH(size),
                              .nlmsg_type = SOCK_DIAG_BY_FAMILY,
                              .nlmsg_flags = NLM_F_REQUEST | (dump ? NLM_F_DUMP : 0)};
    struct iovec parts[] = {{&header, sizeof header}, {question, size}};
    if ((*fd < 0 && (*fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)) < 0) ||
        sendmsg(*fd, &(struct msghdr){.msg_iov = parts, .msg_iovlen = ARRAY_LENGTH(parts)}, 0) < 0)
        return -1;
    do {
        _Alignas(struct nlmsghdr) char reply[32 * KIB];
        ssize_t left = recv(*fd, reply, sizeof reply, 0);
        if (left < 0)
            return -1;
        for (struct nlmsghdr *answer = (void *)reply; NLMSG_OK(answer, left);
             answer = NLMSG_NEXT(answer, left)) {
            if (answer->nlmsg_type != SOCK_DIAG_BY_FAMILY) {
                errno = -*(int *)NLMSG_DATA(answer);
                return errno ? -1 : 0;
            }
            handle(answer, context);
        }
    } while (dump);
    return 0;
}

static void read_unix(const struct nlmsghdr *answer, void *context)
{
    struct socket_survey *survey = context;
    const struct unix_diag_msg *body = NLMSG_DATA(answer);
    index_add(&survey->unix_by_inode, body->udiag_ino, survey->unix_sockets.count);
    struct unix_diagnosis *diagnosis = table_add(survey->unix_sockets);
    diagnosis->listening = body->udiag_state == STATE_LISTENING;
    unsigned left = answer->nlmsg_len - NLMSG_LENGTH(sizeof *body);
    for (const struct rtattr *field = (const void *)(body + 1); RTA_OK(field, left);
         field = RTA_NEXT(field, left)) {
        const uint32_t *numbers = RTA_DATA(field);
        if (field->rta_type == UNIX_DIAG_PEER) {
            diagnosis->connected = true;
            diagnosis->peer_inode = numbers[0];
        } else if (field->rta_type == UNIX_DIAG_SHUTDOWN) {
            diagnosis->shutdown = *(const uint8_t *)numbers;
        } else if (field->rta_type == UNIX_DIAG_RQLEN && diagnosis->listening) {
            diagnosis->backlog = numbers[1];
        } else if (field->rta_type == UNIX_DIAG_ICONS) {
            diagnosis->waiting = (struct range){survey->waiting.count, RTA_PAYLOAD(field) / sizeof *numbers};
            for (size_t i = 0; i < diagnosis->waiting.count; i++)
                *table_add(survey->waiting) = numbers[i];
        }
    }
}

/* All are asked for at once, since the kernel goes through them all to find one. */
int diagnose_unix(struct capture *capture, ino_t inode, struct unix_diagnosis *ret, struct error *err)
{
    struct socket_survey *survey = capture->survey;
    struct unix_diag_req question = {.sdiag_family = AF_UNIX,
                                     .udiag_states = UINT32_MAX,
                                     .udiag_show = UDIAG_SHOW_PEER | UDIAG_SHOW_ICONS | UDIAG_SHOW_RQLEN};
    bool must_ask = !survey->has_unix && !index_next(&survey->unix_by_inode, (uint32_t)inode, NULL);
    if (must_ask && ask(capture, &question, sizeof question, true, read_unix, survey) < 0 && errno != ENOENT)
        return error_errno(err, "ask the kernel about it");
    survey->has_unix |= must_ask;
    const struct index_entry *entry = index_next(&survey->unix_by_inode, (uint32_t)inode, NULL);
    if (!entry)
        return refuse(err, "the kernel does not describe it (is the unix_diag module missing?)");
    *ret = survey->unix_sockets.rows[entry->row];
    return 0;
}

static void read_tcp(const struct nlmsghdr *answer, void *context)
{
    const struct inet_diag_msg *body = NLMSG_DATA(answer);
    /* The end of the stream counts as a byte. */
    bool counts_end = body->idiag_rqueue && tcp_state_received_end(body->idiag_state);
    *(struct tcp_diagnosis *)context = (struct tcp_diagnosis){
        .local = endpoint_make(body->idiag_family, body->id.idiag_src, body->id.idiag_sport),
        .remote = endpoint_make(body->idiag_family, body->id.idiag_dst, body->id.idiag_dport),
        .state = body->idiag_state,
        .is_open = body->idiag_inode != 0,
        .unread_bytes = body->idiag_rqueue - counts_end,
    };
}

int diagnose_tcp(struct capture *capture, const struct endpoint *local, const struct endpoint *remote,
                 struct tcp_diagnosis *ret, struct error *err)
{
    bool v4 = IN6_IS_ADDR_V4MAPPED(&local->ip);
    struct inet_diag_req_v2 question = {
        .sdiag_family = v4 ? AF_INET : AF_INET6,
        .sdiag_protocol = IPPROTO_TCP,
        .id = {.idiag_sport = local->port,
               .idiag_dport = remote->port,
               .idiag_if = LOOPBACK_INDEX, /* also finds those bound to no interface */
               .idiag_cookie = {INET_DIAG_NOCOOKIE, INET_DIAG_NOCOOKIE}}};
    size_t skipped = v4 ? sizeof local->ip - sizeof(struct in_addr) : 0;
    memcpy(question.id.idiag_src, local->ip.s6_addr + skipped, sizeof local->ip - skipped);
    memcpy(question.id.idiag_dst, remote->ip.s6_addr + skipped, sizeof remote->ip - skipped);
    *ret = (struct tcp_diagnosis){0};
    if (ask(capture, &question, sizeof question, false, read_tcp, ret) < 0 && errno != ENOENT)
        return error_errno(err, "ask the kernel about its other end");
    return 0;
}

static void collect_unaccepted(const struct nlmsghdr *answer, void *context)
{
    struct tcp_diagnosis diagnosis;
    read_tcp(answer, &diagnosis);
    if (!diagnosis.is_open)
        *table_add(*(struct tcp_diagnoses *)context) = diagnosis;
}

/* Walks the whole host's table of connections, so it is asked only when a listener has a queue. */
int diagnose_unaccepted_tcp(struct capture *capture, struct tcp_diagnoses *ret, struct error *err)
{
    static const uint8_t families[] = {AF_INET, AF_INET6};
    for (size_t i = 0; i < ARRAY_LENGTH(families); i++) {
        /* Closing a socket takes it out of these states, so one that nobody has open was never accepted. */
        struct inet_diag_req_v2 question = {.sdiag_family = families[i],
                                            .sdiag_protocol = IPPROTO_TCP,
                                            .idiag_states = 1 << STATE_ESTABLISHED | 1 << STATE_CLOSE_WAIT};
        if (ask(capture, &question, sizeof question, true, collect_unaccepted, ret) < 0)
            return error_errno(err, "list TCP connections (is the tcp_diag module missing?)");
    }
    return 0;
}
