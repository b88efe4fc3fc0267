"""The pause of a sandbox that wrote 50,000 files earlier and has changed one since."""

from bench import host
from bench.measure import Row, at_most, interleave, program
from bench.sandboxes import Sandboxes, fork_rows
from harness import Server

FILES = 50_000
MAX_TIMES_NONE = 2
BRANCHES = ("first", "second")


def run(server: Server, runs: int) -> list[Row]:
    sandboxes = Sandboxes(server)

    def branch_twice(name: str, count: int) -> dict[str, float]:
        """The first branch meets files that no snapshot holds yet, and the second does not."""
        source = sandboxes.start_source(program("file_tree"), f"for i in range({count}): write_file(i)")
        figures: dict[str, float] = {}
        for branch in BRANCHES:
            host.settle()
            if count:
                sandboxes.evaluate(source, "write_file(0)")
            fork = sandboxes.fork(source, f"checksum({min(count, 1)})")
            sandboxes.expect_same(source, [fork.child], f"checksum({count})")
            figures |= fork.figures(f"{name} {branch}")
        sandboxes.delete_all_and_their_files()
        return figures

    samples = interleave([lambda: branch_twice("none", 0), lambda: branch_twice("many", FILES)], runs)
    rows = []
    for branch in BRANCHES:
        pause = at_most(MAX_TIMES_NONE, samples[f"many {branch}"], samples[f"none {branch}"], "no files")
        rows += fork_rows(f"No files, {branch} branch", samples, f"none {branch}")
        rows += fork_rows(f"{FILES:,} files, {branch} branch", samples, f"many {branch}", pause)
    return rows
