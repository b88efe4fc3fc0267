"""Both kinds of watcher: the synchronous Python SDK polls, and the asynchronous one holds a stream."""

import asyncio
import io

import pytest
from e2b import AsyncSandbox, FileNotFoundException, InvalidArgumentException, Sandbox, SandboxException

import wire
from forking import fork_one
from harness import wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core]


@pytest.fixture
def sandbox(server):
    sandbox = Sandbox.create()
    sandbox.files.make_dir("w")
    return sandbox


def news(watcher):
    """Repeats are left out: whether two writes make one event or two depends on timing."""
    return list(dict.fromkeys(f"{event.type.value} {event.name}" for event in watcher.get_new_events()))


def test_poll_reports_every_kind_of_change_up_to_that_moment(sandbox):
    watcher = sandbox.files.watch_dir("w")
    sandbox.commands.run("cd w; echo >a; chmod 600 a; mv a b; rm b; mkdir sub; touch sub/unseen")
    assert news(watcher) == [
        "create a",
        "write a",
        "chmod a",
        "rename a",
        "create b",
        "remove b",
        "create sub",
    ]
    assert news(watcher) == []
    sandbox.files.remove("w")
    assert news(watcher) == ["remove sub", "remove ."]


@pytest.mark.parametrize("size", [0, 1000, 17_000_000])
def test_upload_raises_the_events_that_it_does_on_e2b(sandbox, size):
    watcher = sandbox.files.watch_dir("w", include_entry=True)
    sandbox.files.write("w/file", io.BytesIO(bytes(size)))
    assert news(watcher) == ["create file", "chmod file", "write file"]
    sandbox.files.write("w/file", io.BytesIO(bytes(size)))
    events = watcher.get_new_events()
    assert {(event.type.value, event.entry.path, event.entry.size) for event in events} == {
        (kind, "/home/user/w/file", size) for kind in ("chmod", "write")
    }


def test_recursive_watcher_follows_folders_as_they_come_and_go(sandbox):
    sandbox.commands.run(
        "mkdir -p w/old/deep outside/tree/deep; touch outside/tree/deep/f; ln -s ~/outside w/link"
    )
    sandbox = fork_one(sandbox)  # so that the folders are inherited
    watcher = sandbox.files.watch_dir("w", recursive=True)

    def after(script):
        sandbox.commands.run(script)
        return news(watcher)

    assert after("echo >w/old/deep/f; echo >outside/f") == ["create old/deep/f", "write old/deep/f"]
    assert after("mkdir -p w/a/b/c; ln -s x w/a/b/c/l") == [
        f"create {name}" for name in ("a", "a/b", "a/b/c", "a/b/c/l")
    ]
    assert after("mv outside/tree w") == ["create tree", "create tree/deep", "create tree/deep/f"]
    assert after("mv w/tree w/a/moved")[:2] == ["rename tree", "create a/moved"]
    assert after("echo >w/a/moved/deep/f") == ["write a/moved/deep/f"]
    assert after("mv w/a outside; echo >outside/a/moved/deep/f") == ["rename a"]
    assert after("rm -r w/old") == ["remove old/deep/f", "remove old/deep", "remove old"]


def test_watcher_carries_on_in_the_source_of_a_fork_and_ends_at_a_pause(sandbox):
    watcher = sandbox.files.watch_dir("w")
    sandbox.files.make_dir("w/before")
    fork_one(sandbox).files.make_dir("w/child")
    sandbox.files.make_dir("w/after")
    assert news(watcher) == ["create before", "chmod before", "create after", "chmod after"]
    sandbox.pause()
    sandbox.connect()
    with pytest.raises(SandboxException, match="paused"):
        watcher.get_new_events()


def test_refusals_and_limits(sandbox):
    with pytest.raises(FileNotFoundException):
        sandbox.files.watch_dir("missing")
    with pytest.raises(InvalidArgumentException, match="not a directory"):
        sandbox.files.watch_dir("/etc/passwd")
    watchers = [sandbox.files.watch_dir("w") for _ in range(64)]
    with pytest.raises(SandboxException, match="64 watchers"):
        sandbox.files.watch_dir("w")
    watchers.pop().stop()
    watchers.append(sandbox.files.watch_dir("w"))
    sandbox.files.make_dir("w/new")
    assert [news(watcher) for watcher in watchers] == [["create new", "chmod new"]] * 64


def test_watcher_that_is_not_polled_says_that_it_lost_events(sandbox):
    deep = "w/" + "/".join(["d" * 250] * 15)
    sandbox.files.make_dir(deep)
    watcher = sandbox.files.watch_dir(deep)
    sandbox.commands.run(f"cd {deep}; seq 3000 | xargs touch")
    with pytest.raises(SandboxException, match="some are lost"):
        watcher.get_new_events()


def test_stream_carries_on_across_forks_and_ends_with_its_sandbox(server):
    async def main():
        source, names, ended = await AsyncSandbox.create(), asyncio.Queue(), asyncio.Queue()
        await source.files.make_dir("w/sub")
        await source.files.watch_dir(
            "w", lambda event: names.put_nowait(event.name), ended.put_nowait, recursive=True, timeout=0
        )
        script = "for n in $(seq 300); do mkdir w/sub/$n; done"
        maker = await source.commands.run(script, background=True, timeout=0)
        for _ in range(3):
            await source.fork(count=1)
        await maker.wait()
        assert [await names.get() for _ in range(300)] == [f"sub/{n}" for n in range(1, 301)]
        await source.kill()
        assert isinstance(await ended.get(), Exception)
        assert names.empty()

    asyncio.run(main())


def test_async_sdk_has_the_other_calls_too(server):
    async def main():
        files = (await AsyncSandbox.create()).files
        batch = [{"path": f"a/{number:03}", "data": str(number)} for number in range(300)]
        await files.write_files(batch, gzip=True, metadata={"k": "v"})
        await files.rename("a", "b")
        assert [(entry.name, entry.metadata) for entry in await files.list("b")] == [
            (f"{number:03}", {"k": "v"}) for number in range(300)
        ]
        assert b"".join([chunk async for chunk in await files.read("b/299", format="stream")]) == b"299"
        await files.remove("b")
        assert not await files.exists("b")

    asyncio.run(main())


def test_stream_is_released_by_its_deadline_and_by_its_client_leaving(server):
    sandbox = wire.create(server)
    path, body = "/filesystem.Filesystem/WatchDir", wire.frame({"path": "/tmp"})
    headers = wire.signed_for(sandbox) | wire.STREAM_TYPE
    timed = {"Connect-Timeout-Ms": "2500", "Keepalive-Ping-Interval": "1"}
    first, *pings, last = wire.frames(server.request("POST", path, body, headers | timed).body)
    assert (first, pings[0], last["error"]["code"]) == ({"start": {}}, {"keepalive": {}}, "deadline_exceeded")

    for _ in range(64):
        with wire.dial(server) as connection:
            connection.sendall(wire.head("POST", path, headers | {"Content-Length": len(body)}) + body)
            assert b'{"start":{}}' in connection.recv(4096)
    create = ("POST", "/filesystem.Filesystem/CreateWatcher", {"path": "/tmp"}, wire.signed_for(sandbox))
    for _ in range(64):
        wait_until(lambda: server.request(*create).status == 200, "room for a watcher")
