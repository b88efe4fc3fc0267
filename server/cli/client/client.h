/* A blocking client of the native REST API and the WebSocket, on libwebsockets. One thread uses it. */
#pragma once

#include "api/common/json.h"
#include "cli/cli.h"

#define CLIENT_MAX_REPLY_BYTES (256 * MIB)

struct client;

/* Finds the address and the key. Nothing is sent yet. */
int client_open(const struct settings *settings, struct client **ret, struct error *err);
void client_free(struct client **client);
/* The address that signs a browser in; borrowed. */
const char *client_dashboard(const struct client *client);

/* Both take `body`, which may be NULL. A status outside 2xx is a failure, with the server's message. */
int client_request(struct client *client, const char *method, const char *path, cJSON *body, cJSON **ret,
                   struct error *err);
/* The same, giving the reply as it came. */
int client_request_text(struct client *client, const char *method, const char *path, cJSON *body,
                        struct buffer *reply, struct error *err);
int client_request_bytes(struct client *client, const char *method, const char *path,
                         const struct buffer *body, struct buffer *reply, struct error *err);
/* A GET whose reply goes to a file, and a POST whose body comes from one. Neither holds it in memory. */
int client_download(struct client *client, const char *path, int fd, struct error *err);
int client_upload(struct client *client, const char *path, int fd, cJSON **ret, struct error *err);
/* Appends the value of a query argument. Accepts NULL. */
void append_escaped(struct buffer *target, const char *text);
/* NUL, which would end a C string, becomes U+FFFD. */
int parse_reply(struct buffer *text, cJSON **ret, struct error *err);

/* These open the WebSocket when it is first needed, and take `params`. */

/* Waits for the result, and keeps whatever else arrives for client_receive. */
int client_call(struct client *client, const char *method, cJSON *params, cJSON **ret, struct error *err);
/* Does not wait. Returns the request's ID. */
int client_send(struct client *client, const char *method, cJSON *params, struct error *err);
/* The next message, or NULL if client_wake was called. */
int client_receive(struct client *client, cJSON **ret, struct error *err);
/* Safe in another thread or in a signal handler. */
void client_wake(struct client *client);

/* A member of a reply. One that is missing or of another type gives NULL, "" or 0. */
cJSON *member(const cJSON *object, const char *name);
const char *member_text(const cJSON *object, const char *name);
double member_number(const cJSON *object, const char *name);

/* template_build.c */
int template_build(const struct settings *settings, struct client *client, struct error *err);
