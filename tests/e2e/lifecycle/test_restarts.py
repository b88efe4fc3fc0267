"""Running sandboxes outlast a kill -9 of the server, and a restart in place."""

import os
import re
import shutil
import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest
from e2b import PtySize
from e2b_code_interpreter import Sandbox

import restarting
from crashing import cgroups_of
from forking import Conversation, fork_one, install, output_of
from harness import BINARY, Server, is_locked, wait_until
from isolation.test_rootless import start_as_ordinary_user  # noqa: F401
from ledger import assert_balanced
from storage import PRODUCT_DEFAULTS, children_of, name_of, roll_back, state_in_lineage, stored
from web import fetch, start_web_server

pytestmark = pytest.mark.core


def crash_and_start(server, meanwhile=lambda: None):
    server.crash()
    meanwhile()
    server.start()


@pytest.fixture(params=[crash_and_start, Server.reload])
def restart(request):
    return request.param


@pytest.fixture
def lasting(start_server):
    return start_server(env=PRODUCT_DEFAULTS)


def agent_of(server, sandbox):
    return server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pid"]


def has_ended(pid):
    return name_of(pid) is None or "zombie" in Path(f"/proc/{pid}/status").read_text()


def printed(server, sandbox):
    query = {
        "sql": "SELECT text FROM output WHERE sandbox_id = ? ORDER BY sequence",
        "params": [sandbox.sandbox_id],
    }
    return "".join(text for (text,) in server.call("POST", "/v1/sql", query)["rows"])


def through_root(agent, path):
    return Path(f"/proc/{agent}/root{path}")


@pytest.mark.microvm_core
@pytest.mark.any_engine
def test_memory_commands_ports_and_settings_are_as_they_were(lasting, restart):
    sandbox = Sandbox.create("python", timeout=900, metadata={"kind": "kept"}, envs={"TOKEN": "a secret"})
    sandbox.run_code("kept = numpy.arange(5)")
    shell = sandbox.create_code_context(language="bash")
    sandbox.run_code("word=remembered", context=shell)
    install(sandbox, "counter")
    counter = Conversation.start(sandbox, "exec ./counter")
    count = counter.ask("1")
    site = start_web_server(sandbox)
    sandbox.set_timeout(1800)
    before = lasting.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")

    for _ in range(2):
        restart(lasting)
        assert lasting.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}") == before
        assert sandbox.run_code("kept.tolist()").text == "[0, 1, 2, 3, 4]"
        assert sandbox.run_code("echo $word", context=shell).logs.stdout == ["remembered\n"]
        assert counter.within(sandbox).ask("0") == count
        assert output_of(sandbox, "echo $TOKEN") == "a secret\n"
        assert fetch(lasting, site).status == 200

    child = fork_one(sandbox)
    assert child.run_code("kept.tolist()").text == "[0, 1, 2, 3, 4]"
    assert counter.within(child).ask("0") == count
    assert output_of(child, "echo $TOKEN") == "a secret\n"
    assert not lasting.sql("SELECT id FROM node WHERE resumption LIKE '%a secret%'")


@pytest.mark.any_engine
def test_a_terminal_goes_on(lasting, restart):
    sandbox = Sandbox.create("base")
    pid = sandbox.pty.create(PtySize(rows=24, cols=80), timeout=0).pid
    sandbox.pty.send_stdin(pid, b"word=remembered\n")
    restart(lasting)
    sandbox.pty.send_stdin(pid, b"echo $word$((6 * 7))\n")
    wait_until(lambda: "remembered42" in printed(lasting, sandbox))


def test_what_happened_meanwhile_is_recorded_once_and_in_order(lasting):
    sandbox = Sandbox.create("base")
    agent = agent_of(lasting, sandbox)
    script = "echo before; until [ -e go ]; do sleep 0.02; done; seq 100000; touch printed; exit 7"
    long = sandbox.commands.run(script, background=True, timeout=0)
    short = sandbox.commands.run(
        "until [ -e go ]; do sleep 0.02; done; touch ended", background=True, timeout=0
    )
    wait_until(lambda: printed(lasting, sandbox) == "before\n")

    def meanwhile():
        os.link(through_root(agent, "/home/user/.profile"), through_root(agent, "/home/user/go"))
        wait_until(through_root(agent, "/home/user/ended").exists)
        assert not through_root(agent, "/home/user/printed").exists(), "a full pipe makes the writer wait"

    crash_and_start(lasting, meanwhile)
    ends = "SELECT pid, exit_code FROM commands WHERE exit_code IS NOT NULL ORDER BY pid"
    wait_until(lambda: lasting.sql(ends) == [(long.pid, 7), (short.pid, 0)])
    assert printed(lasting, sandbox) == "before\n" + "".join(f"{n}\n" for n in range(1, 100001))
    assert lasting.sql("SELECT count(*) FROM commands") == [(2,)]


@pytest.mark.any_engine
def test_what_the_lineage_had_not_written_comes_from_the_agent(lasting):
    sandbox = Sandbox.create("python")
    sandbox.commands.run("echo one")
    assert printed(lasting, sandbox) == "one\n"
    with closing(sqlite3.connect(lasting.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        sandbox.commands.run("echo two")
        sandbox.run_code("print('three')")
        lasting.crash()
    for _ in range(2):
        lasting.start()
        assert printed(lasting, sandbox) == "one\ntwo\nthree\n"
        assert [code for (code,) in lasting.sql("SELECT exit_code FROM commands")] == [0, 0]
        lasting.crash()


@pytest.mark.any_engine
def test_output_that_the_agent_no_longer_has_is_marked_as_missing(lasting):
    sandbox = Sandbox.create("base")
    with closing(sqlite3.connect(lasting.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        sandbox.commands.run("seq 1000000")
        lasting.crash()
    lasting.start()
    assert printed(lasting, sandbox) == ""
    assert lasting.sql("SELECT truncated FROM output") == [(1,)]


@pytest.mark.any_engine
def test_deadlines_hold_across_it(lasting):
    doomed, pausing = Sandbox.create("base"), Sandbox.create("base", lifecycle={"on_timeout": "pause"})
    sandbox = Sandbox.create("base")
    for each in doomed, pausing:
        each.set_timeout(2)
    crash_and_start(lasting, lambda: time.sleep(2))
    wait_until(lambda: [state_in_lineage(lasting, each) for each in (doomed, pausing)] == ["ended", "paused"])
    assert sandbox.is_running()


@pytest.mark.any_engine
def test_files_diffs_pauses_and_rollbacks_work_afterwards_and_nothing_is_left(lasting, restart):
    source = Sandbox.create("base")
    source.files.write("inherited", "one")
    sandbox = fork_one(source)
    source.kill()
    sandbox.files.write("sealed", "two")
    snapshot = sandbox.create_snapshot()
    sandbox.files.write("open", "three")
    cgroups = cgroups_of(lasting)
    restart(lasting)

    def changes():
        return {
            each["path"]
            for each in lasting.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}/diff")["changes"]
        }

    assert changes() == {"/home/user/sealed", "/home/user/open"}
    assert output_of(fork_one(sandbox), "cat inherited sealed open") == "onetwothree"
    assert roll_back(lasting, sandbox, snapshot).status == 200
    restart(lasting)
    assert changes() == {"/home/user/sealed"}
    sandbox.pause()
    assert output_of(sandbox.connect(), "cat inherited sealed") == "onetwo"

    lasting.kill_sandboxes()
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    lasting.stop()
    assert_balanced(lasting, set())
    assert not is_locked(lasting.data_dir / "engine/files.lock")
    assert not [cgroup for cgroup in cgroups if cgroup.exists()]


@pytest.mark.any_engine
@pytest.mark.slow
def test_a_stop_pauses_those_that_were_adopted(lasting, restart):
    sandbox = Sandbox.create("python")
    sandbox.run_code("x = 42")
    agent = agent_of(lasting, sandbox)
    restart(lasting)
    lasting.stop()
    assert has_ended(agent)
    lasting.start()
    assert sandbox.connect().run_code("x").text == "42"


def test_nested_sandboxes_are_still_supervised(lasting, restart):
    sandbox = Sandbox.create("base")
    mount = "unshare -Urm sh -c 'mount -t tmpfs none /mnt && echo mounted'"
    restart(lasting)
    assert output_of(sandbox, mount) == "mounted\n"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root is sure to have cgroups")
def test_limits_still_hold(start_server, restart):
    server = start_server(env={"COPPICE_MEMORY_MIB": "128"})
    sandbox = Sandbox.create("base")
    restart(server)
    body = {"args": ["python3", "-c", "b'x' * (512 << 20)"]}
    assert server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/exec", body)["out_of_memory"]


@pytest.mark.slow
def test_a_sleep_that_a_capture_interrupted_is_still_known(lasting, restart):
    """The thread then shows only restart_syscall, and this call's number is not in its code."""
    sandbox = Sandbox.create("base")
    sleep = "ctypes.CDLL(None).syscall(35, (ctypes.c_long * 2)(8, 0), None)"
    sleeper = Conversation.start(sandbox, f"python3 -uc 'import ctypes; print(1); print({sleep})'")
    assert sleeper.line() == "1"
    wait_until(lambda: "nanosleep" in output_of(sandbox, "cat /proc/[0-9]*/wchan 2>&-; true"))
    fork_one(sandbox)
    restart(lasting)
    child = fork_one(sandbox)
    assert wait_until(lambda: printed(lasting, child)) == "0\n"


# Its many descriptors make its pause long, and it would notice a wrong register.
CROWDED = """
import os, sys
memory, files = bytearray(b"x" * (100 << 20)), [os.eventfd(n) for n in range(1, 1000)]
for line in sys.stdin:
    print(memory.count(b"x") >> 20, len(os.listdir("/proc/self/fd")), flush=True)
"""


def catch_a_capture(server, sandbox, pool):
    """Has it forked, and gives the process of the capture, stopped while it has the sandbox frozen."""
    agent = agent_of(server, sandbox)
    (frozen,) = children_of(agent)
    while True:
        fork = pool.submit(server.request, "POST", f"/v1/sandboxes/{sandbox.sandbox_id}/fork")
        while not fork.done():
            if not tracer_of(frozen) or not (capture := tracer_of(agent)):
                continue
            with suppress(ProcessLookupError):
                os.kill(capture, signal.SIGSTOP)
                time.sleep(0.1)
                if tracer_of(frozen):
                    return capture
                os.kill(capture, signal.SIGCONT)
        server.kill_sandboxes(keep={sandbox.sandbox_id})


def tracer_of(pid):
    return int(re.search(r"TracerPid:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


@pytest.fixture
def crowded(lasting):
    sandbox = Sandbox.create("base")
    sandbox.files.write("crowded.py", CROWDED)
    program = Conversation.start(sandbox, "exec python3 crowded.py")
    return sandbox, program, program.ask("")


def test_a_capture_under_way_leaves_its_source_running_and_nothing_else(lasting, crowded):
    sandbox, program, answer = crowded
    with ThreadPoolExecutor(1) as pool:
        capture = catch_a_capture(lasting, sandbox, pool)
        lasting.process.kill()
        lasting.process.wait()
        os.kill(capture, signal.SIGCONT)
    lasting.start()
    assert lasting.sandbox_ids() == {sandbox.sandbox_id}
    wait_until(lambda: len(children_of(agent_of(lasting, sandbox))) == 1, "the copy of its memory to go")
    assert [program.within(each).ask("") for each in (sandbox, fork_one(sandbox))] == [answer] * 2


def test_a_capture_that_dies_takes_its_source_with_it_and_no_other(lasting, crowded):
    sandbox = crowded[0]
    agent = agent_of(lasting, sandbox)
    with ThreadPoolExecutor(1) as pool:
        capture = catch_a_capture(lasting, sandbox, pool)
        other = Sandbox.create("base")
        os.kill(capture, signal.SIGKILL)
        assert lasting.exits_within(30)
    wait_until(lambda: has_ended(agent))
    lasting.start()
    assert lasting.sandbox_ids() == {other.sandbox_id}
    assert Sandbox.create(f"recovered-{sandbox.sandbox_id}").files.read("crowded.py") == CROWDED


@pytest.mark.parametrize("kind", ["running", "paused", "snapshot"])
@pytest.mark.slow
def test_a_kill_or_a_deletion_that_was_answered_stays(lasting, kind):
    for _ in range(3):
        sandbox = Sandbox.create("base")
        node = sandbox.sandbox_id
        if kind == "paused":
            sandbox.pause()
        if kind == "snapshot":
            node = lasting.call("POST", f"/v1/sandboxes/{node}/branch")["id"]
        lasting.call("DELETE", f"/v1/{'snapshots' if kind == 'snapshot' else 'sandboxes'}/{node}")
        lasting.crash()
        assert lasting.sql("SELECT end_reason FROM nodes WHERE id = ?", node)[0][0] in {"killed", "deleted"}
        lasting.start()


@pytest.mark.any_engine
def test_one_whose_row_is_not_running_is_killed(lasting):
    sandbox = Sandbox.create("base")
    agent = agent_of(lasting, sandbox)
    lasting.crash()
    with closing(sqlite3.connect(lasting.data_dir / "lineage.db")) as database, database:
        database.execute("DELETE FROM node WHERE kind = 'sandbox'")
    lasting.start()
    wait_until(lambda: has_ended(agent) and not stored(lasting, "sandboxes"))
    assert not lasting.sandbox_ids()


def test_one_that_dies_meanwhile_leaves_its_files_and_the_others_run_on(lasting):
    lost, other = Sandbox.create("base"), Sandbox.create("base")
    lost.files.write("work", "unsynced")
    agent = agent_of(lasting, lost)
    crash_and_start(lasting, lambda: os.kill(agent, signal.SIGKILL))
    assert lasting.sandbox_ids() == {other.sandbox_id}
    assert Sandbox.create(f"recovered-{lost.sandbox_id}").files.read("work") == "unsynced"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_sandboxes_end_with_what_keeps_them(lasting, number):
    sandbox = Sandbox.create("base")
    sandbox.commands.run("echo synced > work; sync work")
    agent = agent_of(lasting, sandbox)
    lasting.crash()
    os.kill(int((lasting.data_dir / "engine/files.lock").read_text().split()[0]), number)
    wait_until(lambda: has_ended(agent))
    lasting.start()
    assert Sandbox.create(f"recovered-{sandbox.sandbox_id}").files.read("work") == "synced\n"


def test_a_start_that_fails_leaves_them_running(lasting):
    sandbox = Sandbox.create("python")
    sandbox.run_code("x = 42")
    lasting.crash()
    for env, complaint in [
        ({"COPPICE_API_KEY": "", "COPPICE_TLS_CERT": "/missing", "COPPICE_TLS_KEY": "/missing"}, "/missing"),
        ({"COPPICE_ENGINE": "microvm"}, "still run in"),
    ]:
        failing = Server(lasting.data_dir, env=env | {"ASAN_OPTIONS": "detect_leaks=0"})
        failing.launch()
        assert failing.exits_within(60)
        assert complaint in failing.log()
    lasting.start()
    assert sandbox.run_code("x").text == "42"


@pytest.mark.any_engine
def test_a_restart_runs_the_program_that_has_taken_its_place(scratch, start_server):
    program = Path(shutil.copy(BINARY, scratch))
    server = start_server(binary=program)
    sandbox = Sandbox.create("python")
    sandbox.run_code("x = 42")
    Path(shutil.copy(BINARY, scratch / "newer")).replace(program)
    server.reload()
    assert Path(f"/proc/{server.pid}/exe").stat().st_ino == program.stat().st_ino
    assert sandbox.run_code("x").text == "42"


@pytest.mark.any_engine
@pytest.mark.slow
def test_without_root(start_as_ordinary_user, restart):  # noqa: F811
    server = start_as_ordinary_user()
    sandbox = Sandbox.create("python")
    sandbox.run_code("x = 42")
    for _ in range(2):
        restart(server)
        assert [each.run_code("x").text for each in (sandbox, fork_one(sandbox))] == ["42", "42"]
    assert output_of(Sandbox.create("base"), "sudo id -u") == "0\n"


def test_a_closed_terminal_stops_the_server(lasting):
    sandbox = Sandbox.create("base")
    lasting.process.send_signal(signal.SIGHUP)
    assert lasting.exits_within(60)
    assert state_in_lineage(lasting, sandbox) == "paused"


@pytest.mark.timeout(600)
@pytest.mark.any_engine
@pytest.mark.slow
def test_kills_at_seeded_instants_lose_no_sandbox_and_no_line():
    restarting.soak(rounds=8, seed=1)
