#include "programs/deputy/deputy.h"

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

int main(void)
{
    static struct caller caller;
    prctl(PR_SET_NAME, "coppice-deputy");
    prctl(PR_SET_DUMPABLE, 0);
    close(DEPUTY_PROGRAM_FD);
    return caller_find(&caller) < 0 || carry_out(&caller) < 0 ? errno : 0;
}
