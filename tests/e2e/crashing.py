"""Kills a busy server at seeded instants, and checks what the next one finds. `make soak` runs this."""

import argparse
import ctypes
import os
import random
import shutil
import subprocess
import threading
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path

from building import build_directly, control
from footprint import helpers
from harness import Server, ServerError, scratch_folder, wait_until
from ledger import assert_balanced, column, stock_objects
from model import PAUSED, RUNNING, SNAPSHOT, Driver, Thing, choose, predict, serials
from storage import PRODUCT_DEFAULTS, name_of

PR_SET_CHILD_SUBREAPER = 36
CLIENTS = 3
SMALL_DISK = "size=2g"
RECOVERED = "recovered"


class Client:
    """Works on things of its own, one action at a time, and notes what a crash may make of each."""

    def __init__(self, soak):
        self.soak, self.driver = soak, Driver(soak.server)
        self.world, self.action = {}, None
        self.versions = defaultdict(set)  # of each label, since the last that is certain

    def note(self, world):
        for label in self.versions.keys() | world.keys():
            self.versions.setdefault(label, {None}).add(world.get(label))

    def settle(self):
        self.versions = {label: {thing} for label, thing in self.world.items()}

    def step(self, chance):
        self.action = action = choose(chance, self.world, most_of_a_kind=2)
        status, after = predict(self.world, action)
        self.note(after)
        self.soak.begin_action()
        reply = self.driver.perform(action)
        if reply.status != status and self.soak.is_troubled:
            raise ServerError(reply.body)
        assert reply.status == status, (action, reply.body)
        self.world = after
        if action.kind not in {"pause", "branch"} or status >= 300:
            # A query waits for the lineage, but answers even if that could not be written.
            self.soak.server.call("POST", "/v1/sql", {"sql": "SELECT 1"})
            if self.soak.is_troubled:
                return
        self.settle()

    def fates(self, label):
        for thing in self.versions[label]:
            if not thing or thing.state != RUNNING:
                yield thing
                continue
            yield thing.turned(RECOVERED, keeps_memory=False)
            if self.soak.was_stopping:
                yield thing.turned(PAUSED)

    def find(self, label, states, sandbox_id):
        """Uses it, and leaves a paused sandbox running."""
        server = self.soak.server
        if states.get(label) == SNAPSHOT:
            (source,) = {thing.source for thing in self.versions[label] if thing}
            return Thing(SNAPSHOT, *self.driver.read_snapshot(label), source)
        if label in states:
            server.call("POST", f"/v1/sandboxes/{sandbox_id}/resume")
            return Thing(states[label], *self.driver.read_sandbox(sandbox_id))
        tag = f"recovered-{sandbox_id}"
        return Thing(RECOVERED, *self.driver.read_snapshot(tag)) if tag in states else None

    def verify(self):
        states = self.driver.states()
        query = "SELECT json_extract(metadata, '$.label'), id FROM nodes WHERE kind = 'sandbox'"
        self.driver.ids |= dict(self.soak.server.sql(query))
        self.world = {}
        for label in self.versions:
            sandbox_id = self.driver.ids.get(label)
            found = self.find(label, states, sandbox_id)
            assert found in set(self.fates(label)), (label, found, self.versions[label], self.action)
            self.soak.tally[f"found {found.state if found else 'gone'}"] += 1
            if found and found.state == RECOVERED:
                # Work goes on from it, so later rounds stand on recovered layers.
                body = {
                    "snapshot_tag": f"recovered-{sandbox_id}",
                    "metadata": {"label": (heir := f"thing{next(serials)}")},
                }
                self.driver.ids[heir] = self.soak.server.call("POST", "/v1/sandboxes", body)[0]["id"]
                self.world[heir] = found.turned(RUNNING)
            elif found:
                self.world[label] = found if found.state == SNAPSHOT else found.turned(RUNNING)
        self.settle()


class Builder:
    """Builds one template again and again, so that its tag moves and the last build is deleted."""

    def __init__(self, soak):
        self.soak, self.server = soak, soak.server
        self.stamps = [None]

    def step(self, _chance):
        self.stamps.append(str(next(serials)))
        recipe = {
            "fromTemplate": "base",
            "steps": [{"type": "RUN", "args": [f"echo {self.stamps[-1]} > ~/stamp"]}],
        }
        status = build_directly(self.server, recipe, "soaked")
        if status["status"] != "ready":
            raise ServerError(status)
        del self.stamps[:-1]

    def verify(self):
        stamp = None
        if control(self.server, "GET", "/templates/aliases/soaked").status != 404:
            (child,) = self.server.call("POST", "/v1/sandboxes", {"snapshot_tag": "soaked"})
            path = f"/v1/sandboxes/{child['id']}"
            stamp = self.server.call("POST", f"{path}/exec", {"args": ["cat", "stamp"]})["stdout"].strip()
            self.server.call("DELETE", path)
        assert stamp in self.stamps
        self.stamps = [stamp]
        assert len(
            column(self.server, "SELECT id FROM node WHERE kind = 'template' AND kept AND state = 'ready'")
        ) == bool(stamp)
        self.soak.tally["found template"] += bool(stamp)


class Forker:
    """Forks a large interpreter several ways, which takes twins and writers in the background."""

    def __init__(self, server):
        self.server = server
        (source,) = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "python"})
        self.path = f"/v1/sandboxes/{source['id']}"
        server.call("POST", f"{self.path}/eval", {"code": "import os; held = bytearray(66 << 20)"})

    def step(self, _chance):
        self.server.call("POST", f"{self.path}/eval", {"code": "held[::4096] = os.urandom(len(held) >> 12)"})
        for child in self.server.call("POST", f"{self.path}/fork", {"n": 4}):
            self.server.call("DELETE", f"/v1/sandboxes/{child.get('id')}")


def own_children():
    return {
        int(pid) for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()
    }


@contextmanager
def adopting_orphans():
    prctl = ctypes.CDLL(None).prctl
    assert prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0
    try:
        yield
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def cgroups_of(server):
    links = set()
    for descriptor in Path(f"/proc/{server.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            links.add(descriptor.readlink())
    return {
        link for link in links if link.is_relative_to("/sys/fs/cgroup") and link.name.startswith("coppice.")
    }


class Soak:
    def __init__(self, server, seed, filler=None):
        self.server, self.seed, self.filler = server, seed, filler
        self.clients = [Client(self) for _ in range(CLIENTS)]
        self.workers = [*self.clients, Builder(self)]
        self.tally = Counter()
        self.actions = threading.Semaphore(0)
        self.is_troubled = self.was_stopping = False

    def begin_action(self):
        self.actions.release()

    def work(self, worker, chance):
        try:
            while True:
                worker.step(chance)
        except (OSError, HTTPException, ServerError, AssertionError, KeyError) as failure:
            is_finding = isinstance(failure, AssertionError) and worker in self.clients
            if is_finding or not self.is_troubled:
                raise
        finally:
            self.actions.release(1000)  # so that the crash does not wait for it

    def await_actions(self, count):
        for _ in range(count):
            self.actions.acquire()

    def fill_disk(self, room_bytes):
        with open(self.filler, "wb") as filler, suppress(OSError):
            os.posix_fallocate(filler.fileno(), 0, shutil.disk_usage(self.filler).free - room_bytes)

    def crash(self, chance):
        self.actions = threading.Semaphore(0)
        self.is_troubled, self.was_stopping = False, chance.random() < 0.15
        self.server.call("POST", "/v1/sql", {"sql": "SELECT 1"})
        workers = self.workers + ([Forker(self.server)] if chance.random() < 0.2 else [])
        with ThreadPoolExecutor(len(workers)) as pool:
            jobs = [pool.submit(self.work, each, random.Random(chance.random())) for each in workers]
            try:
                self.await_actions(chance.randrange(3, 30))
                if self.filler:
                    self.is_troubled = True
                    self.fill_disk(chance.choice([0, 1 << 14, 1 << 18]))
                    self.await_actions(chance.randrange(10))
                time.sleep(chance.expovariate(100))
                self.is_troubled = True
                if self.was_stopping:
                    self.server.process.terminate()
                    time.sleep(chance.expovariate(10))
            finally:
                self.server.kill()
        for job in jobs:
            job.result()
        self.tally.update(f"cut {client.action.kind}" for client in self.clients if client.action)

    def restart(self, chance):
        """At once, while the last sandboxes are still dying. Some starts are cut short too."""
        if self.filler or chance.random() < 0.25:
            self.server.launch()
            time.sleep(chance.expovariate(10))
            self.server.kill()
        if self.filler:
            self.filler.unlink()
        self.server.start()

    def await_orphans(self, others):
        present = {self.server.pid, *helpers(self.server)}

        def orphans():
            for pid in own_children() - others - present:
                os.waitpid(pid, os.WNOHANG | 0x40000000)  # __WALL
            return own_children() - others - present

        with suppress(TimeoutError):
            wait_until(lambda: not orphans())
        assert not {pid: name_of(pid) for pid in orphans()}

    def play_round(self, number):
        chance = random.Random(f"{self.seed} {number}")
        server = self.server
        cgroups, others = cgroups_of(server), own_children() - {server.pid, *helpers(server)}
        with adopting_orphans():
            self.crash(chance)
            self.restart(chance)
            self.await_orphans(others)

        assert not [cgroup for cgroup in cgroups if cgroup.exists()]
        assert str(server.data_dir) not in Path("/proc/self/mountinfo").read_text()
        assert server.sql("PRAGMA integrity_check") == [("ok",)]
        assert_balanced(server, stock_objects(server))
        assert not column(server, "SELECT id FROM nodes WHERE state = 'running'")
        known = {label for client in self.clients for label in client.versions}
        assert {label for label in Driver(server).states() if str(label).startswith("thing")} <= known
        server.kill_sandboxes(
            keep={each["id"] for each in server.call("GET", "/v1/sandboxes") if each["metadata"]}
        )
        for worker in self.workers:
            worker.verify()
        for tag in column(server, "SELECT name FROM nodes WHERE state = 'ready' AND name LIKE 'recovered-%'"):
            server.call("DELETE", f"/v1/snapshots/{tag}")


def soak(rounds, seed, fills_disk=False):
    """Filling the disk needs a mount namespace of this process's own."""
    with scratch_folder() as folder:
        disk = folder / "disk"
        disk.mkdir()
        if fills_disk:
            subprocess.run(["mount", "-t", "tmpfs", "-o", SMALL_DISK, "small", disk], check=True)
        server = Server(disk / "data", env=PRODUCT_DEFAULTS | {"COPPICE_EGRESS": ""})
        if fills_disk:
            server.env["COPPICE_RESERVE_MIB"] = "0"  # or requests would be refused before they met it
        server.log_path = folder / "log"
        try:
            with server:
                run = Soak(server, seed, disk / "filler" if fills_disk else None)
                for number in range(rounds):
                    print(f"seed {seed}, round {number + 1} of {rounds}", flush=True)
                    run.play_round(number)
            assert_balanced(server, set())
        except BaseException:
            print(*server.log().splitlines()[-40:], sep="\n")
            raise
        finally:
            if fills_disk:
                subprocess.run(["umount", "--lazy", disk], check=True)
    print(*(f"{what}: {count}" for what, count in sorted(run.tally.items())), sep=", ")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--full-disk", action="store_true", help="as root: fill a small disk before each kill"
    )
    options = parser.parse_args()
    if options.full_disk:
        libc = ctypes.CDLL(None)
        assert libc.unshare(0x20000) == 0, "a mount namespace needs root"  # CLONE_NEWNS
        subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    soak(options.rounds, options.seed, options.full_disk)
