"""From the request for 100 children until the last has answered, timed at the client."""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from e2b_code_interpreter import Sandbox

from bench import baselines, host, released
from bench.client import post_all
from bench.measure import Row, Samples, Target, at_most, expect, interleave, program, within_mib
from bench.sandboxes import ANSWER, CHILDREN, CODE, Sandboxes
from harness import Server, fork_through_sdk

SDK_THREADS = 16
WORKSPACE_FILES = 50_000
WORKSPACE_ROWS = 4096  # of 64 KiB

MAX_TIMES_FLOOR = {"template": 5, "live": 1.8, "workspace": 2, "sdk live": 3}
MIN_TIMES_FASTER_THAN_COLD = 15
MAX_ONE_TIMES_COLD = 0.12
MAX_CHILD_MIB = 1.1
MAX_TIMES_RELEASED = 1.15


class Trials(Sandboxes):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        self.image: Path = baselines.find_image(server)

    def floor(self) -> dict[str, float]:
        return {"floor": baselines.floor_ms(self.image, CHILDREN, CODE, ANSWER)}

    def cold(self) -> dict[str, float]:
        return {"cold": baselines.cold_ms(self.image, CHILDREN, CODE, ANSWER)}

    def one_cold(self) -> dict[str, float]:
        return {"one cold": baselines.cold_ms(self.image, 1, CODE, ANSWER)}

    def from_template(self) -> dict[str, float]:
        _, figures = self._fan_out("template", "/v1/sandboxes", {"snapshot_tag": "python"})
        self.server.kill_sandboxes()
        return figures

    def from_live(self) -> dict[str, float]:
        secret = secrets.randbits(48)
        source = self.start_source(f"secret = {secret}")
        children, figures = self._fan_out("live", f"/v1/sandboxes/{source}/fork", {})
        self.ask(children, "secret", str(secret))
        self.server.kill_sandboxes()
        return figures

    def from_workspace(self) -> dict[str, float]:
        files = program("file_tree"), f"for i in range({WORKSPACE_FILES}): write_file(i)"
        source = self.start_source(*files, program("database"), f"fill({WORKSPACE_ROWS})")
        children, figures = self._fan_out("workspace", f"/v1/sandboxes/{source}/fork", {})
        self.expect_same(source, children, f"checksum({WORKSPACE_ROWS}, every={WORKSPACE_ROWS})")
        self.delete_all_and_their_files()
        return figures

    def one_child(self) -> dict[str, float]:
        source = self.start_source(CODE)
        started = time.perf_counter()
        [created] = post_all(self.server, [f"/v1/sandboxes/{source}/fork"], {"n": 1})
        [answer] = self.ask([created.json[0]["id"]], CODE, ANSWER)
        self.server.kill_sandboxes()
        return {"one": (answer.arrived - started) * 1000}

    def sdk_from_template(self) -> dict[str, float]:
        return {
            "sdk template": self._time_sdk(lambda pool: list(pool.map(Sandbox.create, ["python"] * CHILDREN)))
        }

    def sdk_from_live(self) -> dict[str, float]:
        source = Sandbox.create("python")
        host.settle()
        return {"sdk live": self._time_sdk(lambda _: fork_through_sdk(source, CHILDREN))}

    def _time_sdk(self, make_children: Callable[[ThreadPoolExecutor], list[Sandbox]]) -> float:
        started = time.perf_counter()
        with ThreadPoolExecutor(SDK_THREADS) as pool:
            answers = list(pool.map(lambda child: child.run_code(CODE).text, make_children(pool)))
        elapsed = time.perf_counter() - started
        expect(answers, [ANSWER] * CHILDREN, "the answers through the SDK")
        self.server.kill_sandboxes()
        return elapsed * 1000

    def _fan_out(self, name: str, path: str, body: dict[str, object]) -> tuple[list[str], dict[str, float]]:
        memory_before = host.Memory.now()
        started = time.perf_counter()
        children = self.make_children(path, body, CHILDREN)
        answers = self.ask(children, CODE, ANSWER)

        host.settle()
        return children, {
            name: (answers[-1].arrived - started) * 1000,
            f"{name} first": (answers[0].arrived - started) * 1000,
            f"{name} memory": host.Memory.now().bytes_taken_since(memory_before) / CHILDREN / 2**20,
        }


def _rows(samples: Samples) -> list[Row]:
    def compared(label: str, name: str) -> Row:
        most = MAX_TIMES_FLOOR.get(name, 0)
        times_floor = median(samples[name]) / median(samples["floor"])
        times_faster = median(samples["cold"]) / median(samples[name])
        targets = [Target(f"<= {most}x", times_floor <= most)]
        if not name.startswith("sdk"):
            least = MIN_TIMES_FASTER_THAN_COLD
            targets.append(Target(f">= {least}x", times_faster >= least))
        note = f"{times_floor:.1f}x floor, {times_faster:.1f}x faster than cold"
        return Row(label, samples[name], "ms", note, targets if most else ())

    def memory(name: str) -> Row:
        target = within_mib(MAX_CHILD_MIB, samples[name])
        return Row("  memory per live child", samples[name], "MiB", targets=[target])

    one = at_most(MAX_ONE_TIMES_COLD, samples["one"], samples["one cold"], "cold start")
    return [
        Row(f"Floor: {CHILDREN} bare os.fork() calls", samples["floor"], "ms"),
        Row(f"Cold: {CHILDREN} new interpreters", samples["cold"], "ms"),
        *(
            row
            for name, origin in (("template", "a template"), ("live", "a live sandbox"))
            for row in (
                compared(f"{CHILDREN} children of {origin}", name),
                compared("  through the official SDK", f"sdk {name}"),
                Row("  first child's answer", samples[f"{name} first"], "ms"),
                memory(f"{name} memory"),
            )
        ),
        Row("One cold start", samples["one cold"], "ms"),
        Row("One child of a live sandbox", samples["one"], "ms", *one),
    ]


def run(server: Server, runs: int) -> list[Row]:
    trials = Trials(server)
    order = [
        trials.floor,
        trials.from_template,
        trials.from_live,
        trials.one_cold,
        trials.one_child,
        trials.sdk_from_template,
        trials.sdk_from_live,
        trials.cold,
    ]
    return _rows(interleave(order, runs))


def run_workspace(server: Server, runs: int) -> list[Row]:
    trials = Trials(server)
    samples = interleave([trials.floor, trials.from_live, trials.from_workspace], runs)
    ratio = at_most(MAX_TIMES_FLOOR["workspace"], samples["workspace"], samples["floor"], "floor")
    return [
        Row(f"Floor: {CHILDREN} bare os.fork() calls", samples["floor"], "ms"),
        Row(f"{CHILDREN} children of a live sandbox", samples["live"], "ms"),
        Row(f"  with {WORKSPACE_FILES:,} files and an open database", samples["workspace"], "ms", *ratio),
    ]


def run_against_released(server: Server, runs: int) -> list[Row]:
    """Memory is the whole machine's, so it counts every process of a server and the kernel's caches."""
    with released.serve_like(server) as earlier:
        ours, theirs = Trials(server), Trials(earlier)
        order = [
            released.marked(theirs.from_template),
            ours.from_template,
            released.marked(theirs.from_live),
            ours.from_live,
        ]
        samples = interleave(order, runs)

    rows = []
    for name, origin in ("template", "a template"), ("live", "a live sandbox"):
        baseline, memory = samples[f"released {name}"], samples[f"{name} memory"]
        speed = at_most(MAX_TIMES_RELEASED, samples[name], baseline, "released")
        rows += [
            Row(f"Released build: {CHILDREN} children of {origin}", baseline, "ms"),
            Row("  memory per live child", samples[f"released {name} memory"], "MiB"),
            Row(f"This build: {CHILDREN} children of {origin}", samples[name], "ms", *speed),
            Row("  memory per live child", memory, "MiB", targets=[within_mib(MAX_CHILD_MIB, memory)]),
        ]
    return rows
