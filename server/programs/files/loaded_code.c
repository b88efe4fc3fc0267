/* A restored process maps its programs and libraries from a view, a volume that its whole family shares, and
 * would not see a change to its own volume's file. So such a file cannot be changed in place while a process
 * runs code from it. Linux does the same for a running program, with the same error. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/shared/kernel/maps.h"
#include "programs/files/daemon.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#define MAX_MAPS_BYTES (64 * MIB)

static ino_t pid_namespace_of(int proc_fd, const char *pid)
{
    scoped_free char *path = xasprintf("%s/ns/pid", pid);
    struct stat status;
    return fstatat(proc_fd, path, &status, 0) < 0 ? 0 : status.st_ino;
}

static bool runs_code_from(int proc_fd, const char *pid, uint64_t inode)
{
    scoped_free char *path = xasprintf("%s/maps", pid);
    scoped_buffer struct buffer maps = {0};
    char *rest =
        read_file_at(proc_fd, path, MAX_MAPS_BYTES, &maps, &(struct error){0}) < 0 ? NULL : maps.data;
    struct maps_line line;
    for (const char *text; (text = strsep(&rest, "\n"));)
        if (maps_parse_line(text, &line) && line.inode == inode && line.protection & PROT_EXEC &&
            !line.shared && strncmp(line.name, "/memfd:", strlen("/memfd:")) != 0)
            return true;
    return false;
}

/* Among the processes of the sandbox that this one is in. If that is unknown, it may be. */
static bool is_loaded(uint32_t pid, uint64_t inode)
{
    scoped_dir DIR *proc = open_dir_at(AT_FDCWD, "/proc");
    scoped_free char *name = xasprintf("%u", pid);
    ino_t sandbox = proc ? pid_namespace_of(dirfd(proc), name) : 0;
    for (struct dirent *entry; sandbox && (entry = next_entry(proc));)
        if (pid_namespace_of(dirfd(proc), entry->d_name) == sandbox &&
            runs_code_from(dirfd(proc), entry->d_name, inode))
            return true;
    return !sandbox;
}

static bool view_holds(const struct served *served, uint64_t inode)
{
    scoped(served_leave) struct served *view =
        served->opening.view ? served_enter(served->opening.view) : NULL;
    return view && lookups_hold(view, inode);
}

int check_not_loaded(struct request *request)
{
    struct served *served = request->served;
    uint64_t inode = request->inode.number;
    if (inode >= served->opening.version.next_inode || inode_list_has(&served->unloaded, inode) ||
        !view_holds(served, inode))
        return 0;
    /* Reading a process's mappings waits for its page faults, which may need this volume. */
    connection_hand_over(request->connection);
    pthread_mutex_unlock(&served->lock);
    bool is_busy = is_loaded(request->header->pid, inode);
    pthread_mutex_lock(&served->lock);
    if (is_busy)
        return -ETXTBSY;
    *table_add(served->unloaded.numbers) = inode;
    return inode_load(served->volume, inode, &request->inode);
}
