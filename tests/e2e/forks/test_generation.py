"""/sys/coppice/generation tells a running program that it is no longer the original."""

from e2b import Sandbox

from forking import Conversation, fork_one
from support import fork_through_sdk

POLLER = """
import mmap, os, sys
path = "/sys/coppice/generation"
fd = os.open(path, os.O_RDONLY)
maps = [mmap.mmap(fd, 0, kind, mmap.PROT_READ) for kind in (mmap.MAP_SHARED, mmap.MAP_PRIVATE)]
for _ in sys.stdin:
    print(*{*(int(each[:]) for each in maps), int(os.pread(fd, 99, 0)), int(open(path).read())})
"""


def start_poller(sandbox):
    return Conversation.start(sandbox, f"exec python3 -uc '{POLLER}'")


def test_it_differs_in_every_child_and_stays_in_the_source(server):
    source = Sandbox.create("base")
    poller = start_poller(source)
    first = int(poller.ask(""))
    children = fork_through_sdk(source, 3)
    later = [int(poller.within(each).ask("")) for each in [*children, fork_one(children[0])]]
    assert len(set(later)) == len(later)
    assert min(later) > first == int(poller.ask(""))


def test_it_rises_with_a_rollback_and_with_a_resume_after_a_restart(private_server):
    sandbox = Sandbox.create("base")
    path = f"/v1/sandboxes/{sandbox.sandbox_id}"
    poller = start_poller(sandbox)
    first = int(poller.ask(""))
    private_server.call("POST", f"{path}/branch", {"tag": "before"})
    private_server.call("POST", f"{path}/rollback", {"snapshot_tag": "before"})
    rolled_back = int(poller.within(sandbox).ask(""))
    sandbox.pause()
    private_server.restart()
    assert first < rolled_back < int(poller.within(sandbox.connect()).ask(""))
