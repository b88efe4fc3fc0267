/* What a sandbox may reach. Pure functions; addresses are IPv4 in host order. */
#pragma once

#include "coppice/egress.h"

#include <stddef.h>
#include <stdint.h>

#define NAME_MAX_LENGTH 253

struct range {
    uint32_t network, mask;
};

/* Entries for IPv6 are checked and left out, since no IPv6 is carried. */
struct rule_list {
    struct range *ranges;
    size_t range_count;
    char **names; /* in lowercase */
    size_t name_count;
};

/* Fills a zeroed *list, which the caller frees whatever the outcome. `text` may be NULL. */
int rule_list_parse(struct rule_list *list, const char *text, bool takes_names, struct error *err);
void rule_list_free(struct rule_list *list);

struct policy {
    struct rule_list operator_allow, operator_deny;
    struct rule_list allow, deny;
    bool no_internet;
};

/* What is known of an address, beyond its number. */
struct destination {
    uint32_t address;
    bool is_host;
    bool has_allowed_name; /* it came in an answer for a name in `allow` */
};

bool policy_allows(const struct policy *policy, struct destination destination);
/* Whether only the names in `allow` may be looked up. Queries for others would carry data out. */
bool policy_limits_names(const struct policy *policy);
bool policy_allows_lookup(const struct policy *policy, const char *name);

/* `rule` is a name, or *.name for every name below it. */
bool name_matches(const char *rule, const char *name);
