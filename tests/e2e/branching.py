"""Branches real programs at seeded instants. Fails on any wrong result, or if 0.1% are refused."""

import argparse
import os
import random
import signal
import time
from collections import Counter

from e2b import SandboxException

from harness import BROWSER_PACKAGES, TOOL_PACKAGES
from support import server_with
from workloads import STEPS, WITH_BROWSERS, WITH_TOOLS, is_working, start_workload, take_step

# The rest have 20 each. A browser's branch takes many times as long as theirs.
SHARES = {"chromium": 2, "headed chromium": 1, "firefox": 1, "vite": 4, "bubblewrap": 10}
BRANCHES_OF_A_RUN = 100
STEP_LIMIT_S = 180


def give_up(*_):
    raise TimeoutError(f"a branch took more than {STEP_LIMIT_S} s")


def branch(server, name, seed, count, refusals):
    chance = random.Random(f"{name} {seed}")
    for number in range(count):
        signal.alarm(STEP_LIMIT_S)
        if number % BRANCHES_OF_A_RUN == 0:
            server.kill_sandboxes()
            running = start_workload(server, name)
            is_working(running)
        try:
            running = take_step(server, running, chance.choice(STEPS), chance, is_working)
        except SandboxException as failure:
            if not str(failure).startswith("409"):
                raise
            refusals[f"{name}: {str(failure).rpartition(': ')[2]}"] += 1
            is_working(running)
    signal.alarm(0)


def soak(total, seed, only):
    shares = {name: SHARES.get(name, 20) for name in WITH_BROWSERS | WITH_TOOLS if not only or name in only}
    counts = {name: -(-total * share // sum(shares.values())) for name, share in shares.items()}
    refusals = Counter()
    for packages, names in (BROWSER_PACKAGES, WITH_BROWSERS), (TOOL_PACKAGES, WITH_TOOLS):
        if chosen := [name for name in names if name in counts]:
            with server_with(packages) as server:
                os.environ.update(server.e2b_env)
                for name in chosen:
                    started = time.monotonic()
                    branch(server, name, seed, counts[name], refusals)
                    took = f"{counts[name]} branches in {time.monotonic() - started:.0f} s"
                    print(f"{name}: {took}; {refusals.total()} refused so far", flush=True)
    print(f"{refusals.total()} of {sum(counts.values())} refused")
    for cause, count in refusals.most_common():
        print(count, cause)
    assert refusals.total() * 1000 < sum(counts.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--branches", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", action="append", choices=WITH_BROWSERS | WITH_TOOLS)
    options = parser.parse_args()
    signal.signal(signal.SIGALRM, give_up)
    soak(options.branches, options.seed, options.only)
