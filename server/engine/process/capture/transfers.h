/* A write that has moved part of its bytes returns early when a tracer stops it, and many programs take a
 * blocking write to be whole. So such a thread is sent to a few instructions that move the rest and return
 * the total. They stay in the process as an ordinary mapping, and their state is on its stack, so children
 * carry on as it does. */
#pragma once

#include "engine/process/capture/freeze.h"

struct capture;

/* For every frozen task, whether or not the capture goes on. A task that cannot be helped sees the short
 * count. */
void transfers_continue(struct capture *capture);
