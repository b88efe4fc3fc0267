/* What an image's build is doing, for the log and for the clients that wait for it. */
#include "coppice/image.h"
#include "coppice/log.h"
#include "coppice/memory.h"
#include "image/steps.h"

#include <pthread.h>
#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char latest[120];

void image_report(const char *line)
{
    if (line)
        log_info("image: %s", line);
    pthread_mutex_lock(&lock);
    snprintf(latest, sizeof latest, "%s", line ? line : "");
    pthread_mutex_unlock(&lock);
}

char *image_progress(void)
{
    pthread_mutex_lock(&lock);
    char *copy = xstrdup(latest);
    pthread_mutex_unlock(&lock);
    return copy;
}
