"""What a tree search does: it goes back to a snapshot, and goes deeper without a rest."""

import json
import subprocess
import time
from collections.abc import Callable

from bench import baselines, fan_out, host
from bench.client import post_all
from bench.measure import Row, at_most, expect, interleave, program
from bench.sandboxes import ANSWER, CODE
from harness import Server

ROUNDS = 200
WIDTH = 4
QUESTION = f"depth, {CODE}"
MAX_TIMES_BARE = 3


class Trials(fan_out.Trials):
    def rollback(self) -> dict[str, float]:
        """To a snapshot that has had no child, and then again."""
        source = self.start_source("depth = 0")
        tag, figures = self.keep(source), {}
        for name in "rollback", "next rollback":
            self.evaluate(source, "depth = 1")
            host.settle()
            started = time.perf_counter()
            post_all(self.server, [f"/v1/sandboxes/{source}/rollback"], {"snapshot_tag": tag})
            [answer] = self.ask([source], QUESTION, f"(0, {ANSWER})")
            figures[name] = (answer.arrived - started) * 1000
        self._clear()
        return figures

    def bare_search(self) -> dict[str, float]:
        python = baselines.python_in(self.image, ["--pid", "--fork"])
        command = [*python, program("bare_search"), str(ROUNDS), str(WIDTH), QUESTION]
        report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        expect(report.get("answer"), f"({ROUNDS}, {ANSWER})", "the bare search's answer")
        return {"bare": report["ms"]}

    def kept_search(self) -> dict[str, float]:
        def expand(node: str) -> list[str]:
            return self.make_children("/v1/sandboxes", {"snapshot_tag": self.keep(node)}, WIDTH)

        return {"kept": self._search(expand)}

    def live_search(self) -> dict[str, float]:
        return {
            "live": self._search(lambda node: self.make_children(f"/v1/sandboxes/{node}/fork", {}, WIDTH))
        }

    def _search(self, expand: Callable[[str], list[str]]) -> float:
        node = self.start_source("depth = 0")
        started = time.perf_counter()
        for depth in range(1, ROUNDS + 1):
            self.evaluate(node, "depth += 1")
            node, *others = children = expand(node)
            self.ask(children, QUESTION, f"({depth}, {ANSWER})")
            for other in others:
                self.delete(other)
        elapsed = time.perf_counter() - started
        self._clear()
        return elapsed * 1000

    def _clear(self) -> None:
        self.delete_snapshots()
        self.delete_all_and_their_files()


def run_rollback(server: Server, runs: int) -> list[Row]:
    trials = Trials(server)
    samples = interleave([trials.one_child, trials.rollback], runs)
    return [
        Row("One child of a live sandbox", samples["one"], "ms"),
        *(
            Row(label, samples[name], "ms", *at_most(1, samples[name], samples["one"], "one fork"))
            for name, label in (("rollback", "A rollback, until it answers"), ("next rollback", "  the next"))
        ),
    ]


def run(server: Server, runs: int) -> list[Row]:
    trials = Trials(server)
    samples = interleave([trials.bare_search, trials.kept_search, trials.live_search], runs)
    return [
        Row(f"{ROUNDS} rounds of run, branch, fork {WIDTH}, kill {WIDTH - 1}: bare", samples["bare"], "ms"),
        *(
            Row(label, samples[name], "ms", *at_most(MAX_TIMES_BARE, samples[name], samples["bare"], "bare"))
            for name, label in (("kept", "  with durable branches"), ("live", "  with live forks"))
        ),
    ]
