"""A sandbox that fills the disk hurts only itself. Every filler runs on a small disk of the test's own."""

import os
from contextlib import ExitStack

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one, output_of
from harness import wait_until
from small_disk import serve_on_small_disk
from storage import PRODUCT_DEFAULTS
from support import point_sdks_at
from wire import api_key

LIMIT_MIB, RESERVE_MIB, STORAGE_MIB = 32, 64, 160
LIMITED = {"COPPICE_DISK_MIB": str(LIMIT_MIB), "COPPICE_STORAGE_MIB": str(STORAGE_MIB)} | PRODUCT_DEFAULTS
REFUSAL = "No space left on device"
UNLIMITED = {"COPPICE_DISK_MIB": "0", "COPPICE_RESERVE_MIB": str(RESERVE_MIB)}


@pytest.fixture(scope="module")
def servers():
    """Each is started once, by the first test that wants it."""
    with ExitStack() as stack:
        started = {}

        def get(size_mib, env, file_system="ext4"):
            key = size_mib, *env.items(), file_system
            if key not in started:
                started[key] = stack.enter_context(serve_on_small_disk(size_mib, env, file_system))
            return started[key]

        yield get


def use(server, monkeypatch):
    point_sdks_at(server, monkeypatch)
    yield server
    server.kill_sandboxes()
    wait_until(lambda: not os.listdir(server.data_dir / "engine/sandboxes"), "their files to go")
    wait_until(lambda: server.free_mib() > 250, "the space to return")


@pytest.fixture
def limited(servers, monkeypatch, request):
    yield from use(servers(512, LIMITED, getattr(request, "param", "ext4")), monkeypatch)


@pytest.fixture
def unlimited(servers, monkeypatch):
    yield from use(servers(384, UNLIMITED), monkeypatch)


def create(server):
    return server.request("POST", "/v1/sandboxes", {"snapshot_tag": "base"})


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


def errors_of(sandbox, script):
    sandbox.files.write("script", script)
    return output_of(sandbox, "sh script 2>&1 | tail -n 3")


def disk_bytes(server, sandbox):
    return server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}/usage")["disk_bytes"]


@pytest.mark.parametrize("limited", ["ext4", "xfs"], indirect=True)
def test_each_sandbox_is_stopped_at_its_limit(limited):
    neighbour, sandbox = start_neighbour(LIMIT_MIB - 4), Sandbox.create("base")
    assert (
        limited.request("GET", "/v2/sandboxes", None, api_key(limited)).json()[0]["diskSizeMB"] == LIMIT_MIB
    )
    assert REFUSAL in errors_of(sandbox, "yes >filler")
    size = sandbox.files.get_info("filler").size
    assert (LIMIT_MIB - 1) << 20 < size <= LIMIT_MIB << 20
    assert output_of(sandbox, "stat -f -c %a .") == "0\n"
    check_unharmed(neighbour)

    child = fork_one(sandbox)
    assert output_of(child, "fallocate -l 24M more && stat -c %s filler") == f"{size}\n"
    assert REFUSAL in errors_of(child, "fallocate -l 24M too-much")
    sandbox.files.remove("filler")
    sandbox.files.write("note", "room again")
    assert sandbox.kill()


def test_a_write_to_an_inherited_file_counts_for_its_blocks_alone(limited):
    parent = Sandbox.create("base")
    output_of(parent, f"yes | head -c {LIMIT_MIB - 8}M >large")
    child = fork_one(parent)
    output_of(child, "printf n | dd of=large bs=1 seek=5000 conv=notrunc status=none; mv large renamed")
    assert 0 < disk_bytes(limited, child) < 1 << 20


def test_mapped_pages_beyond_the_limit_are_never_silently_lost(limited):
    sandbox = Sandbox.create("base")
    fill = "import mmap; f = open('db', 'w+b'); f.truncate(64 << 20); m = mmap.mmap(f.fileno(), 0)"
    errors = errors_of(sandbox, f"python3 -c \"{fill}; m.write(b'x' * len(m)); m.flush()\"")
    assert REFUSAL in errors or "Bus error" in errors
    with pytest.raises(Exception, match="written through a mapping when there was no room"):
        fork_one(sandbox)
    output_of(sandbox, "rm db")
    assert output_of(fork_one(sandbox), "ls") == "script\n"


def test_what_a_sandbox_inherits_does_not_count(limited):
    sandbox = Sandbox.create("base")
    for generation in range(3):
        output_of(sandbox, f"yes | head -c {LIMIT_MIB - 8}M >{generation}")
        sandbox = fork_one(sandbox)
    assert disk_bytes(limited, sandbox) < 1 << 20


NAMELESS = "import ctypes, os, time; fd = os.open('.', os.O_TMPFILE | os.O_RDWR); os.ftruncate(fd, 4096)"
FILLERS = {
    "yes": "yes >filler",
    "all at once": "fallocate -l 100M filler",
    "empty files": "fallocate -l 31M filler; seq 20000 | xargs touch",
    "attributes": 'fallocate -l 31M filler; python3 -c "import os\nfor n in range(999): '
    "os.mkdir(f'{n}'); os.setxattr(f'{n}', 'user.a', bytes(60000))\"",
    "deep down": "python3 -c \"import os\nfor _ in range(700): os.mkdir('d'); os.chdir('d')\n"
    "os.system('fallocate -l 100M filler')\"",
    "deleted and open": f'python3 -c "{NAMELESS}; os.posix_fallocate(fd, 0, 100 << 20)"',
    "deleted and mapped": f'python3 -c "{NAMELESS}\nfor _ in range(100):\n'
    " fd = os.open('.', os.O_TMPFILE | os.O_RDWR); os.posix_fallocate(fd, 0, 1 << 20)\n"
    ' ctypes.CDLL(None).mmap(None, 4096, 1, 1, fd, None); os.close(fd)"',
}


@pytest.mark.parametrize("filler", FILLERS)
def test_no_filler_gets_past_the_limit(limited, filler):
    neighbour, sandbox = start_neighbour(4), Sandbox.create("base")
    assert REFUSAL in errors_of(sandbox, FILLERS[filler])
    assert disk_bytes(limited, sandbox) <= (LIMIT_MIB << 20) + (128 << 10)
    check_unharmed(neighbour)
    output_of(sandbox, "rm -r *")
    wait_until(lambda: limited.free_mib() > 440, "the space to return")


def test_snapshots_stop_at_their_cap_until_some_are_deleted(limited):
    def snapshot_of_new_files():
        source = Sandbox.create("base")
        output_of(source, "yes | head -c 24M >data")
        reply = limited.request("POST", f"/v1/sandboxes/{source.sandbox_id}/branch")
        source.kill()
        return reply

    bystander, kept = Sandbox.create("base"), []
    while (reply := snapshot_of_new_files()).status < 300:
        kept.append(reply.json()["id"])
    assert 4 <= len(kept) <= STORAGE_MIB // 24 + 1
    assert (reply.status, f"--storage-mib is {STORAGE_MIB}" in reply.json()["error"]) == (507, True)
    for action in ("fork", "pause"):
        assert limited.request("POST", f"/v1/sandboxes/{bystander.sandbox_id}/{action}").status == 507
    child = Sandbox.create(kept[0])
    assert child.files.get_info("data").size == 24 << 20
    assert output_of(bystander, "echo alive") == "alive\n"

    limited.restart()  # which pauses them, cap or no cap
    assert output_of(bystander.connect(), "echo resumed") == "resumed\n"
    limited.kill_sandboxes()
    assert snapshot_of_new_files().status == 507
    for snapshot in kept:
        limited.call("DELETE", f"/v1/snapshots/{snapshot}")
    wait_until(lambda: snapshot_of_new_files().status < 300, "the space to return")


@pytest.mark.parametrize("filler", ["yes >filler", "while fallocate -l 9M $((n += 1)); do :; done"])
def test_writes_stop_within_the_reserve_and_no_sandbox_ends(unlimited, filler):
    neighbour, sandbox = start_neighbour(4), Sandbox.create("base")
    assert REFUSAL in errors_of(sandbox, filler)
    assert RESERVE_MIB // 2 - 4 <= unlimited.free_mib() < RESERVE_MIB
    wait_until(lambda: create(unlimited).status == 507, "the lack to be noticed")
    assert neighbour.ask("alive") == "alive"
    output_of(sandbox, "rm *")
    wait_until(lambda: create(unlimited).status == 201, "the space to return")
    check_unharmed(neighbour)


def test_nothing_new_is_made_in_the_reserve_and_no_bystander_ends(unlimited):
    neighbour = start_neighbour(4)
    path = f"/v1/sandboxes/{neighbour.sandbox.sandbox_id}"
    foreign = unlimited.data_dir / "foreign"
    with foreign.open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, (unlimited.free_mib() - RESERVE_MIB * 3 // 4) << 20)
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
