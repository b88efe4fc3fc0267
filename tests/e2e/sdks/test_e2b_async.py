"""The asynchronous Python SDKs, which use a transport of their own."""

import asyncio

import pytest
from e2b_code_interpreter import AsyncSandbox

pytestmark = [pytest.mark.any_engine, pytest.mark.usefixtures("server")]


def test_forks_work_at_the_same_time():
    async def work(child, number):
        await child.files.write("number", str(number))
        printed = await child.commands.run("cat number")
        computed = await child.run_code("base + int(open('number').read())")
        return printed.stdout, computed.text, await child.files.read("number")

    async def main():
        parent = await AsyncSandbox.create()
        await parent.run_code("base = 100")
        children = await parent.fork(count=10)
        return await asyncio.gather(*(work(child, number) for number, child in enumerate(children)))

    assert asyncio.run(main()) == [(str(n), str(100 + n), str(n)) for n in range(10)]


def test_stream_of_the_source_carries_on_across_a_snapshot():
    async def main():
        sandbox = await AsyncSandbox.create("base")
        handle = await sandbox.commands.run("cat", background=True, stdin=True)
        await handle.send_stdin("before ")
        snapshot = await sandbox.create_snapshot()
        await handle.send_stdin("after")
        await handle.close_stdin()
        assert (await handle.wait()).stdout == "before after"

        child = await AsyncSandbox.create(snapshot.snapshot_id)
        assert [command.pid for command in await child.commands.list()] == [handle.pid]
        assert await AsyncSandbox.delete_snapshot(snapshot.snapshot_id)
        assert await child.kill()
        assert not await child.is_running()

    asyncio.run(main())
