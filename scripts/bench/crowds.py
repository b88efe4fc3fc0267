"""Whether the pause and the restore grow faster than what a sandbox holds."""

import subprocess
import time
from functools import partial

from e2b import Sandbox

from bench import host
from bench.client import post_all
from bench.measure import Row, at_most, expect, interleave
from bench.sandboxes import Sandboxes
from harness import REPOSITORY, Server, scratch_folder

# The smaller count of each kind in tests/e2e/programs/crowd.c.
KINDS = {
    "opens": 800,
    "eventfds": 800,
    "pipes": 340,
    "tcp": 340,
    "unix_sockets": 340,
    "mappings": 1000,
    "threads": 150,
    "processes": 100,
    "programs": 100,
}
MAX_TIMES_TENTH = 12


def _fork(server: Server, program: bytes, kind: str, count: int) -> dict[str, float]:
    """The restore is all that follows the pause, until the child is listed."""
    source = Sandbox.create()
    source.files.write("crowd", program)
    running = source.commands.run(
        f"chmod +x crowd && exec ./crowd {kind} {count}", background=True, stdin=True, timeout=0
    )
    expect(next(iter(running))[0], "ready\n", "the crowd's start")
    host.settle()
    started = time.perf_counter()
    [created] = post_all(server, [f"/v1/sandboxes/{source.sandbox_id}/fork"], {"n": 1})
    [child] = created.json
    expect(child.get("error"), None, "the child's error")

    copy = Sandbox.connect(child["id"]).commands
    checking = copy.connect(running.pid, timeout=0)
    copy.send_stdin(running.pid, "\n")
    expect(checking.wait().stdout, "passed\n", "the child's own check")
    Sandboxes(server).delete_all_and_their_files()
    return {
        f"{kind} {count} pause": child["pause_ms"],
        f"{kind} {count} restore": (created.arrived - started) * 1000 - child["pause_ms"],
    }


def run(server: Server, runs: int) -> list[Row]:
    with scratch_folder() as folder:
        source = REPOSITORY / "tests/e2e/programs/crowd.c"
        subprocess.run(["cc", "-D_GNU_SOURCE", "-O1", "-static", "-o", folder / "crowd", source], check=True)
        program = (folder / "crowd").read_bytes()
    order = [partial(_fork, server, program, kind, n) for kind, few in KINDS.items() for n in (few, 10 * few)]
    samples = interleave(order, runs)

    rows = []
    for kind, few in KINDS.items():
        for step in "pause", "restore":
            small, large = samples[f"{kind} {few} {step}"], samples[f"{kind} {10 * few} {step}"]
            rows += [
                Row(f"{few:,} {kind.replace('_', ' ')}: {step}", small, "ms"),
                Row(f"  {10 * few:,}", large, "ms", *at_most(MAX_TIMES_TENTH, large, small, "a tenth")),
            ]
    return rows
