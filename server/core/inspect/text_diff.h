#pragma once

#include "coppice/lineage.h"

/* Fills in the fields for one path. Blocks. */
int text_diff(const char *path, const struct file_versions *versions, struct diff *out, struct error *err);
