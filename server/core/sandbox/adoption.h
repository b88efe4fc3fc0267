/* How a running sandbox passes from one server to the next. Its record is in the lineage, and its agent keeps
 * the rest: a memo of what is secret or changes often, and a journal of what it has sent lately. Each stored
 * event says how much of that journal had been taken, so the next server goes on from there. */
#pragma once

#include "core/sandbox/runtime.h"

bool runtime_outlasts_server(const struct runtime *runtime);
/* Follows its greeting, and each change to its contexts. Without a memo, an agent ends with the server. */
void runtime_send_memo(struct runtime *runtime);
/* Counts a frame of the journal, before its events are published. */
void runtime_count_frame(struct runtime *runtime, size_t bytes);
/* Lets agents forget what is stored by now. */
void journals_trim(struct core *core);
/* Leaves to the next server each running sandbox for which nothing is under way. */
void sandboxes_leave(struct core *core);

/* Gives a STARTING sandbox what the engine has found running. Blocks. */
void sandbox_adopt(struct sandbox *sandbox, struct started_sandbox *found);
/* Runs the loop until every adopted agent has rejoined, or has been ended for not doing so. */
void adoptions_await(struct core *core);
/* A frame from an agent that is rejoining. False if it is malformed. */
bool adoption_take(struct runtime *runtime, struct wire_frame *frame);
void adoption_free(struct runtime *runtime);
