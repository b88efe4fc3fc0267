/* coppice env: shell commands that point the SDKs at the server. */
#include "cli/cli.h"
#include "cli/display.h"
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

int cli_env(const struct settings *settings, struct client *client, struct error *err)
{
    (void)client;
    scoped_free char *url = NULL, *key = NULL;
    if (url_find(settings->data_dir, &url, err) < 0 || key_find(settings->data_dir, false, &key, err) < 0)
        return error_result(err);

    /* An SDK builds any address that is left unset from the domain, which defaults to E2B's cloud. */
    const char *port = strrchr(url, ':');
    scoped_free char *domain = xasprintf("sbx.localhost%s", port ? port : "");
    const struct pair variables[] = {
        {"E2B_API_URL", url}, {"E2B_SANDBOX_URL", url}, {"E2B_VOLUME_API_URL", url}, {"E2B_DOMAIN", domain},
        {"E2B_API_KEY", key}, {"COPPICE_URL", url},     {"COPPICE_API_KEY", key},
    };
    scoped_json cJSON *json = cJSON_CreateObject();
    for (size_t i = 0; i < ARRAY_LENGTH(variables); i++) {
        if (settings->json)
            json_add_text(json, variables[i].key, variables[i].value);
        else
            print_export(variables[i].key, variables[i].value);
    }
    if (settings->json)
        print_json(json);
    return 0;
}
