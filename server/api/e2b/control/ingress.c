/* The members of "network" that are about traffic into a sandbox. */
#include "api/dialects.h"
#include "api/e2b/e2b.h"

#include <stdio.h>
#include <string.h>

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-._:[]"

static bool is_host_mask(const char *mask)
{
    const char *rest = mask;
    while (*(rest += strspn(rest, HOST_CHARACTERS)) && strncmp(rest, "${PORT}", strlen("${PORT}")) == 0)
        rest += strlen("${PORT}");
    return !*rest && strlen(mask) <= INGRESS_MAX_HOST_LENGTH;
}

static bool read_tls_ports(const cJSON *list, struct ingress *ingress)
{
    if (!cJSON_IsArray(list) || cJSON_GetArraySize(list) > INGRESS_MAX_TLS_PORTS)
        return false;
    for (const cJSON *item = list->child; item; item = item->next) {
        int port = item->valueint;
        if (!cJSON_IsNumber(item) || item->valuedouble != port || port < 1 || port > UINT16_MAX ||
            e2b_dialect_of_port((uint16_t)port) != &e2b_proxy_dialect)
            return false;
        ingress->tls_ports[ingress->tls_port_count++] = (uint16_t)port;
    }
    return true;
}

void e2b_read_ingress(struct fields *network, struct ingress *ingress)
{
    ingress->needs_token = !fields_boolean(network, "allowPublicTraffic", true);
    ingress->hides_localhost = !fields_boolean(network, "exposeLocalhostPorts", true);
    const char *mask = fields_text(network, "maskRequestHost", OPTIONAL);
    if (mask && !is_host_mask(mask))
        fields_reject(network, "maskRequestHost",
                      "must be a host of at most 255 characters, in which ${PORT} stands for the port");
    else if (mask)
        snprintf(ingress->host_mask, sizeof ingress->host_mask, "%s", mask);
    const cJSON *ports = fields_value(network, "httpsPorts");
    if (ports && !read_tls_ports(ports, ingress))
        fields_reject(network, "httpsPorts",
                      "must list at most 32 ports from 1 to 65535, and none of E2B's own");
}

void e2b_describe_ingress(cJSON *network, const struct ingress *ingress)
{
    cJSON_AddBoolToObject(network, "allowPublicTraffic", !ingress->needs_token);
    cJSON_AddBoolToObject(network, "exposeLocalhostPorts", !ingress->hides_localhost);
    if (*ingress->host_mask)
        json_add_text(network, "maskRequestHost", ingress->host_mask);
    cJSON *ports = ingress->tls_port_count ? cJSON_AddArrayToObject(network, "httpsPorts") : NULL;
    for (size_t i = 0; i < ingress->tls_port_count; i++)
        cJSON_AddItemToArray(ports, cJSON_CreateNumber(ingress->tls_ports[i]));
}
