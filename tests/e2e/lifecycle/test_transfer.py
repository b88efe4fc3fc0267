"""Export and import: a snapshot moves to another server, and a bad archive changes nothing."""

import base64
import json
import os
import random
import socket
import struct
import subprocess
import tarfile
import zlib

import pytest
from e2b import Template
from e2b_code_interpreter import Sandbox

from building import build
from bundles import SEAL_BYTES, entries_of, export, sealed, send
from command_line import Client
from forking import SOURCES, Conversation, fork_one, install, output_of
from harness import BINARY, RELEASED_BINARY, Server, scratch_folder, wait_until
from images import Image, busybox_layer, entry, folder, hard_link, symlink, tar
from isolation.test_rootless import start_as_ordinary_user  # noqa: F401
from storage import stored
from wire import peak_memory_mib

pytestmark = [pytest.mark.core, pytest.mark.slow]

LIST_FILES = "python3 odd_files.py list; ls -A /etc/apt /etc/issue* /usr/share/misc; echo >/dev/null"


def on(server):
    return {"api_url": server.url, "sandbox_url": server.url, "api_key": server.key}


def branch(server, sandbox, tag=None):
    return server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/branch", {"tag": tag})["tag"]


def images_of(server):
    return set(os.listdir(server.data_dir / "builds/images"))


def holdings(server):
    snapshots = {snapshot["id"] for snapshot in server.call("GET", "/v1/snapshots")}
    nodes = {node["id"] for node in server.call("GET", "/v1/tree")["nodes"]}
    return snapshots, nodes, stored(server, "objects"), stored(server, "snapshots"), images_of(server)


@pytest.fixture(scope="module")
def other():
    with scratch_folder() as home, Server(home / "data") as running:
        yield running


def export_small(binary):
    """An archive with an image that no other server has, files of two snapshots, and a process."""
    with (
        scratch_folder() as home,
        Server(home / "data", binary=binary, env={"COPPICE_ARCHIVES": str(home)}) as source,
    ):
        Image(busybox_layer()).save(home / "tiny.tar")
        name = build(Template().from_image("oci-archive:tiny.tar"), **on(source)).name
        sandbox = Sandbox.create(name, **on(source))
        sandbox.files.write("note", "carried")
        sandbox.commands.run("httpd -f -p 8080 -h /home/user", background=True)
        wait_until(lambda: output_of(sandbox, "wget -qO- 127.0.0.1:8080/note || true"))
        tag = branch(source, sandbox, "small")
        return export(source, tag), export(source, tag, "?image=false")


@pytest.fixture(scope="module")
def small():
    return export_small(BINARY)


@pytest.fixture(scope="module")
def layered():
    """The same in format 1."""
    return export_small(RELEASED_BINARY)


def note_in(server, tag):
    return output_of(Sandbox.create(tag, **on(server)), "wget -qO- 127.0.0.1:8080/note")


@pytest.mark.timeout(900)
def test_a_live_snapshot_moves_to_a_server_with_another_image_and_other_ids_and_back(
    server,
    start_as_ordinary_user,  # noqa: F811
    tmp_path,
):
    source = Sandbox.create("python", **on(server))
    source.run_code("kept = numpy.arange(5)")
    install(source, "counter")
    counter = Conversation.start(source, "exec ./counter")
    count = counter.ask("1")
    source.files.write("odd_files.py", (SOURCES / "odd_files.py").read_text())
    hide = "rm -r /etc/issue /etc/apt; mkdir /etc/apt; touch /etc/apt/new; python3 odd_files.py make"
    source.commands.run(hide, user="root", cwd="/home/user")
    files = output_of(source, LIST_FILES, user="root", cwd="/home/user")
    assert "deep" in files and "security.capability" in files
    tag = branch(server, source, "travelling")
    far = start_as_ordinary_user()

    def check(place, tag):
        child = fork_one(Sandbox.create(tag, **on(place)))
        assert child.run_code("kept.tolist()").text == "[0, 1, 2, 3, 4]"
        assert counter.within(child).ask("0") == count
        assert output_of(child, LIST_FILES, user="root", cwd="/home/user") == files
        assert output_of(child, "sudo id -u") == "0\n"
        return child

    before_mib = peak_memory_mib(far)
    with Client(server).start("snapshot", "export", tag) as exporter:
        command = [far.binary, "snapshot", "import", "-"]
        imported = subprocess.run(command, env=Client(far).env, stdin=exporter.stdout, capture_output=True)
        assert (exporter.wait(), imported.stdout) == (0, b"travelling\n"), imported.stderr
    assert peak_memory_mib(far) < before_mib + 64, "the image alone is ten times that"
    assert len(images_of(far)) == (os.geteuid() == 0)
    far.restart()
    returning = branch(far, check(far, tag))

    archive = tmp_path / "back.tar.zst"
    Client(far)("snapshot", "export", "--without-image", returning, archive)
    assert Client(server)("snapshot", "import", archive, "returned") == "returned"
    check(server, "returned")
    for name in tag, "returned":
        server.call("DELETE", f"/v1/snapshots/{name}")


@pytest.mark.parametrize("archives", ["small", "layered"])
def test_an_image_is_stored_once_and_kept_while_something_stands_on_it(private_server, request, archives):
    server, (whole, without_image) = private_server, request.getfixturevalue(archives)
    refused = send(server, without_image)
    assert (refused.status, b"without its root image" in refused.body) == (409, True)

    first = send(server, whole).json()
    before = holdings(server)
    assert (first["tag"], send(server, whole).status, holdings(server)) == ("small", 409, before)
    assert send(server, whole, "again").status == send(server, without_image, "light").status == 201
    assert len(images_of(server)) == 1
    origin = json.loads(entries_of(whole)[0][1])["id"]
    query = {"sql": "SELECT parent_id, metadata FROM nodes WHERE id = ?", "params": [first["id"]]}
    assert server.call("POST", "/v1/sql", query)["rows"] == [[None, f'{{"imported_from":"{origin}"}}']]
    assert "small" in Client(server)("tree")

    for tag in "small", "again":
        server.call("DELETE", f"/v1/snapshots/{tag}")
    server.restart()
    assert note_in(server, "light") == "carried"
    server.kill_sandboxes()
    server.call("DELETE", "/v1/snapshots/light")
    server.restart()
    wait_until(lambda: not images_of(server), "the image to go")


def test_an_archive_cannot_change_the_image_that_another_brings(other, layered):
    entries = entries_of(layered[0])
    top = next(i for i, (info, _) in enumerate(entries) if info.name == "image/root")
    entries.insert(top + 1, entry("image/root/planted"))
    assert (
        send(other, sealed(tar(*entries)), "forged").status == send(other, layered[0], "honest").status == 201
    )
    planted = {tag: Sandbox.create(tag, **on(other)).files.exists("/planted") for tag in ("forged", "honest")}
    assert planted == {"forged": True, "honest": False}
    assert b"several that claim" in send(other, layered[1], "either").body


def test_damage_anywhere_is_refused_and_changes_nothing(other, small):
    whole, chance, before = small[0], random.Random(7), holdings(other)
    places = [
        0,
        4,
        5,
        *chance.sample(range(len(whole)), 30),
        *range(len(whole) - SEAL_BYTES - 4, len(whole), 5),
    ]
    flipped = [whole[:at] + bytes([whole[at] ^ 1 << at % 8]) + whole[at + 1 :] for at in places]
    for damaged in *flipped, *(whole[:at] for at in places), whole + b"\n", whole * 2, b"text" * 99:
        reply = send(other, damaged, "damaged")
        assert reply.status in {400, 409} and "cannot be imported" in reply.json()["error"], reply.body
    assert holdings(other) == before


def with_attribute(made, name, value):
    made[0].pax_headers = {f"LIBARCHIVE.xattr.{name}": base64.b64encode(value).decode()}
    return made


def redirect(target):
    return [with_attribute(folder("layers/0/moved"), "coppice.redirect", target)]


def hostile_entries(outside):
    """What is put at the start of the top layer, and the words that refuse it."""
    at = "layers/0/x"
    acl = struct.pack("<IHHI", 2, 2, 7, 70000)
    deep = [folder("layers/0" + "/d" * depth) for depth in range(1, 1030)]
    return [
        ([entry("layers/0/../escape")], "not a plain name"),
        ([folder("layers/0/..")], "not a plain name"),
        ([entry(f"{outside}/escape")], "should come next"),
        ([symlink(at, outside), entry(f"{at}/escape")], "not a plain name"),
        ([symlink(at, outside), folder(at), entry(f"{at}/escape")], "File exists"),
        ([symlink(at, outside / "secret"), entry(at, b"overwritten")], "File exists"),
        ([hard_link(at, outside / "secret")], "no file of its layer"),
        ([hard_link(at, "layers/0/../../../api-key")], "no file of its layer"),
        ([symlink(at, outside), hard_link(f"{at}2", f"{at}/secret")], "no file of its layer"),
        ([entry(at, type=tarfile.BLKTYPE, devmajor=1, devminor=3)], "a device"),
        ([entry(at, type=tarfile.BLKTYPE)], "a device"),
        ([entry(at, type=tarfile.CHRTYPE, devmajor=1, devminor=1)], "a device"),
        ([entry(at, uid=65536)], "outside 0 to 65535"),
        ([entry(at, gid=2**32)], "outside 0 to 65535"),
        ([with_attribute(entry(at), "system.posix_acl_access", acl)], "outside 0 to 65535"),
        ([with_attribute(entry(at), "trusted.overlay.metacopy", b"")], "is not allowed"),
        ([with_attribute(folder(at), "trusted.overlay.redirect", b"/etc")], "is not allowed"),
        ([with_attribute(entry(at), "security.selinux", b"label")], "is not allowed"),
        ([with_attribute(entry(at), "security.capability", b"short")], "malformed"),
        ([with_attribute(entry(at), "coppice.redirect", b"/etc")], "is not allowed"),
        (redirect(b"../../.."), "neither a name nor a path"),
        (redirect(b".."), "could leave"),
        (redirect(b"/a/../.."), "could leave"),
        ([symlink("layers/0/proc", ".")], "must be a folder"),
        (deep, "folders deep"),
    ]


def test_hostile_entries_are_refused_by_name_and_change_nothing(other, layered, tmp_path):
    (tmp_path / "secret").write_text("untouched")
    entries, before = entries_of(layered[0]), holdings(other)
    start = next(i for i, (info, _) in enumerate(entries) if info.name == "layers/0") + 1
    for added, cause in hostile_entries(tmp_path):
        reply = send(other, sealed(tar(*entries[:start], *added, *entries[start:])), "hostile")
        assert reply.status in {400, 413} and cause in reply.json()["error"], (cause, reply.body)
    assert holdings(other) == before
    assert [(path.read_text(), path.stat().st_nlink) for path in tmp_path.iterdir()] == [("untouched", 1)]


def edit_state(state, edit):
    """`edit` is given the heap, and returns another."""
    version, _, _, heap_size = struct.unpack_from("<IIQQ", state, 8)
    heap = edit(state[32 : 32 + heap_size])
    body = heap + state[32 + heap_size :]
    return state[:8] + struct.pack("<IIQQ", version, zlib.crc32(body), len(body), len(heap)) + body


def test_a_foreign_or_inconsistent_archive_is_refused_by_name(other, small):
    entries, before = entries_of(small[0]), holdings(other)
    contents = {info.name: content for info, content in entries}
    label = json.loads(contents["coppice.json"])
    sparse = entry("memory/0", b"99999999\n" + b"0\n" * (8 << 20))
    sparse[0].pax_headers = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0"}
    for replacement, status, cause in [
        (entry("coppice.json", json.dumps(label | {"format": 3}).encode()), 409, "it has format 3"),
        (
            entry("coppice.json", json.dumps(label | {"engine": "microvm"}).encode()),
            409,
            "the microvm engine",
        ),
        (entry("coppice.json", json.dumps(label | {"name": "a b"}).encode()), 400, "under its own tag"),
        (entry("coppice.json", json.dumps(label | {"name": "base"}).encode()), 409, "already exists"),
        (entry("coppice.json", b" " * 70000), 413, "larger than"),
        (
            entry("state", edit_state(contents["state"], lambda heap: heap + b"x")),
            400,
            "state file is damaged",
        ),
        (entry("image/id", b"../../etc"), 400, "not hexadecimal"),
        (symlink("segments/1", "/"), 400, "should come next"),
        (entry("image/root.blocks", b"short"), 400, "is damaged"),
        (symlink("memory/0", "/etc/passwd"), 400, "should come next"),
        (sparse, 413, "a header of over"),
    ]:
        edited = [replacement if made[0].name == replacement[0].name else made for made in entries]
        reply = send(other, sealed(tar(*edited)))
        assert (reply.status, cause in reply.json()["error"]) == (status, True), (cause, reply.body)
    assert b"does not belong" in send(other, sealed(tar(*entries, entry("more")))).body
    assert holdings(other) == before


def test_host_paths_and_capabilities_in_an_archive_mean_nothing_here(other, layered):
    entries = entries_of(layered[0])
    state = next(i for i, (info, _) in enumerate(entries) if info.name == "state")
    moved = edit_state(entries[state][1], lambda heap: heap.replace(b".layer", b"/../.."))
    assert moved != entries[state][1]
    entries[state] = entry("state", moved)
    top = next(i for i, (info, _) in enumerate(entries) if info.name == "layers/0")
    for_the_host = struct.pack("<5I", 0x02000001, 1 << 21, 0, 0, 0)
    entries.insert(top + 1, with_attribute(entry("layers/0/capable"), "security.capability", for_the_host))

    assert send(other, sealed(tar(*entries)), "rewritten").status == 201
    assert note_in(other, "rewritten") == "carried"
    entries = entries_of(export(other, "rewritten", "?image=false"))
    for_the_sandbox = b"\1\0\0\3" + for_the_host[4:] + bytes(4)
    assert any(for_the_sandbox in content for info, content in entries if info.name.startswith("segments/"))


def test_damaged_segments_in_an_archive_fail_its_trial_and_nothing_else(other, small):
    entries = [
        entry(info.name, bytes(len(content))) if info.name.startswith("segments/") else (info, content)
        for info, content in entries_of(small[0])
    ]
    reply = send(other, sealed(tar(*entries)), "hollow")
    assert (reply.status, "its files are damaged" in reply.json()["error"]) == (409, True)
    assert other.request("GET", "/v1/snapshots/hollow/export").status == 404
    assert output_of(Sandbox.create("base", **on(other)), "echo alive") == "alive\n"


def test_an_export_has_nothing_of_files_that_were_deleted_or_cut_short(server):
    sandbox = Sandbox.create("base", **on(server))
    write = "for name in {}; do seq -f 'hid%gden' 3000 > $name; done; sync"
    output_of(sandbox, write.format("early cut") + " early; echo shown$((1 + 1)) > kept")
    child = fork_one(sandbox)
    output_of(child, write.format("late") + " late; rm early late; truncate -s 2 cut")
    tag = branch(server, child)
    entries = entries_of(export(server, tag, "?image=false"))
    segments = b"".join(content for info, content in entries if info.name.startswith("segments/"))
    assert (b"shown2" in segments, b"den\nhid" in segments) == (True, False)
    server.call("DELETE", f"/v1/snapshots/{tag}")


def test_processes_that_know_a_device_number_get_it_or_are_refused(start_server, other):
    """Two servers on one host cannot have the same at once."""
    source = start_server()
    holder = Conversation.start(
        Sandbox.create("base"), "exec 3</etc; while read; do stat -c '%d %i' /etc; done"
    )
    numbers = holder.ask("")
    archive = export(source, branch(source, holder.sandbox), "?image=false")

    refused = send(other, archive, "numbered")
    assert (refused.status, b"/etc open and know its device number" in refused.body) == (409, True)
    source.stop()
    assert send(other, archive, "numbered").status == 201
    assert holder.within(Sandbox.create("numbered", **on(other))).ask("") == numbers


def test_a_renamed_folder_and_a_template_move_between_servers(server, other):
    sandbox = Sandbox.create("base", **on(server))
    sandbox.commands.run("mv /etc/apt /moved; chmod 606 /dev/zero", user="root")
    look = "ls -R /moved; ls -d /etc/ap*; stat -c %a /dev/zero; head -c3 /dev/zero | wc -c; true"
    tag = branch(server, sandbox)
    copy = send(other, export(server, tag, "?image=false")).json()["tag"]
    assert output_of(Sandbox.create(copy, **on(other)), look, user="root") == output_of(
        sandbox, look, user="root"
    )
    server.call("DELETE", f"/v1/snapshots/{tag}")

    assert send(other, export(server, "python", "?image=false"), "their-python").status == 201
    assert Sandbox.create("their-python", **on(other)).run_code("numpy.__name__").text == "numpy"


def begin(server, line, rest=b"\r\n"):
    connection = socket.create_connection(("127.0.0.1", server.port))
    head = f"{line} HTTP/1.1\r\nHost: {server.address}\r\nAuthorization: Bearer {server.key}\r\n"
    connection.sendall(head.encode() + rest)
    return connection


def test_transfers_that_stall_are_limited_and_leave_nothing(private_server, small):
    server, whole = private_server, small[0]
    before = holdings(server)
    almost_all = f"Content-Length: {len(whole)}\r\n\r\n".encode() + whole[:-1000]

    def stall():
        readers = [begin(server, "GET /v1/snapshots/base/export") for _ in range(3)]
        assert all(reader.recv(12) == b"HTTP/1.1 200" for reader in readers)
        writer = begin(server, "POST /v1/snapshots/import", almost_all)
        wait_until(lambda: images_of(server), "the import to begin")
        assert server.request("GET", "/v1/snapshots/base/export?image=false").status == 429
        return [*readers, writer]

    for connection in stall():
        connection.close()
    wait_until(lambda: holdings(server) == before, "the import to be undone")
    server.restart()
    for end in server.stop, server.kill:
        connections = stall()
        end()
        server.start()
        wait_until(lambda: not images_of(server) and not stored(server, "snapshots"), "the draft to go")
        for connection in connections:
            connection.close()


def test_the_command_names_what_is_wrong_and_keeps_an_earlier_file(server, tmp_path):
    client, archive = Client(server), tmp_path / "archive"
    archive.write_bytes(os.urandom(8 << 20))
    earlier = archive.read_bytes()
    for arguments, status, cause in [
        (["export", "missing", archive], 5, "no sandbox, snapshot or template"),
        (["export", client("run", "base"), archive], 1, "coppice branch"),
        (["export", "--without-image", "base", "/dev/full"], 1, "No space left"),
        (["import", archive], 1, "not an exported snapshot"),
        (["import", archive, "base"], 1, "already exists"),
        (["import", archive, "a&b"], 1, '"tag" must be'),
        (["import", tmp_path], 1, "Is a directory"),
        (["import", tmp_path / "missing"], 1, "No such file"),
        (["copy", "base"], 2, "snapshot needs export"),
    ]:
        run = client.run("snapshot", *arguments)
        assert (run.returncode, cause in run.stderr.decode()) == (status, True), (arguments, run.stderr)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [earlier]


@pytest.mark.parametrize(("setting", "mib"), [("storage", 1), ("reserve", 1 << 30)])
def test_an_import_keeps_to_the_limits_on_disk(start_server, small, setting, mib):
    server = start_server(env={f"COPPICE_{setting.upper()}_MIB": str(mib)})
    before = holdings(server)
    reply = send(server, small[0])
    assert (reply.status, f"--{setting}-mib" in reply.json()["error"], holdings(server)) == (
        507,
        True,
        before,
    )
