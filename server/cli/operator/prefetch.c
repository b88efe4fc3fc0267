/* coppice prefetch: builds stock templates' images, so that no client has to wait for them. */
#include "cli/cli.h"
#include "cli/client/display.h"
#include "coppice/engine.h"
#include "coppice/fs.h"
#include "coppice/image.h"
#include "coppice/template.h"

#include <stdio.h>

int cli_prefetch(const struct settings *settings, struct client *client, struct error *err)
{
    (void)client;
    bool wanted[LAYER_COUNT] = {[LAYER_NONE] = true};
    for (size_t i = 0; i < settings->operand_count; i++) {
        enum stock_layer layer;
        if (stock_template_layer(settings->operands[i], &layer, err) < 0)
            return -(err->code = ERROR_USAGE);
        wanted[layer] = true;
    }
    if (engine_enter(err) < 0 || make_directories(settings->cache_dir, 0700, err) < 0)
        return error_result(err);

    scoped_json cJSON *folders = cJSON_CreateArray();
    for (enum stock_layer layer = 0; layer < LAYER_COUNT; layer++) {
        struct stock_image image = {settings->cache_dir, settings->packages, layer};
        scoped_free char *folder = NULL;
        if (wanted[layer] && image_ensure(&image, engine_first_id(), &folder, err) < 0)
            return error_result(err);
        if (folder && settings->json)
            cJSON_AddItemToArray(folders, cJSON_CreateString(folder));
        else if (folder)
            puts(folder);
    }
    if (settings->json)
        print_json(folders);
    return 0;
}
