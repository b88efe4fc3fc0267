"""Whatever a sandbox does with memory, processors and processes hurts only itself."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox, SandboxException, Template

from building import build, control
from forking import Conversation, fork_one, output_of
from harness import Server, scratch_folder, wait_until
from support import BINARY, point_sdks_at
from wire import api_key, peak_memory_mib

pytestmark = pytest.mark.core

MEMORY_MIB, PROCESSES = 192, 40
LIMITS = {"COPPICE_MEMORY_MIB": str(MEMORY_MIB), "COPPICE_PROCESSES": str(PROCESSES), "COPPICE_CPUS": "1"}


@pytest.fixture(scope="module")
def limited_server():
    with scratch_folder() as folder, Server(folder / "data", env=LIMITS) as server:
        if "not enforced" in server.log():
            assert os.geteuid() != 0 or Path("/sys/fs/cgroup/cgroup.controllers").exists(), server.log()
            pytest.skip("this host gives the server no cgroup of its own")
        yield server


@pytest.fixture
def limited(limited_server, monkeypatch):
    point_sdks_at(limited_server, monkeypatch)
    yield limited_server
    limited_server.kill_sandboxes()


def cgroup_file(server, sandbox, controller, *names):
    """The text of the first of these files in the sandbox's cgroup, as the host sees it."""
    pid = server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pid"]
    lines = [line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
    folders = [
        f"/sys/fs/cgroup/{listed}{path}"
        for _, listed, path in lines
        if controller in listed.split(",") or not listed
    ]
    return next(
        path.read_text() for folder in folders for name in names if (path := Path(folder, name)).exists()
    )


def capped_sandbox(server):
    """Checks the caps before anything greedy runs."""
    sandbox = fork_one(Sandbox.create("base"))
    assert (
        int(cgroup_file(server, sandbox, "memory", "memory.limit_in_bytes", "memory.max")) == MEMORY_MIB << 20
    )
    assert int(cgroup_file(server, sandbox, "pids", "pids.max")) == PROCESSES
    return sandbox


def end_reason(server, sandbox):
    query = "SELECT end_reason FROM nodes WHERE id = ?"
    return wait_until(lambda: server.sql(query, sandbox.sandbox_id)[0][0], "the sandbox to end")


def holding(mebibytes):
    return f"python3 -c \"held = b'x' * ({mebibytes} << 20); print('held', flush=True); input()\""


def test_a_memory_hog_is_killed_and_its_sandbox_and_neighbours_go_on(limited):
    neighbour = Conversation.start(capped_sandbox(limited), holding(120))
    assert neighbour.line() == "held"
    sandbox = capped_sandbox(limited)
    with pytest.raises(CommandExitException):
        sandbox.commands.run(f"echo | {holding(2 * MEMORY_MIB)}")
    assert output_of(sandbox, "echo alive") == "alive\n"
    neighbour.say("\n")
    assert neighbour.handle.wait().exit_code == 0


def test_only_a_command_that_was_killed_for_memory_says_so(limited):
    sandbox = capped_sandbox(limited)

    def execute(script):
        return limited.call(
            "POST", f"/v1/sandboxes/{sandbox.sandbox_id}/exec", {"args": ["bash", "-c", script]}
        )

    hog = holding(2 * MEMORY_MIB)
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(f"exec {hog}")
    assert raised.value.error == "signal: killed (out of memory)"
    assert execute(f"echo | {hog}")["out_of_memory"]
    assert not execute(f"echo | {hog}; true")["out_of_memory"]
    assert not execute("kill -9 $$")["out_of_memory"]


def test_a_sandbox_whose_agent_is_killed_for_memory_ends_with_that_reason(limited):
    sandbox = capped_sandbox(limited)
    path = f"/v1/sandboxes/{sandbox.sandbox_id}"
    hog = Conversation.start(sandbox, f"echo started; read; sleep 99 | {holding(120)} & {holding(120)}")
    assert hog.line() == "started"
    Path(f"/proc/{limited.call('GET', path)['pid']}/oom_score_adj").write_text("1000")
    with suppress(SandboxException):
        hog.say("\n")
    assert end_reason(limited, sandbox) == "out of memory"


def test_a_kill_for_memory_that_was_survived_is_not_blamed_for_a_later_crash(limited):
    sandbox = capped_sandbox(limited)
    path = f"/v1/sandboxes/{sandbox.sandbox_id}"
    with pytest.raises(CommandExitException):
        sandbox.commands.run(f"echo | {holding(2 * MEMORY_MIB)}")
    limited.call("GET", f"{path}/usage")
    os.kill(limited.call("GET", path)["pid"], signal.SIGKILL)
    assert end_reason(limited, sandbox) == "its agent stopped"


def test_a_source_near_its_limit_survives_its_captures(limited):
    sandbox = capped_sandbox(limited)
    churn = (
        "held = bytearray(b'x') * (130 << 20); print('held', flush=True)\n"
        "while True: held[::4096] = bytes([held[0] ^ 1]) * 33280"
    )
    running = Conversation.start(sandbox, f'exec python3 -c "{churn}"')
    assert running.line() == "held"
    for _ in range(3):
        fork_one(sandbox).kill()
    assert [command.pid for command in sandbox.commands.list()] == [running.pid]
    assert (
        int(cgroup_file(limited, sandbox, "memory", "memory.limit_in_bytes", "memory.max"))
        == MEMORY_MIB << 20
    )


def test_file_calls_and_kill_answer_when_no_process_can_start(limited):
    sandbox = capped_sandbox(limited)
    bomb = f"""
import os, signal
try:
    for made in range({10 * PROCESSES}):
        if not os.fork():
            signal.pause()
except BlockingIOError:
    print(made, flush=True)
signal.pause()
"""
    running = Conversation.start(sandbox, f"exec python3 -c '{bomb}'")
    assert PROCESSES - 5 < int(running.line()) < PROCESSES
    sandbox.files.write("folder/note", "still here")
    assert sandbox.files.read("folder/note") == "still here"
    assert [entry.name for entry in sandbox.files.list("folder")] == ["note"]
    assert output_of(Sandbox.create("base"), "echo neighbour") == "neighbour\n"
    assert sandbox.commands.kill(running.pid)
    assert sandbox.kill()


HOGS = {
    "fork bomb": "bomb() { bomb | bomb & }; bomb 2>/dev/null; while :; do :; done",
    "memory hog": "while :; do tail /dev/zero; done 2>/dev/null",
    "spinners": "for _ in {1..8}; do yes >/dev/null & done; wait",
    "yes that nobody reads": "yes",
}


@pytest.mark.parametrize("hog", HOGS)
def test_a_hog_hurts_only_its_own_sandbox(limited, hog):
    neighbour = Conversation.start(capped_sandbox(limited), "cat")
    sandbox = capped_sandbox(limited)
    before_mib = peak_memory_mib(limited)
    running = Conversation.start(sandbox, f"echo started; {HOGS[hog]}")
    assert running.line() == "started"
    if hog == "fork bomb":
        wait_until(lambda: cgroup_file(limited, sandbox, "pids", "pids.events") != "max 0\n", "the cap")
    if hog == "memory hog":
        files = "memory.oom_control", "memory.events"
        wait_until(lambda: "oom_kill 0" not in cgroup_file(limited, sandbox, "memory", *files), "the cap")

    for turn in map(str, range(5)):
        sandbox.files.write("note", turn)
        assert sandbox.files.read("note") == neighbour.ask(turn) == turn
    assert output_of(fork_one(neighbour.sandbox), "echo child") == "child\n"
    sandbox.commands.kill(running.pid)
    usage = f"/v1/sandboxes/{sandbox.sandbox_id}/usage"
    wait_until(lambda: limited.call("GET", usage)["processes"] == 1, "all but the agent to go")
    assert output_of(sandbox, "echo alive") == "alive\n"
    assert peak_memory_mib(limited) < before_mib + 48


def test_a_sandbox_can_be_killed_in_the_middle_of_every_hog(limited):
    sandbox = capped_sandbox(limited)
    pid = limited.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pid"]
    hogs = [Conversation.start(sandbox, f"echo ready; read; {script}") for script in HOGS.values()]
    assert [hog.line() for hog in hogs] == ["ready"] * len(hogs)
    for hog in hogs:
        hog.say("\n")
        hog.handle.disconnect()
    assert output_of(Sandbox.create("base"), "echo neighbour") == "neighbour\n"
    assert sandbox.kill()
    wait_until(lambda: not Path(f"/proc/{pid}").exists(), "its processes to go")


def test_a_sandbox_whose_agent_dies_ends_as_failed(limited):
    sandbox = Sandbox.create("base")
    os.kill(limited.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pid"], signal.SIGKILL)
    ending = "SELECT state, end_reason FROM nodes WHERE id = ? AND ended_at"
    assert wait_until(lambda: limited.sql(ending, sandbox.sandbox_id)) == [("failed", "its agent stopped")]


@pytest.mark.skipif(os.cpu_count() == 1, reason="a quota of all the host has is left out")
def test_processor_time_has_a_quota(limited):
    assert (
        cgroup_file(limited, capped_sandbox(limited), "cpu", "cpu.cfs_quota_us", "cpu.max").split()[0]
        == "100000"
    )


def size_of(server, sandbox):
    """In MiB and processors, as the kernel has it."""
    memory = cgroup_file(server, sandbox, "memory", "memory.limit_in_bytes", "memory.max")
    quota = cgroup_file(server, sandbox, "cpu", "cpu.cfs_quota_us", "cpu.max").split()[0]
    return int(memory) >> 20, os.cpu_count() if quota in ("-1", "max") else int(quota) / 100_000


@pytest.mark.parametrize(("asked", "granted"), [(64, 64), (4 * MEMORY_MIB, MEMORY_MIB)])
def test_a_request_can_lower_the_memory_limit_but_not_raise_it(limited, asked, granted):
    [made] = limited.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "memory_limit_mib": asked})
    sandbox = Sandbox.connect(made["id"])
    assert (made["memory_limit_mib"], sandbox.get_info().memory_mb) == (asked, granted)
    child = fork_one(sandbox)
    assert size_of(limited, sandbox) == size_of(limited, child) == (granted, 1)
    with pytest.raises(CommandExitException):
        child.commands.run(f"echo | {holding(granted + 32)}")


@pytest.mark.usefixtures("limited_server")  # which skips where there are no cgroups
@pytest.mark.slow
def test_a_templates_size_holds_for_all_that_comes_of_it(start_server):
    server = start_server(env={"COPPICE_POOL": "small=1"})
    build(Template().from_template("base"), "small", cpu_count=1, memory_mb=256)
    wait_until(lambda: server.metric("coppice_pool_ready"), "the pool to fill")
    pooled, fresh = Sandbox.create("small"), Sandbox.create("small")
    snapshot = fresh.create_snapshot()
    fresh.pause()
    assert size_of(server, pooled) == size_of(server, fork_one(pooled)) == (256, 1)

    server.restart()
    listed = server.request("GET", "/templates", None, api_key(server)).json()
    assert [(each["memoryMB"], each["cpuCount"]) for each in listed if "small" in each["aliases"]] == [
        (256, 1)
    ]
    assert (fresh.get_info().memory_mb, fresh.get_info().cpu_count) == (256, 1)
    for sandbox in fresh.connect(), Sandbox.create("small"), Sandbox.create(snapshot.snapshot_id):
        assert size_of(server, sandbox) == (256, 1)
    assert size_of(server, Sandbox.create("base")) == (4096, min(2, os.cpu_count()))


@pytest.mark.usefixtures("limited_server")
def test_a_size_is_chosen_at_creation_and_its_memory_only_grows_at_a_resume(private_server):
    sandbox = Sandbox.create("base", cpu_count=1, memory_mb=256)
    assert size_of(private_server, sandbox) == size_of(private_server, fork_one(sandbox)) == (256, 1)
    for asked, granted in (512, 512), (128, 512), (1 << 20, 4096):
        sandbox.pause()
        body = {"memoryMB": asked, "cpuCount": 2}
        assert (
            control(private_server, "POST", f"/v2/sandboxes/{sandbox.sandbox_id}/connect", body).status == 201
        )
        assert size_of(private_server, sandbox) == (granted, min(2, os.cpu_count()))
        assert sandbox.get_info().memory_mb == granted


def test_a_size_that_cannot_be_kept_is_not_promised(start_server):
    server = start_server(env={"COPPICE_MEMORY_MIB": "0"})
    reply = server.request("POST", "/v1/sandboxes", {"snapshot_tag": "base", "memory_limit_mib": 64})
    assert (reply.status, '"memory_limit_mib" is not supported' in reply.json()["error"]) == (400, True)
    assert "server's own limits" in "".join(build(Template().from_template("base"), memory_mb=256).log)


def test_a_fork_gets_as_many_children_as_there_is_room_for(start_server):
    server = start_server(env={"COPPICE_MAX_SANDBOXES": "8"})
    wait_until(lambda: not server.metric('coppice_jobs{kind="teardown"}'), "the templates' builders to go")
    source = Sandbox.create("base")
    children = source.fork(count=10)
    assert [isinstance(child, Sandbox) for child in children] == [True] * 7 + [False] * 3
    assert "limit of 8" in str(children[-1])
    assert server.request("POST", "/v1/sandboxes", {"snapshot_tag": "base"}).status == 429
    assert output_of(children[6], "echo ok") == "ok\n"


def test_a_host_without_cgroups_is_named_by_doctor(scratch):
    hide = 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"'
    command = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        hide,
        "sh",
        BINARY,
        "doctor",
        "--data",
        scratch,
    ]
    said = subprocess.run(command, capture_output=True, text=True).stdout
    assert "limits on memory, processors, processes are not enforced by cgroups" in said
    assert "memory is only watched, processor time is unlimited, RLIMIT_NPROC caps processes" in said
    assert "Delegate=yes" in said


@pytest.fixture
def delegated():
    """A cgroup such as systemd gives a service, and the command prefix that runs a program in it."""
    root = Path("/sys/fs/cgroup")
    if not os.access(root / "cgroup.subtree_control", os.W_OK) or (root / "cgroup.type").exists():
        pytest.skip("needs to be root at the top of cgroup v2, as in `make e2e-nested`")
    (root / "cgroup.subtree_control").write_text("+memory +cpu +pids")
    folder = root / f"coppice-test-{os.getpid()}"
    folder.mkdir()
    yield folder, ["sh", "-c", f'echo $$ >{folder}/cgroup.procs && exec "$@"', "sh"]
    for path, _, _ in os.walk(folder, topdown=False):
        os.rmdir(path)


def doctor_on_limits(prefix, scratch):
    said = subprocess.run([*prefix, BINARY, "doctor", "--data", scratch], capture_output=True, text=True)
    return next(line for line in said.stdout.splitlines() if " limits" in line)


def test_a_cgroup_of_its_own_gets_every_controller(delegated, scratch):
    folder, prefix = delegated
    assert doctor_on_limits(prefix, scratch).split() == ["ok", "limits"]
    assert (folder / "cgroup.subtree_control").read_text().split() == ["cpu", "memory", "pids"]


def test_the_shell_that_starts_it_makes_room(delegated, scratch):
    folder, prefix = delegated
    twice = ["setsid", "--wait", *prefix, "sh", "-c", '"$@" >/dev/null; "$@"; true', "sh"]
    assert doctor_on_limits(twice, scratch).split() == ["ok", "limits"]
    assert [Path(path).name for path, _, _ in os.walk(folder)] == [folder.name, "coppice-server"]


def test_a_cgroup_shared_with_another_session_is_named_and_left_as_it_was(delegated, scratch):
    folder, prefix = delegated
    assert "shares its cgroup" in doctor_on_limits([*prefix, "timeout", "60", "setsid", "--wait"], scratch)
    assert not (folder / "cgroup.subtree_control").read_text().split()
    assert not [path for path in folder.iterdir() if path.is_dir()]
