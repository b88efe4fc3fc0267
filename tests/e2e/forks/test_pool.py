"""Children that are restored ahead of their request."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox

from harness import wait_until
from storage import name_of, processes_of, stored
from support import BINARY

pytestmark = [pytest.mark.any_engine, pytest.mark.core]


def await_ready(server, count):
    wait_until(lambda: server.metric("coppice_pool_ready") == count, "the pool to fill")


def create(server, tag, count, **options):
    return server.call("POST", "/v1/sandboxes", {"snapshot_tag": tag, "n": count, **options})


def evaluate(server, sandbox, code):
    return server.call("POST", f"/v1/sandboxes/{sandbox['id']}/eval", {"code": code})["result"]


def test_pooled_children_are_like_any_others_and_the_pool_refills(start_server):
    server = start_server(env={"COPPICE_POOL": "python=3"})
    await_ready(server, 3)
    assert not server.sandbox_ids()
    assert server.sql("SELECT count(*) FROM nodes WHERE kind = 'sandbox'") == [(0,)]

    children = create(server, "python", 5, env={"GIVEN": "yes"})

    assert [child["from_pool"] for child in children] == [True] * 3 + [False] * 2
    who = (
        "from os import environ as env\n"
        "env['E2B_SANDBOX_ID'], open('/run/coppice/sandbox-id').read().strip(), env['GIVEN']"
    )
    for child in children:
        assert evaluate(server, child, who) == repr((child["id"], child["id"], "yes"))
    assert len({evaluate(server, child, "numpy.random.random()") for child in children}) == 5
    await_ready(server, 3)
    server.stop()
    assert not stored(server, "sandboxes")
    assert "error" not in server.log()


def test_a_pooled_child_that_died_is_not_handed_out(start_server):
    server = start_server(env={"COPPICE_POOL": "python=2"})
    await_ready(server, 2)
    for pid in processes_of(server):
        if name_of(pid) == "monitor" or "agent" in Path(f"/proc/{pid}/cmdline").read_text():
            os.kill(int(pid), signal.SIGKILL)
            wait_until(lambda pid=pid: ") Z " in Path(f"/proc/{pid}/stat").read_text(), "its death")
    [child] = create(server, "python", 1)
    assert not child["from_pool"]
    assert evaluate(server, child, "6 * 7") == "42"


def test_a_pool_follows_its_name(start_server):
    server = start_server(env={"COPPICE_POOL": "mine=2"})
    source = Sandbox.create()
    for version in "12":
        source.run_code(f"version = {version}")
        server.call("POST", f"/v1/sandboxes/{source.sandbox_id}/branch", {"tag": "mine"})
        await_ready(server, 2)
        [child] = create(server, "mine", 1)
        assert (child["from_pool"], evaluate(server, child, "version")) == (True, version)
        server.call("DELETE", "/v1/snapshots/mine")
        await_ready(server, 0)


@pytest.mark.parametrize("pools", ["python", "python=0", "=3", "python=1,", "a=600,b=600", "python=many"])
def test_a_bad_pool_is_refused(scratch, pools):
    done = subprocess.run(
        [BINARY, "serve", "--data", scratch, "--pool", pools], capture_output=True, text=True
    )
    assert done.returncode == 2
    assert "warm pool" in done.stderr
