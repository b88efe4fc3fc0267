"""Forks of a sandbox that holds a 256 MiB database open for writing."""

import shutil
import time

from bench.measure import BenchError, Row, interleave, program
from bench.sandboxes import CHILDREN, Sandboxes, fork_rows
from harness import Server

ONE_ROW = "checksum(every=ROWS)"
ALL_ROWS = "checksum(every=1)"
# Without reflinks each child may need a copy.
NEEDED_GIB = 28


class Trials(Sandboxes):
    def one_child(self) -> dict[str, float]:
        source = self.start_source(program("database"))
        fork = self.fork(source, ONE_ROW)
        self.expect_same(source, [fork.child], ALL_ROWS)
        self.delete_all_and_their_files()
        return fork.figures("one")

    def many_children(self) -> dict[str, float]:
        source = self.start_source(program("database"))
        expected = self.evaluate(source, ONE_ROW)
        before_mib = self.disk_mib()

        started = time.perf_counter()
        children = self.make_children(f"/v1/sandboxes/{source}/fork", {}, CHILDREN)
        figures = {"read": (self.ask(children, ONE_ROW, expected)[-1].arrived - started) * 1000}
        figures["read disk"] = self.disk_mib() - before_mib

        started = time.perf_counter()
        figures["write"] = (self.ask(children, "commit_note()", "1")[-1].arrived - started) * 1000
        figures["write disk"] = self.disk_mib() - before_mib

        self.ask([source], "commit_note()", "1")
        self.expect_same(source, [children[0], children[-1]], ALL_ROWS)
        self.delete_all_and_their_files()
        return figures


def run(server: Server, runs: int) -> list[Row]:
    if shutil.disk_usage(server.data_dir).free < NEEDED_GIB * 2**30:
        raise BenchError(f"the database's forks need {NEEDED_GIB} GiB free: point TMPDIR at a larger disk")
    trials = Trials(server)
    samples = interleave([trials.one_child, trials.many_children], runs)
    return [
        *fork_rows("256 MiB database open for writing", samples, "one"),
        Row(f"  {CHILDREN} children, until all have read a row", samples["read"], "ms"),
        Row("    disk taken", samples["read disk"], "MiB"),
        Row("  then until all have committed one", samples["write"], "ms"),
        Row("    disk taken in all", samples["write disk"], "MiB"),
    ]
