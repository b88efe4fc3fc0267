/* The open volumes, by number. */
#include "coppice/memory.h"
#include "programs/files/daemon.h"

#include <string.h>

#define NUMBER_COUNT (1U << (64 - INODE_BITS))

static struct {
    pthread_mutex_t lock;
    TABLE(struct served *) sorted; /* by number, so a new one mostly goes last */
    uint32_t last_number;
} volumes = {.lock = PTHREAD_MUTEX_INITIALIZER};

/* With the lock: the place of the first whose number is no lower. */
static uint32_t place_of(uint32_t number)
{
    uint32_t low = 0;
    for (uint32_t high = volumes.sorted.count; low < high;) {
        uint32_t middle = (low + high) / 2;
        if (volumes.sorted.rows[middle]->number < number)
            low = middle + 1;
        else
            high = middle;
    }
    return low;
}

static struct served *find_from(uint32_t number)
{
    uint32_t place = place_of(number);
    return place < volumes.sorted.count ? volumes.sorted.rows[place] : NULL;
}

static struct served *find(uint32_t number)
{
    struct served *served = find_from(number);
    return served && served->number == number ? served : NULL;
}

uint32_t served_open(const struct files_call *call)
{
    struct volume_options options = {.image_dir = call->image_dir,
                                     .sealed_dir = settings.sealed_dir,
                                     .own_dir = *call->own_dir ? call->own_dir : NULL,
                                     .limit_bytes = call->limit_bytes,
                                     .reserve_bytes = call->reserve_bytes,
                                     .shares_nodes = true};
    struct served *served = xcalloc(1, sizeof *served);
    *served = (struct served){.references = 1,
                              .opening = *call,
                              .lock = PTHREAD_MUTEX_INITIALIZER,
                              .volume = volume_open(&call->version, &options),
                              .is_restoring = call->is_restoring,
                              .committer_left = PTHREAD_COND_INITIALIZER};
    volume_keep_times(served->volume, call->is_restoring);

    pthread_mutex_lock(&volumes.lock);
    /* The kernel may still have nodes of a volume that was closed, so numbers come round as late as they can.
     */
    do
        served->number = volumes.last_number = volumes.last_number % (NUMBER_COUNT - 1) + 1;
    while (find(served->number));
    uint32_t place = place_of(served->number);
    struct served **last = table_add(volumes.sorted), **row = volumes.sorted.rows + place;
    memmove(row + 1, row, (size_t)(last - row) * sizeof(struct served *));
    *row = served;
    uint32_t number = served->number;
    pthread_mutex_unlock(&volumes.lock);
    return number;
}

void served_find_next(struct files_call *call)
{
    pthread_mutex_lock(&volumes.lock);
    const struct served *next = find_from(call->volume + 1);
    *call = next ? next->opening : (struct files_call){0};
    call->volume = next ? next->number : 0;
    pthread_mutex_unlock(&volumes.lock);
}

void served_unref(struct served *served)
{
    if (--served->references)
        return;
    volume_close(&served->volume);
    lookups_free(served);
    free(served->unloaded.numbers.rows);
    free(served->shown.numbers.rows);
    free(served->spoilt.numbers.rows);
    free(served->awaiting_commit.rows);
    free(served);
}

void served_leave(struct served **slot)
{
    struct served *served = take_pointer(slot);
    if (!served)
        return;
    pthread_mutex_unlock(&served->lock);
    served_unref(served);
}

struct served *served_enter(uint32_t number)
{
    pthread_mutex_lock(&volumes.lock);
    struct served *served = find(number);
    if (served)
        served->references++;
    pthread_mutex_unlock(&volumes.lock);
    if (served)
        pthread_mutex_lock(&served->lock);
    if (served && served->is_closed)
        served_leave(&served);
    return served;
}

/* The caller has entered it, and so holds another reference. */
void served_close(struct served *served)
{
    served->is_closed = true;
    pthread_mutex_lock(&volumes.lock);
    uint32_t place = place_of(served->number);
    struct served **row = volumes.sorted.rows + place;
    memmove(row, row + 1, (--volumes.sorted.count - place) * sizeof(struct served *));
    pthread_mutex_unlock(&volumes.lock);
    served->references--;
}

void served_visit_all(void (*visit)(struct served *served))
{
    TABLE(uint32_t) numbers = {0};
    pthread_mutex_lock(&volumes.lock);
    table_for_each (served, volumes.sorted)
        *table_add(numbers) = (*served)->number;
    pthread_mutex_unlock(&volumes.lock);
    table_for_each (number, numbers) {
        scoped(served_leave) struct served *served = served_enter(*number);
        if (served)
            visit(served);
    }
    free(numbers.rows);
}

static uint64_t *find_inode(const struct inode_list *list, uint64_t inode)
{
    table_for_each (number, list->numbers)
        if (*number == inode)
            return number;
    return NULL;
}

bool inode_list_has(const struct inode_list *list, uint64_t inode)
{
    return find_inode(list, inode);
}

void inode_list_remove(struct inode_list *list, uint64_t inode)
{
    uint64_t *number = find_inode(list, inode);
    if (number)
        *number = list->numbers.rows[--list->numbers.count];
}
