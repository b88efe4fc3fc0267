"""What earlier versions stored still works, and what later ones store is refused and left alone."""

import hashlib
import os
import sqlite3
import struct
import subprocess
import zlib
from contextlib import closing

import pytest

import wire
from harness import BINARY, Server, ServerError
from storage import PRODUCT_DEFAULTS, stored
from stored_data import (
    FIXTURES,
    FORMATS,
    STATE_HEADER,
    current_versions,
    describe,
    image_of,
    load,
    run,
    start_from,
)
from support import wait_until

LONG_RECOVERY = {"COPPICE_RECOVERY_HOURS": "87600"}
needs_root = pytest.mark.skipif(
    os.geteuid() != 0, reason="a fixture's layers are those of a server run as root"
)


def fixtures_of(engine):
    return sorted(path.name for path in FIXTURES.glob(f"{engine}-*"))


@pytest.mark.parametrize("engine", ["process", "microvm"])
def test_every_version_of_every_format_has_a_fixture(engine):
    have = {word for path in FIXTURES.iterdir() for word in path.name.partition(".")[0].split("-")}
    versions = current_versions(engine)
    assert len(versions) == 1 + len(FORMATS[engine] | FORMATS["any"])
    assert set(versions) <= have, "run `make fixtures`"


def host_needs(state):
    """From `struct saved_sandbox`: the processor's features, the vDSO's checksum, and whether it was kept."""
    table = STATE_HEADER.size + STATE_HEADER.unpack_from(state)[4]
    (row_size,) = struct.unpack_from("I", state, table)
    return *struct.unpack_from("QI", state, table + 8 + 40), any(state[table + 8 :][:row_size][104:112])


def assert_history_is_kept(server, noted):
    for query, rows in noted["history"].items():
        assert rows
        assert {tuple(row) for row in rows} <= set(server.sql(query)), query
    assert not server.sql("SELECT id FROM nodes WHERE kind = 'snapshot' AND branch_sequence IS NULL")


def assert_recites(server, sandbox_id):
    run(server, sandbox_id, "echo after >in")
    wait_until(lambda: run(server, sandbox_id, "cat out") == "before\nbefore\nafter\n")


@needs_root
@pytest.mark.parametrize("fixture", fixtures_of("process"))
def test_an_earlier_data_folder_still_works(server, scratch, fixture):
    noted = load(FIXTURES / fixture, scratch / "data", image_of(server))
    fresh = server.call("POST", f"/v1/sandboxes/{start_from(server, 'base')}/branch")["id"]
    features, vdso, _ = host_needs((server.data_dir / "engine/snapshots" / fresh / "state").read_bytes())
    server.call("DELETE", f"/v1/snapshots/{fresh}")

    with Server(scratch / "data", env=LONG_RECOVERY) as later:
        assert_history_is_kept(later, noted)
        ((kept,),) = later.sql("SELECT id FROM nodes WHERE name = 'kept'")
        its_features, its_vdso, has_vdso = host_needs(
            (later.data_dir / "engine/snapshots" / kept / "state").read_bytes()
        )
        can_run_here = (has_vdso or its_vdso == vdso) and not its_features & ~features

        for tag in noted["tags"]:
            if tag == "kept" and not can_run_here:
                with pytest.raises(ServerError, match=r"incompatible processor|another kernel"):
                    start_from(later, tag)
                continue
            child = start_from(later, tag)
            assert describe(later, child, noted) == noted["files"], tag
            if tag == "kept":
                assert_recites(later, child)

        if paused := noted.get("paused"):
            path = f"/v2/sandboxes/{paused['sandboxID']}/connect"
            resumed = later.request("POST", path, {"memory": can_run_here}, wire.api_key(later))
            assert resumed.json().items() >= paused.items()
            assert describe(later, paused["sandboxID"], noted) == noted["files"]
            if can_run_here:
                assert_recites(later, paused["sandboxID"])


@pytest.mark.microvm_only
@needs_root
@pytest.mark.parametrize("fixture", fixtures_of("microvm"))
def test_an_earlier_data_folder_of_machines_still_works(server, scratch, fixture):
    noted = load(FIXTURES / fixture, scratch / "data", image_of(server))
    with Server(scratch / "data", env=LONG_RECOVERY) as later:
        assert_history_is_kept(later, noted)
        for tag in noted["tags"]:
            assert describe(later, start_from(later, tag), noted) == noted["files"], tag


def digests(folder):
    """The index of the write-ahead log is rebuilt by whoever opens the database, and a lock has a PID."""
    files = [
        path for path in folder.rglob("*") if path.is_file() and not path.name.endswith(("-shm", ".lock"))
    ]
    return {path: hashlib.sha256(path.read_bytes()).digest() for path in files}


@needs_root
@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_a_newer_database_is_refused_and_nothing_is_touched(private_server, ending):
    server = private_server
    server.call("POST", f"/v1/sandboxes/{start_from(server, 'base')}/branch")
    with closing(sqlite3.connect(server.data_dir / "lineage.db")) as database:
        database.execute("PRAGMA user_version = 999")
    wait_until(lambda: len(stored(server, "sandboxes")) == 1)
    getattr(server, ending)()
    before = digests(server.data_dir)

    command = [BINARY, "serve", "--data", server.data_dir, "--listen", "127.0.0.1:0"]
    refusal = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (refusal.returncode, "version 999" in refusal.stderr, "use a newer" in refusal.stderr) == (
        1,
        True,
        True,
    )
    assert digests(server.data_dir) == before


def make_state_newer(state):
    return state[:8] + struct.pack("I", 999) + state[12:]


def make_manifest_newer(state):
    state = bytearray(state)
    (offset,) = struct.unpack_from(
        "I", state, STATE_HEADER.size + STATE_HEADER.unpack_from(state)[4] + 8 + 16
    )
    struct.pack_into("Q", state, STATE_HEADER.size + offset, 999)
    struct.pack_into("I", state, 12, zlib.crc32(state[STATE_HEADER.size :]))
    return state


@needs_root
def test_newer_snapshots_are_refused_and_kept_as_they_are(start_server):
    server = start_server(env=PRODUCT_DEFAULTS)
    source = start_from(server, "base")
    run(server, source, "echo written > note")
    first, second = (server.call("POST", f"/v1/sandboxes/{source}/branch")["id"] for _ in range(2))
    server.kill()
    server.start()
    server.stop()
    edits = {
        f"snapshots/{first}/state": make_state_newer,
        f"snapshots/{second}/state": make_manifest_newer,
        f"remains/{source}/origin": lambda origin: struct.pack("Q", 999) + origin[8:],
    }
    engine = server.data_dir / "engine"
    for name, edit in edits.items():
        (engine / name).write_bytes(edit((engine / name).read_bytes()))
    before = digests(engine)

    server.start()
    for tag, words in {
        first: "format 999",
        second: "newer Coppice",
        f"recovered-{source}": "newer version",
    }.items():
        with pytest.raises(ServerError, match=words):
            start_from(server, tag)
    server.stop()
    assert digests(engine) == before
