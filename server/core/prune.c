/* Gives back the space of what can be made again: cached steps, uploads, and images that nothing stands on.
 */
#include "core/build/builds.h"
#include "core/deletions.h"
#include "core/operation.h"
#include "core/snapshot/stock.h"

struct pruning {
    struct operation operation;
    done_callback *done;
};

/* Deletions take turns, so by now the steps that named an image have gone. */
static void remove_images(void *job)
{
    const struct pruning *pruning = job;
    images_await_sweep();
    stock_remove_unused_images(pruning->operation.core->stock);
}

static void on_pruned(void *job)
{
    struct pruning *pruning = job;
    if (operation_end(&pruning->operation))
        pruning->done(pruning->operation.context, NULL);
}

struct operation *core_prune(struct core *core, done_callback *done, void *context, struct error *err)
{
    if (builds_are_pending(core) || core->transfer_count) {
        error_describe(err, EAGAIN, "a build, an export or an import is under way; prune when it has ended");
        return NULL;
    }
    struct pruning *pruning = operation_new(sizeof *pruning, core, NULL, context);
    pruning->done = done;
    builds_empty_caches(core);
    deletion_submit(core, remove_images, on_pruned, pruning);
    return &pruning->operation;
}
