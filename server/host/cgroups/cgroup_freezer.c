#include "host/cgroups/cgroup_freezer.h"

#include "coppice/fs.h"
#include "coppice/log.h"
#include "coppice/memory.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

int cgroup_freezer_open(struct cgroup_freezer *freezer, struct error *err)
{
    *freezer = (struct cgroup_freezer){0};
    int r = cgroup_tree_open_unified(&freezer->tree, err);
    if (r == 0 && (r = cgroup_write(freezer->tree.fd, "cgroup.freeze", "1", err)) < 0)
        cgroup_tree_close(&freezer->tree);
    return r;
}

static int move_process(int dir_fd, const char *members, pid_t pid, struct error *err)
{
    char text[16];
    snprintf(text, sizeof text, "%d", pid);
    return cgroup_write(dir_fd, members, text, err);
}

static char *find_way_back(pid_t pid)
{
    bool unified;
    scoped_free char *own = cgroup_find_own(CGROUP_NO_CONTROLLER, &unified);
    scoped_free char *path = xasprintf("/proc/%d/cgroup", pid);
    scoped_buffer struct buffer text = {0};
    if (!own || read_file_at(AT_FDCWD, path, MIB, &text, &(struct error){0}) < 0)
        return NULL;
    char *rest = text.data;
    for (char *line; (line = strsep(&rest, "\n"));)
        if (strncmp(line, "0::", 3) == 0 && strncmp(line + 3, own, strlen(own)) == 0)
            return xasprintf("./%s/cgroup.procs", line + 3 + strlen(own));
    return NULL;
}

void cgroup_freezer_hasten(void)
{
    struct error ignored;
    struct cgroup_tree tree;
    scoped_free char *members = find_way_back(getpid());
    if (!members || cgroup_tree_open_unified(&tree, &ignored) < 0)
        return;
    move_process(tree.own_fd, members, getpid(), &ignored);
    cgroup_tree_close(&tree);
}

int cgroup_freezer_add(struct cgroup_freezer *freezer, pid_t pid, struct error *err)
{
    table_for_each (visitor, freezer->visitors)
        if (visitor->pid == pid)
            return 0;
    scoped_free char *way_back = find_way_back(pid);
    if (!way_back || faccessat(freezer->tree.own_fd, way_back, W_OK, 0) < 0)
        return error_set(err, EPERM, "its cgroup is not the server's to change");
    int r = move_process(freezer->tree.fd, "cgroup.procs", pid, err);
    if (r == 0)
        *table_add(freezer->visitors) = (struct cgroup_visitor){pid, take_pointer(&way_back)};
    return r;
}

bool cgroup_freezer_is_still(const struct cgroup_freezer *freezer)
{
    scoped_buffer struct buffer text = {0};
    return read_file_at(freezer->tree.fd, "cgroup.events", KIB, &text, &(struct error){0}) == 0 &&
           text.length && strstr(text.data, "frozen 1");
}

void cgroup_freezer_close(struct cgroup_freezer *freezer)
{
    struct error err;
    table_for_each (visitor, freezer->visitors) {
        if (move_process(freezer->tree.own_fd, visitor->way_back, visitor->pid, &err) < 0 &&
            err.code != ESRCH)
            log_error("return a frozen process to its cgroup: %s", err.message);
        free(visitor->way_back);
    }
    free(freezer->visitors.rows);
    /* One that could not go back must still run. */
    cgroup_write(freezer->tree.fd, "cgroup.freeze", "0", &err);
    cgroup_tree_close(&freezer->tree);
}
