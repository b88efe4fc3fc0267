#pragma once

#include "coppice/events.h"
#include "coppice/metrics.h"

void metrics_count(struct totals *totals, const struct event *event);
