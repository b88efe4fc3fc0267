/* For targets whose code acts on files and processes: a mistake there must not reach the host. */
#pragma once

#include <stdbool.h>

/* Aborts, naming the step and errno, unless it succeeded. */
void must(bool succeeded, const char *step);
void put_file(const char *path, const char *text);
/* Makes this process root of mount and network namespaces of its own. It must have one thread. */
void enter_namespaces(void);
