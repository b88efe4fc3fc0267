/* The agent and the holder travel inside the server and run from memory. */
#include "coppice/embed.h"
#include "engine/process/process_engine.h"

EMBED_FILE(agent_program, "coppice-agent");
EMBED_FILE(holder_program, "coppice-holder");

const char *agent_program_bytes(size_t *ret_size)
{
    *ret_size = EMBEDDED_SIZE(agent_program);
    return agent_program;
}

int program_open_agent(struct error *err)
{
    return program_open("coppice-agent", agent_program, EMBEDDED_SIZE(agent_program), err);
}

int program_open_holder(struct error *err)
{
    return program_open("coppice-holder", holder_program, EMBEDDED_SIZE(holder_program), err);
}
