#include "programs/supervisor/deputy.h"

#include <sys/prctl.h>
#include <sys/syscall.h>

static int carry_out(const struct caller *caller)
{
    switch (caller->call.data.nr) {
    case SYS_mount:
        return mount_file_system(caller);
    case SYS_socket:
        return open_route_socket(caller);
    default:
        return send_route_request(caller);
    }
}

int deputy_main(int listener_fd, const struct seccomp_notif *call)
{
    struct caller caller = {.call = *call};
    prctl(PR_SET_NAME, "coppice-deputy");
    if (dup2(listener_fd, DEPUTY_LISTENER_FD) < 0 || close_range(DEPUTY_LISTENER_FD + 1, ~0U, 0) < 0)
        return errno;
    return caller_find(&caller) < 0 || carry_out(&caller) < 0 ? errno : 0;
}
