/* The agent: PID 1 of every sandbox. One thread serves the frames of coppice/wire.h. It is started afresh in
 * every child of a fork, so it does as little as it can before its first request. */
#pragma once

#include "coppice/error.h"
#include "coppice/list.h"
#include "coppice/wire.h"

#include <limits.h>
#include <sys/types.h>

/* main.c */

/* Frames for the server; sent before the loop next waits. */
extern struct buffer outgoing;

void send_reply(uint64_t id);
void send_number(enum wire_type type, uint64_t id, uint64_t number);
void send_failure(uint64_t id, const struct error *err);

/* Appends a WIRE_COMMAND. */
void send_command(struct buffer *out, const struct wire_command *command);
/* Writes out `outgoing`. False if the server has gone. */
bool send_now(void);

struct watch {
    int fd;
    uint32_t events;
    void (*on_ready)(struct watch *watch, uint32_t events);
};

/* Sets the epoll events of interest; 0 for none. */
void watch_set(struct watch *watch, uint32_t events);
void watch_close(struct watch *watch);

/* Exits, which ends the sandbox, unless the condition holds. */
void require(bool condition);

/* exchanges.c */

/* What later frames find by its ID: a command, a dial or a transfer. It is the first member of that. */
struct exchange {
    struct list link;
    uint64_t id;
};

struct exchanges {
    struct list list;
    size_t count;
};

#define NO_EXCHANGES(name) \
    { \
        .list = { &(name).list, &(name).list } \
    }

void exchanges_add(struct exchanges *exchanges, struct exchange *exchange, uint64_t id);
void exchanges_remove(struct exchanges *exchanges, struct exchange *exchange);
/* Its owner, or NULL. */
void *exchanges_find(struct exchanges *exchanges, uint64_t id);

/* user.c */

#define USER_MAX_GROUPS 256

struct user {
    uid_t uid;
    gid_t gid;
    char name[LOGIN_NAME_MAX];
    char home[PATH_MAX];
};

/* Remembers the template's user and working folder, reading them from WIRE_HELLO. */
void user_set_defaults(struct wire_reader *hello);
/* An empty name means the default user. */
int user_find(const char *name, struct user *ret, struct error *err);
/* Returns how many groups it filled in. */
size_t user_groups(const struct user *user, gid_t groups[static USER_MAX_GROUPS]);
/* Makes a path absolute and tidy. "~" and relative paths start from the user's home, and an empty one is the
 * template's working folder, if it has one. */
int user_resolve_path(const struct user *user, const char *path, char ret[static PATH_MAX],
                      struct error *err);

/* spawn.c */

/* Remembers the sandbox's variables, reading them from WIRE_HELLO. */
void spawn_set_environment(struct wire_reader *hello);
/* Starts command->config, and fills in the PID and descriptors. */
int spawn(struct wire_command *command, uint64_t terminal_size, struct error *err);

/* descendants.c */

/* Runs in a command's new process. */
void descendants_mark(uint64_t command_id);
/* Kills the command's process and all that it has started. */
void descendants_kill(uint64_t command_id, pid_t pid, bool is_reaped);

/* terminal.c */

/* The master does not block, and the slave belongs to `owner`. */
int terminal_open(uid_t owner, uint64_t size, int *ret_master_fd, int *ret_slave_fd, struct error *err);
int terminal_set_size(int master_fd, uint64_t size, struct error *err);

/* commands.c */

void commands_start(struct wire_frame *frame);
void commands_credit(struct wire_frame *frame);
void commands_input(struct wire_frame *frame);
void commands_signal(struct wire_frame *frame);
void commands_resize(struct wire_frame *frame);
void commands_reap(void);
/* Kills those whose deadline has passed. Returns the milliseconds until the next one, or -1. */
int commands_expire(void);
/* Appends the table, as a blob, and then the descriptors that it names. */
void commands_save(struct buffer *out);
void commands_restore(struct wire_reader table);
/* Tells a new server of each, with its credit as at its start, and drops the input that waits. */
void commands_rejoin(void);
/* For output that is sent again. */
void commands_charge(uint64_t id, size_t bytes);

/* journal.c */

void journal_take_memo(struct wire_frame *frame);
bool journal_has_memo(void);
void journal_trim(struct wire_frame *frame);
/* The frame that begins here in `outgoing`, and is its last. A WIRE_EXIT comes with its command. */
void journal_add(size_t frame, const struct wire_command *ended);
void journal_rejoin(struct wire_frame *frame, uint64_t last_id);

/* dials.c */

void dials_open(struct wire_frame *frame);
/* Carries on an accepted connection as a dial. Takes the descriptor; false if it has sent a failure. */
bool dials_adopt(uint64_t id, int fd);
void dials_send(struct wire_frame *frame);
void dials_credit(struct wire_frame *frame);
void dials_hang_up(struct wire_frame *frame);
void dials_reset_on_close(void);
void dials_drop_all(void);

/* listeners.c */

/* Only the first call for a service counts. A program that has the port already keeps it. */
void listeners_open(enum wire_local_service service);
void listeners_accept(struct wire_frame *frame);
/* Has them knock again for the clients that wait. */
void listeners_rearm(void);

/* clients.c */

/* The owner of the socket at the other end of an accepted connection. False once that is closed. */
bool client_find_user(int fd, uid_t *ret);

/* files/: the only work that has threads of its own */

/* Waits for the changes under way, and holds back the rest until files_resume. */
void files_park(void);
void files_resume(void);
void files_request(struct wire_frame *frame);
void transfers_open(struct wire_frame *frame);
void transfers_read(struct wire_frame *frame);
void transfers_write(struct wire_frame *frame);
void transfers_close(struct wire_frame *frame);
void transfers_drop_all(void);
/* Those that are polled by their ID stay. */
void watchers_drop_streams(void);
