"""A sandbox returns to one of its snapshots under the same ID."""

import pytest
from e2b_code_interpreter import Sandbox

from forking import Conversation, fork_one, install, output_of
from storage import roll_back, state_in_lineage, stored
from support import wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core]


@pytest.mark.microvm_core
def test_rollback_moves_between_snapshots_in_either_direction(server):
    sandbox = Sandbox.create("python")
    install(sandbox, "counter")
    counter = Conversation.start(sandbox, "exec ./counter")
    deadline = sandbox.get_info().end_at
    moments = []
    for step in range(3):
        sandbox.run_code(f"step = {step}")
        sandbox.commands.run(f"rm -f step-*; touch step-{step}")
        moments.append((counter.ask("1"), sandbox.create_snapshot()))
    child = fork_one(sandbox)
    later = sandbox.commands.run("sleep 1000", background=True)

    for step in (0, 2, 1, 1):
        count, snapshot = moments[step]
        assert roll_back(server, sandbox, snapshot).json()["id"] == sandbox.sandbox_id
        assert sandbox.run_code("step").text == str(step)
        assert output_of(sandbox, "ls step-*; touch step-later") == f"step-{step}\n"
        assert [each.pid for each in sandbox.commands.list()] == [counter.pid]
        assert counter.within(sandbox).ask("0") == count

    with pytest.raises(Exception, match="was rolled back"):
        later.wait()
    assert sandbox.get_info().end_at == deadline
    assert child.run_code("step").text == "2"
    assert fork_one(sandbox).run_code("step").text == "1"
    sandbox.set_timeout(0)
    wait_until(lambda: state_in_lineage(server, sandbox) == "ended")


def test_rollback_of_a_paused_sandbox_starts_it_and_drops_the_pause(private_server):
    sandbox = Sandbox.create("python")
    sandbox.run_code("step = 1")
    snapshot = sandbox.create_snapshot()
    sandbox.run_code("step = 2")
    sandbox.pause()
    private_server.restart()

    assert roll_back(private_server, sandbox, snapshot).json()["state"] == "running"
    assert sandbox.run_code("step").text == "1"
    wait_until(lambda: len(stored(private_server, "snapshots")) == 1)


@pytest.mark.process_only
def test_a_rollback_whose_restore_fails_loses_nothing(private_server):
    sandbox = Sandbox.create("python")
    sandbox.run_code("step = 1")
    earlier = stored(private_server, "objects")
    snapshot = sandbox.create_snapshot()
    sandbox.run_code("step = 2")
    (memory,) = (name for name in stored(private_server, "objects") - earlier if name.endswith(".memory"))
    (private_server.data_dir / "engine/objects" / memory).unlink()

    assert "cannot be rolled back" in roll_back(private_server, sandbox, snapshot).json()["error"]
    assert sandbox.run_code("step").text == "2"


@pytest.mark.process_only
def test_a_rollback_that_fails_loses_nothing(private_server):
    server = private_server
    sandbox = Sandbox.create("python")
    own, foreign = sandbox.create_snapshot(), Sandbox.create().create_snapshot()
    sandbox.run_code("step = 2")
    sandbox.pause()
    server.stop()
    (server.data_dir / "engine/snapshots" / own.snapshot_id.removesuffix(":default") / "state").write_text("")
    server.start()

    for state in ("paused", "running"):
        assert roll_back(server, sandbox, foreign).status == 400
        assert "truncated" in roll_back(server, sandbox, own).json()["error"]
        assert state_in_lineage(server, sandbox) == state
        assert sandbox.connect().run_code("step").text == "2"
