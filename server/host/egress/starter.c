/* The process that gateways are forked from. It is small and has no secret in its memory, unlike the server,
 * and has done beforehand whatever a first packet would otherwise wait for. */
#include "coppice/descriptors.h"
#include "coppice/log.h"
#include "coppice/text.h"
#include "host/egress/gateway.h"

#include <fcntl.h>
#include <openssl/sha.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>

static struct gateway gateway;
static struct name_record own_names;

static int prepare(char *const arguments[static 3], struct buffer *filter, struct error *err)
{
    prctl(PR_SET_NAME, "coppice-egress");
    signal(SIGCHLD, SIG_IGN);
    signal(SIGPIPE, SIG_IGN);
    /* The first use loads OpenSSL's settings, which a confined process could not. */
    SHA256(NULL, 0, (unsigned char[SHA256_DIGEST_LENGTH]){0});
    if (text_equal(getenv("COPPICE_LOG_FORMAT"), "json")) {
        log_use_json();
        timestamp_format(0); /* likewise the time zone */
    }

    gateway.names.own = &own_names;
    gateway.names.shared =
        mmap(NULL, sizeof(struct name_record), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (gateway.names.shared == MAP_FAILED)
        return error_errno(err, "map the record of names");
    if (rule_list_parse(&gateway.policy.operator_allow, arguments[1], false, err) < 0 ||
        rule_list_parse(&gateway.policy.operator_deny, arguments[2], false, err) < 0)
        return error_result(err);
    return confinement_compile(filter, err);
}

static _Noreturn void become_gateway(const int fds[MESSAGE_MAX_FDS], uid_t user, const struct buffer *filter)
{
    close(STARTER_REQUESTS_FD);
    prctl(PR_SET_NAME, "coppice-gateway");
    gateway.frames_fd = fds[0];
    gateway.control_fd = fds[1];
    struct error err;
    int r = gateway_run(&gateway, user, filter, &err);
    if (r < 0)
        log_error("a sandbox's gateway failed: %s", err.message);
    _exit(r < 0);
}

int egress_process_main(char *const arguments[static 3])
{
    struct error err;
    scoped_buffer struct buffer filter = {0};
    if (prepare(arguments, &filter, &err) < 0) {
        log_error("prepare the outbound network: %s", err.message);
        return EXIT_FAILURE;
    }
    uid_t user = (uid_t)strtoul(arguments[0], NULL, 10);
    char request;
    for (int fds[MESSAGE_MAX_FDS]; message_receive(STARTER_REQUESTS_FD, &request, 1, fds) == 1;) {
        /* After a failure, the link finds its control socket closed. */
        if (fds[1] >= 0 && fork() == 0)
            become_gateway(fds, user, &filter);
        close_fd(&fds[0]);
        close_fd(&fds[1]);
    }
    return EXIT_SUCCESS;
}
