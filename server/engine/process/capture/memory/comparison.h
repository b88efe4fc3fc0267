/* Finds, on several processors, which pages of a twin still equal stored ones. Most do, so this is most of
 * the reading that a capture has to do. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct comparison;

/* `memory_fd` is borrowed, like the bytes that are added. Add whole pages in ascending order, then start. */
struct comparison *comparison_new(int memory_fd);
void comparison_add(struct comparison *comparison, uint64_t address, const char *stored, uint64_t size);
void comparison_add_unchanged(struct comparison *comparison, uint64_t address, uint64_t size);
void comparison_start(struct comparison *comparison);
/* The length of the first run of these pages that are all unchanged, or all not. Ask in ascending order.
 * Without a comparison, no page is known to be unchanged. */
uint64_t comparison_next_run(struct comparison *comparison, uint64_t address, uint64_t size,
                             bool *ret_unchanged);
void comparison_free(struct comparison **slot);
