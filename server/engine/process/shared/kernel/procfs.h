/* Reading /proc/PID. */
#pragma once

#include "coppice/buffer.h"

#include <fcntl.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

/* Returns like open. */
int procfs_open(pid_t pid, const char *name, int flags);
int procfs_read(pid_t pid, const char *name, struct buffer *out, struct error *err);

/* These return like open. Before Linux 6.9 the task must be its process's leader. */
int task_open_pidfd(pid_t tid);
/* Given its pidfd. A timeout of -1 is none. */
bool process_exits_within(int pidfd, int timeout_ms);
/* A descriptor of the same open file as one of the task's. */
int task_borrow_fd(pid_t tid, int fd);

int procfs_read_children(pid_t pid, pid_t tid, struct buffer *out, struct error *err);
int procfs_read_fdinfo(pid_t pid, int fd, struct buffer *out, struct error *err);

/* What follows "KEY:" and its blanks at the start of a line, to the end of the text; empty if there is none.
 */
const char *procfs_field(const char *text, const char *key);
uint64_t procfs_number(const char *text, const char *key, int base);
/* The number after the first `label` anywhere in the text. */
uint64_t procfs_inline_number(const char *text, const char *label, int base);
/* From a line such as NSpid, the ID so many PID namespaces below the sandbox's; 0 if it has none there. */
int32_t procfs_nested_id(const char *status, const char *key, unsigned depth);

static inline int32_t procfs_inner_id(const char *status, const char *key)
{
    return procfs_nested_id(status, key, 0);
}

/* A field of /proc/PID/stat, numbered from 1 as in proc(5). */
uint64_t procfs_stat_field(const char *stat, unsigned number);
