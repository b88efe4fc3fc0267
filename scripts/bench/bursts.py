"""Fan-outs in other shapes: from a warm pool, many in a row, and a thousand at once."""

import time
from statistics import median

from bench import baselines, fan_out
from bench.measure import SETTINGS, Row, at_most, expect, interleave
from bench.sandboxes import ANSWER, CHILDREN, CODE
from harness import Server, scratch_folder, wait_until

BURSTS = 10
MANY = 1000

MAX_POOL_TIMES_FLOOR = 1.1
MAX_BURST_TIMES_FLOOR = 4
MAX_MANY_TIMES_FEW = 11


class Trials(fan_out.Trials):
    def fan_out_ms(self, path: str, body: dict[str, object], count: int) -> float:
        started = time.perf_counter()
        children = self.make_children(path, body, count)
        return (self.ask(children, CODE, ANSWER)[-1].arrived - started) * 1000

    def floor_of_many(self) -> dict[str, float]:
        return {"floor of many": baselines.floor_ms(self.image, MANY, CODE, ANSWER)}

    def from_pool(self) -> dict[str, float]:
        expect(self.server.metric("coppice_pool_ready"), CHILDREN, "children in the pool")
        elapsed = self.fan_out_ms("/v1/sandboxes", {"snapshot_tag": "python"}, CHILDREN)
        self.server.kill_sandboxes()
        self.await_full_pool()
        return {"pool": elapsed}

    def await_full_pool(self) -> None:
        wait_until(lambda: self.server.metric("coppice_pool_ready") == CHILDREN, "the pool to fill")

    def back_to_back(self) -> dict[str, float]:
        """Each burst starts as soon as the kills of the last have been answered."""
        source = self.start_source(CODE)
        times = []
        for _ in range(BURSTS):
            times.append(self.fan_out_ms(f"/v1/sandboxes/{source}/fork", {}, CHILDREN))
            self.server.kill_sandboxes(keep={source})
        self.server.kill_sandboxes()
        return {"slowest burst": max(times), "usual burst": median(times)}

    def live(self, count: int) -> dict[str, float]:
        elapsed = self.fan_out_ms(f"/v1/sandboxes/{self.start_source(CODE)}/fork", {}, count)
        self.server.kill_sandboxes()
        wait_until(lambda: not self.server.metric('coppice_jobs{kind="teardown"}'), "them to go")
        return {str(count): elapsed}


def run_pool(_: Server, runs: int) -> list[Row]:
    env = SETTINGS | {"COPPICE_POOL": f"python={CHILDREN}"}
    with scratch_folder() as folder, Server(folder / "data", env=env) as server:
        trials = Trials(server)
        trials.await_full_pool()
        samples = interleave([trials.floor, trials.from_pool], runs)
    ratio = at_most(MAX_POOL_TIMES_FLOOR, samples["pool"], samples["floor"], "floor")
    return [
        Row(f"Floor: {CHILDREN} bare os.fork() calls", samples["floor"], "ms"),
        Row(f"{CHILDREN} children restored ahead, in a warm pool", samples["pool"], "ms", *ratio),
    ]


def run(server: Server, runs: int) -> list[Row]:
    trials = Trials(server)
    order = [trials.floor, lambda: trials.live(CHILDREN), trials.back_to_back, lambda: trials.live(MANY)]
    samples = interleave([*order, trials.floor_of_many], runs)
    bare_ratio = median(samples["floor of many"]) / median(samples["floor"])
    few, many = samples[str(CHILDREN)], samples[str(MANY)]
    slowest = at_most(MAX_BURST_TIMES_FLOOR, samples["slowest burst"], samples["floor"], "floor")
    return [
        Row(f"Floor: {CHILDREN} bare os.fork() calls", samples["floor"], "ms"),
        Row(f"{BURSTS} bursts of {CHILDREN} in a row: the slowest", samples["slowest burst"], "ms", *slowest),
        Row("  the median", samples["usual burst"], "ms"),
        Row(f"{CHILDREN} children of a live sandbox", few, "ms"),
        Row(f"{MANY:,} children", many, "ms", *at_most(MAX_MANY_TIMES_FEW, many, few, f"{CHILDREN}")),
        Row(f"{MANY:,} bare forks", samples["floor of many"], "ms", f"{bare_ratio:.2f}x {CHILDREN}"),
    ]
