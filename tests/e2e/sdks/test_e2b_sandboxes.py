"""Sandboxes, forks and snapshots through the unmodified Python SDK."""

import uuid
from datetime import timedelta

import pytest
from e2b import (
    AuthenticationException,
    NotFoundException,
    Sandbox,
    SandboxException,
    SandboxQuery,
    SandboxState,
    TimeoutException,
)

import wire
from support import wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core, pytest.mark.usefixtures("server")]


def pages(paginator):
    while paginator.has_next:
        yield paginator.next_items()


def listed(**query):
    return [info.sandbox_id for info in Sandbox.list(SandboxQuery(**query)).next_items()]


def test_create_describe_and_kill():
    sandbox = Sandbox.create(metadata={"job": 'é "1"'}, envs={"COLOUR": "green"}, timeout=100)
    info = sandbox.get_info()
    assert (info.name, info.state, info.metadata) == ("base", SandboxState.RUNNING, {"job": 'é "1"'})
    assert round((info.end_at - info.started_at).total_seconds(), -1) == 100
    assert sandbox.commands.run("echo $COLOUR $E2B_SANDBOX_ID").stdout == f"green {sandbox.sandbox_id}\n"
    assert sandbox.is_running()

    assert sandbox.kill()
    assert not sandbox.kill()
    assert not sandbox.is_running()
    with pytest.raises(NotFoundException):
        sandbox.get_info()
    with pytest.raises(TimeoutException, match="not found"):
        sandbox.commands.run("true")


def test_first_version_of_create_and_connect(server):
    body = {
        "templateID": "base",
        "timeout": 300,
        "secure": True,
        "autoPause": False,
        "allow_internet_access": True,
    }
    created = server.request("POST", "/sandboxes", body, wire.api_key(server))
    sandbox_id = created.json()["sandboxID"]
    connected = server.request(
        "POST", f"/sandboxes/{sandbox_id}/connect", {"timeout": 300}, wire.api_key(server)
    )
    assert (created.status, connected.status, connected.json()) == (201, 200, created.json())
    everything = server.request("GET", "/sandboxes", headers=wire.api_key(server)).json()
    assert sandbox_id in [each["sandboxID"] for each in everything]


def test_refusals_become_the_sdks_exceptions():
    with pytest.raises(AuthenticationException):
        Sandbox.create(api_key="e2b_00")
    with pytest.raises(SandboxException, match="nope"):
        Sandbox.create("nope")


def test_set_timeout_can_shorten_but_connect_only_lengthens():
    sandbox = Sandbox.create(timeout=1000)
    first = sandbox.get_info().end_at
    assert Sandbox.connect(sandbox.sandbox_id, timeout=10).get_info().end_at == first
    assert Sandbox.connect(sandbox.sandbox_id, timeout=2000).get_info().end_at > first
    sandbox.set_timeout(1)
    wait_until(lambda: not sandbox.is_running(), "the deadline")


def test_sandbox_of_the_native_api_can_be_connected_to(server):
    [native] = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base"})
    sandbox = Sandbox.connect(native["id"])
    assert sandbox.commands.run("echo hi").stdout == "hi\n"
    assert sandbox.get_info().end_at.year == 9999


def test_list_filters():
    batch = {"batch": uuid.uuid4().hex}
    awkward = {"k 1&%": "a=b+c%20é"}
    first, second = Sandbox.create(metadata=batch | awkward), Sandbox.create("python", metadata=batch)
    assert listed(metadata=batch) == [second.sandbox_id, first.sandbox_id]
    assert listed(metadata=batch | awkward) == [first.sandbox_id]
    assert listed(metadata=batch, template="python") == [second.sandbox_id]
    assert listed(metadata=batch, state=[SandboxState.PAUSED]) == []
    assert len(listed(metadata=batch, state=[SandboxState.PAUSED, SandboxState.RUNNING])) == 2
    assert len(listed(metadata=batch, started_after=first.get_info().started_at)) == 2
    assert listed(metadata=batch, started_after=second.get_info().started_at + timedelta(seconds=1)) == []


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_paging_survives_kills_between_pages(order):
    batch = {"batch": uuid.uuid4().hex}
    created = [Sandbox.create(metadata=batch).sandbox_id for _ in range(5)]
    seen = []
    for page in pages(Sandbox.list(SandboxQuery(metadata=batch), limit=2, order=order)):
        seen.append([info.sandbox_id for info in page])
        Sandbox.kill(page[-1].sandbox_id)
    expected = created if order == "asc" else created[::-1]
    assert seen == [expected[:2], expected[2:4], expected[4:]]


def test_fork_carries_files_processes_and_metadata():
    parent = Sandbox.create(metadata={"job": "7"})
    parent.files.write("note", "before")
    echo = parent.commands.run("read line; echo got $line", background=True, stdin=True)
    children = parent.fork(count=3)
    assert len({parent.sandbox_id, *(child.sandbox_id for child in children)}) == 4

    for number, child in enumerate(children):
        assert (child.files.read("note"), child.get_info().metadata) == ("before", {"job": "7"})
        child.files.write("note", str(number))
        inherited = child.commands.connect(echo.pid)
        child.commands.send_stdin(echo.pid, f"{number}\n")
        assert inherited.wait().stdout == f"got {number}\n"
    echo.send_stdin("parent\n")
    assert (echo.wait().stdout, parent.files.read("note")) == ("got parent\n", "before")


def test_snapshot_is_a_template_until_it_is_deleted():
    source = Sandbox.create()
    source.files.write("note", "one")
    snapshot = source.create_snapshot()
    source.files.write("note", "two")
    assert snapshot.names == []
    assert source.list_snapshots().next_items() == [snapshot]
    assert Sandbox.create(snapshot.snapshot_id).files.read("note") == "one"

    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)
    with pytest.raises(SandboxException, match="not found"):
        Sandbox.create(snapshot.snapshot_id)


def test_name_moves_to_the_newest_snapshot():
    source, name = Sandbox.create(), f"team/{uuid.uuid4().hex}"
    for text in ("old", "new"):
        source.files.write("note", text)
        snapshot = source.create_snapshot(name)
    assert (snapshot.snapshot_id, snapshot.names) == (f"{name}:default", [name])
    assert Sandbox.create(name).files.read("note") == "new"
    assert Sandbox.list_snapshots(name=name).next_items() == [snapshot]

    [newer], [older] = pages(source.list_snapshots(limit=1))
    assert Sandbox.create(older.snapshot_id).files.read("note") == "old"
    assert Sandbox.delete_snapshot(newer.snapshot_id)
    assert Sandbox.delete_snapshot(older.snapshot_id)
