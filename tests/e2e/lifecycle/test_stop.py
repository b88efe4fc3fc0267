"""What a stop or a crash of the server does to running sandboxes, with the product's own settings."""

import os
import shutil
import signal
import sqlite3
from contextlib import closing, contextmanager

import pytest
from e2b import NotFoundException
from e2b_code_interpreter import Sandbox

from forking import Conversation, fork_one, install, output_of, start_scenario
from ledger import assert_balanced, stock_objects
from storage import PRODUCT_DEFAULTS, edit_lineage, engine_folder, roll_back, state_in_lineage, stored
from support import fork_through_sdk, wait_until

pytestmark = pytest.mark.any_engine

CRASHED = ("ended", "the server stopped unexpectedly")
HOUR_MS = 3600 * 1000


@pytest.fixture(autouse=True)
def clean_shared_server():
    """No server here is shared."""


@pytest.fixture
def server(start_server):
    return start_server(env=PRODUCT_DEFAULTS)


def ending(server, sandbox):
    return server.sql("SELECT state, end_reason FROM nodes WHERE id = ?", sandbox.sandbox_id)[0]


def with_note(sandbox, text):
    sandbox.files.write("note", text)
    return sandbox


def recovered(sandbox):
    return Sandbox.create(f"recovered-{sandbox.sandbox_id}")


def recovered_names(server):
    return {
        each["tag"] for each in server.call("GET", "/v1/snapshots") if each["tag"].startswith("recovered")
    }


def crash(server):
    server.call("POST", "/v1/sql", {"sql": "SELECT 1"})  # waits for the rows of what has happened
    server.kill()
    server.start()


def stall(server, sandbox):
    """Stops its agent, for which a pause then waits ten seconds."""
    agent = server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pid"]
    os.kill(agent, signal.SIGSTOP)
    return agent


@contextmanager
def locked_lineage(server):
    with closing(sqlite3.connect(server.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        yield


@pytest.mark.microvm_core
def test_a_stop_pauses_running_sandboxes_and_connect_resumes_them(server):
    parent = Sandbox.create(envs={"GIVEN": "kept"})
    install(parent, "counter")
    counter = Conversation.start(parent, "exec ./counter")
    counter.ask("1")
    sandboxes = [parent, fork_one(parent)]
    counts = [
        counter.within(with_note(each, each.sandbox_id)).ask(str(n)) for n, each in enumerate(sandboxes)
    ]
    server.stop()
    assert [ending(server, each) for each in sandboxes] == [("paused", None)] * 2
    server.start()

    assert len(set(counts)) == 2
    for sandbox, count in zip(sandboxes, counts, strict=True):
        assert counter.within(sandbox.connect()).ask("0") == count
        assert output_of(sandbox, "cat note; echo $GIVEN") == f"{sandbox.sandbox_id}kept\n"


def test_a_stop_pauses_more_than_it_takes_at_once_and_none_expires(server):
    mortal = Sandbox.create(timeout=1000)
    fork_through_sdk(mortal, 19, 1000)
    retained = Sandbox.create(timeout=1000)
    server.stop()
    expiries = server.sql("SELECT resumption ->> 'expires_at_ms' FROM node WHERE state = 'paused'")
    assert expiries == [(0,)] * 21

    # As the last release's stop left one, and as a client asks with pausedRetentionSeconds.
    aging = """UPDATE node SET resumption = json_set(resumption, '$.expires_at_ms', 1, '$.retention_ms', ?)
        WHERE id = ?"""
    edit_lineage(server, aging, 0, mortal.sandbox_id)
    edit_lineage(server, aging, 1000, retained.sandbox_id)
    server.start()
    wait_until(lambda: ending(server, retained) == ("ended", "timed out"))
    assert ending(server, mortal) == ("paused", None)
    assert len(server.sandbox_ids()) == 20
    wait_until(lambda: len(stored(server, "snapshots")) == 20)


@pytest.mark.process_only
def test_one_that_cannot_be_captured_keeps_its_files_and_says_why(server):
    refused, plain = with_note(Sandbox.create(), "written"), Sandbox.create()
    start_scenario(refused, "refused", "semaphore_with_undo")
    server.restart()

    state, reason = ending(server, refused)
    assert state == "ended"
    assert reason.startswith("the server stopped, and could not pause it: ")
    assert "SEM_UNDO" in reason
    assert recovered(refused).files.read("note") == "written"
    assert plain.connect().is_running()


@pytest.mark.process_only
def test_those_that_miss_the_deadline_keep_their_files(start_server):
    server = start_server(env=PRODUCT_DEFAULTS | {"COPPICE_STOP_SECONDS": "1"})
    sandbox = with_note(Sandbox.create(), "written")
    stall(server, sandbox)
    server.restart()
    assert ending(server, sandbox)[1].endswith("could not pause it: its 1 s were over")
    assert recovered(sandbox).files.read("note") == "written"


@pytest.mark.process_only
def test_those_that_miss_a_stop_keep_their_files_longer_than_those_of_a_crash(start_server):
    server = start_server(env=PRODUCT_DEFAULTS | {"COPPICE_STOP_SECONDS": "1"})
    stopped = with_note(Sandbox.create(), "written")
    stall(server, stopped)
    server.restart()
    Sandbox.create()
    crash(server)
    assert len(recovered_names(server)) == 2
    server.stop()

    edit_lineage(server, "UPDATE node SET created_at_ms = created_at_ms - ?", 1000 * HOUR_MS)
    server.start()
    wait_until(lambda: recovered_names(server) == {f"recovered-{stopped.sandbox_id}"})
    assert recovered(stopped).files.read("note") == "written"


@pytest.mark.process_only
def test_a_second_signal_exits_at_once_and_loses_no_file(server):
    sandbox = with_note(Sandbox.create(), "written")
    wait_until(lambda: server.sql("SELECT 1 FROM nodes WHERE id = ?", sandbox.sandbox_id))
    agent = stall(server, sandbox)
    server.process.terminate()
    wait_until(lambda: "a second signal" in server.log())
    wait_until(lambda: server.process.terminate() or server.exits_within(0.1))
    os.kill(agent, signal.SIGCONT)
    assert server.process.returncode == -signal.SIGTERM
    server.start()
    assert ending(server, sandbox) == CRASHED
    assert recovered(sandbox).files.read("note") == "written"


def test_the_operator_can_have_them_ended(start_server):
    server = start_server(env=PRODUCT_DEFAULTS | {"COPPICE_ON_STOP": "end"})
    sandbox = Sandbox.create()
    server.restart()
    assert ending(server, sandbox) == ("ended", "the server stopped")
    assert (recovered_names(server), stored(server, "remains")) == (set(), set())


def test_the_files_of_a_sandbox_that_died_with_the_server_are_recovered(server):
    sandbox = with_note(Sandbox.create(), "written")
    output_of(sandbox, "sync")  # for a virtual machine's sake
    crash(server)
    assert ending(server, sandbox) == CRASHED
    with pytest.raises(NotFoundException):
        sandbox.connect()
    assert recovered(sandbox).files.read("note") == "written"


LISTING = (
    "find . /etc/skel -printf '%p %y %m %u %l\\n' | sort; find . -type f | sort | xargs md5sum; stat -c %h a"
)


@pytest.mark.process_only
def test_recovered_files_are_exact_whatever_the_sandbox_started_from(server):
    source = Sandbox.create("python", envs={"INHERITED": "yes"})
    source.commands.run("mkdir -p old/sub gone emptied; touch old/sub/f gone/f emptied/f changed removed")
    source.commands.run("exec sleep 1000", background=True)
    resumed, rolled_back, child = fork_through_sdk(source, 3)
    resumed.pause()
    resumed.connect()
    earlier = rolled_back.create_snapshot()
    with_note(rolled_back, "to be undone")
    assert roll_back(server, rolled_back, earlier).status == 200
    assert Sandbox.delete_snapshot(earlier.snapshot_id)
    source.kill()
    changes = (
        "mv old new; rm -r gone emptied removed; mkdir emptied; echo $E2B_SANDBOX_ID > changed; "
        "echo x > a; ln a b; ln -s a link; mkfifo fifo; chmod 700 new; sudo rm /etc/skel/.profile"
    )
    expected = {each: output_of(each, f"{changes}; {LISTING}") for each in (resumed, rolled_back, child)}
    crash(server)
    crash(server)  # They outlast further runs, used or not.
    assert output_of(recovered(child), LISTING) == expected[child]
    server.restart()

    for sandbox, listing in expected.items():
        rescued = recovered(sandbox)
        assert rescued.commands.list() == []
        assert output_of(fork_one(rescued), LISTING) == listing
        assert rescued.run_code("import os; os.environ['INHERITED'], numpy.size([])").text == "('yes', 0)"
    assert not stored(server, "remains")


@pytest.mark.process_only
def test_recovered_files_go_when_they_are_deleted_or_expire(server):
    sandboxes = fork_through_sdk(with_note(first := Sandbox.create(), "written"), 4)
    deleted, expired, used_and_expired, dropped = sandboxes
    first.kill()
    crash(server)
    assert recovered_names(server) == {f"recovered-{each.sandbox_id}" for each in sandboxes}
    recovered(used_and_expired).kill()
    server.call("DELETE", f"/v1/snapshots/recovered-{deleted.sandbox_id}")
    server.stop()

    aging = "UPDATE node SET created_at_ms = created_at_ms - ? WHERE parent_id = ?"
    for sandbox, hours in ((expired, 72), (used_and_expired, 72), (dropped, 71)):
        edit_lineage(server, aging, hours * HOUR_MS, sandbox.sandbox_id)
    server.start()
    wait_until(lambda: stored(server, "remains") == {dropped.sandbox_id} and not stored(server, "snapshots"))
    assert recovered_names(server) == {f"recovered-{dropped.sandbox_id}"}

    server.env["COPPICE_RECOVERY_HOURS"] = "0"
    server.restart()
    assert (recovered_names(server), stored(server, "remains")) == (set(), set())
    assert_balanced(server, stock_objects(server))


@pytest.mark.process_only
def test_folders_of_any_depth_are_recovered(server):
    sandbox = Sandbox.create()
    output_of(sandbox, f"mkdir -p {'d/' * 1500}")
    crash(server)
    assert output_of(recovered(sandbox), "find d | wc -l") == "1500\n"


def test_a_pause_stays_whole_until_its_resume_is_recorded(server):
    sandbox = with_note(Sandbox.create(), "written")
    sandbox.pause()
    with locked_lineage(server):
        sandbox.connect()
        server.request("POST", "/v1/sql", {"sql": "SELECT 1"})  # time enough to remove it wrongly
        server.kill()
    server.start()
    assert state_in_lineage(server, sandbox) == "paused"
    assert sandbox.connect().files.read("note") == "written"


def test_a_sandbox_whose_files_could_not_be_recovered_is_not_started(server):
    sandbox = Sandbox.create()
    sandbox.run_code("kept = 41")
    path = f"/v1/sandboxes/{sandbox.sandbox_id}"
    server.call("POST", f"{path}/pause", {})
    wait_until(lambda: not server.metric('coppice_jobs{kind="teardown"}'), "its processes to go")
    shutil.rmtree(engine_folder(server) / "origins")  # so that writes there fail, as on a full disk

    assert server.request("POST", f"{path}/resume", {}).status >= 400
    server.kill()
    server.start()
    assert Sandbox.connect(sandbox.sandbox_id).run_code("kept + 1").text == "42"
