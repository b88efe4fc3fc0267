/* TCP connections to the servers in a sandbox, and from its programs to the local ports of wire.h. The rules
 * in core.h apply. A connection belongs to one sandbox: it stays up across a fork, and the program in each
 * child finds it reset. */
#pragma once

#include "coppice/sandbox.h"
#include "coppice/wire.h"

/* From one sandbox. Further clients wait in its kernel. */
#define PORT_MAX_ACCEPTED 32

struct port_handler {
    void (*on_open)(void *context);
    void (*on_data)(void *context, const char *bytes, size_t length);
    void (*on_drain)(void *context); /* port_send has returned false, and may be called again */
    /* Last. Without a failure, the sandbox has closed its side. ECONNREFUSED: nothing listens there. */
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

struct port_client {
    struct sandbox *sandbox; /* perhaps a template's builder, which no ID finds; valid until on_end */
    uint64_t epoch;          /* its own at the time */
    uint16_t port;
    enum wire_client user; /* as the agent says, which only the sandbox's root could make lie */
};

struct port_server {
    /* Takes the place of on_open. Returns the context for the handler, or NULL to close the connection. */
    void *(*on_accepted)(void *context, const struct port_client *client, struct operation *connection);
    struct port_handler handler;
};

/* Serves the local ports of every sandbox. Without a server, new connections are closed. */
void ports_serve(struct core *core, const struct port_server *server, void *context);
