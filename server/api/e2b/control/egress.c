/* The rules for outbound traffic: at creation, in an update, and in a sandbox's details. */
#include "api/e2b/e2b.h"
#include "coppice/memory.h"

#include <string.h>

/* The caller frees it. */
static char *read_list(struct fields *fields, const char *name, bool takes_names)
{
    size_t count = 0;
    scoped_free const char **entries = fields_texts(fields, name, 0, &count);
    scoped_buffer struct buffer list = {0};
    for (size_t i = 0; i < count; i++) {
        if (!*entries[i] || strchr(entries[i], ','))
            fields_reject(fields, name, "must have one destination in each entry");
        buffer_printf(&list, "%s%s", i ? "," : "", entries[i]);
    }
    struct error problem;
    if (egress_check_list(list.data, takes_names, "is invalid", &problem) < 0)
        fields_reject(fields, name, problem.message);
    return list.length ? xstrdup(list.data) : NULL;
}

void e2b_read_egress_lists(struct fields *network, struct egress_rules *rules)
{
    rules->allow = read_list(network, "allowOut", true);
    rules->deny = read_list(network, "denyOut", false);
    fields_unsupported(network, "rules");
    fields_unsupported(network, "egressProxy");
    /* Even an empty list means something here. */
    if (fields_value(network, "dnsServers"))
        fields_reject(network, "dnsServers", "is not supported: sandboxes resolve through the host");
}

static void add_list(cJSON *network, const char *name, const char *list)
{
    if (!list)
        return;
    cJSON *array = cJSON_AddArrayToObject(network, name);
    scoped_free char *copy = xstrdup(list);
    for (char *rest = copy; rest;)
        cJSON_AddItemToArray(array, cJSON_CreateString(strsep(&rest, ",")));
}

void e2b_describe_egress_lists(cJSON *network, const struct egress_rules *rules)
{
    add_list(network, "allowOut", rules->allow);
    add_list(network, "denyOut", rules->deny);
}

int e2b_update_network(struct call *call, struct error *err)
{
    struct fields fields = call_fields(call, err);
    scoped(egress_rules_free) struct egress_rules rules = {0};
    rules.no_internet = !fields_boolean(&fields, "allow_internet_access", true);
    e2b_read_egress_lists(&fields, &rules);
    struct sandbox *sandbox = fields_close(&fields) < 0 ? NULL : call_any_sandbox(call, err);
    if (!sandbox || sandbox_set_egress(sandbox, &rules, err) < 0)
        return error_result(err);
    call_reply_recorded(call, 204, NULL);
    return 0;
}
