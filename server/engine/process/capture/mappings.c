/* Saves the shape of a process's address space. */
#include "engine/process/capture/capture.h"
#include "engine/process/shared/maps.h"
#include "engine/process/shared/processor.h"

#include <string.h>
#include <sys/shm.h>

static int parse_flags(const char *mnemonics, uint32_t *ret_flags, struct error *err)
{
    static const struct {
        char mnemonic[3];
        uint32_t flag;
        const char *refusal;
    } known[] = {
        {"gd", MAPPING_GROWS_DOWN, NULL},   {"nr", MAPPING_NO_RESERVE, NULL}, {"dc", MAPPING_DONT_FORK, NULL},
        {"wf", MAPPING_WIPE_ON_FORK, NULL}, {"dp", MAPPING_DROPPABLE, NULL},  {"dd", MAPPING_DONT_DUMP, NULL},
        {"hg", MAPPING_HUGE, NULL},         {"nh", MAPPING_NOT_HUGE, NULL},   {"lo", MAPPING_LOCKED, NULL},
        {"mw", MAPPING_MAY_WRITE, NULL},    {"ht", 0, "hugetlb pages"},       {"io", 0, "device memory"},
        {"pf", 0, "device memory"},         {"ss", 0, "a shadow stack"},      {"gu", 0, "guard regions"},
    };
    *ret_flags = 0;
    for (const char *word = mnemonics; word[0] && word[1]; word += word[2] ? 3 : 2)
        for (size_t i = 0; i < ARRAY_LENGTH(known); i++) {
            if (memcmp(word, known[i].mnemonic, 2) != 0)
                continue;
            if (known[i].refusal)
                return refuse(err, "%s cannot be captured", known[i].refusal);
            *ret_flags |= known[i].flag;
        }
    return 0;
}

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
    mapping->kind = line->shared ? MAPPING_SHARED_FILE : MAPPING_PRIVATE_FILE;
    mapping->source =
        line->shared ? file_for_node(capture, node, mapping->flags & MAPPING_MAY_WRITE ? O_RDWR : O_RDONLY)
                     : node;
    return 0;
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
                        const char *mnemonics, uint64_t private_bytes, struct error *err)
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
    else if (parse_flags(mnemonics, &mapping.flags, err) < 0 ||
             save_source(capture, subject, line, &mapping, err) < 0)
        return error_wrap(err, "the mapping at %#lx (%s)", line->start,
                          *line->name ? line->name : "anonymous");

    /* Pages that a fork would wipe are wiped in a child too. */
    bool has_pages = private_bytes && mapping.kind != MAPPING_KERNEL && !line->shared &&
                     !(mapping.flags & (MAPPING_WIPE_ON_FORK | MAPPING_DROPPABLE));
    subject->private_bytes += has_pages ? private_bytes : 0;
    *table_add(capture->state.mappings) = mapping;
    *table_add(capture->mapping_has_pages) = has_pages;
    return 0;
}

int mappings_save(struct capture *capture, struct subject *subject, struct error *err)
{
    scoped_buffer struct buffer smaps = {0};
    int r = procfs_read(subject->pid, "smaps", &smaps, err);
    uint32_t first = capture->state.mappings.count;
    struct maps_line line = {.name = ""};
    uint64_t private_kib = 0;

    char *rest = smaps.data;
    for (char *text; r == 0 && (text = strsep(&rest, "\n"));) {
        if (maps_parse_line(text, &line))
            private_kib = 0;
        else if (*text == 'A' || *text == 'S')
            private_kib += procfs_number(text, "Anonymous", 10) + procfs_number(text, "Swap", 10);
        else if (strncmp(text, "VmFlags:", 8) == 0) /* always a mapping's last line */
            r = save_mapping(capture, subject, &line, procfs_field(text, "VmFlags"), private_kib * KIB, err);
    }
    capture->state.processes.rows[subject->row].mappings = table_since(capture->state.mappings, first);
    return r;
}
