/* The nodes that a volume has used lately, or changed. */
#include "coppice/fs.h"
#include "coppice/memory.h"
#include "volume/btree.h"
#include "volume/internal.h"

#include <string.h>
#include <zlib.h>

#define MAX_CACHED_NODES 384

static struct node **bucket_of(struct node_cache *cache, struct block_address address)
{
    return &cache->buckets[(address.block + 61 * address.segment) % CACHE_BUCKETS];
}

static void add(struct volume *volume, struct node *node)
{
    if (!volume->cache) {
        volume->cache = xcalloc(1, sizeof *volume->cache);
        list_init(&volume->cache->nodes);
    }
    struct node **bucket = bucket_of(volume->cache, node->address);
    node->next_in_bucket = *bucket;
    *bucket = node;
    list_append(&volume->cache->nodes, &node->link);
    volume->cache->count++;
}

static void take_out(struct node_cache *cache, struct node *node)
{
    struct node **place = bucket_of(cache, node->address);
    while (*place != node)
        place = &(*place)->next_in_bucket;
    *place = node->next_in_bucket;
    list_remove(&node->link);
    cache->count--;
}

static struct node *find(struct node_cache *cache, struct block_address address)
{
    struct node *node = cache ? *bucket_of(cache, address) : NULL;
    while (node && (node->address.block != address.block || node->address.segment != address.segment))
        node = node->next_in_bucket;
    if (node) {
        list_remove(&node->link);
        list_append(&cache->nodes, &node->link);
    }
    return node;
}

static uint32_t checksum(const struct node *node)
{
    const size_t skipped = sizeof node->block->checksum;
    return (uint32_t)crc32_z(node->address.block, (const Bytef *)node->block->bytes + skipped,
                             BLOCK_BYTES - skipped);
}

/* Since no sealed node can refer to a later segment, all that refers to the open one was written here. */
static bool value_is_valid(const struct node *node, unsigned index)
{
    const union node_block *block = node->block;
    const struct node_slot *slot = &block->slots[index];
    size_t size = value_end(block, index) - slot->start;
    if (!block->level && key_kind(slot_key(slot)) != RECORD_EXTENT)
        return size <= MAX_VALUE_BYTES;
    struct stored_extent extent = {.count = 1};
    if (size != (block->level ? sizeof extent.address : sizeof extent))
        return false;
    memcpy(&extent, block->bytes + slot->start, size);
    return extent.address.segment <= node->address.segment && extent.count &&
           extent.count <= UINT32_MAX - extent.address.block &&
           (block->level || (extent.count - 1 <= slot->index && slot->index < MAX_FILE_BYTES / BLOCK_BYTES));
}

static bool is_valid(const struct node *node)
{
    const union node_block *block = node->block;
    if (block->checksum != checksum(node) || block->level >= MAX_LEVELS || !block->count ||
        block->count > ARRAY_LENGTH(block->slots) ||
        (block->level && (block->slots[0].item || block->slots[0].index)))
        return false;
    size_t slots_end = offsetof(union node_block, slots) + block->count * sizeof(struct node_slot);
    for (unsigned i = 0; i < block->count; i++)
        if (block->slots[i].start < slots_end || block->slots[i].start > value_end(block, i) ||
            (i && !key_is_before(slot_key(&block->slots[i - 1]), slot_key(&block->slots[i]))) ||
            !value_is_valid(node, i))
            return false;
    return true;
}

static void free_node(struct node *node)
{
    if (node->is_shared)
        sealed_node_release(node->block);
    else
        free(node->block);
    free(node);
}

static union node_block *copy_block(const union node_block *block)
{
    return memcpy(xreallocarray(NULL, 1, sizeof *block), block, sizeof *block);
}

static struct node *read_node(struct volume *volume, struct block_address address)
{
    const struct segment *segment = version_segment(&volume->version, address.segment);
    struct sealed_name name = {segment ? segment->id : 0, address.block,
                               address.segment ? "" : volume->image_dir};
    struct node node = {.address = address,
                        .is_shared =
                            segment && volume->shares_nodes && address.segment < volume->first_own_segment};
    if (!node.is_shared || !(node.block = sealed_node_find(name))) {
        union node_block block;
        node.block = &block;
        if (blocks_read(volume, address, 0, &block, BLOCK_BYTES) < 0 || !is_valid(&node))
            return NULL;
        node.block = node.is_shared ? sealed_node_add(name, &block) : copy_block(&block);
    }
    struct node *kept = memcpy(xcalloc(1, sizeof node), &node, sizeof node);
    add(volume, kept);
    return kept;
}

struct node *node_load(struct volume *volume, struct block_address address, int level)
{
    struct node *node = find(volume->cache, address);
    if ((node || (node = read_node(volume, address))) && (level == ANY_LEVEL || node->block->level == level))
        return node;
    volume_damaged(volume, "block %u of segment %u is not what was written", address.block, address.segment);
    return NULL;
}

struct node *node_create(struct volume *volume, unsigned level)
{
    struct block_address address;
    if (spare_take(volume, &address) < 0)
        return NULL;
    struct node *node = xcalloc(1, sizeof *node);
    node->address = address;
    node->is_dirty = true;
    node->block = xcalloc(1, sizeof *node->block);
    node->block->level = (uint16_t)level;
    add(volume, node);
    return node;
}

struct node *node_make_writable(struct volume *volume, struct node *node)
{
    if (!segment_is_open(volume, node->address.segment) ||
        volume->space.states[node->address.block] != BLOCK_FRESH) {
        struct block_address address;
        if (spare_take(volume, &address) < 0)
            return NULL;
        take_out(volume->cache, node);
        blocks_release(volume, node->address, 1);
        node->address = address;
        add(volume, node);
    }
    if (node->is_shared) {
        union node_block *shared = node->block;
        node->block = copy_block(shared);
        node->is_shared = false;
        sealed_node_release(shared);
    }
    node->is_dirty = true;
    return node;
}

void node_release(struct volume *volume, struct node *node)
{
    take_out(volume->cache, node);
    blocks_release(volume, node->address, 1);
    free_node(node);
}

static int write_node(struct volume *volume, struct node *node)
{
    if (!node->is_dirty)
        return 0;
    node->block->checksum = checksum(node);
    int fd = segment_fd(volume, node->address.segment);
    if (fd < 0 || pwrite_all(fd, node->block, BLOCK_BYTES, (off_t)node->address.block * BLOCK_BYTES) < 0)
        return fd < 0 ? fd : -errno;
    node->is_dirty = false;
    return 0;
}

/* A node that cannot be written stays, and volume_prepare then refuses to make more. */
int nodes_trim(struct volume *volume)
{
    while (volume->cache && volume->cache->count > MAX_CACHED_NODES) {
        struct node *node = list_first(&volume->cache->nodes, struct node, link);
        int r = write_node(volume, node);
        if (r < 0)
            return r;
        take_out(volume->cache, node);
        free_node(node);
    }
    return 0;
}

int nodes_flush(struct volume *volume)
{
    int r = volume_fault(volume) ? -EIO : 0;
    if (volume->cache)
        list_for_each (struct node, node, &volume->cache->nodes, link)
            r = r < 0 ? r : write_node(volume, node);
    return r;
}

void nodes_forget(struct volume *volume)
{
    scoped_free struct node_cache *cache = take_pointer(&volume->cache);
    if (cache)
        list_for_each (struct node, node, &cache->nodes, link)
            free_node(node);
}
