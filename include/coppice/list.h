/* A circular, doubly linked list whose links live inside its items. A head needs list_init; a link that is
 * zeroed or removed is in no list. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

struct list {
    struct list *previous;
    struct list *next;
};

#define container_of(pointer, type, member) ((type *)(void *)((char *)(pointer)-offsetof(type, member)))

/* The body may remove `item`, but no other. */
#define list_for_each(type, item, head, member) \
    for (type *item = list_first(head, type, member), *item##_next; \
         item && (item##_next = list_after(head, &item->member, type, member), true); item = item##_next)

/* Each gives an item, or NULL at the end. */
#define list_after(head, link, type, member) ((type *)list_item(head, (link)->next, offsetof(type, member)))
#define list_first(head, type, member) list_after(head, head, type, member)
#define list_pop(head, type, member) ((type *)list_item(head, list_take_first(head), offsetof(type, member)))

static inline void *list_item(const struct list *head, struct list *link, size_t offset)
{
    return link == head ? NULL : (char *)link - offset;
}

static inline void list_init(struct list *head)
{
    head->previous = head->next = head;
}

static inline bool list_is_empty(const struct list *head)
{
    return head->next == head;
}

static inline bool list_is_linked(const struct list *link)
{
    return link->next != NULL;
}

static inline void list_append(struct list *head, struct list *link)
{
    *link = (struct list){.previous = head->previous, .next = head};
    head->previous->next = link;
    head->previous = link;
}

/* Accepts a link that is in no list. */
static inline void list_remove(struct list *link)
{
    if (!link->next)
        return;
    link->previous->next = link->next;
    link->next->previous = link->previous;
    *link = (struct list){0};
}

/* Returns the head itself if the list is empty. */
static inline struct list *list_take_first(struct list *head)
{
    struct list *first = head->next;
    if (first != head) {
        head->next = first->next;
        first->next->previous = head;
        *first = (struct list){0};
    }
    return first;
}
