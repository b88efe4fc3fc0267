/* coppice env: shell commands that point the SDKs at the server. */
#include "cli/cli.h"
#include "cli/client/display.h"
#include "cli/operator/domain.h"
#include "coppice/memory.h"
#include "coppice/scope.h"

#include <stdio.h>
#include <string.h>

static void print_export(const char *name, const char *value)
{
    printf("export %s='", name);
    for (const char *c = value; *c; c++) {
        if (*c == '\'')
            fputs("'\\''", stdout);
        else
            putchar(*c);
    }
    puts("'");
}

/* A NULL value unsets the variable. Without JSON to add to, it prints a command. */
static void put(cJSON *json, const char *name, const char *value)
{
    if (json)
        json_add_text(json, name, value);
    else if (value)
        print_export(name, value);
    else
        printf("unset %s\n", name);
}

int cli_env(const struct settings *settings, struct client *client, struct error *err)
{
    (void)client;
    scoped_free char *url = NULL, *key = NULL, *domain = NULL, *trust = NULL;
    if (url_find(settings->data_dir, &url, err) < 0 || key_find(settings->data_dir, false, &key, err) < 0 ||
        domain_find(settings->data_dir, &domain, err) < 0 ||
        (settings->tls && domain_write_trust(settings->data_dir, &trust, err) < 0))
        return error_result(err);

    /* An SDK builds any address that is left unset from the domain, which defaults to E2B's cloud. */
    char *plain = settings->tls ? NULL : url;
    const struct pair variables[] = {
        {"E2B_API_URL", plain},   {"E2B_SANDBOX_URL", plain}, {"E2B_VOLUME_API_URL", plain},
        {"E2B_DOMAIN", domain},   {"E2B_API_KEY", key},       {"COPPICE_URL", url},
        {"COPPICE_API_KEY", key},
    };
    scoped_json cJSON *json = settings->json ? cJSON_CreateObject() : NULL;
    for (size_t i = 0; i < ARRAY_LENGTH(variables); i++)
        put(json, variables[i].key, variables[i].value);
    for (const char *const *name = trust_variables; trust && *name; name++)
        put(json, *name, trust);
    if (json)
        print_json(json);
    return 0;
}
