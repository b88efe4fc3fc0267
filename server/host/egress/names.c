#include "host/egress/names.h"

#include <openssl/sha.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PERIOD_S 3600
#define FOREVER (-1)

/* A sandbox can choose both a name and its address, so the hash must withstand forgery. */
static uint64_t tag_of(const char *rule, uint32_t address, int64_t period)
{
    char text[NAME_MAX_LENGTH + 64];
    snprintf(text, sizeof text, "%u %lld %s", address, (long long)period, rule);
    unsigned char digest[SHA256_DIGEST_LENGTH];
    if (!SHA256((const unsigned char *)text, strlen(text), digest))
        abort();
    uint64_t tag;
    memcpy(&tag, digest, sizeof tag);
    return tag;
}

static bool holds(const struct name_record *record, uint64_t tag)
{
    unsigned count = record->count;
    for (unsigned i = 0; i < count && i < NAME_RECORD_SIZE; i++)
        if (record->tags[i] == tag)
            return true;
    return false;
}

static void add(struct name_record *record, uint64_t tag)
{
    if (!holds(record, tag))
        record->tags[record->count++ % NAME_RECORD_SIZE] = tag;
}

void names_learn(struct names names, const struct rule_list *rules, const char *name, uint32_t address,
                 int64_t now_s)
{
    /* Under every rule that could match it, since the rules may change while a connection is open. */
    add(names.own, tag_of(name, address, FOREVER));
    for (const char *dot = strchr(name, '.'); dot; dot = strchr(dot + 1, '.')) {
        char wildcard[NAME_MAX_LENGTH + 2];
        snprintf(wildcard, sizeof wildcard, "*%s", dot);
        add(names.own, tag_of(wildcard, address, FOREVER));
    }
    for (size_t i = 0; i < rules->name_count; i++)
        if (name_matches(rules->names[i], name))
            add(names.shared, tag_of(rules->names[i], address, now_s / PERIOD_S));
}

bool names_cover(struct names names, const struct rule_list *rules, uint32_t address, int64_t now_s)
{
    for (size_t i = 0; i < rules->name_count; i++)
        if (holds(names.own, tag_of(rules->names[i], address, FOREVER)))
            return true;
    for (size_t i = 0; i < rules->name_count; i++)
        for (int64_t age = 0; age < 2; age++)
            if (holds(names.shared, tag_of(rules->names[i], address, now_s / PERIOD_S - age))) {
                add(names.own, tag_of(rules->names[i], address, FOREVER));
                return true;
            }
    return false;
}
