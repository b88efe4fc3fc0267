/* The steps that turn the zygote's address space into the saved process's. */
#include "engine/process/shared/kernel/processor.h"
#include "engine/process/shared/kernel/vdso.h"
#include "programs/zygote/zygote.h"

#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <sys/prctl.h>
#include <sys/shm.h>
#include <sys/uio.h>

#define NO_READ_AHEAD_UP_TO_BYTES (512 * KIB)
#define COPIED_AT_ONCE_BYTES (1024 * MIB)

static void move(struct buffer *steps, uint64_t from, uint64_t size, uint64_t to)
{
    add_step(steps, SYS_mremap, from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to);
}

/* Unmaps everything but the arena and the mappings that are already in place. */
static void drop_the_zygote(const struct compiler *compiler, struct region arena, struct buffer *steps)
{
    uint64_t from = 0;
    const struct saved_mapping end = {.start = USER_ADDRESS_END};
    struct range mappings = range_clamp(compiler->process->mappings, compiler->state->mappings.count);
    for (uint32_t i = mappings.first; i <= mappings.first + mappings.count; i++) {
        bool last = i == mappings.first + mappings.count;
        const struct saved_mapping *kept = last ? &end : &compiler->state->mappings.rows[i];
        if (!last && compiler->zygote->staged_at[i] != kept->start && !patch_of(compiler->zygote, kept))
            continue;
        if (from <= arena.start && arena.start < kept->start) {
            add_step(steps, SYS_munmap, from, arena.start - from);
            from = arena.start + arena.size;
        }
        if (kept->start > from)
            add_step(steps, SYS_munmap, from, kept->start - from);
        from = kept->start + kept->size;
    }
}

static void advise(const struct saved_mapping *mapping, struct buffer *steps)
{
    static const struct {
        uint32_t flag;
        unsigned advice;
        enum step_check check;
    } kinds[] = {
        {MAPPING_DONT_FORK, MADV_DONTFORK, STEP_MUST_SUCCEED},
        {MAPPING_WIPE_ON_FORK, MADV_WIPEONFORK, STEP_MUST_SUCCEED},
        {MAPPING_DONT_DUMP, MADV_DONTDUMP, STEP_MUST_SUCCEED},
        {MAPPING_HUGE, MADV_HUGEPAGE, STEP_MAY_FAIL},
        {MAPPING_NOT_HUGE, MADV_NOHUGEPAGE, STEP_MAY_FAIL},
    };
    for (size_t i = 0; i < ARRAY_LENGTH(kinds); i++)
        if (mapping->flags & kinds[i].flag)
            add_checked_step(steps, kinds[i].check, SYS_madvise, mapping->start, mapping->size,
                             kinds[i].advice);
    /* Each child has its own cache of such a file, and most touch a page or two, as of a locale's tables. */
    bool is_own_file = mapping->kind == MAPPING_PRIVATE_FILE || mapping->kind == MAPPING_SHARED_FILE;
    if (is_own_file && mapping->size <= NO_READ_AHEAD_UP_TO_BYTES)
        add_step(steps, SYS_madvise, mapping->start, mapping->size, MADV_RANDOM);
    /* Locking on fault keeps the promise of no swapping without copying every page. */
    if (mapping->flags & MAPPING_LOCKED)
        add_step(steps, SYS_mlock2, mapping->start, mapping->size, MLOCK_ONFAULT);
}

static void attach(const struct state *state, const struct saved_mapping *mapping, struct buffer *steps)
{
    add_step(steps, SYS_shmat, mapping->source, mapping->start,
             mapping->flags & MAPPING_MAY_WRITE ? 0 : SHM_RDONLY);
    add_step(steps, SYS_mprotect, mapping->start, mapping->size, mapping->protection);
    /* Others can still attach it afterwards, as long as this process has it. */
    table_for_each (segment, state->segments)
        if ((uint32_t)segment->id == mapping->source && segment->removed)
            add_step(steps, SYS_shmctl, mapping->source, IPC_RMID);
}

static uint64_t add_region(struct compiler *compiler, uint64_t start, uint64_t size)
{
    return script_add(&compiler->script, &(struct iovec){(void *)start, size}, sizeof(struct iovec));
}

/* There is no step that copies, but a process may read its own memory. */
static void copy(struct compiler *compiler, uint64_t from, uint64_t size, uint64_t to, struct buffer *steps)
{
    add_step(steps, SYS_process_vm_readv, (uint64_t)compile_pid(compiler, compiler->process->pid),
             add_region(compiler, to, size), 1, add_region(compiler, from, size), 1);
}

static void copy_staged(struct compiler *compiler, const struct saved_mapping *mapping, uint64_t staged_at,
                        const struct saved_extent *extent, struct buffer *steps)
{
    for (uint64_t done = 0; done < extent->size; done += COPIED_AT_ONCE_BYTES) {
        uint64_t at = extent->position + done, size = MIN(extent->size - done, COPIED_AT_ONCE_BYTES);
        copy(compiler, staged_at + at - mapping->start, size, at, steps);
    }
}

static void finish_copying(const struct saved_mapping *mapping, uint64_t staged_at, struct buffer *steps)
{
    add_step(steps, SYS_munmap, staged_at, mapping->size);
    add_step(steps, SYS_mprotect, mapping->start, mapping->size, mapping->protection);
}

static void apply_patch(struct compiler *compiler, const struct saved_mapping *mapping, uint64_t staged_at,
                        struct buffer *steps)
{
    const struct patch *patch = patch_of(compiler->zygote, mapping);
    add_step(steps, SYS_mprotect, mapping->start, mapping->size, PROT_READ | PROT_WRITE);
    table_for_each (hole, patch->holes)
        add_step(steps, SYS_madvise, hole->start, hole->size, MADV_DONTNEED);
    table_for_each (extent, patch->pages)
        copy_staged(compiler, mapping, staged_at, extent, steps);
    finish_copying(mapping, staged_at, steps);
}

static void map_private_file(struct compiler *compiler, const struct saved_mapping *mapping,
                             uint64_t staged_at, struct buffer *steps)
{
    add_step(steps, SYS_mmap, mapping->start, mapping->size,
             staged_at ? PROT_READ | PROT_WRITE : mapping->protection,
             MAP_PRIVATE | MAP_FIXED | (mapping->flags & MAPPING_NO_RESERVE ? MAP_NORESERVE : 0),
             (uint64_t)file_fd(compiler->zygote, mapping->source), mapping->file_offset);
    if (!staged_at)
        return;
    range_for_each (extent, compiler->state->extents, mapping->extents)
        copy_staged(compiler, mapping, staged_at, extent, steps);
    finish_copying(mapping, staged_at, steps);
}

/* Under another kernel the old vDSO and its data become ordinary memory, which leads to the new one. */
static int map_old_vdso_part(struct compiler *compiler, const struct saved_mapping *mapping,
                             uint64_t new_address, struct buffer *steps)
{
    add_step(steps, SYS_mmap, mapping->start, mapping->size, PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_ANONYMOUS, (uint64_t)-1);
    if (mapping->protection & PROT_EXEC) {
        struct span old = compiler->state->sandbox.rows->vdso;
        uint64_t image = old.size <= mapping->size ? compile_span(compiler, old) : 0;
        if (!image || !vdso_redirect(script_at(&compiler->script, image), old.size, new_address))
            return error_set(compiler->err, EBADMSG, "the vDSO of the kernel that it ran under is damaged");
        copy(compiler, image, old.size, mapping->start, steps);
    }
    add_step(steps, SYS_mprotect, mapping->start, mapping->size, mapping->protection);
    return 0;
}

static void set_layout(struct compiler *compiler, struct buffer *steps)
{
    const struct saved_process *process = compiler->process;
    struct prctl_mm_map layout = {
        .auxv = (__u64 *)compile_span(compiler, process->auxiliary_vector),
        .auxv_size = process->auxiliary_vector.size,
        .exe_fd = (uint32_t)(uint64_t)file_fd(compiler->zygote, process->executable),
    };
    memcpy(&layout, process->layout, sizeof process->layout);
    add_step(steps, SYS_prctl, PR_SET_MM, PR_SET_MM_MAP,
             script_add(&compiler->script, &layout, sizeof layout), sizeof layout);
}

int compile_memory(struct compiler *compiler, struct buffer *steps)
{
    const struct zygote *zygote = compiler->zygote;
    const struct state *state = compiler->state;
    struct region arena = zygote->plans[table_index(state->processes, compiler->process)].arena;

    /* The vDSO waits in the arena, since its old and new places may overlap. Another kernel's stays there. */
    uint64_t vdso_shift = arena.start + SCRIPT_MAX_BYTES - VDSO_MAX_BYTES - zygote->vdso[0].start;
    for (size_t i = 0; i < zygote->vdso_parts; i++)
        move(steps, zygote->vdso[i].start, zygote->vdso[i].size, zygote->vdso[i].start + vdso_shift);
    drop_the_zygote(compiler, arena, steps);

    const struct region *vdso = zygote->vdso;
    struct vdso own = vdso_of_this_kernel();
    bool is_same_kernel = state->sandbox.rows->vdso_checksum == vdso_checksum(own);
    range_for_each (mapping, state->mappings, compiler->process->mappings) {
        uint64_t staged_at = zygote->staged_at[table_index(state->mappings, mapping)];
        switch ((enum mapping_kind)mapping->kind) {
        case MAPPING_ANONYMOUS:
        case MAPPING_CODE:
            if (patch_of(zygote, mapping))
                apply_patch(compiler, mapping, staged_at, steps);
            else if (staged_at != mapping->start)
                move(steps, staged_at, mapping->size, mapping->start);
            break;
        case MAPPING_PRIVATE_FILE:
            map_private_file(compiler, mapping, staged_at, steps);
            break;
        case MAPPING_SHARED_FILE:
            add_step(steps, SYS_mmap, mapping->start, mapping->size, mapping->protection,
                     MAP_SHARED | MAP_FIXED, (uint64_t)file_fd(compiler->zygote, mapping->source),
                     mapping->file_offset);
            break;
        case MAPPING_KERNEL:
            if (!is_same_kernel) {
                if (map_old_vdso_part(compiler, mapping, (uintptr_t)own.bytes + vdso_shift, steps) < 0)
                    return error_result(compiler->err);
                continue;
            }
            if (vdso == zygote->vdso + zygote->vdso_parts || vdso->size != mapping->size)
                return error_set(compiler->err, ENOTSUP, "it ran under a kernel with another vDSO");
            move(steps, vdso->start + vdso_shift, vdso->size, mapping->start);
            vdso++;
            continue;
        case MAPPING_SYSTEM_V:
            attach(state, mapping, steps);
            break;
        }
        advise(mapping, steps);
    }
    table_for_each (node, state->nodes)
        if (node->sealing_pid == compiler->process->pid)
            add_step(steps, SYS_fcntl, (uint64_t)file_fd(compiler->zygote, node->sealing_file), F_ADD_SEALS,
                     node->seals);
    set_layout(compiler, steps);
    return 0;
}
