/* TCP connections to the servers in a sandbox. The rules in core.h apply. A connection belongs to the sandbox
 * that it was made to: it stays up across a fork, and the server in each child finds it reset. */
#pragma once

#include "coppice/sandbox.h"

struct port_handler {
    void (*on_open)(void *context);
    void (*on_data)(void *context, const char *bytes, size_t length);
    void (*on_drain)(void *context); /* port_send has returned false, and may be called again */
    /* Last. Without a failure, the server has closed its side. ECONNREFUSED: nothing listens there. */
    done_callback *on_end;
};

/* Connects to the sandbox's loopback address. operation_pause holds on_data back, and cancelling closes the
 * connection at once. */
struct operation *port_connect(struct sandbox *sandbox, uint16_t port, const struct port_handler *handler,
                               void *context, struct error *err);
/* Allowed before on_open. Takes all of the bytes, and returns false if the caller should wait for on_drain.
 */
bool port_send(struct operation *connection, const void *bytes, size_t length);
/* Like cancelling, but what has been sent is still delivered. */
void port_close(struct operation *connection);
