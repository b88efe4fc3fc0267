#pragma once

#include "api/common/call.h"

/* Whether an undecoded path fits a route's pattern. *ret_id, which the caller frees, is what "*" matched. */
bool route_matches(const char *pattern, const char *path, char **ret_id);
/* Sets the call's route, and its ID if the path has one. */
int route_find(struct call *call, struct error *err);
