"""What the Firecracker driver does differently from QEMU's. `make e2e-firecracker` runs this without KVM."""

import hashlib
import os
from pathlib import Path

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one, output_of
from harness import Server, scratch_folder
from island import PUBLIC, Island, copy_stream

pytestmark = [pytest.mark.microvm_only, pytest.mark.firecracker_only]

ECHO_PORT = 7000
# Above 3 GiB, Firecracker maps RAM in two pieces, and a guest takes programs' pages from the upper one.
SETTINGS = {"COPPICE_MEMORY_MIB": "3200"}


@pytest.fixture(scope="module")
def firecracker_server():
    with scratch_folder() as folder, Island(folder) as island:
        island.serve_tcp(island.outside, ECHO_PORT, lambda peer: copy_stream(peer, peer))
        with Server(folder / "data", **island.server_options(**SETTINGS)) as server:
            assert "firecracker on KVM" in server.log()
            yield server


@pytest.fixture
def sandbox(firecracker_server, monkeypatch):
    for name, value in firecracker_server.e2b_env.items():
        monkeypatch.setenv(name, value)
    yield Sandbox.create("base")
    print(firecracker_server.log())
    firecracker_server.kill_sandboxes()


def test_a_child_has_the_pages_written_before_earlier_saves_and_in_both_pieces_of_ram(sandbox):
    shell = Conversation.start(sandbox, 'while read -r word; do said="$said$word"; echo "$said"; done')
    for word, said in [("a", "a"), ("b", "ab")]:
        assert shell.ask(word) == said
        sandbox.files.write(f"/dev/shm/{word}", word * 100_000)
        child = fork_one(sandbox)
    grandchild = fork_one(child)
    assert [grandchild.files.read(f"/dev/shm/{word}") for word in "ab"] == ["a" * 100_000, "b" * 100_000]
    assert shell.within(grandchild).ask("c") == "abc"


def test_frames_cross_the_tap_whole_in_both_directions_and_in_a_child(sandbox):
    sent = os.urandom(300_000)
    sandbox.files.write("/tmp/sent", sent)
    echo = f"exec 3<>/dev/tcp/{PUBLIC}/{ECHO_PORT}; cat /tmp/sent >&3 & head -c {len(sent)} <&3 | md5sum"
    for each in sandbox, fork_one(sandbox):
        assert output_of(each, echo).split()[0] == hashlib.md5(sent).hexdigest()


def test_firecracker_runs_without_privileges_or_a_route(firecracker_server, sandbox):
    process = Path(f"/proc/{firecracker_server.call('GET', f'/v1/sandboxes/{sandbox.sandbox_id}')['pid']}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    assert "0" not in status["Uid"].split()
    assert int(status["CapEff"], 16) == 0
    assert (process / "net/route").read_text().splitlines()[1:] == []
