/* The agent and the holder travel inside the server and run from memory. */
#include "coppice/embed.h"
#include "coppice/fs.h"
#include "engine/process/process_engine.h"
#include "engine/process/shared/paths.h"

#include <sys/mman.h>

#ifndef MFD_EXEC
#define MFD_EXEC 0x10U
#endif

EMBED_FILE(agent_program, "coppice-agent");
EMBED_FILE(holder_program, "coppice-holder");

static int program_open(const char *name, const char *bytes, size_t size, struct error *err)
{
    unsigned flags = MFD_CLOEXEC | MFD_ALLOW_SEALING;
    scoped_fd int fd = memfd_create(name, flags | MFD_EXEC);
    if (fd < 0 && errno == EINVAL)
        fd = memfd_create(name, flags);
    if (fd < 0 && errno == EACCES)
        return error_set(err, EACCES,
                         "this host forbids running programs from memory; set vm.memfd_noexec to 1");

    /* Sandboxes can reach the agent's file through /proc, and must not be able to change it. */
    if (fd < 0 || write_all(fd, bytes, size) < 0 ||
        fcntl(fd, F_ADD_SEALS, F_SEAL_SEAL | F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK) < 0)
        return error_errno(err, "load %s", name);
    int read_only_fd = reopen(fd, O_RDONLY);
    return read_only_fd < 0 ? error_errno(err, "load %s", name) : read_only_fd;
}

int program_open_agent(struct error *err)
{
    return program_open("coppice-agent", agent_program, EMBEDDED_SIZE(agent_program), err);
}

int program_open_holder(struct error *err)
{
    return program_open("coppice-holder", holder_program, EMBEDDED_SIZE(holder_program), err);
}
