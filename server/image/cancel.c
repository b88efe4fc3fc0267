/* Lets a stopping server cut short whatever is being done to an image. */
#include "coppice/image.h"
#include "image/steps.h"

#include <errno.h>
#include <stdatomic.h>

static atomic_bool cancelled;

void image_cancel(void)
{
    cancelled = true;
}

int image_check_cancelled(struct error *err)
{
    return cancelled ? error_set(err, ECANCELED, "cancelled") : 0;
}
