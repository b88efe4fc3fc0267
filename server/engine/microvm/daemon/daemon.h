/* coppice-machines: the microvm engine, in a process of its own so that it outlasts its server. */
#pragma once

#include "coppice/list.h"
#include "engine/microvm/microvm.h"
#include "engine/microvm/protocol.h"

/* What a handle stands for. */
struct lent {
    struct list link;
    struct microvm_snapshot *snapshot; /* or else: */
    struct microvm_sandbox *sandbox;   /* NULL once it is destroyed */
    struct microvm_probe *probe;
    char id[ENGINE_MAX_ID_LENGTH + 1];
    bool is_survivor; /* and the server has yet to take it */
};

struct daemon {
    struct microvm *engine;
    pthread_mutex_t lock; /* for the rest; between sessions there is only one thread to use them */
    pthread_cond_t call_ended;
    size_t call_count;
    struct list lent;
};

/* calls.c */

/* Answers on a thread of its own, and takes the socket. */
void machines_answer(struct daemon *daemon, int fd);
void machines_await_answers(struct daemon *daemon);
void machines_forget(struct daemon *daemon, struct lent *lent);
