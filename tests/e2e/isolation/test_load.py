"""The load benchmark's steps, at a size that takes seconds."""

import os
import subprocess
from contextlib import ExitStack

from bench.load import cycle, cycle_in_parallel
from footprint import footprint_at_rest
from forks.test_fork import SLOTS_IN_STOCK
from harness import wait_until


def await_slots(server, count):
    wait_until(lambda: len(list(server.data_dir.glob("engine/slots/*"))) == count, f"{count} slots")


def test_the_slots_of_a_peak_are_kept_for_a_while_and_then_go(private_server):
    server = private_server
    server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": 1})
    await_slots(server, SLOTS_IN_STOCK)
    server.kill_sandboxes()
    before = footprint_at_rest(server)

    server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": SLOTS_IN_STOCK + 30})
    server.kill_sandboxes()
    assert footprint_at_rest(server)["descriptors"] == before["descriptors"] + 30
    wait_until(lambda: footprint_at_rest(server) == before, f"the footprint to return to {before}", 180)


def test_a_host_that_stays_busy_still_gets_its_slots(private_server):
    with ExitStack() as stack:
        for _ in range(os.cpu_count() + 1):
            spinner = stack.enter_context(subprocess.Popen(["nice", "sh", "-c", "while :; do :; done"]))
            stack.callback(spinner.kill)
        private_server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": 1})
        await_slots(private_server, SLOTS_IN_STOCK)


def test_cycles_of_create_run_and_kill_leave_nothing(private_server):
    server = private_server
    cycle(server, 1)
    await_slots(server, SLOTS_IN_STOCK)
    before = footprint_at_rest(server)
    cycle_in_parallel(server, 100)
    wait_until(lambda: footprint_at_rest(server) == before, f"the footprint to return to {before}", 60)
