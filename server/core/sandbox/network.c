/* Gives sandboxes their way out, under their rules. */
#include "coppice/log.h"
#include "core/sandbox/runtime.h"
#include "core/sandbox/spec.h"

/* A sandbox's "nobody", who owns nothing on the host. */
#define GATEWAY_ID 65534

int network_open(struct core *core, const struct network_config *config, struct error *err)
{
    if (config->mode == NETWORK_OFF)
        return 0;
    if (engine_enable_links(err) < 0) {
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

void network_attach(struct runtime *runtime)
{
    struct egress *egress = runtime->core->egress;
    /* One that was adopted from a server without a network has no link. */
    int link_fd = egress ? engine_sandbox_link_fd(runtime->engine) : -1;
    if (link_fd >= 0)
        runtime->way_out = egress_link_open(egress, link_fd, &runtime->sandbox->info.spec.egress);
}

int sandbox_set_egress(struct sandbox *sandbox, const struct egress_rules *rules, struct error *err)
{
    if (spec_check(&(struct sandbox_spec){.egress = *rules}, err) < 0)
        return error_result(err);
    /* A pause may already have written the old rules down. */
    if (!sandbox->runtime || sandbox_is_changing(sandbox))
        return error_set(err, EALREADY, "sandbox %s is %s; its network can be updated while it runs",
                         sandbox->id, sandbox->runtime ? "being paused or rolled back" : "paused");
    egress_rules_copy(&sandbox->info.spec.egress, rules);
    egress_link_update(sandbox->runtime->way_out);
    sandbox_store(sandbox);
    return 0;
}
