"""Pause and resume, by hand and by themselves, with and without memory."""

import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta

import pytest
from e2b import NotFoundException, SandboxException, SandboxQuery, SandboxState, TimeoutException
from e2b_code_interpreter import Sandbox

import wire
from forking import Conversation, fork_one, install, output_of, start_scenario
from storage import processes_of, state_in_lineage, stored
from support import wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core, pytest.mark.usefixtures("server")]


def is_paused(sandbox):
    return sandbox.get_info().state == SandboxState.PAUSED


def time_left(sandbox):
    return sandbox.get_info().end_at - datetime.now(UTC)


def busy_sandbox(**options):
    """Has something to lose in memory, in a process and in a file."""
    sandbox = Sandbox.create("python", envs={"GIVEN": "at creation"}, **options)
    sandbox.run_code("kept = 42")
    sandbox.commands.run("exec sleep 1000", background=True)
    sandbox.files.write("note", "written")
    return sandbox


def assert_whole(sandbox):
    assert sandbox.run_code("kept").text == "42"
    assert len(sandbox.commands.list()) == 1
    assert output_of(sandbox, "cat note; echo $GIVEN") == "writtenat creation\n"


def assert_cold_booted(sandbox):
    assert sandbox.commands.list() == []
    assert output_of(sandbox, "cat /proc/[0-9]*/comm | grep -c 'sleep\\|python' || true") == "0\n"
    assert output_of(sandbox, "cat note; echo $GIVEN") == "writtenat creation\n"
    assert sandbox.run_code("float(numpy.ones(2).sum()), 'kept' in globals()").text == "(2.0, False)"


@pytest.mark.microvm_core
def test_a_paused_sandbox_resumes_where_it_was(server):
    sandbox = busy_sandbox(metadata={"k": "v"})
    before = sandbox.get_info()
    for _ in range(3):
        assert sandbox.pause()
        assert state_in_lineage(server, sandbox) == "paused"
        assert not sandbox.pause()
        sandbox.connect()
        assert state_in_lineage(server, sandbox) == "running"
        assert_whole(sandbox)
    after = sandbox.get_info()
    assert (after.started_at, after.metadata, after.name) == (before.started_at, {"k": "v"}, "python")
    assert_whole(fork_one(sandbox))


def test_a_paused_sandbox_is_listed_but_cannot_be_used(server):
    metadata = {"test": "listed while paused"}
    paused, running = Sandbox.create(metadata=metadata), Sandbox.create(metadata=metadata)
    paused.pause()

    def listed(*states):
        found = Sandbox.list(SandboxQuery(metadata=metadata, state=list(states) or None)).next_items()
        return [each.sandbox_id for each in found]

    assert listed(SandboxState.PAUSED) == [paused.sandbox_id]
    assert listed(SandboxState.RUNNING) == [running.sandbox_id]
    assert listed() == [running.sandbox_id, paused.sandbox_id]
    assert (
        paused.sandbox_id.encode()
        not in server.request("GET", "/sandboxes", headers=wire.api_key(server)).body
    )
    assert time_left(paused) <= timedelta(0)
    assert not paused.is_running()
    with pytest.raises(TimeoutException, match="paused"):
        paused.commands.run("true")
    with pytest.raises(SandboxException, match="paused"):
        paused.fork()
    for call in (lambda: paused.set_timeout(10), paused.create_snapshot):
        with pytest.raises(NotFoundException):
            call()
    assert is_paused(paused)


@pytest.mark.process_only
def test_a_paused_sandbox_has_no_process_and_killing_it_frees_its_space(private_server):
    server = private_server
    wait_until(lambda: not stored(server, "sandboxes"), "the templates' builders to go")
    processes, objects = processes_of(server), stored(server, "objects")
    sandbox = busy_sandbox()
    sandbox.pause()
    sandbox.connect()
    wait_until(lambda: not stored(server, "snapshots"), "the first pause to be discarded")
    sandbox.pause()
    wait_until(lambda: processes_of(server) == processes, "its processes and zygotes to go")
    assert stored(server, "objects") > objects

    assert sandbox.kill()
    wait_until(lambda: stored(server, "objects") == objects, "its space to return")
    assert not stored(server, "snapshots")
    assert state_in_lineage(server, sandbox) == "ended"
    with pytest.raises(NotFoundException):
        sandbox.connect()


@pytest.mark.parametrize("stop", ["stop", "kill"])
def test_a_pause_is_durable_once_it_has_answered(private_server, stop):
    server = private_server
    sandbox = busy_sandbox(metadata={"é": '"'}, lifecycle={"on_timeout": "pause"})
    install(sandbox, "counter")
    counter = Conversation.start(sandbox, "exec ./counter")
    count = counter.ask("1")
    before = sandbox.get_info()
    sandbox.pause()
    getattr(server, stop)()
    server.start()

    after = sandbox.get_info()
    assert after.state == SandboxState.PAUSED
    for field in ("started_at", "metadata", "name", "template_id", "lifecycle"):
        assert getattr(after, field) == getattr(before, field)
    sandbox.connect()  # It keeps its old tokens.
    assert counter.within(sandbox).ask("0") == count
    sandbox.commands.kill(counter.pid)
    wait_until(lambda: len(sandbox.commands.list()) == 1)
    assert_whole(sandbox)


def test_a_crash_after_a_resume_does_not_bring_the_pause_back(private_server):
    sandbox = Sandbox.create()
    sandbox.pause()
    sandbox.connect()
    private_server.kill()
    private_server.start()
    with pytest.raises(NotFoundException):
        sandbox.connect()
    assert not stored(private_server, "snapshots")


def test_tokens_survive_but_are_not_in_the_lineage(private_server):
    server = private_server
    created, other = wire.create(server, envVars={"SECRET": "hunter2"}), wire.create(server)
    path = f"/sandboxes/{created['sandboxID']}"
    assert server.request("POST", f"{path}/pause", headers=wire.api_key(server)).status == 204
    server.restart()
    resumed = server.request("POST", f"/v2{path}/connect", {}, wire.api_key(server))

    assert (resumed.status, resumed.json()) == (201, created)
    tokens = {each[name] for each in (created, other) for name in ("envdAccessToken", "trafficAccessToken")}
    assert len(tokens) == 4
    database = b"".join(part.read_bytes() for part in server.data_dir.glob("lineage.db*"))
    assert not any(secret.encode() in database for secret in (*tokens, "hunter2"))
    assert (server.data_dir / "token-secret").stat().st_mode & 0o077 == 0


def test_output_is_neither_lost_nor_repeated(server):
    sandbox = Sandbox.create()
    code = "import itertools, time\nfor n in itertools.count(): print(n, flush=True); time.sleep(0.002)"
    handle = sandbox.commands.run(f"exec python3 -c '{code}'", background=True, timeout=0)

    def lines():
        rows = server.sql(
            "SELECT text FROM output WHERE sandbox_id = ? ORDER BY sequence", sandbox.sandbox_id
        )
        return "".join(text for (text,) in rows).split("\n")[:-1]

    for _ in range(5):
        wanted = len(lines()) + 20
        wait_until(lambda wanted=wanted: len(lines()) > wanted)
        sandbox.pause()
        sandbox.connect()
    with pytest.raises(Exception, match="was paused"):
        handle.wait()

    seen = lines()
    assert seen == [str(n) for n in range(len(seen))]
    query = "SELECT inherited, ended_at IS NULL, exit_code FROM commands WHERE sandbox_id = ? ORDER BY id"
    assert server.sql(query, sandbox.sandbox_id) == [(0, 0, None), *[(1, 0, None)] * 4, (1, 1, None)]


@pytest.mark.process_only
def test_refused_state_fails_a_pause_unless_only_files_are_kept():
    sandbox = busy_sandbox()
    running = start_scenario(sandbox, "refused", "semaphore_with_undo")
    with pytest.raises(SandboxException, match="SEM_UNDO"):
        sandbox.pause()
    assert_cold_booted(Sandbox.create(sandbox.create_snapshot(mode="filesystem").snapshot_id))
    assert running.ask("") == "passed"

    running = Conversation.start(sandbox, "exec ./refused semaphore_with_undo")
    assert running.line() == "ready"
    assert sandbox.pause(mode="filesystem")
    assert_cold_booted(sandbox.connect())


def test_a_pause_that_cannot_be_recorded_leaves_it_running(private_server):
    sandbox = busy_sandbox()
    with closing(sqlite3.connect(private_server.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(SandboxException, match="locked"):
            sandbox.pause()
        assert_whole(sandbox)
    wait_until(lambda: not stored(private_server, "snapshots"))
    assert sandbox.pause()
    assert_whole(sandbox.connect())


def test_a_files_only_snapshot_stores_no_memory(private_server):
    source = busy_sandbox()
    snapshot = source.create_snapshot(mode="filesystem")
    assert private_server.sql("SELECT memory_bytes FROM nodes WHERE kind = 'snapshot'") == [(0,)]
    assert_whole(source)
    assert_whole(fork_one(source))
    private_server.restart()
    assert_cold_booted(Sandbox.create(snapshot.snapshot_id))


def test_files_only_snapshots_see_writes_through_open_files_and_mappings():
    source = Sandbox.create("python")
    source.run_code(
        "import mmap, os\n"
        "held, other = (os.open(name, os.O_RDWR | os.O_CREAT) for name in ('held', 'mapped'))\n"
        "os.ftruncate(other, 1); mapped = mmap.mmap(other, 1); os.close(other)"
    )
    for mode, letter in zip(("filesystem", "filesystem", "full", "filesystem"), "abcd", strict=True):
        source.run_code(f"mapped[:] = b'{letter}'; os.pwrite(held, b'{letter}', 0)")
        child = Sandbox.create(source.create_snapshot(mode=mode).snapshot_id)
        assert output_of(child, "cat held mapped") == letter * 2


@pytest.mark.process_only
def test_a_files_only_snapshot_does_not_make_the_next_store_all_memory_again(server):
    source = Sandbox.create("python")
    source.run_code("import os; held = os.urandom(32 << 20)")
    path = f"/v1/sandboxes/{source.sandbox_id}/branch"
    first, _, second = (server.call("POST", path, {"memory": memory}) for memory in (True, False, True))
    assert second["stored_bytes"] < first["stored_bytes"] / 4


def test_connect_can_reboot_a_sandbox_that_was_paused_whole():
    sandbox = busy_sandbox()
    assert_whole(sandbox.connect(on_resume="reboot"))  # It is running, so nothing happens.
    sandbox.pause()
    assert_cold_booted(sandbox.connect(on_resume="reboot"))
    assert fork_one(sandbox).files.read("note") == "written"


@pytest.mark.parametrize(("mode", "check"), [("full", assert_whole), ("filesystem", assert_cold_booted)])
def test_auto_pause_takes_the_place_of_the_kill(mode, check):
    parent = busy_sandbox(lifecycle={"on_timeout": {"action": "pause", "mode": mode}})
    for sandbox in (fork_one(parent), parent):
        sandbox.set_timeout(0)
        wait_until(lambda sandbox=sandbox: is_paused(sandbox))
        with pytest.raises(TimeoutException):
            sandbox.commands.run("true")
        check(sandbox.connect(timeout=1000))
        assert time_left(sandbox) > timedelta(seconds=800)


@pytest.mark.process_only
@pytest.mark.parametrize(
    ("scenario", "cause"), [("semaphore_with_undo", "SEM_UNDO"), ("tracee_held_in_exit", "debugger")]
)
@pytest.mark.slow
def test_refused_state_leaves_an_auto_pause_the_files_and_says_why(private_server, scenario, cause):
    sandbox = busy_sandbox(lifecycle={"on_timeout": "pause"})
    start_scenario(sandbox, "refused", scenario)
    sandbox.set_timeout(0)
    wait_until(lambda: is_paused(sandbox))

    for _ in range(2):
        assert cause in private_server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pause_error"]
        with pytest.raises(SandboxException, match=f"kept only its files.*{cause}"):
            sandbox.connect()
        private_server.restart()
    assert_cold_booted(sandbox.connect(on_resume="reboot"))
    assert private_server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pause_error"] is None


@pytest.mark.process_only
@pytest.mark.slow
def test_a_failed_auto_pause_kills_nothing(private_server):
    sandbox = busy_sandbox(lifecycle={"on_timeout": "pause"})
    with closing(sqlite3.connect(private_server.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        sandbox.set_timeout(0)
        wait_until(lambda: "it runs on" in private_server.log())
        assert_whole(sandbox)
    sandbox.set_timeout(0)
    wait_until(lambda: is_paused(sandbox))


@pytest.mark.slow
def test_auto_resume_wakes_it_for_every_kind_of_use(private_server):
    sandbox = busy_sandbox(timeout=2000, lifecycle={"on_timeout": "pause", "auto_resume": True})
    assert sandbox.get_info().lifecycle["auto_resume"]
    uses = [
        lambda: sandbox.run_code("kept").text == "42",
        lambda: output_of(sandbox, "echo up") == "up\n",
        lambda: sandbox.files.write("large", "x" * 3_000_000),
        lambda: len(sandbox.files.read("large")) == 3_000_000,
    ]
    for use in uses:
        sandbox.set_timeout(0)
        wait_until(lambda: is_paused(sandbox))
        assert use()
        assert time_left(sandbox) > timedelta(seconds=1800)

    sandbox.pause()
    private_server.restart()
    stranger = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": "wrong"}
    assert private_server.request("GET", "/files?path=note", headers=stranger).status == 401
    assert is_paused(sandbox)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(sandbox.files.read, ["note"] * 8)) == ["written"] * 8
    assert_whole(sandbox)


def test_the_deprecated_resume_route(server):
    sandbox = busy_sandbox()
    sandbox.pause()
    path = f"/sandboxes/{sandbox.sandbox_id}/resume"
    resumed = server.request("POST", path, {"timeout": 1000, "autoPause": True}, wire.api_key(server))
    assert (resumed.status, resumed.json()["sandboxID"]) == (201, sandbox.sandbox_id)
    assert sandbox.get_info().lifecycle["on_timeout"] == "pause"
    assert_whole(sandbox)


def test_a_resumed_sandbox_has_a_deadline_again(server):
    sandbox = Sandbox.create()
    sandbox.pause()
    with suppress(NotFoundException):
        sandbox.connect(timeout=1)
    wait_until(lambda: state_in_lineage(server, sandbox) == "ended")


def test_the_native_routes(server):
    sandbox_id = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "python"})[0]["id"]
    path = f"/v1/sandboxes/{sandbox_id}"
    server.call("POST", f"{path}/eval", {"code": "kept = 42"})

    paused = server.call("POST", f"{path}/pause")
    assert (paused["state"], paused["pid"]) == ("paused", None)
    assert paused in server.call("GET", "/v1/sandboxes")
    for action in ("pause", "fork", "branch", "ping"):
        assert server.request("POST", f"{path}/{action}").status == 409

    resumed = server.call("POST", f"{path}/resume")
    assert (resumed["state"], resumed["ends_at_unix"]) == ("running", None)
    assert server.call("POST", f"{path}/eval", {"code": "kept"})["result"] == "42"

    for pause, resume in (({"memory": False}, {}), ({}, {"memory": False})):
        server.call("POST", f"{path}/eval", {"code": "kept = 42"})
        server.call("POST", f"{path}/pause", pause)
        server.call("POST", f"{path}/resume", resume)
        assert "NameError" in server.call("POST", f"{path}/eval", {"code": "kept"})["error"]


def test_boot_id_changes_only_when_the_processes_are_left_behind(server):
    path = "/proc/sys/kernel/random/boot_id"
    sandbox = Sandbox.create()

    def boot_id(of=sandbox):
        return uuid.UUID(of.commands.run(f"cat {path}").stdout.strip())

    seen = [boot_id()]
    for pause, resume in (({"memory": False}, {}), ({}, {"memory": False})):
        server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/pause", pause)
        server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/resume", resume)
        seen.append(boot_id())
    assert len(set(seen)) == 3

    reader = sandbox.commands.run(f"exec 5<{path}; touch open; read; cat <&5", background=True, stdin=True)
    wait_until(lambda: sandbox.files.exists("open"), "the file to be open")
    sandbox.pause()
    [child] = sandbox.connect().fork()
    reader = child.commands.connect(reader.pid)
    reader.send_stdin("\n")
    assert boot_id() == boot_id(child) == uuid.UUID(reader.wait().stdout.strip()) == seen[-1]


@pytest.mark.parametrize("ending", ["none", "kill", "stop"])
@pytest.mark.slow
def test_changes_that_race_take_turns(private_server, ending):
    server = private_server
    wait_until(lambda: not stored(server, "sandboxes"), "the templates' builders to go")
    sandbox = busy_sandbox()
    snapshot = sandbox.create_snapshot()
    path = f"/v1/sandboxes/{sandbox.sandbox_id}"
    actions = ["pause", "resume", "fork", "pause", "rollback", "pause", "resume"] * 6
    actions[25] = ending

    def act(action):
        body = {"snapshot_tag": snapshot.snapshot_id} if action == "rollback" else {}
        if action == "stop":
            server.process.terminate()
        elif action == "kill":
            sandbox.kill()
        else:
            with suppress(*[OSError] if ending == "stop" else []):
                reply = server.request("POST", f"{path}/{action}", body)
                assert reply.status < 500 or ending == "stop", reply.body

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(act, actions))

    if ending == "none":
        assert_whole(sandbox.connect())
    elif ending == "stop":
        assert server.exits_within(60)
        server.restart()
    server.kill_sandboxes()
    wait_until(lambda: len(stored(server, "snapshots")) == 1 and not stored(server, "sandboxes"))
