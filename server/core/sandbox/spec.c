#include "core/sandbox/spec.h"

#include "coppice/memory.h"

void spec_copy(struct sandbox_spec *to, const struct sandbox_spec *from)
{
    struct sandbox_spec copy = *from;
    copy.template_id = from->template_id ? xstrdup(from->template_id) : NULL;
    copy.template_name = from->template_name ? xstrdup(from->template_name) : NULL;
    copy.egress = (struct egress_rules){0};
    egress_rules_copy(&copy.egress, &from->egress);
    spec_free(to);
    *to = copy;
}

void spec_free(struct sandbox_spec *spec)
{
    free((void *)spec->template_id);
    free((void *)spec->template_name);
    egress_rules_free(&spec->egress);
}

int spec_check(const struct sandbox_spec *spec, struct error *err)
{
    if (spec->timeout_ms < 0 || spec->timeout_ms > SANDBOX_MAX_TIMEOUT_MS)
        return error_set(err, EINVAL, "the timeout must be from 0 to %lld seconds",
                         (long long)SANDBOX_MAX_TIMEOUT_MS / 1000);
    if (egress_check_list(spec->egress.allow, true, "the list of allowed destinations", err) < 0)
        return error_result(err);
    return egress_check_list(spec->egress.deny, false, "the list of denied destinations", err);
}

char *record_text(const cJSON *record, const char *name)
{
    return cJSON_GetStringValue(cJSON_GetObjectItem(record, name));
}

int64_t record_number(const cJSON *record, const char *name, int64_t max)
{
    double value = cJSON_GetNumberValue(cJSON_GetObjectItem(record, name));
    return value > 0 && value <= (double)max ? (int64_t)value : 0;
}

bool record_flag(const cJSON *record, const char *name)
{
    return cJSON_IsTrue(cJSON_GetObjectItem(record, name));
}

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

struct sandbox_size size_read(const cJSON *record)
{
    return (struct sandbox_size){(uint32_t)record_number(record, "memory_mib", LIMIT_MAX_MEMORY_MIB),
                                 (uint32_t)record_number(record, "cpus", LIMIT_MAX_CPUS)};
}

static void describe_ingress(cJSON *json, const struct ingress *ingress)
{
    cJSON_AddBoolToObject(json, "needs_token", ingress->needs_token);
    cJSON_AddBoolToObject(json, "hides_localhost", ingress->hides_localhost);
    cJSON_AddBoolToObject(json, "id_holds_secret", ingress->id_holds_secret);
    cJSON_AddStringToObject(json, "host_mask", ingress->host_mask);
    cJSON *ports = cJSON_AddArrayToObject(json, "tls_ports");
    for (size_t i = 0; i < ingress->tls_port_count; i++)
        cJSON_AddItemToArray(ports, cJSON_CreateNumber(ingress->tls_ports[i]));
}

static struct ingress read_ingress(const cJSON *json)
{
    struct ingress ingress = {.needs_token = record_flag(json, "needs_token"),
                              .hides_localhost = record_flag(json, "hides_localhost"),
                              .id_holds_secret = record_flag(json, "id_holds_secret")};
    const char *mask = record_text(json, "host_mask");
    snprintf(ingress.host_mask, sizeof ingress.host_mask, "%s", mask ? mask : "");
    const cJSON *port = cJSON_GetArrayItem(cJSON_GetObjectItem(json, "tls_ports"), 0);
    for (; port && ingress.tls_port_count < INGRESS_MAX_TLS_PORTS; port = port->next)
        ingress.tls_ports[ingress.tls_port_count++] = (uint16_t)port->valueint;
    return ingress;
}

void record_add_text(cJSON *record, const char *name, const char *text)
{
    if (text)
        cJSON_AddStringToObject(record, name, text);
}

void spec_describe(cJSON *record, const struct sandbox_spec *spec)
{
    record_add_text(record, "template_id", spec->template_id);
    record_add_text(record, "template_name", spec->template_name);
    cJSON_AddNumberToObject(record, "timeout_ms", (double)spec->timeout_ms);
    size_describe(record, spec->size);
    cJSON_AddBoolToObject(record, "auto_pause", spec->lifecycle.auto_pause);
    cJSON_AddBoolToObject(record, "auto_pause_files_only", spec->lifecycle.auto_pause_files_only);
    cJSON_AddBoolToObject(record, "auto_resume", spec->lifecycle.auto_resume);
    cJSON_AddNumberToObject(record, "retention_ms", (double)spec->lifecycle.retention_ms);
    describe_ingress(cJSON_AddObjectToObject(record, "ingress"), &spec->ingress);
    cJSON_AddBoolToObject(record, "no_internet", spec->egress.no_internet);
    record_add_text(record, "allow_out", spec->egress.allow);
    record_add_text(record, "deny_out", spec->egress.deny);
}

struct sandbox_spec spec_read(const cJSON *record)
{
    return (struct sandbox_spec){
        .template_id = record_text(record, "template_id"),
        .template_name = record_text(record, "template_name"),
        .timeout_ms = record_number(record, "timeout_ms", RECORD_MAX_MS),
        .size = size_read(record),
        .lifecycle = {.auto_pause = record_flag(record, "auto_pause"),
                      .auto_pause_files_only = record_flag(record, "auto_pause_files_only"),
                      .auto_resume = record_flag(record, "auto_resume"),
                      .retention_ms = record_number(record, "retention_ms", RECORD_MAX_MS)},
        .ingress = read_ingress(cJSON_GetObjectItem(record, "ingress")),
        .egress = {record_flag(record, "no_internet"), record_text(record, "allow_out"),
                   record_text(record, "deny_out")},
    };
}
