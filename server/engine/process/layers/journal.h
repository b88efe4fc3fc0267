/* Tells which files changed while a capture was copying ahead. It watches each inode by itself: the overlay
 * may reach a file through a name that it no longer has, so its folder would not always hear of a change. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* Tells apart the files of one file system, even two that had the same inode number in turn. */
struct file_key {
    uint64_t hash[2];
};

int file_key_read(int handle, struct file_key *ret);
int file_key_compare(const struct file_key *a, const struct file_key *b);

/* Returns -1 where the kernel cannot keep a journal. The other calls take that too. */
int journal_open(void);
/* False if changes to this file will go unreported. */
bool journal_watch(int journal_fd, int handle, bool folder);
/* Reports each change since the last call: to a file or folder itself, with no name, or to a name in a
 * folder. False if some were lost. */
bool journal_drain(int journal_fd, void (*report)(void *context, struct file_key key, const char *name),
                   void *context);
void journal_close(int journal_fd);
