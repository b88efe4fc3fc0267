"""A sandbox that fills the disk hurts only itself. Every filler runs on a small disk of the test's own."""

import os
import subprocess
from contextlib import ExitStack, suppress

import pytest
from e2b import CommandExitException, Sandbox, SandboxException

from forking import Conversation, fork_one, output_of
from harness import wait_until
from small_disk import serve_on_small_disk
from storage import PRODUCT_DEFAULTS
from support import point_sdks_at
from wire import api_key

LIMIT_MIB, RESERVE_MIB, STORAGE_MIB = 32, 64, 160
WATCHED = {"COPPICE_DISK_MIB": str(LIMIT_MIB), "COPPICE_STORAGE_MIB": str(STORAGE_MIB)} | PRODUCT_DEFAULTS
UNLIMITED = {"COPPICE_DISK_MIB": "0", "COPPICE_RESERVE_MIB": str(RESERVE_MIB)}


@pytest.fixture(scope="module")
def servers():
    """Each is started once, by the first test that wants it."""
    with ExitStack() as stack:
        started = {}

        def get(size_mib, env, quotas=None):
            key = size_mib, *env.items(), quotas
            if key not in started:
                started[key] = stack.enter_context(serve_on_small_disk(size_mib, env, quotas))
            return started[key]

        yield get


def use(server, monkeypatch):
    point_sdks_at(server, monkeypatch)
    yield server
    server.kill_sandboxes()
    wait_until(lambda: not os.listdir(server.data_dir / "engine/sandboxes"), "their files to go")
    free = 'coppice_disk_bytes{kind="free"}'
    wait_until(lambda: server.metric(free) > server.free_mib() * 0.8 * 2**20, "the space to be noticed")


@pytest.fixture
def watched(servers, monkeypatch):
    yield from use(servers(512, WATCHED), monkeypatch)


@pytest.fixture
def unlimited(servers, monkeypatch):
    yield from use(servers(384, UNLIMITED), monkeypatch)


def create(server):
    return server.request("POST", "/v1/sandboxes", {"snapshot_tag": "base"})


def end_of(server, sandbox):
    query = "SELECT state, end_reason FROM nodes WHERE id = ? AND ended_at"
    return wait_until(lambda: server.sql(query, sandbox.sandbox_id), "its end")[0]


def start_unattended(sandbox, script):
    """It outlives its command, so only the end of the sandbox stops it."""
    sandbox.files.write("script", script)
    with suppress(SandboxException):
        sandbox.commands.run("mkfifo go; (read <go; sh script) >/dev/null 2>&1 &")
        sandbox.commands.run("echo >go")


def start_neighbour(mebibytes):
    neighbour = Conversation.start(
        Sandbox.create("base"), f"fallocate -l {mebibytes}M own && echo ready && cat"
    )
    assert neighbour.line() == "ready"
    return neighbour


def check_unharmed(neighbour):
    assert neighbour.ask("alive") == "alive"
    neighbour.sandbox.files.write("note", "written")
    assert neighbour.sandbox.files.read("note") == "written"


def test_start_up_and_doctor_say_that_the_limit_is_watched(watched):
    said = subprocess.run(watched.doctor, capture_output=True, text=True).stdout
    assert "warning  disk-quota: --disk-mib is kept by watching" in said
    assert "mounted with prjquota" in said
    assert "--disk-mib is kept by watching" in watched.log()


def test_commands_over_the_limit_are_killed_and_the_files_can_be_put_right(watched):
    neighbour, sandbox = start_neighbour(LIMIT_MIB - 4), Sandbox.create("base")
    assert (
        watched.request("GET", "/v2/sandboxes", None, api_key(watched)).json()[0]["diskSizeMB"] == LIMIT_MIB
    )
    with pytest.raises(CommandExitException):
        sandbox.commands.run(f"fallocate -l {LIMIT_MIB + 8}M large; sleep 1000")
    assert sandbox.files.get_info("large").size > LIMIT_MIB << 20
    sandbox.files.remove("large")
    assert output_of(sandbox, "echo alive") == "alive\n"
    check_unharmed(neighbour)
    assert sandbox.kill()


def test_what_a_sandbox_inherits_does_not_count(watched):
    sandbox = Sandbox.create("base")
    for generation in range(3):
        output_of(sandbox, f"yes | head -c {LIMIT_MIB - 8}M >{generation}")
        sandbox = fork_one(sandbox)
    assert watched.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}/usage")["disk_bytes"] < 1 << 20


NAMELESS = "import ctypes, os, time; fd = os.open('.', os.O_TMPFILE | os.O_RDWR); os.ftruncate(fd, 4096)"
FILLERS = {
    "yes": "yes >filler",
    "all at once": "fallocate -l 100M filler",
    "empty files": "seq 20000 | xargs touch",
    "deep down": "python3 -c \"import os\nfor _ in range(700): os.mkdir('d'); os.chdir('d')\n"
    "os.system('fallocate -l 100M filler')\"",
    "deleted and open": f'python3 -c "{NAMELESS}; os.posix_fallocate(fd, 0, 100 << 20); time.sleep(1000)"',
    "deleted and mapped": f'python3 -c "{NAMELESS}\nfor _ in range(100):\n'
    " fd = os.open('.', os.O_TMPFILE | os.O_RDWR); os.posix_fallocate(fd, 0, 1 << 20)\n"
    ' ctypes.CDLL(None).mmap(None, 4096, 1, 1, fd, None); os.close(fd)\ntime.sleep(1000)"',
}


@pytest.mark.parametrize("filler", FILLERS)
def test_a_filler_that_goes_on_ends_its_sandbox_alone(watched, filler):
    neighbour, sandbox = start_neighbour(4), Sandbox.create("base")
    start_unattended(sandbox, FILLERS[filler])
    assert end_of(watched, sandbox) == ("failed", "out of disk")
    wait_until(lambda: watched.free_mib() > 300, "the space to return")
    check_unharmed(neighbour)


def test_snapshots_stop_at_their_cap_until_some_are_deleted(watched):
    def snapshot_of_new_files():
        source = Sandbox.create("base")
        output_of(source, "yes | head -c 24M >data")
        reply = watched.request("POST", f"/v1/sandboxes/{source.sandbox_id}/branch")
        source.kill()
        return reply

    bystander, kept = Sandbox.create("base"), []
    while (reply := snapshot_of_new_files()).status < 300:
        kept.append(reply.json()["id"])
    assert 4 <= len(kept) <= STORAGE_MIB // 24 + 1
    assert (reply.status, f"--storage-mib is {STORAGE_MIB}" in reply.json()["error"]) == (507, True)
    for action in ("fork", "pause"):
        assert watched.request("POST", f"/v1/sandboxes/{bystander.sandbox_id}/{action}").status == 507
    child = Sandbox.create(kept[0])
    assert child.files.get_info("data").size == 24 << 20
    assert output_of(bystander, "echo alive") == "alive\n"

    watched.restart()  # which pauses them, cap or no cap
    assert output_of(bystander.connect(), "echo resumed") == "resumed\n"
    watched.kill_sandboxes()
    assert snapshot_of_new_files().status == 507
    for snapshot in kept:
        watched.call("DELETE", f"/v1/snapshots/{snapshot}")
    wait_until(lambda: snapshot_of_new_files().status < 300, "the space to return")


@pytest.mark.parametrize("filler", ["yes >filler", "fallocate -l 1G filler", "seq 99999 | xargs touch"])
def test_the_sandbox_that_takes_the_reserve_ends_and_not_the_largest(unlimited, filler):
    """The neighbour has more on the disk than the filler can ever have."""
    size_mib = unlimited.free_mib() * 11 // 20
    neighbour = start_neighbour(size_mib)
    wait_until(
        lambda: unlimited.metric('coppice_disk_bytes{kind="sandboxes"}') >= size_mib << 20, "its count"
    )
    sandbox = Sandbox.create("base")
    start_unattended(sandbox, filler)
    assert end_of(unlimited, sandbox) == ("failed", "it was filling the server's disk")
    wait_until(lambda: create(unlimited).status == 201, "the space to return")
    check_unharmed(neighbour)


def test_sandboxes_are_not_counted_while_none_could_be_near_a_limit(unlimited):
    unlimited.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": 20})
    counts, free = unlimited.metric("coppice_disk_counts_total"), 'coppice_disk_bytes{kind="free"}'
    for _ in range(3):
        with (unlimited.data_dir / "foreign").open("ab") as file:
            os.posix_fallocate(file.fileno(), file.tell(), 10 << 20)
        wait_until(lambda: unlimited.metric(free) < (unlimited.free_mib() + 5) << 20, "the next reading")
    assert unlimited.metric("coppice_disk_counts_total") == counts
    (unlimited.data_dir / "foreign").unlink()


def test_nothing_new_is_made_in_the_reserve_and_no_bystander_ends(unlimited):
    neighbour = start_neighbour(4)
    path = f"/v1/sandboxes/{neighbour.sandbox.sandbox_id}"
    foreign = unlimited.data_dir / "foreign"
    with foreign.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, (unlimited.free_mib() - RESERVE_MIB // 2) << 20)
    wait_until(lambda: create(unlimited).status == 507, "the lack to be noticed")
    for action in ("fork", "branch", "pause"):
        reply = unlimited.request("POST", f"{path}/{action}")
        assert (reply.status, "--reserve-mib" in reply.json()["error"]) == (507, True)
    check_unharmed(neighbour)
    assert output_of(neighbour.sandbox, "echo recorded") == "recorded\n"
    wait_until(lambda: unlimited.sql("SELECT 1 FROM output WHERE text LIKE 'recorded%'"), "the lineage")

    unlimited.restart()
    assert create(unlimited).status == 507
    foreign.unlink()


@pytest.fixture
def with_quotas(servers, monkeypatch, file_system):
    yield from use(servers(512, {"COPPICE_DISK_MIB": str(LIMIT_MIB)}, quotas=file_system), monkeypatch)


@pytest.mark.parametrize(
    ("file_system", "refusal"), [("ext4", "Disk quota exceeded"), ("xfs", "No space left on device")]
)
def test_a_quota_stops_each_sandbox_at_its_limit(with_quotas, refusal):
    assert "kept by watching" not in with_quotas.log()
    assert "ok       disk-quota" in subprocess.run(with_quotas.doctor, capture_output=True, text=True).stdout
    neighbour, sandbox = start_neighbour(LIMIT_MIB - 4), Sandbox.create("base")
    leave_project = "chattr -p 0 . ; chattr -P . ;"
    for filler in (f"{leave_project} yes >filler", "fallocate -l 100M other"):
        assert refusal in output_of(sandbox, f"({filler}) 2>&1; true", user="root", cwd="/tmp")
    size = sandbox.files.get_info("/tmp/filler").size
    assert (LIMIT_MIB - 1) << 20 < size <= LIMIT_MIB << 20
    check_unharmed(neighbour)

    child = fork_one(sandbox)
    assert output_of(child, "fallocate -l 24M more && stat -c %s /tmp/filler") == f"{size}\n"
    assert refusal in output_of(child, "fallocate -l 24M too-much 2>&1; true")
    sandbox.files.remove("/tmp/filler", user="root")
    sandbox.files.write("note", "room again")
    assert sandbox.kill()
