/* Lists of network rules. Whatever a sandbox's own list allows, the host stays out of its reach. */
#include "../support/input.h"
#include "host/egress/policy.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    scoped_free char *text = input_copy(data, size);
    struct policy policy = {.no_internet = true};
    struct rule_list *allow = &policy.allow;
    if (rule_list_parse(allow, text, true, &(struct error){0}) == 0) {
        for (size_t i = 0; i < allow->name_count; i++)
            assert(strlen(allow->names[i]) <= NAME_MAX_LENGTH + strlen("*.") && allow->names[i][0]);
        for (size_t i = 0; i < allow->range_count; i++)
            assert(!policy_allows(&policy, (struct destination){allow->ranges[i].network, true, true}));
        policy_allows_lookup(&policy, "www.example.com");
    }
    rule_list_free(allow);
    return 0;
}
