/* A tracee that only computes never shows whether its system calls are traced. So while it is held, the code
 * that it will run next is replaced for a moment with a call to pause. It then stops at the entry or falls
 * asleep.
 *
 * Threads that are close together share one such call, at the end of a run of no-ops. */
#include "coppice/fs.h"
#include "engine/process/capture/tracing/tracee.h"

#include <string.h>
#include <sys/param.h>

#define NO_OP 0x90
#define RED_ZONE_BYTES 128
#define SAVING_BYTES 9

static const uint8_t CODE[] = {
    0x48, 0x8d,      0x64, 0x24, 0x80, /* lea -128(%rsp), %rsp */
    0x50, 0x51,      0x41, 0x53,       /* push %rax; push %rcx; push %r11 */
    0xb8, SYS_pause, 0,    0,    0,    /* mov $SYS_pause, %eax */
    0x0f, 0x05,                        /* syscall */
};

static off_t words_address(const struct lure *lure)
{
    return (off_t)(lure->stack - RED_ZONE_BYTES - sizeof lure->stack_words);
}

static bool are_together(const struct tracee *one, const struct tracee *other)
{
    return other->lure.counter && task_of(&one->lender)->pid == task_of(&other->lender)->pid;
}

/* Widens a lure until it has every other that it would overlap. */
static void find_extent(const struct tracing *tracing, struct tracee *tracee)
{
    struct lure *lure = &tracee->lure;
    lure->start = lure->counter;
    lure->end = lure->counter + sizeof CODE;
    for (uint64_t size = 0; size != lure->end - lure->start;) {
        size = lure->end - lure->start;
        table_for_each (other, tracing->tracees) {
            uint64_t at = other->lure.counter;
            if (are_together(tracee, other) && at < lure->end && at + sizeof CODE > lure->start) {
                lure->start = MIN(lure->start, at);
                lure->end = MAX(lure->end, at + sizeof CODE);
            }
        }
    }
}

static bool is_laid(const struct tracing *tracing, const struct tracee *tracee)
{
    table_for_each (other, tracing->tracees)
        if (are_together(tracee, other) && other->lure.start == tracee->lure.start && other->lure.code.length)
            return true;
    return false;
}

static bool lay(const struct tracing *tracing, struct tracee *tracee)
{
    struct lure *lure = &tracee->lure;
    if (lender_open(&tracee->lender, &(struct error){0}) < 0)
        return false;
    int memory_fd = tracee->lender.subject.memory_fd;
    if (pread_all(memory_fd, lure->stack_words, sizeof lure->stack_words, words_address(lure)) < 0)
        return false;
    if (is_laid(tracing, tracee))
        return true;
    size_t size = lure->end - lure->start;
    if (pread_all(memory_fd, buffer_reserve(&lure->code, size), size, (off_t)lure->start) < 0)
        return false;
    buffer_commit(&lure->code, size);

    scoped_buffer struct buffer code = {0};
    while (code.length < size - sizeof CODE)
        buffer_append(&code, &(uint8_t){NO_OP}, 1);
    buffer_append(&code, CODE, sizeof CODE);
    return pwrite_all(memory_fd, code.data, size, (off_t)lure->start) == 0;
}

void lures_lay(struct tracing *tracing)
{
    bool failed = false;
    table_for_each (tracee, tracing->tracees) {
        if (failed || !tracee->lure.counter)
            continue;
        find_extent(tracing, tracee);
        failed = !lay(tracing, tracee);
    }
    /* A thread without a lure could run into the middle of another's. */
    if (failed)
        lures_remove(tracing);
}

bool lure_undo(struct tracee *tracee)
{
    const struct lure *lure = &tracee->lure;
    struct user_regs_struct *r = &task_of(&tracee->lender)->registers.general;
    int memory_fd = tracee->lender.subject.memory_fd;
    if (r->rip < lure->start || r->rip > lure->end)
        return false;
    uint64_t words[3];
    if (r->rip >= lure->end - sizeof CODE + SAVING_BYTES &&
        pread_all(memory_fd, words, sizeof words, words_address(lure)) == 0)
        r->r11 = words[0], r->rcx = words[1], r->rax = words[2];
    pwrite_all(memory_fd, lure->stack_words, sizeof lure->stack_words, words_address(lure));
    r->rip = lure->counter, r->rsp = lure->stack, r->orig_rax = (uint64_t)-1;
    return true;
}

void lures_remove(struct tracing *tracing)
{
    table_for_each (tracee, tracing->tracees) {
        struct lure *lure = &tracee->lure;
        pwrite_all(tracee->lender.subject.memory_fd, lure->code.data, lure->code.length, (off_t)lure->start);
        buffer_free(&lure->code);
        *lure = (struct lure){0};
    }
}
