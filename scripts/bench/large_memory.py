"""An interpreter with 1.5 GiB of dirty memory: its first branch, later ones, and many children."""

import time
from statistics import median
from typing import Any

from bench import baselines, host
from bench.measure import Row, Target, at_most, interleave, program
from bench.sandboxes import ANSWER, CHILDREN, CODE, Fork, Sandboxes, fork_rows
from harness import Server

SAMPLE = "ballast.sample()"
CHECKSUM = "ballast.checksum()"

MAX_TIMES_BARE_FORK = 1.3
MAX_LATER_TIMES_BARE_FORK = 4
MAX_TIMES_WRITE = 2
MAX_TIMES_SMALL = 1.5


class Trials(Sandboxes):
    def first_branch(self) -> dict[str, float]:
        fork = self._checked_fork(self.start_source(program("ballast")))
        self.server.kill_sandboxes()
        return fork.figures("first")

    def later_branches(self) -> dict[str, float]:
        source = self.start_source(program("ballast"))
        first = self._checked_fork(source)
        figures = first.figures("first")
        for name, sandbox in ("child", first.child), ("second", source):
            self._read_all_and_change_one_mebibyte(sandbox)
            fork = self._checked_fork(sandbox)
            figures |= fork.figures(name)
            self.delete(fork.child)
        self.server.kill_sandboxes()
        return figures

    def small_snapshot(self) -> dict[str, float]:
        snapshot = self._branch(self.start_source(CODE))
        _, figures = self._fan_out("small", snapshot)
        self._clear()
        return figures | {"small memory": snapshot["memory_bytes"] / 2**20}

    def large_snapshot(self) -> dict[str, float]:
        source = self.start_source(program("ballast"))
        children, figures = self._fan_out("large", self._branch(source))
        self.expect_same(source, children, SAMPLE)
        self.expect_same(source, children[-1:], CHECKSUM)
        self.server.kill_sandboxes(keep={source, children[-1]})

        for name, sandbox in ("child", children[-1]), ("second", source):
            self._read_all_and_change_one_mebibyte(sandbox)
            before_mib = self.disk_mib()
            snapshot = self._branch(sandbox)
            figures[f"{name} stored"] = self.disk_mib() - before_mib
            self.expect_same(sandbox, self._children_of(snapshot, 1), CHECKSUM)
        self._clear()
        return figures

    def _checked_fork(self, source: str) -> Fork:
        fork = self.fork(source, SAMPLE)
        self.expect_same(source, [fork.child], CHECKSUM)
        return fork

    def _read_all_and_change_one_mebibyte(self, sandbox: str) -> None:
        self.evaluate(sandbox, f"{CHECKSUM}; ballast.change_mebibyte(640)")
        host.settle()

    def _branch(self, source: str) -> Any:
        return self.server.call("POST", f"/v1/sandboxes/{source}/branch", {})

    def _children_of(self, snapshot: Any, count: int) -> list[str]:
        return self.make_children("/v1/sandboxes", {"snapshot_tag": snapshot["tag"]}, count)

    def _fan_out(self, name: str, snapshot: Any) -> tuple[list[str], dict[str, float]]:
        """A lone child goes first and is timed apart, since it pays for loading the snapshot."""
        figures = {}
        for figure, count in (f"{name} lone", 1), (name, CHILDREN):
            host.settle()
            started = time.perf_counter()
            children = self._children_of(snapshot, count)
            figures[figure] = (self.ask(children, CODE, ANSWER)[-1].arrived - started) * 1000
        return children, figures

    def _clear(self) -> None:
        self.server.kill_sandboxes()
        self.delete_snapshots()


def run_first_branch(server: Server, runs: int) -> list[Row]:
    image = baselines.find_image(server)
    trials = [lambda: baselines.ballast_ms(image, server.data_dir.parent), Trials(server).first_branch]
    samples = interleave(trials, runs)
    return [
        Row("Bare fork(2) of 1.5 GiB in 4 KiB pages", samples["bare fork"], "ms"),
        Row("Writing 1.5 GiB to a file, unsynced", samples["write"], "ms"),
        *fork_rows(
            "1.5 GiB of dirty memory",
            samples,
            "first",
            at_most(MAX_TIMES_BARE_FORK, samples["first"], samples["bare fork"], "bare fork"),
            at_most(MAX_TIMES_WRITE, samples["first answer"], samples["write"], "the write"),
        ),
    ]


def run_later_branches(server: Server, runs: int) -> list[Row]:
    image = baselines.find_image(server)
    trials = [lambda: baselines.ballast_ms(image, server.data_dir.parent), Trials(server).later_branches]
    samples = interleave(trials, runs)
    bare = samples["bare fork"]
    rows = [Row("Bare fork(2) of 1.5 GiB", bare, "ms"), *fork_rows("1.5 GiB, first branch", samples, "first")]
    for name, label in ("child", "Its child"), ("second", "The same source"):
        pause = at_most(1, samples[name], samples["first"], "the first")
        answer = at_most(MAX_LATER_TIMES_BARE_FORK, samples[f"{name} answer"], bare, "bare fork")
        rows += fork_rows(f"{label}, 1 MiB changed", samples, name, pause, answer)
    return rows


def run_snapshot(server: Server, runs: int) -> list[Row]:
    trials = Trials(server)
    samples = interleave([trials.small_snapshot, trials.large_snapshot], runs)
    # Besides the one mebibyte, only the interpreter's own memory can have changed.
    changed_mib = 1 + median(samples["small memory"])

    def stored(label: str, name: str) -> Row:
        target = Target(f"<= {changed_mib:.0f} MiB", median(samples[name]) <= changed_mib)
        return Row(f"  stored by {label}, 1 MiB changed", samples[name], "MiB", targets=[target])

    ratio = at_most(MAX_TIMES_SMALL, samples["large"], samples["small"], "the small one")
    return [
        Row("Small snapshot: first child", samples["small lone"], "ms"),
        Row(f"  then {CHILDREN} children", samples["small"], "ms"),
        Row("1.5 GiB snapshot: first child", samples["large lone"], "ms"),
        Row(f"  then {CHILDREN} children", samples["large"], "ms", *ratio),
        stored("a child's branch", "child stored"),
        stored("a second branch", "second stored"),
    ]
