#include "host/egress/policy.h"

#include "coppice/memory.h"
#include "coppice/text.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <string.h>

#define ADDRESS(a, b, c, d) ((uint32_t)(a) << 24 | (b) << 16 | (c) << 8 | (d))
#define MASK(bits) ((uint32_t)(UINT64_MAX << (32 - (bits))))
#define MAX_LABEL_LENGTH 63
/* E2B's sandboxes resolve through it, so rules written for them allow it to mean "allow DNS". */
#define E2B_NAME_SERVER ADDRESS(8, 8, 8, 8)

/* These mean the host or its neighbours, whatever the operator says. */
static const struct range NEVER[] = {
    {ADDRESS(0, 0, 0, 0), MASK(8)},          {ADDRESS(127, 0, 0, 0), MASK(8)},
    {EGRESS_NETWORK, EGRESS_NETMASK},        {ADDRESS(224, 0, 0, 0), MASK(4)},
    {ADDRESS(255, 255, 255, 255), MASK(32)},
};

static const struct range PRIVATE[] = {
    {ADDRESS(10, 0, 0, 0), MASK(8)},       {ADDRESS(100, 64, 0, 0), MASK(10)},
    {ADDRESS(168, 63, 129, 16), MASK(32)}, /* Azure's services for the host */
    {ADDRESS(169, 254, 0, 0), MASK(16)},   {ADDRESS(172, 16, 0, 0), MASK(12)},
    {ADDRESS(192, 0, 0, 0), MASK(24)},     {ADDRESS(192, 168, 0, 0), MASK(16)},
    {ADDRESS(198, 18, 0, 0), MASK(15)},    {ADDRESS(240, 0, 0, 0), MASK(4)},
};

/* Its last label has a letter, which keeps a mistyped address from passing for a name. */
static bool is_name(const char *text)
{
    const char *label = text_after(text, "*.") ? text + 2 : text;
    for (;; label++) {
        size_t length = strspn(label, "abcdefghijklmnopqrstuvwxyz0123456789-_");
        if (!length || length > MAX_LABEL_LENGTH)
            return false;
        if (label[length] != '.')
            return !label[length] && strspn(label, "0123456789") < length && strlen(text) <= NAME_MAX_LENGTH;
        label += length;
    }
}

static bool add_range(struct rule_list *list, const char *entry)
{
    size_t length = strcspn(entry, "/");
    scoped_free char *address = xstrndup(entry, length);
    bool is_v6 = strchr(address, ':');
    int64_t bits = is_v6 ? 128 : 32;
    struct in6_addr parsed;
    if (inet_pton(is_v6 ? AF_INET6 : AF_INET, address, &parsed) != 1 ||
        (entry[length] &&
         !(isdigit((unsigned char)entry[length + 1]) && parse_integer(entry + length + 1, 0, bits, &bits))))
        return false;
    if (is_v6)
        return true;
    list->ranges = xreallocarray(list->ranges, list->range_count + 1, sizeof *list->ranges);
    list->ranges[list->range_count++] = (struct range){ntohl(parsed.s6_addr32[0]) & MASK(bits), MASK(bits)};
    return true;
}

static bool add_name(struct rule_list *list, const char *entry)
{
    scoped_free char *name = xstrdup(entry);
    size_t length = 0;
    for (; name[length]; length++)
        name[length] = (char)tolower((unsigned char)name[length]);
    if (length && name[length - 1] == '.')
        name[length - 1] = '\0';
    if (!is_name(name))
        return false;
    list->names = xreallocarray(list->names, list->name_count + 1, sizeof *list->names);
    list->names[list->name_count++] = take_pointer(&name);
    return true;
}

int rule_list_parse(struct rule_list *list, const char *text, bool takes_names, struct error *err)
{
    if (!text || !*text)
        return 0;
    if (strlen(text) > EGRESS_MAX_LIST_BYTES)
        return error_set(err, EINVAL, "it is longer than %d bytes", EGRESS_MAX_LIST_BYTES);
    scoped_free char *copy = xstrdup(text);
    char *rest = copy;
    for (size_t count = 1; rest; count++) {
        char *entry = strsep(&rest, ",");
        entry += strspn(entry, " ");
        for (size_t length = strlen(entry); length && entry[length - 1] == ' ';)
            entry[--length] = '\0';
        if (count > EGRESS_MAX_ENTRIES)
            return error_set(err, EINVAL, "it has more than %d entries", EGRESS_MAX_ENTRIES);
        if (!add_range(list, entry) && !(takes_names && add_name(list, entry)))
            return error_set(err, EINVAL, "\"%.100s\" is not an address%s", entry,
                             takes_names ? ", a range or a domain name" : " or a range");
    }
    return 0;
}

void rule_list_free(struct rule_list *list)
{
    for (size_t i = 0; i < list->name_count; i++)
        free(list->names[i]);
    free(list->names);
    free(list->ranges);
    *list = (struct rule_list){0};
}

int egress_check_list(const char *list, bool takes_names, const char *what, struct error *err)
{
    scoped(rule_list_free) struct rule_list parsed = {0};
    return rule_list_parse(&parsed, list, takes_names, err) < 0 ? error_wrap(err, "%s", what) : 0;
}

void egress_rules_copy(struct egress_rules *to, const struct egress_rules *from)
{
    struct egress_rules copy = {from->no_internet, from->allow ? xstrdup(from->allow) : NULL,
                                from->deny ? xstrdup(from->deny) : NULL};
    egress_rules_free(to);
    *to = copy;
}

void egress_rules_free(struct egress_rules *rules)
{
    free(rules->allow);
    free(rules->deny);
    *rules = (struct egress_rules){0};
}

static bool is_within(const struct range *ranges, size_t count, uint32_t address)
{
    for (size_t i = 0; i < count; i++)
        if ((address & ranges[i].mask) == ranges[i].network)
            return true;
    return false;
}

static bool covers(const struct rule_list *list, uint32_t address)
{
    return is_within(list->ranges, list->range_count, address);
}

static bool lists_exactly(const struct rule_list *list, struct range range)
{
    for (size_t i = 0; i < list->range_count; i++)
        if (list->ranges[i].network == range.network && list->ranges[i].mask == range.mask)
            return true;
    return false;
}

static bool operator_allows(const struct policy *policy, struct destination destination)
{
    uint32_t address = destination.address;
    if (is_within(NEVER, ARRAY_LENGTH(NEVER), address) || covers(&policy->operator_deny, address))
        return false;
    /* Opening the office network should not open the server itself. */
    if (destination.is_host)
        return lists_exactly(&policy->operator_allow, (struct range){address, MASK(32)});
    return !is_within(PRIVATE, ARRAY_LENGTH(PRIVATE), address) || covers(&policy->operator_allow, address);
}

bool policy_allows(const struct policy *policy, struct destination destination)
{
    return operator_allows(policy, destination) &&
           (destination.has_allowed_name || covers(&policy->allow, destination.address) ||
            !(policy->no_internet || covers(&policy->deny, destination.address)));
}

bool policy_limits_names(const struct policy *policy)
{
    return (policy->no_internet || lists_exactly(&policy->deny, (struct range){0, 0})) &&
           !covers(&policy->allow, E2B_NAME_SERVER) && !covers(&policy->allow, EGRESS_GATEWAY);
}

bool policy_allows_lookup(const struct policy *policy, const char *name)
{
    for (size_t i = 0; i < policy->allow.name_count; i++)
        if (name_matches(policy->allow.names[i], name))
            return true;
    return !policy_limits_names(policy);
}

bool name_matches(const char *rule, const char *name)
{
    if (*rule != '*')
        return text_equal(name, rule);
    size_t length = strlen(name), suffix_length = strlen(rule + 1);
    return length > suffix_length && text_equal(name + length - suffix_length, rule + 1);
}
