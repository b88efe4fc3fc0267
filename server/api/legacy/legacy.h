/* The daemon that E2B's SDKs 0.x expect on port 49982: JSON-RPC over a WebSocket, and /file. */
#pragma once

#include "api/ws/session.h"

/* The largest file that travels in a message. */
#define LEGACY_MAX_FILE_MIB 16

/* methods.c */

/* Every open session, to whichever sandbox. */
extern struct list legacy_sessions;

int legacy_open_session(struct call *call, struct error *err);
/* The one param that may hold any character, NUL included. */
void legacy_read_data(struct fields *fields, struct buffer *data);
/* Finishes the call that is its context, with null. */
done_callback legacy_reply_empty;

/* subscriptions.c */

/* A flow carries a subscription to each of its topics, and ends with the last of them. */
enum topic {
    TOPIC_MAIN, /* stdout, a terminal's output, or whatever a flow has if it has only one */
    TOPIC_STDERR,
    TOPIC_EXIT,
    TOPIC_COUNT,
};

struct publisher {
    struct flow flow;
    const char *service;
    unsigned topics; /* a bit for each that is subscribed to */
};

/* As flow_new. */
void *publisher_new(size_t size, struct call *call, const char *service, const char *name, struct error *err);
bool publisher_has(const struct publisher *publisher, enum topic topic);
/* Finishes the call with the ID of the subscription. */
void publisher_subscribe(struct publisher *publisher, enum topic topic, struct call *call);
/* Takes the result. Does nothing more if the topic has no subscription. */
void publish(struct publisher *publisher, enum topic topic, cJSON *result);
/* Reads the event's name, which must be this one. */
void legacy_expect_event(struct fields *fields, const char *name);
call_handler legacy_unsubscribe;

/* followers.c: processes and terminals, under the IDs that clients give them. */

#define PROCESS_SERVICE "process"
#define TERMINAL_SERVICE "terminal"

/* A tag is the service, a colon and the ID. The three below each finish the call, or will. */
int follower_subscribe(struct call *call, const char *tag, enum topic topic, struct error *err);
/* Starts the command unless one with its tag is running, and replies with the ID. */
int follower_launch(struct call *call, const struct command_config *config, struct error *err);
int follower_kill(struct call *call, const char *tag, struct error *err);
/* NULL unless it is running. */
struct command *running_command(struct sandbox *sandbox, const char *tag);
const char *id_in_tag(const char *tag);

/* processes.c */
call_handler legacy_process_subscribe, legacy_process_start, legacy_process_stdin, legacy_process_kill;
call_handler legacy_terminal_subscribe, legacy_terminal_start, legacy_terminal_data, legacy_terminal_resize,
    legacy_terminal_destroy;

/* files.c */
call_handler legacy_list, legacy_read, legacy_read_base64, legacy_write, legacy_write_base64, legacy_make_dir,
    legacy_remove, legacy_watch_dir;

/* port_scan.c */
call_handler legacy_scan_ports;
