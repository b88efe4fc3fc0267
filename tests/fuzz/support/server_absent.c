/* What the server target goes without: images, bundles, an outbound network, and the rest of an engine. */
#include "coppice/bundle.h"
#include "coppice/egress.h"
#include "coppice/fs.h"
#include "coppice/image.h"
#include "coppice/memory.h"
#include "engine/engines.h"

#include <string.h>

/* Gives 0, false or NULL to a call of any type. */
__attribute__((used)) static long do_nothing(void)
{
    return 0;
}

#define DOES_NOTHING(call) __typeof__(call) call __attribute__((weak, alias("do_nothing")));
#define IN_EACH_ENGINE(call) DOES_NOTHING(process_engine_##call) DOES_NOTHING(machines_##call)

/* NOLINTBEGIN(readability-redundant-declaration) */
ENGINE_CALLS(IN_EACH_ENGINE)
DOES_NOTHING(engine_first_id)
DOES_NOTHING(egress_open)
DOES_NOTHING(egress_close)
DOES_NOTHING(egress_link_open)
DOES_NOTHING(egress_link_hold)
DOES_NOTHING(egress_link_update)
DOES_NOTHING(egress_link_close)
DOES_NOTHING(pulled_image_free)
/* NOLINTEND(readability-redundant-declaration) */

char *image_progress(void)
{
    return xstrdup("");
}

char *image_name(const struct stock_image *image)
{
    return xasprintf("%d", image->layer);
}

int image_ensure(const struct stock_image *image, uid_t first_id, char **ret_image_dir, struct error *err)
{
    (void)first_id, (void)err;
    *ret_image_dir = xstrdup(image->cache_dir);
    return 0;
}

void images_sweep_cache(const struct stock_image *stock)
{
    (void)stock;
}

int image_pull(const struct image_source *source, const char *images_dir, uid_t first_id,
               struct pulled_image *ret, struct error *err)
{
    (void)source, (void)images_dir, (void)first_id, (void)ret;
    return error_set(err, ENOTSUP, "there are no images here");
}

int bundle_export(struct engine_snapshot *snapshot, const struct bundle_label *label, bool with_image, int fd,
                  struct error *err)
{
    (void)snapshot, (void)with_image;
    return write_all(fd, label->id, strlen(label->id)) < 0 ? error_errno(err, "write it") : 0;
}

/* Reading would wait for the loop, which has no thread of its own here. */
int bundle_import(struct bundle_import *import, int fd, struct error *err)
{
    (void)import, (void)fd;
    return error_set(err, EINVAL, "there are no bundles here");
}
