"""Snapshots on disk: restarts, deletion, damage and a full disk."""

import os
import shutil
import struct
import zlib
from pathlib import Path

import pytest
from e2b import SandboxException
from e2b_code_interpreter import Sandbox

from forking import fork_one, output_of, start_scenario
from storage import roll_back, state_in_lineage, stored, stored_mib
from support import wait_until

needs_root = pytest.mark.skipif(
    os.geteuid() != 0, reason="only root can mount, or edit a sandbox's stored files"
)


def folder_of(server, snapshot):
    return server.data_dir / "engine/snapshots" / snapshot.snapshot_id.removesuffix(":default")


def test_deleting_ancestors_breaks_no_descendant_and_the_last_frees_the_space(private_server):
    server = private_server
    baseline_mib = stored_mib(server)
    first = Sandbox.create("python")
    first.run_code("import os, zlib; held = os.urandom(24 << 20); open('big', 'wb').write(held)")
    check = "zlib.crc32(held), open('big', 'rb').read() == held"
    expected = first.run_code(check).text
    oldest = first.create_snapshot()
    running, paused = Sandbox.create(oldest.snapshot_id), Sandbox.create(oldest.snapshot_id)
    first.kill()
    assert Sandbox.delete_snapshot(oldest.snapshot_id)
    wait_until(lambda: not folder_of(server, oldest).exists())

    assert fork_one(running).run_code(check).text == expected
    newest = running.create_snapshot()
    paused.pause()
    server.kill()
    server.start()
    assert Sandbox.create(newest.snapshot_id).run_code(check).text == expected
    assert Sandbox.delete_snapshot(newest.snapshot_id)
    server.restart()

    assert paused.connect().run_code(check).text == expected
    assert stored_mib(server) >= baseline_mib + 48
    paused.kill()
    wait_until(lambda: stored_mib(server) < baseline_mib + 8, "the space to return")


def test_a_stored_snapshot_that_no_row_claims_is_removed(private_server):
    snapshot = Sandbox.create().create_snapshot()
    private_server.stop()
    kept = folder_of(private_server, snapshot)
    shutil.copytree(kept, kept.with_name("sorphan"))
    private_server.start()
    assert stored(private_server, "snapshots") == {kept.name}
    assert Sandbox.create(snapshot.snapshot_id).is_running()


def own_object(folder, suffix):
    """The latest of a kind among the objects that a stored snapshot uses."""
    names = [line.split()[0] for line in (folder / "uses").read_text().splitlines()]
    paths = [folder.parent.parent / "objects" / name for name in names if name.endswith(suffix)]
    return max(paths, key=lambda path: path.stat().st_mtime_ns)


def cut_in_half(path):
    os.truncate(path, path.stat().st_size // 2)


def flip_a_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    path.write_bytes(data)


def change_contents(folder):
    segment = own_object(folder, ".blocks")
    flip_a_bit(segment, segment.read_bytes().index(b"written"))


def edit_sandbox_record(folder, offset, replacement):
    """Rewrites a field of `struct saved_sandbox`, and keeps the state's checksum true."""
    data = bytearray((folder / "state").read_bytes())
    table = 32 + struct.unpack_from("Q", data, 24)[0]
    start = table + 8 + offset % struct.unpack_from("I", data, table)[0]
    data[start : start + len(replacement)] = replacement
    struct.pack_into("I", data, 12, zlib.crc32(data[32:]))
    (folder / "state").write_bytes(data)


def move_to_another_kernel(folder):
    edit_sandbox_record(folder, 48, b"vdso")


def move_without_the_vdso(folder):
    move_to_another_kernel(folder)
    edit_sandbox_record(folder, -8, bytes(8))


# What is done, the words of the refusal, and whether the files can still be had.
FAULTS = {
    "short state": (lambda folder: cut_in_half(folder / "state"), "state file is truncated", False),
    "wrong state": (lambda folder: flip_a_bit(folder / "state"), "state file is damaged", False),
    "no state": (lambda folder: (folder / "state").unlink(), "state: No such file", False),
    "later format": (lambda folder: flip_a_bit(folder / "state", 10), "this release reads up to", False),
    "short memory": (lambda folder: cut_in_half(own_object(folder, ".memory")), "memory is truncated", True),
    "wrong memory": (lambda folder: flip_a_bit(own_object(folder, ".memory")), "memory is truncated", True),
    "no memory": (lambda folder: own_object(folder, ".memory").unlink(), "memory: No such file", True),
    "short file": (lambda folder: cut_in_half(own_object(folder, ".blocks")), "blocks is truncated", False),
    "wrong file": (lambda folder: flip_a_bit(own_object(folder, ".blocks")), "blocks is truncated", False),
    "wrong mode": (lambda folder: own_object(folder, ".blocks").chmod(0o777), "blocks is truncated", False),
    "wrong contents": (change_contents, "blocks is truncated", False),
    "no file": (lambda folder: own_object(folder, ".blocks").unlink(), "blocks: No such file", False),
    "empty uses": (lambda folder: (folder / "uses").write_text(""), "list of objects is damaged", False),
    "wrong uses": (lambda folder: flip_a_bit(folder / "uses", 3), "list of objects is damaged", False),
    "processor": (
        lambda folder: edit_sandbox_record(folder, 40, b"\xff" * 8),
        "incompatible processor",
        True,
    ),
    "kernel": (move_without_the_vdso, "another kernel", True),
}


@needs_root
def test_damaged_and_foreign_snapshots_are_refused_with_the_reason(private_server):
    server = private_server

    def new_sandbox():
        sandbox = Sandbox.create()
        sandbox.run_code("import os; os.symlink('note', 'link'); open('note', 'w').write('written')")
        return sandbox

    def pause(sandbox):
        earlier = stored(server, "snapshots")
        sandbox.pause()
        (name,) = stored(server, "snapshots") - earlier
        return server.data_dir / "engine/snapshots" / name

    sound = new_sandbox().create_snapshot()
    snapshots = {fault: new_sandbox().create_snapshot() for fault in FAULTS}
    sandboxes = {fault: new_sandbox() for fault in FAULTS}
    folders = {fault: pause(sandbox) for fault, sandbox in sandboxes.items()}
    server.stop()
    for fault, (spoil, _, _) in FAULTS.items():
        spoil(folder_of(server, snapshots[fault]))
        spoil(folders[fault])
    server.start()

    for fault, (_, words, has_files) in FAULTS.items():
        sandbox = sandboxes[fault]
        with pytest.raises(SandboxException, match=words):
            Sandbox.create(snapshots[fault].snapshot_id)
        with pytest.raises(SandboxException, match=words):
            sandbox.connect()
        assert state_in_lineage(server, sandbox) == "paused"
        if has_files:
            assert sandbox.connect(on_resume="reboot").files.read("note") == "written"
        else:
            with pytest.raises(SandboxException, match=words):
                sandbox.connect(on_resume="reboot")
        assert sandbox.kill()
        assert Sandbox.delete_snapshot(snapshots[fault].snapshot_id)

    wait_until(lambda: len(stored(server, "snapshots")) == 1)
    assert Sandbox.create(sound.snapshot_id).files.read("note") == "written"


@needs_root
def test_a_full_disk_fails_the_capture_and_the_source_runs_on(scratch, start_server):
    engine = scratch / "data/engine"
    engine.mkdir(parents=True)
    mount = f'mount -t tmpfs -o size=160m small {engine} && exec "$@"'
    server = start_server(
        engine.parent,
        env={"COPPICE_RESERVE_MIB": "0"},
        prefix=["unshare", "--mount", "sh", "-c", mount, "sh"],
    )
    disk = Path(f"/proc/{server.pid}/root{engine}")
    sandbox = Sandbox.create("python")
    earlier = sandbox.create_snapshot()
    sandbox.run_code("import os; held = os.urandom(16 << 20); open('big', 'wb').write(held)")
    check = "open('big', 'rb').read() == held"
    path = f"/v1/sandboxes/{sandbox.sandbox_id}"

    # Room for nothing, and for some of the memory.
    for room_mib in (0, 8):
        (disk / "filler").write_bytes(b"")
        free = shutil.disk_usage(disk).free
        with open(disk / "filler", "wb") as filler:
            os.posix_fallocate(filler.fileno(), 0, free - (room_mib << 20))
        for action in ("pause", "branch", "fork"):
            reply = server.request("POST", f"{path}/{action}")
            assert (reply.status, "No space left" in reply.json()["error"]) == (507, True), reply.body
            assert sandbox.run_code(check).text == "True"
        assert len(os.listdir(disk / "snapshots")) == 1

    (disk / "filler").unlink()
    assert sandbox.pause()
    assert sandbox.connect().run_code(check).text == "True"
    assert roll_back(server, sandbox, earlier).status == 200
    assert output_of(sandbox, "ls") == ""


@needs_root
def test_processes_keep_their_clocks_through_two_changes_of_kernel(private_server):
    """Only the vDSO's checksum changes here. `make test-kernels` moves between two real ones."""
    sandbox = Sandbox.create()
    running = start_scenario(sandbox, "carried_clocks", "every_clock_goes_on_while_it_is_read_without_pause")
    for _ in range(2):
        sandbox.pause()
        (name,) = stored(private_server, "snapshots")
        move_to_another_kernel(private_server.data_dir / "engine/snapshots" / name)
        sandbox.connect()
        wait_until(lambda: not stored(private_server, "snapshots"))
    child = fork_one(sandbox)
    assert running.within(sandbox).ask("") == running.within(child).ask("") == "passed"
