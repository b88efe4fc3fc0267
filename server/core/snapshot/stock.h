/* The stock templates. */
#pragma once

#include "core/snapshot/snapshot.h"

struct stock {
    char *cache_dir, *packages;
    struct workers *images;
    char *image_dir; /* of the template base */
    size_t building; /* those that are yet to be captured */
    bool has_failed;
    done_callback *on_ready;
    void *ready_context;
};

/* Prepares the image and the templates, then calls config->on_ready. */
void stock_open(struct core *core, const struct core_config *config);
/* Gives up what is being built. stock_close may follow once nothing is. */
void stock_stop(struct core *core);
void stock_close(struct core *core);
/* From the data folder and the cache, given a struct stock. Blocks. */
void stock_remove_unused_images(void *stock);
/* Builds one that has waited for its first use, then calls snapshot_opened. */
void stock_build_late(struct snapshot *template);
/* By a name that ends in the default engine's, as base-process may. NULL if there is none. */
struct snapshot *stock_find_by_engine(struct core *core, const char *name);
/* See image_name. */
char *stock_image_name(const struct snapshot *template);
