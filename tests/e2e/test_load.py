"""The load benchmark's steps, at a size that takes seconds."""

from bench.load import cycle, cycle_in_parallel
from footprint import footprint_at_rest
from harness import wait_until
from test_fork import BERTHS_IN_STOCK


def test_cycles_of_create_run_and_kill_leave_nothing(private_server):
    server = private_server
    cycle(server, 1)
    wait_until(
        lambda: len(list(server.data_dir.glob("engine/berths/*"))) == BERTHS_IN_STOCK, "the berths to be made"
    )
    before = footprint_at_rest(server)
    cycle_in_parallel(server, 100)
    wait_until(lambda: footprint_at_rest(server) == before, f"the footprint to return to {before}", 60)
