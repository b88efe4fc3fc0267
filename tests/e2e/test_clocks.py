"""A child's wall clock is right and its monotonic clocks never go back."""

import os
import time

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one

CLOCKS = """python3 -uc '
import sys, time
for line in sys.stdin:
    time.sleep(float(line))
    print(time.time(), time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME))'"""


def read_clocks(clocks, after_s=0):
    return [float(value) for value in clocks.ask(after_s).split()]


def test_clocks_go_on_when_the_hosts_have_started_again(scratch, start_server):
    if os.geteuid() != 0:
        pytest.skip("only root can start the server in a time namespace")
    # To a snapshot, a host that was up for a year longer and then rebooted looks just like this.
    year = "31536000"
    long_running = start_server(
        scratch / "data", prefix=["unshare", "-T", "--monotonic", year, "--boottime", year]
    )
    source = Sandbox.create()
    clocks = Conversation.start(source, CLOCKS)
    _, monotonic, boottime = read_clocks(clocks)
    assert monotonic > time.monotonic() + 1e7
    snapshot = source.create_snapshot().snapshot_id
    long_running.stop()

    start_server(scratch / "data")
    child = Sandbox.create(snapshot)
    for sandbox in (child, fork_one(child)):
        earliest = time.time()
        wall, later_monotonic, later_boottime = read_clocks(clocks.within(sandbox), after_s=0.05)
        assert earliest <= wall <= time.time()
        assert later_monotonic >= monotonic + 0.05
        assert later_boottime >= boottime + 0.05
