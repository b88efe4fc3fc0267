"""Thousands of one thing: what a pause acknowledges is resumed, and what could not be is refused at once."""

import pytest
from e2b import Sandbox, SandboxException

from forking import fork_one, start_scenario

CROWDS = {
    "pipes": 3400,
    "tcp": 3400,
    "unix_sockets": 3400,
    "eventfds": 8000,
    "opens": 8000,
    "mappings": 10_000,
    "threads": 1500,
    "processes": 500,
    "programs": 500,
}


@pytest.mark.parametrize("kind", CROWDS)
def test_a_crowd_is_paused_resumed_and_forked(server, kind):
    sandbox = Sandbox.create()
    running = start_scenario(sandbox, "crowd", f"{kind} {CROWDS[kind]}")
    sandbox.pause()
    child = fork_one(sandbox.connect())
    assert running.within(sandbox).ask("") == running.within(child).ask("") == "passed"


def test_what_could_not_be_restored_is_not_acknowledged(start_server):
    server = start_server(prefix=["prlimit", "--nofile=4096"])
    sandbox = Sandbox.create()
    running = start_scenario(sandbox, "crowd", "contested 2000")
    for keep in sandbox.pause, sandbox.create_snapshot:
        with pytest.raises(SandboxException, match=r"could not be restored.*descriptors.*limit is 4096"):
            keep()
    assert not list((server.data_dir / "engine/snapshots").iterdir())
    assert running.ask("") == "passed"
