/* The server's folder in one cgroup hierarchy. */
#pragma once

#include "coppice/error.h"
#include "coppice/fs.h"

#include <stdbool.h>
#include <stddef.h>

enum controller {
    CONTROLLER_MEMORY,
    CONTROLLER_CPU,
    CONTROLLER_PIDS,
    CONTROLLER_COUNT,
};

/* No version 1 hierarchy has this one. */
#define CGROUP_NO_CONTROLLER "core"

struct cgroup_tree {
    int own_fd; /* the cgroup that the server was started in */
    int fd;     /* its folder there, locked */
    char name[24];
    bool unified;
    bool controls[CONTROLLER_COUNT];
};

#define CGROUP_MAX_HIERARCHIES 3

struct cgroup_trees {
    struct cgroup_tree list[CGROUP_MAX_HIERARCHIES];
    size_t count;
};

/* Has a controller apply to the folders beneath one of the trees, adding a tree if need be. */
int cgroup_trees_add_controller(struct cgroup_trees *trees, enum controller controller, struct error *err);
/* A folder of its own in the unified hierarchy, whichever has the controllers. */
int cgroup_tree_open_unified(struct cgroup_tree *tree, struct error *err);
/* Removes its other cgroups, waiting for the processes that are dying in them. */
void cgroup_tree_keep_only(const struct cgroup_tree *tree, name_filter *is_wanted, void *context);
void cgroup_tree_close(struct cgroup_tree *tree);
void cgroup_trees_close(struct cgroup_trees *trees);

int cgroup_write(int dir_fd, const char *path, const char *text, struct error *err);
/* Whether the server may write to its unified cgroup, and is the only process there. */
bool cgroup_is_own_alone(void);
/* The path of the server's cgroup for a controller, or NULL. The caller frees it. A controller that no
 * version 1 hierarchy has belongs to the unified one. */
char *cgroup_find_own(const char *controller, bool *ret_unified);
