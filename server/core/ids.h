#pragma once

#define ID_LENGTH 21

/* Fills `out` with `prefix` and random lowercase letters and digits. */
void make_id(char prefix, char out[static ID_LENGTH + 1]);
