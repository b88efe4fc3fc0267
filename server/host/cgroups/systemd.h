#pragma once

#include <stdbool.h>

bool systemd_is_running(void);
