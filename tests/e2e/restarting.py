"""Kills a busy server, and nothing else, at seeded instants. `make soak` runs this.

Printers count aloud all the while, and their lines must reach the lineage once and in order. Workers create,
use, fork and kill sandboxes, and each that was acknowledged must be as it was left.
"""

import argparse
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException

from e2b import Sandbox

import engines
from harness import Server, ServerError, scratch_folder, wait_until
from ledger import assert_balanced
from storage import PRODUCT_DEFAULTS

PRINTERS = 3
WORKERS = 2
MOST_SANDBOXES = 4
ROUNDS_OF_A_PRINTER = 20  # its lines then fit in what the lineage stores
COUNT = "n=0; until [ -e stop ]; do echo $((n += 1)); sleep 0.02; done; echo $n > last"


def create(server):
    return server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base"})[0]["id"]


def run(server, sandbox, script):
    return server.call("POST", f"/v1/sandboxes/{sandbox}/exec", {"args": ["bash", "-c", script]})["stdout"]


def query(server, sql, *params):
    return server.call("POST", "/v1/sql", {"sql": sql, "params": params})["rows"]


class Printer:
    def __init__(self, server):
        self.server = server
        self.sandbox = Sandbox.create(
            "base",
            timeout=3600,
            api_url=server.url,
            sandbox_url=server.url,
            api_key=server.key,
            domain=server.e2b_env["E2B_DOMAIN"],
        )
        self.pid = self.sandbox.commands.run(COUNT, background=True, timeout=0).pid

    def finish(self):
        server, sandbox = self.server, self.sandbox.sandbox_id
        run(server, sandbox, "touch stop")
        ends = "SELECT exit_code FROM commands WHERE sandbox_id = ? AND pid = ?"
        assert wait_until(
            lambda: [row for row in query(server, ends, sandbox, self.pid) if row[0] is not None]
        ) == [[0]]
        chunks = server.sql("SELECT text FROM output WHERE sandbox_id = ? ORDER BY sequence", sandbox)
        last = int(self.sandbox.files.read("last"))
        assert "".join(text for (text,) in chunks) == "".join(f"{n}\n" for n in range(1, last + 1))
        self.sandbox.kill()
        return last


class Worker:
    """Each sandbox of its own has a word in a file, and in the memory of a process."""

    def __init__(self, server):
        self.server, self.known, self.killed = server, {}, set()

    def step(self, chance):
        server = self.server
        if not self.known or (len(self.known) < MOST_SANDBOXES and chance.random() < 0.3):
            sandbox, word = create(server), f"word{chance.getrandbits(64)}"
            run(server, sandbox, f"echo {word} > word; (sleep infinity; :) >/dev/null 2>&1 &")
            self.known[sandbox] = word
        elif len(self.known) < MOST_SANDBOXES and chance.random() < 0.3:
            source = chance.choice(sorted(self.known))
            (child,) = server.call("POST", f"/v1/sandboxes/{source}/fork")
            self.known[child["id"]] = self.known[source]
        elif chance.random() < 0.5:
            self.check(chance.choice(sorted(self.known)))
        else:
            sandbox = chance.choice(sorted(self.known))
            del self.known[sandbox]
            server.call("DELETE", f"/v1/sandboxes/{sandbox}")
            self.killed.add(sandbox)

    def check(self, sandbox):
        found = run(self.server, sandbox, "cat word; grep -aho 'word[0-9]\\+' /proc/[0-9]*/cmdline")
        assert found.split() == [self.known[sandbox]] * 2

    def verify(self, running, tally):
        assert not self.killed & running
        assert self.known.keys() <= running
        for sandbox in self.known:
            self.check(sandbox)
        tally["adopted"] += len(self.known)
        self.killed.clear()


def work(worker, chance, is_killed):
    try:
        while True:
            worker.step(chance)
    except (OSError, HTTPException, ServerError):
        if not is_killed.is_set():
            raise


def play_round(server, workers, printers, chance, tally):
    is_killed = threading.Event()
    with ThreadPoolExecutor(len(workers)) as pool:
        jobs = [pool.submit(work, each, random.Random(chance.random()), is_killed) for each in workers]
        time.sleep(chance.expovariate(10))
        is_killed.set()
        server.crash()
    for job in jobs:
        job.result()
    if chance.random() < 0.25:
        server.launch()
        time.sleep(chance.expovariate(20))
        server.crash()
        tally["starts cut short"] += 1
    server.start()

    running = server.sandbox_ids()
    for worker in workers:
        worker.verify(running, tally)
    kept = {each.sandbox.sandbox_id for each in printers}.union(*(each.known for each in workers))
    assert kept <= running
    server.kill_sandboxes(keep=kept)
    for (tag,) in server.sql("SELECT name FROM nodes WHERE state = 'ready' AND name LIKE 'recovered-%'"):
        server.call("DELETE", f"/v1/snapshots/{tag}")
    assert_balanced(server, set())


def soak(rounds, seed):
    tally = Counter()
    with (
        scratch_folder() as folder,
        Server(folder / "data", env=PRODUCT_DEFAULTS | {"COPPICE_EGRESS": ""}) as server,
    ):
        workers = [Worker(server) for _ in range(WORKERS)]
        try:
            for first in range(0, rounds, ROUNDS_OF_A_PRINTER):
                print(f"seed {seed}, round {first + 1} of {rounds}", flush=True)
                printers = [Printer(server) for _ in range(PRINTERS)]
                for number in range(first, min(first + ROUNDS_OF_A_PRINTER, rounds)):
                    play_round(server, workers, printers, random.Random(f"{seed} {number}"), tally)
                tally["lines"] += sum(printer.finish() for printer in printers)
        except BaseException:
            print(*server.log().splitlines()[-40:], sep="\n")
            raise
        server.kill_sandboxes()
        server.stop()
        assert_balanced(server, set())
    print(*(f"{what}: {count}" for what, count in sorted(tally.items())), sep=", ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--engine", choices=["process", "microvm"], default="process")
    options = parser.parse_args()
    engines.choose(options.engine)
    soak(options.rounds, options.seed)
