#include "engine/process/layers/writers.h"

#include "coppice/fs.h"
#include "coppice/memory.h"
#include "engine/process/shared/maps.h"
#include "engine/process/shared/paths.h"

#include <ctype.h>
#include <string.h>
#include <sys/stat.h>

#define MAX_MAPS_BYTES (16 * MIB)
#define MAX_PATHS_BYTES MIB

static void add_path(struct writers *writers, const char *path)
{
    if (path[0] == '/' && writers->paths.length < MAX_PATHS_BYTES)
        buffer_printf(&writers->paths, "%s\n", path);
}

static void add_descriptors(struct writers *writers, int process_fd)
{
    scoped_dir DIR *dir = open_dir_at(process_fd, "fd");
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        struct stat link;
        char path[PATH_MAX] = "";
        if (fstatat(dirfd(dir), entry->d_name, &link, AT_SYMLINK_NOFOLLOW) == 0 && link.st_mode & S_IWUSR &&
            readlinkat(dirfd(dir), entry->d_name, path, sizeof path - 1) > 0)
            add_path(writers, path);
    }
}

static void add_mappings(struct writers *writers, int process_fd)
{
    scoped_buffer struct buffer maps = {0};
    if (read_file_at(process_fd, "maps", MAX_MAPS_BYTES, &maps, &(struct error){0}) < 0)
        return;
    struct maps_line line;
    for (char *rest = maps.data, *text; (text = strsep(&rest, "\n"));)
        if (maps_parse_line(text, &line) && line.shared)
            add_path(writers, line.name);
}

static void look(struct writers *writers)
{
    buffer_append_text(&writers->paths, "\n");
    scoped_free char *proc = xasprintf("/proc/%d/root/proc", writers->agent);
    scoped_dir DIR *dir = open_dir_at(AT_FDCWD, proc);
    for (struct dirent *entry; dir && (entry = next_entry(dir));) {
        scoped_fd int process_fd = isdigit((unsigned char)entry->d_name[0])
                                       ? openat(dirfd(dir), entry->d_name, O_PATH | O_NOFOLLOW | O_CLOEXEC)
                                       : -1;
        if (process_fd >= 0) {
            add_descriptors(writers, process_fd);
            add_mappings(writers, process_fd);
        }
    }
}

bool writers_include(struct writers *writers, const char *path)
{
    if (!writers->paths.length)
        look(writers);
    scoped_free char *line = xasprintf("\n%s\n", path);
    return strstr(writers->paths.data, line);
}

void writers_free(struct writers *writers)
{
    buffer_free(&writers->paths);
}
