/* A loop whose turns share the processors. */
#pragma once

#include "coppice/error.h"

#include <stddef.h>

/* Calls run(context, index) for each index below `count`, and returns when all are done. The calls are made
 * on threads that then end, so they may enter namespaces. Fails, with no call made, if no thread can start.
 */
int parallel_for(size_t count, void (*run)(void *context, size_t index), void *context, struct error *err);
