/* Saves the shape of a process's address space. Its flags come with its pages, since smaps, which alone has
 * them, walks every page table and can as well be read from a twin. */
#include "engine/process/capture/capture.h"
#include "engine/process/shared/kernel/maps.h"
#include "engine/process/shared/kernel/processor.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>

static bool is_anonymous(const struct maps_line *line)
{
    return !line->shared && (!line->inode || strcmp(line->name, "/dev/zero") == 0);
}

/* The kernel shows the segment's ID as the inode. */
static int save_attachment(const struct maps_line *line, struct saved_mapping *mapping, struct error *err)
{
    struct shmid_ds status;
    if (shmctl((int)line->inode, IPC_STAT, &status) < 0 || line->offset ||
        page_aligned(status.shm_segsz) != mapping->size)
        return refuse(err, "a System V segment that is mapped in parts cannot be captured");
    mapping->kind = MAPPING_SYSTEM_V;
    mapping->source = (uint32_t)line->inode;
    return 0;
}

/* A shared mapping may be made writable if its file was open for writing, which is what this link's mode
 * shows. */
static int note_may_write(const struct subject *subject, const struct maps_line *line,
                          struct saved_mapping *mapping, struct error *err)
{
    char path[80];
    snprintf(path, sizeof path, "/proc/%d/map_files/%lx-%lx", subject->pid, line->start, line->end);
    struct stat link;
    if (lstat(path, &link) < 0)
        return error_errno(err, "examine it");
    if (link.st_mode & S_IWUSR)
        mapping->flags |= MAPPING_MAY_WRITE;
    return 0;
}

static int save_source(struct capture *capture, const struct subject *subject, const struct maps_line *line,
                       struct saved_mapping *mapping, struct error *err)
{
    if (is_anonymous(line)) {
        mapping->kind = MAPPING_ANONYMOUS;
        return 0;
    }
    if (line->shared && strncmp(line->name, "/SYSV", 5) == 0)
        return save_attachment(line, mapping, err);

    mapping->file_offset = line->offset;
    uint32_t node;
    int r = node_save_mapped(capture, subject, line, &node, err);
    if (r < 0)
        return r;
    struct saved_node *saved = &capture->state.nodes.rows[node];
    if (line->shared && saved->seals & F_SEAL_FUTURE_WRITE) {
        int32_t pid = capture->state.processes.rows[subject->row].pid;
        if (!(line->protection & PROT_WRITE)) {
            mapping->flags &= ~(uint32_t)MAPPING_MAY_WRITE;
        } else if (saved->sealing_pid && saved->sealing_pid != pid) {
            return refuse_for_now(
                err,
                "a memfd with F_SEAL_FUTURE_WRITE that several processes can write to cannot be captured");
        } else {
            saved->sealing_pid = pid;
            saved->sealing_file = file_for_node(capture, node, O_RDWR);
        }
    }
    struct known_node *known = &capture->nodes.rows[node];
    known->is_code |= !line->shared && line->protection & PROT_EXEC;
    known->may_have_dirty_pages |=
        mapping->flags & MAPPING_MAY_WRITE && capture->state.nodes.rows[node].inode;
    mapping->kind = line->shared ? MAPPING_SHARED_FILE : MAPPING_CODE;
    mapping->source =
        line->shared ? file_for_node(capture, node, mapping->flags & MAPPING_MAY_WRITE ? O_RDWR : O_RDONLY)
                     : node;
    return 0;
}

/* A private mapping shows later writes to its file, so a child makes its own. Programs and libraries are the
 * exception: they are most of a process's mappings, and cannot be written to while they are loaded. */
void mappings_finish(struct capture *capture)
{
    table_for_each (mapping, capture->state.mappings) {
        if (mapping->kind != MAPPING_CODE)
            continue;
        const struct saved_node *node = &capture->state.nodes.rows[mapping->source];
        bool is_loaded_code =
            node->inode && node->kind == NODE_PATH && capture->nodes.rows[mapping->source].is_code;
        if (node->kind != NODE_MEMFD && !is_loaded_code) {
            mapping->kind = MAPPING_PRIVATE_FILE;
            mapping->source = file_for_node(capture, mapping->source, O_RDONLY);
        }
    }
}

/* What a restore left behind is not the program's, but a thread that is still in it has not resumed yet. */
static int skip_restorer(const struct subject *subject, const struct maps_line *line, struct error *err)
{
    table_for_each (task, subject->tasks)
        if (*registers_program_counter(&(*task)->registers) - line->start < line->end - line->start)
            return error_set(err, EAGAIN, "it is still being restored");
    return 0;
}

static int save_mapping(struct capture *capture, struct subject *subject, const struct maps_line *line,
                        struct error *err)
{
    if (strcmp(line->name, "[vsyscall]") == 0)
        return 0;
    if (strcmp(line->name, RESTORER_MAPPING) == 0)
        return skip_restorer(subject, line, err);
    if (line->end > USER_ADDRESS_END)
        return refuse(err, "it has memory above 47 bits of address");
    if (strcmp(line->name, "[vdso]") == 0)
        subject->vdso_address = line->start;

    struct saved_mapping mapping = {
        .start = line->start, .size = line->end - line->start, .protection = line->protection};
    if (maps_is_vdso_part(line->name))
        mapping.kind = MAPPING_KERNEL;
    else if ((line->shared && note_may_write(subject, line, &mapping, err) < 0) ||
             save_source(capture, subject, line, &mapping, err) < 0)
        return error_wrap(err, "the mapping at %#lx (%s)", line->start,
                          *line->name ? line->name : "anonymous");
    *table_add(capture->state.mappings) = mapping;
    return 0;
}

int mappings_save(struct capture *capture, struct subject *subject, struct error *err)
{
    scoped_buffer struct buffer maps = {0};
    int r = procfs_read(subject->pid, "maps", &maps, err);
    uint32_t first = capture->state.mappings.count;
    char *rest = maps.data;
    for (char *text; r == 0 && (text = strsep(&rest, "\n"));) {
        struct maps_line line;
        if (maps_parse_line(text, &line))
            r = save_mapping(capture, subject, &line, err);
    }
    capture->state.processes.rows[subject->row].mappings = table_since(capture->state.mappings, first);
    return r;
}
