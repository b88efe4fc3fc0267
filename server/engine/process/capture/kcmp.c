#include "engine/process/capture/kcmp.h"

#include "coppice/memory.h"
#include "engine/process/shared/state/state.h"

#include <search.h>
#include <sys/syscall.h>

struct member {
    struct kcmp_key key;
    uint32_t row;
};

/* An object that cannot be compared, since its task was killed, equals nothing. */
static int compare(const void *wanted_address, const void *known_address)
{
    const struct kcmp_key *wanted = wanted_address, *known = known_address;
    if (wanted->kind != known->kind)
        return wanted->kind - known->kind;
    if (wanted->inode != known->inode)
        return wanted->inode < known->inode ? -1 : 1;
    long order = wanted->target
                     ? syscall(SYS_kcmp, known->pid, wanted->pid, KCMP_EPOLL_TFD, known->fd, wanted->target)
                     : syscall(SYS_kcmp, known->pid, wanted->pid, known->kind, known->fd, wanted->fd);
    return order == 0 ? 0 : order == 1 ? 1 : -1;
}

uint32_t kcmp_find(const struct kcmp_set *set, struct kcmp_key key)
{
    struct member *const *found = tfind(&key, &set->root, compare);
    return found ? (*found)->row : NO_ROW;
}

void kcmp_add(struct kcmp_set *set, struct kcmp_key key, uint32_t row)
{
    struct member *member = xcalloc(1, sizeof *member);
    *member = (struct member){key, row};
    struct member **place = tsearch(member, &set->root, compare);
    if (!place)
        abort();
    if (*place != member)
        free(member);
}

void kcmp_free(struct kcmp_set *set)
{
    tdestroy(take_pointer(&set->root), free);
}
