#include "core/sandbox/size.h"

struct sandbox_size size_with(struct sandbox_size usual, struct sandbox_size asked)
{
    return (struct sandbox_size){asked.memory_mib ? asked.memory_mib : usual.memory_mib,
                                 asked.cpus ? asked.cpus : usual.cpus};
}

void size_describe(cJSON *record, struct sandbox_size size)
{
    cJSON_AddNumberToObject(record, "memory_mib", size.memory_mib);
    cJSON_AddNumberToObject(record, "cpus", size.cpus);
}

static uint32_t read_member(const cJSON *record, const char *name, uint32_t max)
{
    double value = cJSON_GetNumberValue(cJSON_GetObjectItem(record, name));
    return value > 0 && value <= max ? (uint32_t)value : 0;
}

struct sandbox_size size_read(const cJSON *record)
{
    return (struct sandbox_size){read_member(record, "memory_mib", LIMIT_MAX_MEMORY_MIB),
                                 read_member(record, "cpus", LIMIT_MAX_CPUS)};
}
