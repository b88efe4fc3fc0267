/* A B+tree that is copied on write. Nodes are not rebalanced: one goes when it is empty. */
#include "volume/btree.h"

#include "volume/internal.h"

#include <string.h>

struct path {
    int top;
    struct node *nodes[MAX_LEVELS]; /* by level */
    unsigned slots[MAX_LEVELS];     /* in the leaf, the first whose key is not before the one sought */
    bool found;
};

static size_t value_size(const union node_block *block, unsigned index)
{
    return value_end(block, index) - block->slots[index].start;
}

static size_t free_bytes(const union node_block *block)
{
    return value_end(block, block->count) - offsetof(union node_block, slots) -
           block->count * sizeof(struct node_slot);
}

static struct block_address child_at(const union node_block *block, unsigned index)
{
    struct block_address address;
    memcpy(&address, block->bytes + block->slots[index].start, sizeof address);
    return address;
}

static void insert_slot(union node_block *block, unsigned index, struct key key, const void *value,
                        size_t size)
{
    uint32_t lowest = value_end(block, block->count), end = value_end(block, index);
    memmove(block->bytes + lowest - size, block->bytes + lowest, end - lowest);
    for (unsigned i = block->count++; i > index; i--) {
        block->slots[i] = block->slots[i - 1];
        block->slots[i].start -= (uint32_t)size;
    }
    block->slots[index] = (struct node_slot){key.item, key.index, end - (uint32_t)size};
    memcpy(block->bytes + end - size, value, size);
}

/* Leaves no trace of it, since segments are exported. */
static void remove_slot(union node_block *block, unsigned index)
{
    uint32_t lowest = value_end(block, block->count), size = (uint32_t)value_size(block, index);
    memmove(block->bytes + lowest + size, block->bytes + lowest, block->slots[index].start - lowest);
    memset(block->bytes + lowest, 0, size);
    block->count--;
    for (unsigned i = index; i < block->count; i++) {
        block->slots[i] = block->slots[i + 1];
        block->slots[i].start += size;
    }
    block->slots[block->count] = (struct node_slot){0};
}

/* How many of its keys are not after this one. */
static unsigned rank(const union node_block *block, struct key key)
{
    unsigned low = 0, high = block->count;
    while (low < high) {
        unsigned middle = (low + high) / 2;
        if (key_is_before(key, slot_key(&block->slots[middle])))
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static int descend(struct volume *volume, struct key key, struct path *path)
{
    nodes_trim(volume);
    struct node *node = node_load(volume, volume->version.root, ANY_LEVEL);
    path->top = node ? node->block->level : 0;
    for (int level = path->top; node && level > 0; level--) {
        path->nodes[level] = node;
        path->slots[level] = rank(node->block, key) - 1;
        node = node_load(volume, child_at(node->block, path->slots[level]), level - 1);
    }
    if (!node)
        return -EIO;
    unsigned index = rank(node->block, key);
    path->found = index && !key_is_before(slot_key(&node->block->slots[index - 1]), key);
    path->nodes[0] = node;
    path->slots[0] = index - path->found;
    return 0;
}

static void read_record(const union node_block *leaf, unsigned index, struct record *out)
{
    out->key = slot_key(&leaf->slots[index]);
    out->size = value_size(leaf, index);
    memcpy(out->value, leaf->bytes + leaf->slots[index].start, out->size);
}

int tree_get(struct volume *volume, struct key key, struct record *out)
{
    struct path path;
    int r = descend(volume, key, &path);
    if (r < 0 || !path.found)
        return r < 0 ? r : -ENOENT;
    read_record(path.nodes[0]->block, path.slots[0], out);
    return 0;
}

static int go_to_next_leaf(struct volume *volume, uint64_t item, struct path *path)
{
    int level = 1;
    while (level <= path->top && path->slots[level] + 1 == path->nodes[level]->block->count)
        level++;
    if (level > path->top || path->nodes[level]->block->slots[++path->slots[level]].item > item)
        return -ENOENT;
    for (; level > 0; level--) {
        struct block_address child = child_at(path->nodes[level]->block, path->slots[level]);
        if (!(path->nodes[level - 1] = node_load(volume, child, level - 1)))
            return -EIO;
        path->slots[level - 1] = 0;
    }
    return 0;
}

int tree_next(struct volume *volume, struct key from, struct record *out)
{
    struct path path;
    int r = descend(volume, from, &path);
    if (r == 0 && path.slots[0] == path.nodes[0]->block->count)
        r = go_to_next_leaf(volume, from.item, &path);
    if (r < 0)
        return r;
    read_record(path.nodes[0]->block, path.slots[0], out);
    if (key_is_before(out->key, from))
        return volume_damaged(volume, "its records are out of order");
    return out->key.item == from.item ? 0 : -ENOENT;
}

int tree_passes(struct volume *volume, struct key key, struct block_address address)
{
    struct path path;
    int r = descend(volume, key, &path);
    for (int level = 0; r == 0 && level <= path.top; level++)
        r = memcmp(&path.nodes[level]->address, &address, sizeof address) == 0;
    return r;
}

static int descend_to_write(struct volume *volume, struct key key, struct path *path)
{
    int r = descend(volume, key, path);
    if (r < 0)
        return r;
    void *reference = &volume->version.root;
    for (int level = path->top; level >= 0; level--) {
        struct node *node = node_make_writable(volume, path->nodes[level]);
        if (!node)
            return -EIO;
        memcpy(reference, &node->address, sizeof node->address);
        if (level)
            reference = node->block->bytes + node->block->slots[path->slots[level]].start;
    }
    return 0;
}

int tree_touch(struct volume *volume, struct key key)
{
    return descend_to_write(volume, key, &(struct path){0});
}

/* New files come at the end of the tree, so a node that overflows at its end stays full. */
static unsigned split_point(const union node_block *block, unsigned index)
{
    if (index == block->count)
        return index;
    unsigned point = 1;
    while (point + 1 < block->count &&
           BLOCK_BYTES - value_end(block, point) + point * sizeof(struct node_slot) < BLOCK_BYTES / 2)
        point++;
    return point;
}

static int grow(struct volume *volume, struct path *path)
{
    struct node *old = path->nodes[path->top];
    struct node *root = path->top + 1 < MAX_LEVELS ? node_create(volume, (unsigned)path->top + 1) : NULL;
    if (!root)
        return volume_damaged(volume, "its tree is too deep");
    insert_slot(root->block, 0, (struct key){0}, &old->address, sizeof old->address);
    volume->version.root = root->address;
    path->nodes[++path->top] = root;
    path->slots[path->top] = 0;
    return 0;
}

static int insert(struct volume *volume, struct path *path, int level, unsigned index, struct key key,
                  const void *value, size_t size)
{
    union node_block *left = path->nodes[level]->block;
    if (free_bytes(left) >= size + sizeof(struct node_slot)) {
        insert_slot(left, index, key, value, size);
        return 0;
    }
    struct node *sibling = node_create(volume, (unsigned)level);
    if (!sibling || (level == path->top && grow(volume, path) < 0))
        return -EIO;
    union node_block *right = sibling->block;
    unsigned point = split_point(left, index);
    for (unsigned i = point; i < left->count; i++)
        insert_slot(right, i - point, slot_key(&left->slots[i]), left->bytes + left->slots[i].start,
                    value_size(left, i));
    while (left->count > point)
        remove_slot(left, left->count - 1U);
    if (index < point)
        insert_slot(left, index, key, value, size);
    else
        insert_slot(right, index - point, key, value, size);

    struct key lowest = slot_key(&right->slots[0]);
    if (level)
        right->slots[0].item = right->slots[0].index = 0;
    return insert(volume, path, level + 1, path->slots[level + 1] + 1, lowest, &sibling->address,
                  sizeof sibling->address);
}

_Static_assert(BLOCK_BYTES / 2 + 2 * (MAX_VALUE_BYTES + sizeof(struct node_slot)) <=
                   BLOCK_BYTES - offsetof(union node_block, slots),
               "either half of a split has room for the new record");

int tree_put(struct volume *volume, struct key key, const void *value, size_t size)
{
    struct path path;
    int r = descend_to_write(volume, key, &path);
    if (r < 0)
        return r;
    union node_block *leaf = path.nodes[0]->block;
    if (path.found && value_size(leaf, path.slots[0]) == size) {
        memcpy(leaf->bytes + leaf->slots[path.slots[0]].start, value, size);
        return 0;
    }
    if (path.found)
        remove_slot(leaf, path.slots[0]);
    return insert(volume, &path, 0, path.slots[0], key, value, size);
}

int tree_delete(struct volume *volume, struct key key)
{
    struct path path;
    int r = descend_to_write(volume, key, &path), level = 0;
    if (r < 0 || !path.found)
        return r < 0 ? r : volume_damaged(volume, "a record of inode %lu is missing", key_inode(key));
    for (; level < path.top && path.nodes[level]->block->count == 1; level++)
        node_release(volume, path.nodes[level]);
    union node_block *block = path.nodes[level]->block;
    if (block->count == 1)
        return volume_damaged(volume, "it has no root folder");
    remove_slot(block, path.slots[level]);
    if (level)
        block->slots[0].item = block->slots[0].index = 0;
    if (level && level == path.top && block->count == 1) {
        volume->version.root = child_at(block, 0);
        node_release(volume, path.nodes[level]);
    }
    return 0;
}

/* Checking each node's range keeps one that is reachable twice from making the walk endless. */
static int walk(struct volume *volume, const struct tree_visitor *visitor, struct block_address address,
                int level, struct key lowest, struct key end)
{
    int r = visitor->node(visitor->context, address, lowest);
    if (r <= 0)
        return r;
    nodes_trim(volume);
    const struct node *node = node_load(volume, address, level);
    if (!node)
        return -EIO;
    const union node_block block = *node->block;
    for (unsigned i = 0; r >= 0 && i < block.count; i++) {
        struct key key = block.level && !i ? lowest : slot_key(&block.slots[i]);
        if (key_is_before(key, lowest) || !key_is_before(key, end))
            return volume_damaged(volume, "its records are out of order");
        if (block.level) {
            r = walk(volume, visitor, child_at(&block, i), block.level - 1, key,
                     i + 1 < block.count ? slot_key(&block.slots[i + 1]) : end);
            continue;
        }
        struct record record;
        read_record(&block, i, &record);
        r = visitor->record(visitor->context, &record);
    }
    return r < 0 ? r : 0;
}

int tree_walk(struct volume *volume, struct block_address root, const struct tree_visitor *visitor)
{
    return walk(volume, visitor, root, ANY_LEVEL, (struct key){0}, (struct key){UINT64_MAX, UINT64_MAX});
}
