#include "engine/process/shared/kernel/landlock.h"

#include <errno.h>
#include <stddef.h>
#include <sys/resource.h>

static rlim_t unmarked(void)
{
    struct rlimit own = {0};
    getrlimit(RLIMIT_MSGQUEUE, &own);
    return own.rlim_max;
}

int landlock_mark(pid_t pid)
{
    struct rlimit limit;
    if (prlimit(pid, RLIMIT_MSGQUEUE, NULL, &limit) < 0)
        return -1;
    if (limit.rlim_max < unmarked())
        return 0;
    errno = EOPNOTSUPP;
    if (!limit.rlim_max--)
        return -1;
    limit.rlim_cur -= limit.rlim_cur > limit.rlim_max;
    return prlimit(pid, RLIMIT_MSGQUEUE, &limit, NULL);
}

bool landlock_is_marked(pid_t pid)
{
    struct rlimit limit;
    return prlimit(pid, RLIMIT_MSGQUEUE, NULL, &limit) < 0 ? errno != ESRCH : limit.rlim_max < unmarked();
}
