#include "engine/process/layers/view.h"

#include "coppice/memory.h"

#include <fcntl.h>

int view_open(const struct engine *engine, const struct state *state, unsigned base, struct view *out)
{
    view_begin(base, out);
    table_for_each (layer, state->layers)
        if (view_add_layer(out, engine->objects_fd, state_text(state, layer->name)) < 0)
            return -1;
    scoped_free char *image = xasprintf("%s/root/", state_text(state, state->sandbox.rows->image_dir));
    return view_add_layer(out, AT_FDCWD, image);
}
