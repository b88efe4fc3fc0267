"""Has E2B's MCP server run a cell, and prints the tool's answer."""

import asyncio
import os
import sys

from mcp import ClientSession, StdioServerParameters, stdio_client

SERVE = "import asyncio, e2b_mcp_server.server as server; asyncio.run(server.main())"


async def main(code):
    # Without the whole environment, the server would call E2B's cloud.
    program = StdioServerParameters(command=sys.executable, args=["-c", SERVE], env=dict(os.environ))
    async with stdio_client(program) as streams, ClientSession(*streams) as session:
        await session.initialize()
        [answer] = (await session.call_tool("run_code", {"code": code})).content
        print(answer.text)


asyncio.run(main(sys.argv[1]))
