#include "engine/process/layers/inventory.h"

#include "coppice/memory.h"

#include <search.h>
#include <string.h>

static int compare_keys(const void *a, const void *b)
{
    return file_key_compare(a, b);
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static void free_inode(void *opaque)
{
    struct inode *inode = opaque;
    if (inode->folder) {
        attributes_free(&inode->folder->attributes);
        marks_free(&inode->folder->marks);
        free(inode->folder);
    }
    free(inode);
}

static void keep(void *entry)
{
    (void)entry;
}

void inventory_free(struct inventory *inventory)
{
    if (!inventory)
        return;
    table_for_each (entry, inventory->entries) {
        tdestroy((*entry)->children, keep);
        free(*entry);
    }
    free(inventory->entries.rows);
    tdestroy(inventory->inodes, free_inode);
    free(inventory);
}

struct inode *inventory_find(const struct inventory *inventory, struct file_key key)
{
    struct inode **slot = inventory ? tfind(&key, &inventory->inodes, compare_keys) : NULL;
    return slot ? *slot : NULL;
}

struct inode *inventory_add_inode(struct inventory *inventory, struct file_key key, bool folder)
{
    struct inode *inode = xcalloc(1, sizeof *inode);
    inode->key = key;
    inode->serial = inventory->inode_count++;
    inode->folder = folder ? xcalloc(1, sizeof *inode->folder) : NULL;
    if (!tsearch(inode, &inventory->inodes, compare_keys))
        abort();
    return inode;
}

struct dir_entry *inventory_add_entry(struct inventory *inventory, struct dir_entry *parent, const char *name,
                                      struct inode *inode)
{
    size_t name_size = strlen(name) + 1;
    struct dir_entry *entry = xcalloc(1, sizeof *entry + name_size);
    *entry = (struct dir_entry){.name = memcpy(entry + 1, name, name_size), .parent = parent, .inode = inode};
    entry->serial = inventory->entries.count;
    *table_add(inventory->entries) = entry;
    if (inode) {
        entry->next_name = inode->names;
        inode->names = entry;
    }

    struct dir_entry *replaced = parent ? entry_find(parent, name) : inventory->root;
    if (replaced)
        entry_remove(replaced);
    if (!parent)
        inventory->root = entry;
    else if (!tsearch(entry, &parent->children, compare_names))
        abort();
    return entry;
}

struct dir_entry *inventory_resolve(const struct inventory *inventory, const char *path)
{
    scoped_free char *names = xstrdup(path);
    struct dir_entry *entry = inventory->root;
    for (char *rest = names, *name; (name = strsep(&rest, "/"));)
        if (*name)
            entry = entry_find(entry, name);
    return entry;
}

struct dir_entry *entry_find(const struct dir_entry *folder, const char *name)
{
    struct dir_entry **slot = folder ? tfind(&name, &folder->children, compare_names) : NULL;
    return slot ? *slot : NULL;
}

void entry_remove(struct dir_entry *entry)
{
    entry->removed = true;
    if (entry->parent)
        tdelete(entry, &entry->parent->children, compare_names);
}

bool entry_is_live(const struct dir_entry *entry)
{
    while (entry && !entry->removed)
        entry = entry->parent;
    return !entry;
}

unsigned entry_depth(const struct dir_entry *entry)
{
    unsigned depth = 0;
    for (; entry->parent; entry = entry->parent)
        depth++;
    return depth;
}

char *entry_path(const struct dir_entry *entry)
{
    if (!entry->parent)
        return xstrdup("");
    scoped_free char *folder = entry_path(entry->parent);
    return xasprintf("%s/%s", folder, entry->name);
}

static void add_to_listing(const void *slot, VISIT visit, void *opaque)
{
    struct listing *listing = opaque;
    if (visit == postorder || visit == leaf)
        *table_add(listing->entries) = *(struct dir_entry *const *)slot;
}

struct listing entry_list(const struct dir_entry *folder)
{
    struct listing listing = {0};
    if (folder)
        twalk_r(folder->children, add_to_listing, &listing);
    return listing;
}

static int compare_serials(const void *left, const void *right)
{
    const struct dir_entry *const *a = left, *const *b = right;
    return ((*a)->serial > (*b)->serial) - ((*a)->serial < (*b)->serial);
}

void listing_sort_as_found(struct listing *listing)
{
    if (listing->entries.count)
        qsort(listing->entries.rows, listing->entries.count, sizeof *listing->entries.rows, compare_serials);
}

void listing_free(struct listing *listing)
{
    free(listing->entries.rows);
}
