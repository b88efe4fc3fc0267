/* What the server target puts in place of threads, clocks and sandboxes, so that an input decides all that
 * happens. Everything above them is the real thing. */
#pragma once

#include "coppice/wire.h"

/* server_time.c */

/* Runs the oldest job of any pool, or reports it. False if there is none. */
bool jobs_advance(void);
void clock_advance(int64_t seconds);

/* server_engine.c: a sandbox is a socket, and the script speaks for its agent. */

/* Makes the next boot, restore, capture or sync fail, or takes that back. */
void engine_fail_next(bool fails);
/* Appends what the server has sent, and answers WIRE_PARK if told to. False if there was nothing. */
bool agents_listen(bool park_at_once, struct buffer *heard);
/* `age` picks a request, counting back from the latest that any agent got. */
void agents_answer(unsigned age, uint32_t type, const struct buffer *payload);
void agents_send_bytes(unsigned age, const void *bytes, size_t length);
void agents_stop_one(unsigned age);
void agents_stop_all(void);
