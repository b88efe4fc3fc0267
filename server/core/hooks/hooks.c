#include "core/hooks/hooks.h"

#include "coppice/buffer.h"
#include "coppice/embed.h"
#include "coppice/memory.h"

EMBED_FILE(hook_script, "server/core/hooks/hook.sh");
EMBED_FILE(containers_script, "server/core/hooks/containers.sh");
EMBED_FILE(installers_script, "server/core/hooks/installers.sh");
EMBED_FILE(node_preload, "server/core/hooks/node.cjs");
EMBED_FILE(node_processors, "server/core/hooks/node_processors.cjs");
EMBED_FILE(bun_preload, "server/core/hooks/bun.cjs");
EMBED_FILE(openssl_provider, "openssl-random.so");

struct operation *hooks_install(struct sandbox *builder, const struct command_watcher *watcher, void *context,
                                struct error *err)
{
    scoped_buffer struct buffer provider = {0};
    for (size_t i = 0; i < EMBEDDED_SIZE(openssl_provider); i++)
        buffer_printf(&provider, "\\%o", (unsigned char)openssl_provider[i]);
    scoped_free char *preload = xasprintf("%s%s%s", node_preload, node_processors, bun_preload);
    scoped_free char *script = xasprintf("%s%s%s", hook_script, containers_script, installers_script);
    const char *argv[] = {"/bin/sh", "-c", script, "coppice", script, provider.data, preload};
    struct command_config config = {.argv = argv, .argc = ARRAY_LENGTH(argv), .user = "root"};
    return command_start(builder, &config, watcher, context, err);
}
