"""Walks through whichever release of the Python SDK is installed. Usage: tour.py Sandbox|AsyncSandbox"""

import asyncio
import inspect
import sys
import uuid
from importlib.metadata import version

import e2b


async def done(result):
    return await result if inspect.isawaitable(result) else result


async def raises(kind, call, *arguments, **options):
    try:
        await done(call(*arguments, **options))
    except kind as error:
        return error
    raise AssertionError(f"{call} did not raise {kind}")


async def commands(sandbox):
    run = sandbox.commands.run
    assert (await done(run("echo $A $(whoami)", user="root"))).stdout == "b root\n"
    failure = await raises(e2b.CommandExitException, run, "echo bad >&2; exit 3")
    assert (failure.exit_code, failure.stderr) == (3, "bad\n")
    await raises(e2b.TimeoutException, run, "sleep 1000", timeout=0.2)

    first = await done(run("cat", background=True, stdin=True))
    await done(first.disconnect())
    assert first.pid in [each.pid for each in await done(sandbox.commands.list())]
    cat = await done(sandbox.commands.connect(first.pid))
    await done(sandbox.commands.send_stdin(cat.pid, "héllo"))
    await done(sandbox.commands.close_stdin(cat.pid))
    assert (await done(cat.wait())).stdout == "héllo"


async def terminal(sandbox):
    screen = []
    is_async = isinstance(sandbox, e2b.AsyncSandbox)
    shell = await done(
        sandbox.pty.create(e2b.PtySize(24, 80), **({"on_data": screen.append} if is_async else {}))
    )
    await done(sandbox.pty.resize(shell.pid, e2b.PtySize(rows=30, cols=100)))
    await done(sandbox.pty.send_stdin(shell.pid, b"stty size; exit\n"))
    await done(shell.wait() if is_async else shell.wait(on_pty=screen.append))
    assert b"30 100" in b"".join(screen)


async def files_and_git(sandbox):
    await done(sandbox.git.init("/tmp/origin", initial_branch="main"))
    await done(sandbox.files.write("/tmp/origin/é", "text"))
    assert [each.name for each in await done(sandbox.files.list("/tmp/origin"))] == [".git", "é"]
    await done(sandbox.git.add("/tmp/origin"))
    await done(sandbox.git.commit("/tmp/origin", "First", author_name="A", author_email="a@b.test"))
    await done(sandbox.git.clone("/tmp/origin", "/tmp/copy"))
    status = await done(sandbox.git.status("/tmp/copy"))
    assert (status.current_branch, status.is_clean) == ("main", True)
    assert await done(sandbox.files.read("/tmp/copy/é")) == "text"
    await raises(e2b.NotFoundException, sandbox.files.read, "missing")


async def main(kind):
    metadata = {"tour 1": f"a&b={uuid.uuid4()}"}
    sandbox = await done(kind.create(metadata=metadata, envs={"A": "b"}))
    for part in commands, terminal, files_and_git:
        await part(sandbox)
    await done(sandbox.set_timeout(600))
    assert (await done(sandbox.get_metrics()))[0].mem_used > 0

    [child] = await done(sandbox.fork())
    pages = kind.list(e2b.SandboxQuery(metadata=metadata), limit=1)
    listed = [(await done(pages.next_items()))[0].sandbox_id for _ in range(2)]
    assert (listed, pages.has_next) == ([child.sandbox_id, sandbox.sandbox_id], False)
    await done(child.pause())
    assert (await done(child.get_info())).state == "paused"
    child = await done(kind.connect(child.sandbox_id))
    snapshot = await done(child.create_snapshot())
    copy = await done(kind.create(snapshot.snapshot_id))
    assert await done(copy.files.read("/tmp/copy/é")) == "text"
    assert await done(kind.delete_snapshot(snapshot.snapshot_id))
    assert [await done(sandbox.kill()), await done(sandbox.kill())] == [True, False]
    assert not await done(sandbox.is_running())


asyncio.run(main(getattr(e2b, sys.argv[1])))
print(version("e2b"))
