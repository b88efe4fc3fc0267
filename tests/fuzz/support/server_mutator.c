/* Changes a script a whole step at a time, which is what finds the orders of events that nobody foresaw. */
#include "input.h"

size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t max_size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed);
size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t max_size, unsigned seed);

static const char UPSETS[] = "%j\n%p\n%x\n%f\n%k0\n%k1\n%u1\n%t1\n%t3\n%t5\n%aA0#5`no`\n"
                             "%hDELETE /sandboxes/${sandboxID}\n"
                             "%hPOST /sandboxes/${sandboxID}/pause\n"
                             "%hPOST /sandboxes/${sandboxID}/fork\n"
                             "%hPOST /sandboxes/${sandboxID}/connect\n\n{\"timeout\":9}\n";

/* The step around a random byte, with its newline. */
static struct wire_reader random_step(const void *script, size_t size, unsigned *seed)
{
    const char *bytes = script;
    size_t start = size ? (size_t)rand_r(seed) % size : 0;
    while (start && memcmp(bytes + start - 1, "\n%", 2) != 0)
        start--;
    const char *next = memmem(bytes + start, size - start, "\n%", 2);
    return (struct wire_reader){.next = bytes + start,
                                .left = next ? (size_t)(next + 1 - bytes) - start : size - start};
}

/* Puts `step` in front of a random step, or in its place. */
static size_t insert_step(uint8_t *script, size_t size, size_t max_size, struct wire_reader step,
                          bool replaces, unsigned *seed)
{
    struct wire_reader old = random_step(script, size, seed);
    size_t before = (size_t)(old.next - (char *)script), after = before + (replaces ? old.left : 0);
    scoped_buffer struct buffer out = {0};
    buffer_append(&out, script, before);
    buffer_append(&out, step.next, step.left);
    buffer_append(&out, script + after, size - after);
    if (!out.length || out.length > max_size)
        return size;
    memcpy(script, out.data, out.length);
    return out.length;
}

size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t max_size, unsigned seed)
{
    switch (rand_r(&seed) % 6) {
    case 0:
        return insert_step(data, size, max_size, (struct wire_reader){.next = ""}, true, &seed);
    case 1:
        return insert_step(data, size, max_size, random_step(data, size, &seed), false, &seed);
    case 2:
    case 3:
        return insert_step(data, size, max_size, random_step(UPSETS, sizeof UPSETS - 1, &seed), false, &seed);
    default:
        return LLVMFuzzerMutate(data, size, max_size);
    }
}

size_t LLVMFuzzerCustomCrossOver(const uint8_t *first, size_t first_size, const uint8_t *second,
                                 size_t second_size, uint8_t *out, size_t max_size, unsigned seed)
{
    size_t size = first_size < max_size ? first_size : max_size;
    memcpy(out, first, size);
    return insert_step(out, size, max_size, random_step(second, second_size, &seed), false, &seed);
}
