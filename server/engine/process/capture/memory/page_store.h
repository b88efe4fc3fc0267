/* Turns pages into extents. A page that the sandbox's latest snapshot has, with the same bytes at the same
 * place, is referred to. So is one that a process newer than that has in common with its parent. The others
 * go into a new memory file. */
#pragma once

#include "engine/process/capture/memory/comparison.h"
#include "engine/process/capture/memory/shared_pages.h"

struct page_store;

/* Extents and memory files are added to *state. Both arguments must outlive the store. */
int page_store_open(const struct engine_snapshot *latest, struct state *state, struct page_store **ret,
                    struct error *err);
/* Removes the new file unless a snapshot has taken a reference to it. Accepts NULL. */
void page_store_close(struct page_store *store);

/* Waits for the earlier files that are still being written, so that they can be referred to. Not while
 * frozen. */
void page_store_await_earlier(struct page_store *store);

/* Say where the pages that follow were last time. */
void page_store_compare_with_process(struct page_store *store, const struct saved_process *process);
void page_store_compare_with_node(struct page_store *store, const char *path);
void page_store_compare_with_segment(struct page_store *store, int32_t id);
/* Starts comparing them with a twin's memory, except for those that it is known to share. The caller frees
 * the result before the next of those. */
struct comparison *page_store_compare_ahead(const struct page_store *store, int memory_fd,
                                            const struct shared_pages *shared);

/* The extents of one mapping or node, copied in ascending order. Positions are offsets in `fd`. */
void page_store_begin(struct page_store *store, bool skip_zeros);
int page_store_copy(struct page_store *store, int fd, uint64_t position, uint64_t size, struct error *err);
/* For pages that the comparison found unchanged. */
void page_store_refer(struct page_store *store, uint64_t position, uint64_t size);
/* Copies whole pages of the server's own memory. Positions are offsets from `bytes`. */
int page_store_copy_bytes(struct page_store *store, const char *bytes, uint64_t position, uint64_t size,
                          struct error *err);
/* Instead of copying pages, only reserves their place in a file that the snapshot's zygote is to write. `fd`
 * is a twin's memory. False, and nothing done, if they are better copied. */
bool page_store_defer(struct page_store *store, int fd, uint64_t position, uint64_t size);
struct range page_store_end(struct page_store *store);

/* Only after this are all pages in the file. */
int page_store_flush(struct page_store *store, struct error *err);
/* Borrowed, and valid after the flush. */
const struct deferred_file *page_store_deferred(const struct page_store *store, size_t *ret_count);
uint64_t page_store_new_bytes(const struct page_store *store);
