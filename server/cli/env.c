/* coppice env: shell commands that point the SDKs at the server. */
#include "cli/cli.h"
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

int command_env(const struct settings *settings, struct error *err)
{
    scoped_free char *url = NULL, *key = NULL;
    int r = data_file_read(settings->data_dir, URL_FILE, &url, err);
    if (r == -ENOENT)
        return error_set(err, ENOENT, "no server is running on %s: start `coppice serve`, or give its --data",
                         settings->data_dir);
    if (r < 0 || key_find(settings->data_dir, false, &key, err) < 0)
        return error_result(err);

    /* An SDK builds any address that is left unset from the domain, which defaults to E2B's cloud. */
    const char *port = strrchr(url, ':');
    scoped_free char *domain = xasprintf("sbx.localhost%s", port ? port : "");
    print_export("E2B_API_URL", url);
    print_export("E2B_SANDBOX_URL", url);
    print_export("E2B_VOLUME_API_URL", url);
    print_export("E2B_DOMAIN", domain);
    print_export("E2B_API_KEY", key);
    print_export("COPPICE_URL", url);
    print_export("COPPICE_API_KEY", key);
    return fflush(stdout) ? error_errno(err, "write to stdout") : 0;
}
