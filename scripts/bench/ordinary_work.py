"""Everyday commands, each in a new child, against the same under the last release."""

from functools import partial
from statistics import geometric_mean, median

from bench import host, released
from bench.measure import Row, Target, Trial, at_most, interleave, program
from bench.sandboxes import Sandboxes
from harness import Server

FILES = 16_000
UNITS = 100
LARGE_MIB = 1024
MAX_TIMES_EACH = 2.5
MAX_TIMES_MEAN = 1.5

# Each is a call into programs/workspace.py, which checks the result and gives the time.
WORK = {
    "bash -l": "log_in()",
    "import numpy": "import_numpy()",
    "find": "find()",
    "grep -r": "grep()",
    "git status": "git_status()",
    f"Unpack {FILES:,} files": "unpack()",
    f"Build {UNITS} C files": "build()",
    f"Write and read {LARGE_MIB:,} MiB": f"write_and_read({LARGE_MIB})",
}


class Workspace(Sandboxes):
    def __init__(self, server: Server) -> None:
        super().__init__(server)
        source = self.start_source(program("workspace"), f"prepare({FILES}, {UNITS})")
        self.tag = self.keep(source)
        self.delete_all_and_their_files()

    def time(self, name: str) -> dict[str, float]:
        child = self.start_from(self.tag)
        host.settle()
        elapsed_ms = float(self.evaluate(child, WORK[name]))
        self.delete(child)
        return {name: elapsed_ms}


def run(server: Server, runs: int) -> list[Row]:
    # Its stock image had no compiler.
    packages = f"{server.env['COPPICE_PACKAGES']},gcc,git,libc6-dev,make"
    with released.serve_like(server, COPPICE_PACKAGES=packages) as earlier:
        ours, theirs = Workspace(server), Workspace(earlier)
        order: list[Trial] = []
        for name in WORK:
            order += [released.marked(partial(theirs.time, name)), partial(ours.time, name)]
        samples = interleave(order, runs)

    rows = []
    for name in WORK:
        baseline = samples[f"released {name}"]
        rows += [
            Row(name, samples[name], "ms", *at_most(MAX_TIMES_EACH, samples[name], baseline, "released")),
            Row("  released build", baseline, "ms"),
        ]
    means = [
        geometric_mean(samples[name][run] / samples[f"released {name}"][run] for name in WORK)
        for run in range(runs)
    ]
    target = Target(f"<= {MAX_TIMES_MEAN}x", median(means) <= MAX_TIMES_MEAN)
    return [*rows, Row("Geometric mean of each run's ratios", means, "x", targets=[target])]
