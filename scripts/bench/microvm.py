"""The microvm engine. Each benchmark starts its own servers. Rows name the monitor and the accelerator."""

import os
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import mean

from bench.measure import SETTINGS, BenchError, Row, at_least, at_most, interleave
from bench.sandboxes import ANSWER, CODE, Sandboxes
from harness import Server, scratch_folder

MIN_TIMES_FASTER_THAN_COLD = 7.5
MAX_PAUSE_RATIO = 1.5
FAN_OUT_RAM_MIB = 512
SMALL_RAM_MIB, LARGE_RAM_MIB = 256, 1536
DIRTY_MIB = 8
BRANCHES_PER_RUN = 7  # a pause is so short that one can be mostly noise
CHOICES = ("COPPICE_ACCEL", "COPPICE_FIRECRACKER")


class Machines(Sandboxes):
    @property
    def label(self) -> str:
        if not (found := re.search(r"microvm: (\w+) (on KVM|under emulation)", self.server.log())):
            raise BenchError("the server did not name its monitor")
        return f"{found[1]}, {'KVM' if 'KVM' in found[2] else 'emulated'}"

    def create(self, tag: str, count: int = 1) -> list[str]:
        return self.make_children("/v1/sandboxes", {"snapshot_tag": tag}, count)

    def keep_files_only(self) -> str:
        """Its children boot the same machine with the same files."""
        [source] = self.create("python")
        snapshot = self.server.call("POST", f"/v1/sandboxes/{source}/branch", {"memory": False})
        self.delete(source)
        return str(snapshot["tag"])

    def forked(self, count: int) -> dict[str, float]:
        started = time.perf_counter()
        children = self.create("python", count)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda child: self.ask([child], CODE, ANSWER), children))
        elapsed_ms = (time.perf_counter() - started) * 1000
        private = mean(
            private_mib(self.server.call("GET", f"/v1/sandboxes/{each}")["pid"]) for each in children
        )
        self.server.kill_sandboxes()
        return {f"forked {count}": elapsed_ms, f"memory {count}": private}

    def cold(self, tag: str, count: int) -> dict[str, float]:
        def boot_and_ask(_: int) -> float:
            [child] = self.create(tag)
            [answer] = self.ask([child], CODE, ANSWER)
            self.delete(child)
            return answer.arrived

        started = time.perf_counter()
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            last_answer = max(pool.map(boot_and_ask, range(count)))
        return {f"cold {count}": (last_answer - started) * 1000}

    def branch(self, name: str) -> dict[str, float]:
        [source] = self.create("python")
        self.evaluate(source, f"dirty = numpy.ones({DIRTY_MIB} << 17)")
        snapshot = self.server.call("POST", f"/v1/sandboxes/{source}/branch", {})
        self.server.kill_sandboxes()
        self.server.call("DELETE", f"/v1/snapshots/{snapshot['tag']}")
        report = rf"{snapshot['id']}: .* for ([\d.]+) MiB .* merged in ([\d.]+) ms"
        [(written_mib, merge_ms)] = re.findall(report, self.server.log())
        return {
            name: snapshot["pause_us"] / 1000,
            f"{name} written": float(written_mib),
            f"{name} merge": float(merge_ms),
            f"{name} disk": snapshot["stored_bytes"] / 2**20,
        }


def private_mib(pid: int) -> float:
    """Anonymous memory: the guest's written pages and the monitor's own."""
    return int(Path(f"/proc/{pid}/status").read_text().split("RssAnon:")[1].split()[0]) / 1024


@contextmanager
def machines(ram_mib: int) -> Iterator[Machines]:
    env = SETTINGS | {name: os.environ[name] for name in CHOICES if name in os.environ}
    env |= {"COPPICE_ENGINE": "microvm", "COPPICE_MEMORY_MIB": str(ram_mib)}
    with scratch_folder() as folder, Server(folder / "data", env=env) as server:
        yield Machines(server)


def run_fan_out(counts: Sequence[int], _: Server, runs: int) -> list[Row]:
    with machines(FAN_OUT_RAM_MIB) as vms:
        kinds = vms.forked, partial(vms.cold, vms.keep_files_only())
        samples = interleave([partial(kind, count) for count in counts for kind in kinds], runs)
        label = vms.label
    rows = []
    for count in counts:
        forked, cold = samples[f"forked {count}"], samples[f"cold {count}"]
        rows += [
            Row(f"Cold boots: {count} ({label})", cold, "ms"),
            Row(
                f"Children: {count} ({label})",
                forked,
                "ms",
                *at_least(MIN_TIMES_FASTER_THAN_COLD, cold, forked, "faster than cold"),
            ),
            Row("  private memory per child", samples[f"memory {count}"], "MiB"),
        ]
    return rows


def run_pause(_: Server, runs: int) -> list[Row]:
    with machines(SMALL_RAM_MIB) as small, machines(LARGE_RAM_MIB) as large:
        trials = [partial(small.branch, "small"), partial(large.branch, "large")]
        samples = interleave(trials * BRANCHES_PER_RUN, runs)
        label = small.label
    ratio = at_most(MAX_PAUSE_RATIO, samples["large"], samples["small"], f"that with {SMALL_RAM_MIB} MiB")
    return [
        row
        for name, mib, (note, targets) in (
            ("small", SMALL_RAM_MIB, ("", [])),
            ("large", LARGE_RAM_MIB, ratio),
        )
        for row in (
            Row(f"Pause with {mib} MiB of RAM ({label})", samples[name], "ms", note, targets),
            Row("  pages written", samples[f"{name} written"], "MiB"),
            Row("  merge after it", samples[f"{name} merge"], "ms"),
            Row("  stored", samples[f"{name} disk"], "MiB"),
        )
    ]
