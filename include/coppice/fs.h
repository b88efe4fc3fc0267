/* Blocking file helpers. Those without an error argument return -1 and set errno, like system calls. */
#pragma once

#include "coppice/buffer.h"
#include "coppice/error.h"

#include <dirent.h>
#include <stdbool.h>
#include <sys/types.h>

int write_all(int fd, const void *bytes, size_t length);
int pwrite_all(int fd, const void *bytes, size_t length, off_t offset);
/* An early end of file is ENODATA. */
int pread_all(int fd, void *bytes, size_t length, off_t offset);

/* Replaces the contents of *out with the file's; more than max_bytes is EFBIG. */
int read_file_at(int dir_fd, const char *path, size_t max_bytes, struct buffer *out, struct error *err);
/* Creates or truncates. Allocates nothing. */
int write_file_at(int dir_fd, const char *path, const void *bytes, size_t length, mode_t mode,
                  struct error *err);

/* Durably, and all at once: the file is always the old one or the new one. Its mode is 0600. */
int replace_file_at(int dir_fd, const char *name, const void *bytes, size_t length, struct error *err);

/* Whether a program is in one of these folders, which colons separate. NULL means the usual ones. */
bool is_on_path(const char *program, const char *folders);

/* Like mkdir -p. */
int make_directories(const char *path, mode_t mode, struct error *err);

/* Opens a folder for listing, without following a symbolic link in the last component. */
DIR *open_dir_at(int dir_fd, const char *path);
/* The next entry other than "." and "..". At the end it is NULL and errno is 0. */
struct dirent *next_entry(DIR *dir);

typedef bool name_filter(void *context, const char *name);

/* Like rm -rf, at any depth, following no links. A missing path succeeds. */
int remove_tree_at(int dir_fd, const char *path, struct error *err);
/* The same, calling `between` before each name. */
int remove_tree_in_steps(int dir_fd, const char *path, void (*between)(void), struct error *err);
