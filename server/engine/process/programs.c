/* The agent and the holder travel inside the server and run from memory. */
#include "coppice/embed.h"
#include "engine/process/process_engine.h"

EMBED_FILE(agent_program, "coppice-agent");
EMBED_FILE(holder_program, "coppice-holder");

int program_open_agent(struct error *err)
{
    return program_open("coppice-agent", agent_program, EMBEDDED_SIZE(agent_program), err);
}

int program_open_holder(struct error *err)
{
    return program_open("coppice-holder", holder_program, EMBEDDED_SIZE(holder_program), err);
}
