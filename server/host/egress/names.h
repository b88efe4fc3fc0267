/* Which addresses the name server has given for which names, so that a rule can name a domain.
 *
 * A gateway remembers every answer that it relayed. A forked or resumed program may use an address that it
 * looked up through another gateway, so answers for allowed names also go, for an hour or two, into a record
 * that all gateways share. Records hold only hashes, so that one shows nothing of others' traffic. */
#pragma once

#include "host/egress/policy.h"

#include <stdatomic.h>

#define NAME_RECORD_SIZE 16384

/* The oldest entries give way. Zeroed, it is empty. */
struct name_record {
    atomic_uint count;
    _Atomic uint64_t tags[NAME_RECORD_SIZE];
};

struct names {
    struct name_record *own, *shared;
};

void names_learn(struct names names, const struct rule_list *rules, const char *name, uint32_t address,
                 int64_t now_s);
/* Whether the address belongs to a name that one of the rules matches. */
bool names_cover(struct names names, const struct rule_list *rules, uint32_t address, int64_t now_s);
