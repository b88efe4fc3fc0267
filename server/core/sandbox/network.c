/* Gives sandboxes their way out, under their rules. */
#include "coppice/log.h"
#include "core/state.h"

/* A sandbox's "nobody", who owns nothing on the host. */
#define GATEWAY_ID 65534

int network_open(struct core *core, const struct network_config *config, struct error *err)
{
    if (config->mode == NETWORK_OFF)
        return 0;
    if (engine_enable_links(core->engine, err) < 0) {
        if (config->mode == NETWORK_ON)
            return error_result(err);
        log_error("sandboxes will have no outbound network: %s", err->message);
        return 0;
    }
    struct egress_config egress = {config->allow, config->deny, engine_first_id() + GATEWAY_ID};
    return egress_open(core->loop, &egress, &core->egress, err);
}

bool core_has_network(const struct core *core)
{
    return core->egress;
}

void network_attach(struct sandbox *sandbox)
{
    struct egress *egress = sandbox->core->egress;
    if (egress)
        sandbox->way_out =
            egress_link_open(egress, engine_sandbox_link_fd(sandbox->engine), &sandbox->info.egress);
}

int network_check_rules(const struct egress_rules *rules, struct error *err)
{
    if (egress_check_list(rules->allow, true, "the list of allowed destinations", err) < 0)
        return error_result(err);
    return egress_check_list(rules->deny, false, "the list of denied destinations", err);
}

int sandbox_set_egress(struct sandbox *sandbox, const struct egress_rules *rules, struct error *err)
{
    if (network_check_rules(rules, err) < 0)
        return error_result(err);
    /* A pause may already have written the old rules down. */
    if (sandbox->info.paused || sandbox_is_changing(sandbox))
        return error_set(err, EALREADY, "sandbox %s is %s; its network can be updated while it runs",
                         sandbox->id, sandbox->info.paused ? "paused" : "being paused or rolled back");
    egress_rules_copy(&sandbox->info.egress, rules);
    egress_link_update(sandbox->way_out);
    return 0;
}
