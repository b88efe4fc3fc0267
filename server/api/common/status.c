/* From error codes to HTTP statuses. */
#include "api/common/call.h"

int error_status(const struct error *failure)
{
    switch (failure->code) {
    case EINVAL:
    case EISDIR:
    case ENOTDIR:
    case ELOOP:
    case ENAMETOOLONG:
        return 400;
    case ERROR_UNAUTHENTICATED:
    case ERROR_UNKNOWN_USER:
        return 401;
    case EACCES:
    case EPERM:
    case EROFS:
        return 403;
    case ENOENT:
    case ESRCH:
    case ERROR_SANDBOX_ENDED:
        return 404;
    case ERROR_WRONG_METHOD:
        return 405;
    case EEXIST:
    case ENOTSUP:
    case ETXTBSY:
    case EALREADY:
    case EPIPE:
    case ERROR_SANDBOX_PAUSED:
        return 409;
    case E2BIG:
        return 413;
    case ERROR_WRONG_MEDIA_TYPE:
        return 415;
    case EAGAIN:
    case EOVERFLOW:
        return 429;
    case ERROR_NOT_IMPLEMENTED:
        return 501;
    case ERROR_NOT_READY:
        return 503;
    case ETIMEDOUT:
        return 504;
    case ENOSPC:
    case EDQUOT:
        return 507;
    default:
        return 500;
    }
}

struct error engine_failure(const struct error *failure)
{
    struct error result = *failure;
    if (result.code != ENOTSUP && result.code != EEXIST && result.code != EAGAIN && result.code != ENOSPC &&
        result.code != EALREADY && result.code != ERROR_NOT_READY && result.code != ERROR_SANDBOX_ENDED)
        result.code = ERROR_INTERNAL;
    return result;
}
