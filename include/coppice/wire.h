/* The protocol between the server and the agent: frames on one byte stream, in the machine's byte order.
 *
 * The server opens an exchange by sending a request under a new ID. Every later frame of that exchange, in
 * either direction, carries the same ID. The agent may end any exchange that it has not yet answered, and any
 * transfer, with WIRE_FAILURE. Frames that cross the end of their exchange are ignored. Frames with an ID of
 * 0 are outside any exchange.
 *
 * An agent that has a memo outlasts its server. Each WIRE_OUTPUT and WIRE_EXIT then has the next *ordinal*,
 * which both ends count, and goes into a journal from which the next server gets what it lacks.
 *
 * A stored virtual machine keeps its agent, so the server may send a newer type of frame only when asked to.
 *
 * A payload is a row of fields: numbers, blobs, texts (blobs that end in their only NUL), pairs (a count,
 * then keys and values) and, last, bytes (all that is left). */
#pragma once

#include "coppice/buffer.h"

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define WIRE_VERSION 1
/* Tables outlive the program inside snapshots: a new version must still read the old ones. */
#define WIRE_TABLE_VERSION 1

#define WIRE_MAX_REQUEST_BYTES (20 * MIB)
#define WIRE_MAX_ANSWER_BYTES (3 * MIB)
#define WIRE_MAX_ID ((uint64_t)1 << 62)
#define WIRE_MAX_INTERPRETERS 64 /* one for each context, and those that are being killed */
#define WIRE_MAX_COMMANDS (256 + WIRE_MAX_INTERPRETERS) /* COMMAND_MAX_RUNNING and those */
#define WIRE_MAX_CONFIG_BYTES (2 * MIB) /* of all running commands, so that their table fits in a frame */
#define WIRE_MAX_TRANSFERS 256
#define WIRE_DIAL_NOT_LOCALHOST ((uint64_t)1 << 16)
#define WIRE_MAX_DIALS 512
#define WIRE_DIAL_WINDOW_BYTES (256 * KIB) /* in each direction */
#define WIRE_FILE_CHUNK_BYTES (128 * KIB)
/* A command starts with this much credit, and its output is read while any is left. To keep streams in order
 * and to empty them at the end, the agent may run over, up to WIRE_MAX_UNCREDITED_BYTES in all. */
#define WIRE_OUTPUT_WINDOW_BYTES (128 * KIB)
#define WIRE_MAX_UNCREDITED_BYTES (512 * KIB)

enum wire_type {
    /* From the server. */
    WIRE_HELLO = 1,    /* version, env pairs, user, workdir, table blob (empty at boot); first; unanswered */
    WIRE_START,        /* flags, timeout_ms, config blob, a terminal's size -> REPLY pid, OUTPUT..., EXIT */
    WIRE_CREDIT,       /* a number of output bytes that have been dealt with */
    WIRE_INPUT,        /* command ID, whether to close afterwards, bytes -> REPLY */
    WIRE_SIGNAL,       /* command ID, signal -> REPLY */
    WIRE_OPEN_READ,    /* user, path, offset -> REPLY size, modified_ms */
    WIRE_READ,         /* -> DATA, which is empty at the end of the file and then ends the exchange */
    WIRE_OPEN_WRITE,   /* user, path, mode, whether it needs its folder, metadata pairs */
    WIRE_WRITE,        /* bytes -> WRITTEN */
    WIRE_CLOSE,        /* whether to publish a write, -> REPLY path; otherwise unanswered */
    WIRE_FILE_REQUEST, /* see wire_files.h -> DATA..., then REPLY */
    WIRE_PARK,         /* -> REPLY last PID, table blob, descriptors. Only ALONE may come before RESUME */
    WIRE_RESUME,
    WIRE_RESIZE, /* command ID, a terminal's size -> REPLY */
    WIRE_DIAL, /* TCP port, perhaps plus WIRE_DIAL_NOT_LOCALHOST -> REPLY, then DATA..., the last of which is
                  empty */
    WIRE_DIAL_SEND,   /* bytes -> WRITTEN... */
    WIRE_DIAL_CREDIT, /* a number of DATA bytes that have been dealt with */
    WIRE_HANG_UP,     /* whether to write what is left first; ends a dial, unanswered */
    WIRE_RENEW,  /* from a guest's init, to a parked agent: descriptors -> one bare byte, then a new agent
                    holds them */
    WIRE_ACCEPT, /* a local port's index, after its KNOCK -> REPLY enum wire_client, then as a dial */
    WIRE_MEMO,   /* the last ordinal, which only the first memo sets; bytes to hand back; unanswered */
    WIRE_STORED, /* an ordinal, up to which the journal is no longer needed; unanswered */
    WIRE_ALONE,  /* from a machine's relay, since the server has gone: a token -> that token, as bare bytes */
    WIRE_REJOIN, /* the last ordinal stored; a next server's first -> COMMAND..., REJOINED, the journal's rest
                  */

    /* From the agent. */
    WIRE_REPLY = 64,
    WIRE_FAILURE,  /* errno, message */
    WIRE_OUTPUT,   /* port, bytes */
    WIRE_EXIT,     /* wait status, whether it timed out */
    WIRE_DATA,     /* bytes */
    WIRE_WRITTEN,  /* a number of bytes */
    WIRE_KNOCK,    /* under ID 0: the index of a local port where a client waits; once until its ACCEPT */
    WIRE_COMMAND,  /* under ID 0: an entry as in a table, of one that runs or whose end is to be repeated */
    WIRE_REJOINED, /* under ID 0: the highest ID so far, the ordinal that it goes on from, whether frames
                      before that are lost, the memo */
};

/* The local ports, on which the agent listens for the server: those of E2B's envd and interpreter. */
enum wire_local_service {
    WIRE_LOCAL_ENVD,
    WIRE_LOCAL_INTERPRETER,
    WIRE_LOCAL_PORT_COUNT,
};

static inline uint16_t wire_local_port(enum wire_local_service service)
{
    return service == WIRE_LOCAL_INTERPRETER ? 49999 : 49983;
}

/* Whose socket has connected to a local port, in order of privilege. */
enum wire_client {
    WIRE_CLIENT_OTHER, /* or unknown */
    WIRE_CLIENT_DEFAULT_USER,
    WIRE_CLIENT_ROOT,
};

/* A command's streams, numbered as the command sees them. Only the interpreter has a control socket. */
enum wire_port {
    WIRE_STDIN,
    WIRE_STDOUT,
    WIRE_STDERR,
    WIRE_CONTROL,
    WIRE_PORT_COUNT,
};

enum wire_command_flag {
    WIRE_INTERPRETER = 1 << 0,
    WIRE_OPEN_STDIN = 1 << 1,
    WIRE_EXITED = 1 << 2, /* reaped, and waiting for the end of its output */
    WIRE_SIGNALLED = 1 << 3,
    WIRE_TIMED_OUT = 1 << 4,
    WIRE_TERMINAL = 1 << 5, /* stdin and stdout are both the master of its terminal, and it has no stderr */
    WIRE_ALL_FLAGS = (1 << 6) - 1,
};

/* A terminal's size is one number: columns * WIRE_SIZE_BASE + rows. */
#define WIRE_SIZE_BASE ((uint64_t)1 << 16)

struct wire_header {
    uint32_t payload_bytes;
    uint32_t type;
    uint64_t id;
};

/* Reads fields in place. After a bad one, `failed` stays set and every field is zero or empty. */
struct wire_reader {
    const char *next;
    size_t left;
    bool failed;
};

struct wire_frame {
    uint32_t type;
    uint64_t id;
    struct wire_reader payload;
};

/* Returns the frame's place, for wire_end. Nothing may be consumed from `out` between the two. */
static inline size_t wire_begin(struct buffer *out, enum wire_type type, uint64_t id)
{
    size_t start = out->length;
    buffer_append(out, &(struct wire_header){.type = type, .id = id}, sizeof(struct wire_header));
    return start;
}

static inline void wire_end(struct buffer *out, size_t start)
{
    uint32_t payload_bytes = (uint32_t)(out->length - start - sizeof(struct wire_header));
    memcpy(out->data + start, &payload_bytes, sizeof payload_bytes);
}

static inline void wire_put_number(struct buffer *out, uint64_t number)
{
    buffer_append(out, &number, sizeof number);
}

static inline void wire_put_blob(struct buffer *out, const void *bytes, size_t length)
{
    wire_put_number(out, length);
    buffer_append(out, bytes, length);
}

/* NULL is sent as empty text. */
static inline void wire_put_text(struct buffer *out, const char *text)
{
    wire_put_blob(out, text ? text : "", text ? strlen(text) + 1 : 1);
}

/* Returns 1 and takes the first frame off `in`, 0 if it is incomplete, or -1 if it is over the limit. */
static inline int wire_get_frame(struct wire_reader *in, size_t max_payload_bytes, struct wire_frame *ret)
{
    struct wire_header header;
    if (in->left < sizeof header)
        return 0;
    memcpy(&header, in->next, sizeof header);
    if (header.payload_bytes > max_payload_bytes)
        return -1;
    size_t size = sizeof header + header.payload_bytes;
    if (in->left < size)
        return 0;
    *ret =
        (struct wire_frame){header.type, header.id, {in->next + sizeof header, header.payload_bytes, false}};
    in->next += size;
    in->left -= size;
    return 1;
}

static inline uint64_t wire_get_number(struct wire_reader *in, uint64_t max)
{
    uint64_t number = 0;
    if (!in->failed && in->left >= sizeof number) {
        memcpy(&number, in->next, sizeof number);
        in->next += sizeof number;
        in->left -= sizeof number;
        if (number <= max)
            return number;
    }
    in->failed = true;
    return 0;
}

static inline struct wire_reader wire_get_blob(struct wire_reader *in)
{
    uint64_t length = wire_get_number(in, UINT64_MAX);
    if (in->failed || length > in->left) {
        in->failed = true;
        return (struct wire_reader){.next = "", .failed = true};
    }
    struct wire_reader blob = {.next = in->next, .left = length};
    in->next += length;
    in->left -= length;
    return blob;
}

static inline const char *wire_get_text(struct wire_reader *in)
{
    struct wire_reader blob = wire_get_blob(in);
    if (blob.left && strnlen(blob.next, blob.left) == blob.left - 1)
        return blob.next;
    in->failed = true;
    return "";
}

/* Whether every field was good and none is left over. */
static inline bool wire_is_complete(const struct wire_reader *in)
{
    return !in->failed && in->left == 0;
}

/* A table is WIRE_TABLE_VERSION and then one of these for each command. */
struct wire_command {
    uint64_t id;
    int32_t pid;
    unsigned flags;
    int wait_status;
    int64_t remaining_ms;     /* 0 without a deadline */
    int fds[WIRE_PORT_COUNT]; /* the agent's ends; -1 once closed */
    /* User, cwd, tag, argument count, arguments, env pairs. Empty for the interpreter. */
    struct wire_reader config;
};

static inline void wire_put_command(struct buffer *out, const struct wire_command *command)
{
    wire_put_number(out, command->id);
    wire_put_number(out, (uint64_t)command->pid);
    wire_put_number(out, command->flags);
    wire_put_number(out, (uint64_t)command->wait_status);
    wire_put_number(out, (uint64_t)command->remaining_ms);
    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        wire_put_number(out, (uint64_t)command->fds[port] + 1);
    wire_put_blob(out, command->config.next, command->config.left);
}

/* False at the end of the table, and if it is malformed. */
static inline bool wire_get_command(struct wire_reader *in, struct wire_command *ret)
{
    if (!in->left)
        return false;
    ret->id = wire_get_number(in, WIRE_MAX_ID);
    ret->pid = (int32_t)wire_get_number(in, INT32_MAX);
    ret->flags = (unsigned)wire_get_number(in, WIRE_ALL_FLAGS);
    ret->wait_status = (int)wire_get_number(in, UINT16_MAX);
    ret->remaining_ms = (int64_t)wire_get_number(in, INT64_MAX / 2);
    for (int port = 0; port < WIRE_PORT_COUNT; port++)
        ret->fds[port] = (int)wire_get_number(in, INT32_MAX) - 1;
    ret->config = wire_get_blob(in);
    return !in->failed;
}
