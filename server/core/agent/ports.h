#pragma once

#include "core/sandbox/runtime.h"

/* False if the payload is malformed. */
bool ports_on_knock(struct runtime *runtime, struct wire_reader *payload);
/* Answers the knocks that came while a channel was congested. */
void ports_keep_up(struct core *core);
