"""Data folders as each set of stored formats has them. `make fixtures` adds today's, and rewrites none.

A fixture has no stock image, so loading it points its snapshots at this host's. Segments depend on the very
bytes of their image, so a fixture that has any brings a small one of its own, with its BusyBox blanked out.
"""

import argparse
import base64
import gzip
import json
import re
import struct
import subprocess
import zlib
from pathlib import Path

from e2b import Sandbox

import wire
from building import build_directly
from harness import CACHE, REPOSITORY, Server, scratch_folder, wait_until
from images import Image, busybox_layer
from storage import PRODUCT_DEFAULTS

FIXTURES = Path(__file__).parent / "stored_data"
MICROVM = {"COPPICE_ENGINE": "microvm", "COPPICE_ACCEL": "tcg", "COPPICE_MEMORY_MIB": "512"}
FORMATS = {
    "process": {"state": "STATE_VERSION"},
    "microvm": {"record": "RECORD_VERSION", "map": "DISK_MAP_VERSION"},
    "any": {"manifest": "MANIFEST_VERSION", "table": "WIRE_TABLE_VERSION", "origin": "ORIGIN_VERSION"},
}
TAR = ["tar", "--numeric-owner", "--xattrs", "--xattrs-include=*overlay*", "--sparse", "--xz"]
BUSYBOX = Path("/bin/busybox")
BLOCK_BYTES = 4096
STATE_HEADER = struct.Struct("8sIIQQ")
HISTORY = [
    "SELECT id, kind, parent_id, root_id, depth, created_at, metadata FROM nodes",
    "SELECT * FROM ancestry",
    "SELECT id, sandbox_id, pid, argv, user, started_at, exit_code FROM commands",
    "SELECT sequence, sandbox_id, command_id, stream, text FROM output",
    "SELECT sequence, kind, node_id, state FROM events",
]
# Two snapshots' worth, with every kind of change.
CHANGES = [
    "mkdir -p old/sub emptied; echo one > old/sub/file; touch emptied/file removed",
    "mv old moved; rm -r emptied removed; mkdir emptied; echo two > a; ln a b; ln -s a link; chmod 640 a",
]
DESCRIBE = (
    "find moved old emptied removed a b link -printf '%p %y %m %u %l\\n' 2>&- | sort; "
    "cat moved/*/* b; echo $GIVEN"
)
DESCRIBE_IN_BUSYBOX = (
    "find moved old emptied removed a b link 2>&- | sort | xargs stat -c '%N %F %a %u %h'; "
    "cat moved/*/* b; echo $GIVEN"
)


def current_versions(engine, sources=REPOSITORY):
    text = "".join(
        file.read_text() for top in ("server", "include") for file in (sources / top).rglob("*.[ch]")
    )
    versions = [f"lineage{max(int(file.name[:3]) for file in sources.glob('db/[0-9]*.sql'))}"]
    for name, macro in (FORMATS[engine] | FORMATS["any"]).items():
        versions += [name + number for number in re.findall(rf"#define {macro} (\d+)", text)]
    return versions


def rehome_state(data, image_dir, image_id):
    """The first table's row begins with two spans of the heap."""
    magic, version, _, _, heap_size = STATE_HEADER.unpack_from(data)
    heap, tables = (
        bytearray(data[STATE_HEADER.size :][:heap_size]),
        bytearray(data[STATE_HEADER.size + heap_size :]),
    )
    for field, text in ((8, image_dir), (16, image_id)):
        offset, size = struct.unpack_from("II", tables, field)
        heap[offset : offset + size] = bytes(size)
        struct.pack_into("II", tables, field, len(heap), len(text))
        heap += text + bytes(8 - len(text) % 8)
    return (
        STATE_HEADER.pack(magic, version, zlib.crc32(heap + tables), len(heap + tables), len(heap))
        + heap
        + tables
    )


def replace_texts(data, skipped, *texts):
    """In wire fields: a version, `skipped` texts, and then these."""
    ends = [8]
    for _ in range(skipped + len(texts)):
        ends.append(ends[-1] + 8 + struct.unpack_from("Q", data, ends[-1])[0])
    fields = b"".join(struct.pack("Q", len(text) + 1) + text + b"\0" for text in texts)
    return data[: ends[skipped]] + fields + data[ends[-1] :]


def rehome(data_dir, *image):
    for path in data_dir.glob("engine/snapshots/*/state"):
        path.write_bytes(rehome_state(path.read_bytes(), *image))
    for path in data_dir.glob("*/remains/*/origin"):
        path.write_bytes(replace_texts(path.read_bytes(), 1, *image))
    for path in data_dir.glob("microvm/snapshots/*/record"):
        record = replace_texts(path.read_bytes()[:-8], 0, *image)
        path.write_bytes(record + struct.pack("Q", zlib.crc32(record)))


def load(fixture, data_dir, image_dir):
    """Returns what its maker noted."""
    data_dir.mkdir(0o700)
    subprocess.run([*TAR, "-xpf", fixture, "-C", data_dir], check=True)
    image_dir = next(data_dir.glob("builds/images/*"), image_dir)
    rehome(data_dir, bytes(image_dir), (image_dir / "id").read_bytes())
    return {"describe": DESCRIBE} | json.loads((data_dir / "noted.json").read_text())


def run(server, sandbox_id, script):
    return server.call("POST", f"/v1/sandboxes/{sandbox_id}/exec", {"args": ["sh", "-c", script]})["stdout"]


def start_from(server, tag, **fields):
    (child,) = server.call("POST", "/v1/sandboxes", {"snapshot_tag": tag, **fields})
    assert "id" in child, child
    return child["id"]


def image_of(server):
    """The one that a stock template's children stand on."""
    sandbox_id = start_from(server, "base")
    origin = next(server.data_dir.glob(f"*/origins/*.{sandbox_id}.*")).read_bytes()
    return next(path.parent for path in CACHE.resolve().glob("images/*/id") if path.read_bytes() in origin)


def blank_busybox(data_dir):
    program = BUSYBOX.read_bytes()
    for path in data_dir.glob("builds/images/*/root.blocks"):
        segment = path.read_bytes()
        for at in range(0, len(program), BLOCK_BYTES):
            block = program[at : at + BLOCK_BYTES].ljust(BLOCK_BYTES, b"\0")
            assert block in segment or not any(block) or block in program[:at]
            segment = segment.replace(block, bytes(BLOCK_BYTES))
        path.write_bytes(segment)


def describe(server, sandbox_id, noted):
    if noted["describe"] == DESCRIBE_IN_BUSYBOX:
        options = {"api_url": server.url, "sandbox_url": server.url, "api_key": server.key}
        Sandbox.connect(sandbox_id, **options).files.write("/bin/busybox", BUSYBOX.read_bytes(), user="root")
    return run(server, sandbox_id, noted["describe"])


def start_reciter(server, sandbox_id):
    program = server.data_dir.parent / "reciter"
    flags = ["-D_GNU_SOURCE", "-Os", "-static", "-s", "-nostartfiles", "-fno-stack-protector", "-Wl,-erecite"]
    subprocess.run(["cc", *flags, "-o", program, Path(__file__).parent / "programs/reciter.c"], check=True)
    packed = base64.b64encode(gzip.compress(program.read_bytes())).decode()
    unpack = f"echo {packed} | base64 -d | gunzip > reciter"
    run(
        server,
        sandbox_id,
        f"{unpack}; chmod +x reciter; mkfifo in; ./reciter <>in >out 2>&1 & echo before >in",
    )
    wait_until(lambda: run(server, sandbox_id, "cat out") == "before\n")


def fill(server, engine):
    """A virtual machine's memory would be too large."""
    has_memory = engine == "process"
    base, script = ("small", DESCRIBE_IN_BUSYBOX) if has_memory else ("base", DESCRIBE)
    if has_memory:
        Image(busybox_layer()).save(server.data_dir.parent / "small.tar")
        assert build_directly(server, {"fromImage": "oci-archive:small.tar"}, base)["status"] == "ready"
    first = start_from(server, base, env={"GIVEN": "inherited"}, metadata={"é": '"'})
    run(server, first, CHANGES[0])
    (child,) = server.call("POST", f"/v1/sandboxes/{first}/fork")
    run(server, child["id"], CHANGES[1])
    if not has_memory:
        run(server, child["id"], "sync")
    noted = {"describe": script, "files": run(server, child["id"], script), "tags": ["kept"]}
    if has_memory:
        start_reciter(server, child["id"])
    branch = {"tag": "kept"} if has_memory else {"tag": "kept", "memory": False}
    server.call("POST", f"/v1/sandboxes/{child['id']}/branch", branch)
    server.call("DELETE", f"/v1/sandboxes/{first}")

    if has_memory:
        paused = wire.create(server, "kept", metadata={"state": "paused"}, autoPause=True)
        server.call("POST", f"/v1/sandboxes/{paused['sandboxID']}/pause")
        noted["paused"] = {name: paused[name] for name in ("sandboxID", "envdAccessToken")}
        steps = [
            {"type": "RUN", "args": ["; ".join(CHANGES)]},
            {"type": "ENV", "args": ["GIVEN", "inherited"]},
        ]
        assert build_directly(server, {"fromTemplate": base, "steps": steps}, "built:v1")["status"] == "ready"
        noted["tags"].append("built:v1")
    noted["tags"].append(f"recovered-{child['id']}")
    wait_until(lambda: server.sql("SELECT ended_at FROM nodes WHERE id = ?", first)[0][0])
    return noted


def make(engine, sources):
    versions = current_versions(engine, sources)
    fixture = FIXTURES / f"{'-'.join([engine, *versions])}.tar.xz"
    if fixture.exists():
        print(f"{fixture.name} is there already")
        return
    with scratch_folder() as folder:
        env = PRODUCT_DEFAULTS | (MICROVM if engine == "microvm" else {"COPPICE_ARCHIVES": str(folder)})
        with Server(folder / "data", env=env, binary=sources / "build/coppice") as server:
            noted = fill(server, engine)
            server.kill()
            server.start()
        noted["history"] = {query: server.sql(query) for query in HISTORY}
        (server.data_dir / "noted.json").write_text(json.dumps(noted, indent=1))
        rehome(server.data_dir, b"/image", b"none")
        blank_busybox(server.data_dir)
        FIXTURES.mkdir(exist_ok=True)
        left_out = [
            f"--exclude=./{name}" for name in ("api-key", "tls", "images", "lineage.db-*", "microvm/initrd")
        ]
        left_out.append("--exclude=./builds/images/*/root")
        subprocess.run([*TAR, *left_out, "-cf", fixture, "-C", server.data_dir, "."], check=True)
    print(f"made {fixture.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["process", "microvm"])
    parser.add_argument("--sources", type=Path, default=REPOSITORY, help="another checkout, already built")
    make(**vars(parser.parse_args()))
