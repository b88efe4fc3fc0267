"""kill -9: a few rounds of `make soak`, and the orders of events that chance would seldom find."""

import fcntl
import os
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

import crashing
from building import build_directly, control
from harness import REPOSITORY, wait_until
from storage import edit_lineage, stored
from stored_data import run, start_from

SOAK_LIMIT_S = 600


@pytest.mark.timeout(SOAK_LIMIT_S)
def test_kills_at_seeded_instants_break_and_leak_nothing():
    crashing.soak(rounds=4, seed=2)


@pytest.mark.timeout(SOAK_LIMIT_S)
@pytest.mark.skipif(os.geteuid() != 0, reason="only root can mount a small disk")
def test_nor_do_kills_on_a_full_disk():
    command = [sys.executable, crashing.__file__, "--rounds", "2", "--seed", "3", "--full-disk"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(REPOSITORY / "scripts")}, check=True)


def test_a_start_waits_for_a_lock_that_is_about_to_go(private_server):
    server = private_server
    server.kill()
    with open(server.data_dir / "lock") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        server.launch()
        wait_until(lambda: "waiting for the lock" in server.log())
    server.wait_until_ready()


def build(server, name):
    steps = [{"type": "RUN", "args": [f"echo {name} > ~/stamp"]}]
    return build_directly(server, {"fromTemplate": "base", "steps": steps}, name)


def refuse_updates(server, condition):
    trigger = f"BEFORE UPDATE ON node WHEN {condition} BEGIN SELECT RAISE(FAIL, 'refused by the test'); END"
    edit_lineage(server, f"CREATE TRIGGER refusal {trigger}")


def test_a_build_stays_until_the_loss_of_its_last_tag_is_recorded(private_server):
    server = private_server
    for name in ("one", "two"):
        assert build(server, name)["status"] == "ready"
    snapshots = stored(server, "snapshots")
    refuse_updates(server, "old.name = 'two'")

    def has_tag(name):
        return name in {each["tag"] for each in server.call("GET", "/v1/snapshots")}

    # The first commit waits for the lock, and ends while the second has yet to be written.
    with ThreadPoolExecutor(2) as pool, closing(sqlite3.connect(server.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        pool.submit(control, server, "POST", "/templates/tags", {"target": "one", "tags": ["more"]})
        wait_until(lambda: b"more" in control(server, "GET", "/templates/one/tags").body)
        second = pool.submit(
            control, server, "DELETE", "/templates/tags", {"name": "two", "tags": ["default"]}
        )
        wait_until(lambda: not has_tag("two"))
        rival.rollback()
    assert second.result().status >= 400
    server.stop()
    assert stored(server, "snapshots") == snapshots
    server.start()
    assert run(server, start_from(server, "two"), "cat stamp") == "two\n"


def test_a_build_whose_tag_cannot_be_recorded_is_not_called_ready(private_server):
    refuse_updates(private_server, "new.name = 'lost'")
    status = build(private_server, "lost")
    assert (status["status"], "refused by the test" in status["reason"]["message"]) == ("error", True)


@pytest.mark.parametrize("kind", ["snapshot", "paused"])
def test_files_outlast_the_wait_for_their_deletion_to_be_recorded(private_server, kind):
    server = private_server
    sandbox = f"/v1/sandboxes/{start_from(server, 'base')}"
    server.call("POST", f"{sandbox}/branch" if kind == "snapshot" else f"{sandbox}/pause")
    (name,) = stored(server, "snapshots")
    with closing(sqlite3.connect(server.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        server.call("DELETE", f"/v1/snapshots/{name}" if kind == "snapshot" else sandbox)
        wait_until(lambda: not stored(server, "snapshots"))
        # They go for the sake of a full disk, but only once the lineage has had its try.
        assert "database is locked" in server.log()


@pytest.mark.parametrize("kind", ["snapshot", "paused", "template"])
def test_a_deletion_that_only_reached_the_files_is_finished_after_a_kill(private_server, kind):
    server = private_server
    if kind == "template":
        assert build(server, "doomed")["status"] == "ready"
    else:
        sandbox = f"/v1/sandboxes/{start_from(server, 'base')}"
        server.call("POST", f"{sandbox}/branch" if kind == "snapshot" else f"{sandbox}/pause")
    ((node,),) = server.sql("SELECT id FROM node WHERE kept OR state = 'paused'")
    before = stored(server, "snapshots")
    with closing(sqlite3.connect(server.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        server.call("DELETE", sandbox if kind == "paused" else f"/v1/snapshots/{node}")
        wait_until(lambda: stored(server, "snapshots") < before)
        server.kill()

    for _ in range(2):
        server.start()
        assert server.sql(f"SELECT state, end_reason FROM nodes WHERE id = '{node}'") == [
            ("ended" if kind == "paused" else "deleted", "ended while the lineage could not be written")
        ]
        server.stop()
    assert not list(server.data_dir.glob("ended.*"))
