/* The agent, the zygote, the supervisor and the files' daemon travel inside the server and run from memory.
 */
#include "coppice/embed.h"
#include "engine/process/process_engine.h"

#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>

#define FIRST_GIVEN_FD 3
#define MAX_GIVEN_FDS 5

EMBED_FILE(agent_program, "coppice-agent");
EMBED_FILE(zygote_program, "coppice-zygote");
EMBED_FILE(files_program, "coppice-files");
EMBED_FILE(supervisor_program, "coppice-supervisor");

const char *agent_program_bytes(size_t *ret_size)
{
    *ret_size = EMBEDDED_SIZE(agent_program);
    return agent_program;
}

int program_open_agent(struct error *err)
{
    return program_open("coppice-agent", agent_program, EMBEDDED_SIZE(agent_program), err);
}

int program_open_zygote(struct error *err)
{
    return program_open("coppice-zygote", zygote_program, EMBEDDED_SIZE(zygote_program), err);
}

int program_open_files(struct error *err)
{
    return program_open("coppice-files", files_program, EMBEDDED_SIZE(files_program), err);
}

int program_open_supervisor(struct error *err)
{
    return program_open("coppice-supervisor", supervisor_program, EMBEDDED_SIZE(supervisor_program), err);
}

pid_t program_spawn(char *const argv[], const int *fds, size_t count)
{
    /* By way of copies that lie above every target, so that none is overwritten early. */
    int copies[MAX_GIVEN_FDS], end = FIRST_GIVEN_FD + (int)count, failure = 0;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (size_t i = 0; i < count; i++) {
        copies[i] = fcntl(fds[i], F_DUPFD_CLOEXEC, end);
        failure = copies[i] < 0 ? errno
                                : failure | posix_spawn_file_actions_adddup2(&actions, copies[i],
                                                                             FIRST_GIVEN_FD + (int)i);
    }
    for (int fd = 0; fd < FIRST_GIVEN_FD; fd++)
        posix_spawn_file_actions_addopen(&actions, fd, "/dev/null", O_RDWR, 0);
    posix_spawn_file_actions_addclosefrom_np(&actions, end);

    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);

    char program[32];
    snprintf(program, sizeof program, "/proc/self/fd/%d", end - 1);
    pid_t pid = -1;
    if (!failure)
        failure = posix_spawn(&pid, program, &actions, &attributes, argv, (char *[]){NULL});

    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    for (size_t i = 0; i < count; i++)
        close_fd(&copies[i]);
    errno = failure;
    return failure ? -1 : pid;
}
