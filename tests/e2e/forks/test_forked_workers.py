"""What a program's forked workers share with it is stored and loaded once, and each keeps its own changes."""

import re
from pathlib import Path

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one
from storage import name_of, processes_of

WORKERS = Path(__file__).parents[1] / "programs/workers.py"
# Below and above the size from which a fork's pages are written while its children run.
pytestmark = pytest.mark.parametrize("held_mib", [32, 96])


def start_workers(held_mib):
    source = Sandbox.create("base")
    source.files.write("workers.py", WORKERS.read_text())
    running = Conversation.start(source, f"exec python3 workers.py {held_mib}")
    assert len(set(running.ask("first").split())) == 5
    return running


def largest_zygote_mib(server):
    zygotes = [pid for pid in processes_of(server) if name_of(pid) == "coppice-zygote"]
    sizes = [re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1] for pid in zygotes]
    return max(map(int, sizes)) >> 10


def test_shared_pages_are_stored_and_loaded_once(private_server, held_mib):
    source = start_workers(held_mib).sandbox
    Sandbox.create(fork_one(source).create_snapshot().snapshot_id)
    [(stored_bytes,)] = private_server.sql(
        "SELECT stored_bytes FROM nodes WHERE kind = 'snapshot' AND parent_id = ?", source.sandbox_id
    )
    assert held_mib < stored_bytes >> 20 < held_mib + 30
    assert held_mib < largest_zygote_mib(private_server) < held_mib + 45


@pytest.mark.usefixtures("server")
def test_each_worker_keeps_its_own_changes(held_mib):
    running = start_workers(held_mib)
    for generation in range(4):
        running.ask(f"generation {generation}")
        expected = running.ask("")
        child = fork_one(running.sandbox)
        assert running.within(child).ask("") == expected
        child.pause()
        running = running.within(child.connect())
        assert running.ask("") == expected
