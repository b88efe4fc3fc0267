"""One server with both engines, whose sandboxes all outlast it."""

import os
import signal

import pytest
from e2b import BuildException, Template
from e2b_code_interpreter import Sandbox

from bundles import export, send
from forking import fork_one, output_of
from harness import DAEMON_LOCKS, Server, ServerError, is_locked, wait_until
from storage import PRODUCT_DEFAULTS, name_of

pytestmark = pytest.mark.microvm_only


@pytest.fixture
def both(start_server):
    return start_server(env=PRODUCT_DEFAULTS | {"COPPICE_ENGINE": "process,microvm"})


def has_own_kernel(sandbox):
    return output_of(sandbox, "uname -r").strip() != os.uname().release


def described(server, sandbox):
    return server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")


def create(server, tag, engine):
    (made,) = server.call("POST", "/v1/sandboxes", {"snapshot_tag": tag, "engine": engine})
    return Sandbox.connect(made["id"])


def test_the_engine_follows_from_a_template_or_a_request_and_is_inherited(both):
    for sandbox, engine in [
        (Sandbox.create("base"), "process"),
        (Sandbox.create("base-process"), "process"),
        (create(both, "base-microvm", "process"), "process"),
        (create(both, "base", "microvm"), "microvm"),
        (machine := Sandbox.create("base-microvm"), "microvm"),
        (fork_one(machine), "microvm"),
    ]:
        assert described(both, sandbox)["engine"] == engine
        assert has_own_kernel(sandbox) == (engine == "microvm")
    assert machine.get_info().cpu_count == 1

    both.call("POST", f"/v1/sandboxes/{machine.sandbox_id}/branch", {"tag": "kept"})
    with pytest.raises(ServerError, match=r"400.*kept was made by the microvm engine"):
        create(both, "kept", "process")
    with pytest.raises(ServerError, match=r"400.*must be"):
        create(both, "base", "container")
    assert send(both, export(both, "kept", "?image=false"), "copy").status == 201
    machine.pause()
    both.kill_sandboxes(keep={machine.sandbox_id})
    both.restart()
    assert described(both, machine)["engine"] == "microvm"
    assert all(map(has_own_kernel, [machine.connect(), Sandbox.create("copy")]))


def test_a_built_template_has_the_engine_that_its_name_ends_in(both):
    for name in "plain", "own-microvm":
        Template.build(Template().from_template("base").run_cmd("uname -r > ~/built-on"), name)
        sandbox = Sandbox.create(name)
        assert has_own_kernel(sandbox) == (name != "plain")
        assert output_of(sandbox, "cat ~/built-on") == output_of(sandbox, "uname -r")
    with pytest.raises(BuildException, match="made by the process engine"):
        Template.build(Template().from_template("plain"), "other-microvm")


def test_an_engine_that_is_not_offered_is_refused(server):
    with pytest.raises(ServerError, match=r"400.*does not offer the process engine"):
        create(server, "base", "process")
    assert server.request("POST", "/v1/sandboxes", {"snapshot_tag": "base-process"}).status == 404


def test_sandboxes_of_both_outlast_the_server_and_keep_out_one_that_could_not_adopt_them(both):
    sandboxes = [Sandbox.create("base"), Sandbox.create("base-microvm")]
    shells = [
        each.commands.run("read -r line; echo $line >told", background=True, stdin=True) for each in sandboxes
    ]
    both.crash()
    for env, complaint in [
        ({"COPPICE_ENGINE": "process"}, "microvm engine still run"),
        (both.env | {"COPPICE_MEMORY_MIB": "256"}, "another --memory-mib"),
    ]:
        failing = Server(both.data_dir, env=env | {"ASAN_OPTIONS": "detect_leaks=0"})
        failing.launch()
        assert failing.exits_within(60)
        assert complaint in failing.log()
    both.start()
    both.reload()
    for sandbox, shell in zip(sandboxes, shells, strict=True):
        sandbox.commands.send_stdin(shell.pid, "still here\n")
        assert output_of(sandbox, "until [ -s told ]; do sleep 0.1; done; cat told") == "still here\n"
    both.stop()
    assert not [name for name in DAEMON_LOCKS.values() if is_locked(both.data_dir / name)]


def test_machines_end_with_their_daemon_and_the_others_run_on(both):
    process, machine = Sandbox.create("base"), Sandbox.create("base-microvm")
    machine.commands.run("echo synced > work; sync")
    monitor = described(both, machine)["pid"]
    os.kill(int((both.data_dir / DAEMON_LOCKS["microvm"]).read_text()), signal.SIGKILL)
    assert both.exits_within(30)
    assert "coppice-machines" in both.log()
    wait_until(lambda: name_of(monitor) is None)
    both.start()
    assert both.sandbox_ids() == {process.sandbox_id}
    recovered = Sandbox.create(f"recovered-{machine.sandbox_id}")
    assert (recovered.files.read("work"), has_own_kernel(recovered)) == ("synced\n", True)
