/* This process's stdin, terminal and signals, while they stand in for those of a command in a sandbox.
 * Whatever happens to them wakes the client. There is one console at a time. */
#pragma once

#include "cli/client/client.h"

#include <sys/ioctl.h>

/* From here on, the signals that would end this process are kept for console_take_signal. */
void console_open(struct client *client);
/* Puts everything back as it was. */
void console_close(void);

/* One that has arrived, or 0. SIGWINCH is among them. */
int console_take_signal(void);

/* Keys reach the sandbox as they are typed, Ctrl-C included. Does nothing unless stdin is a terminal. */
void console_make_raw(void);
struct winsize console_size(void);

/* Asks for one more piece of stdin, so that no more is read than the command has taken. */
int console_request_input(struct error *err);
/* That piece, once it has come; valid until the next request. An empty one is the end, which is repeated
 * after a pause if more is asked for. */
const struct buffer *console_take_input(void);
