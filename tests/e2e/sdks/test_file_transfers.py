"""Uploads and downloads: whole or not at all, across forks, in parts, and through signed URLs."""

import gzip
import http.client
import os
import urllib.parse
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from e2b import Sandbox

import wire
from forking import fork_one, output_of
from harness import wait_until

MIB = 1 << 20
RAW = {"Content-Type": "application/octet-stream"}
SIZES = pytest.mark.parametrize("size", [1000, 17 * MIB], ids=["small", "large"])


@pytest.fixture
def sandbox(server):
    return Sandbox.create()


def access(server, sandbox):
    path = f"/sandboxes/{sandbox.sandbox_id}/connect"
    return wire.signed_for(server.request("POST", path, {"timeout": 300}, wire.api_key(server)).json())


def agent_of(server, sandbox):
    return Path(f"/proc/{server.call('GET', f'/v1/sandboxes/{sandbox.sandbox_id}')['pid']}")


def draft_sizes(agent):
    """Of the uploads that the agent holds: files that are open and have no name."""
    sizes = []
    for descriptor in (agent / "fd").iterdir():
        try:
            if os.readlink(descriptor).endswith("(deleted)"):
                sizes.append(descriptor.stat().st_size)
        except FileNotFoundError:
            continue
    return sizes


def half_an_upload(server, sandbox, path, data):
    connection = wire.dial(server)
    headers = access(server, sandbox) | RAW | {"Content-Length": len(data), "Connection": "close"}
    connection.sendall(wire.head("POST", f"/files?path={path}", headers) + data[: len(data) // 2])
    agent = agent_of(server, sandbox)
    wait_until(lambda: draft_sizes(agent) == [len(data) // 2], "half of the upload")
    return connection


@pytest.mark.parametrize("path", ["file", "new", "new/folder/file"])
def test_broken_upload_leaves_no_trace(server, sandbox, path):
    sandbox.files.write("file", "old")
    before = output_of(sandbox, "ls -lAR --full-time; cat file")
    half_an_upload(server, sandbox, path, bytes(2 * MIB)).close()
    agent = agent_of(server, sandbox)
    wait_until(lambda: not draft_sizes(agent), "the upload to be dropped")
    assert output_of(sandbox, "ls -lAR --full-time; cat file") == before


PACKED = gzip.compress(os.urandom(300_000))
PART = b'--b\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
MULTIPART = {"Content-Type": "multipart/form-data; boundary=b"}
GZIP = {"Content-Encoding": "gzip"}
BAD_BODIES = {
    "cut gzip": (RAW | GZIP, PACKED[:-1], 400, "middle of its gzip"),
    "empty gzip": (RAW | GZIP, b"", 400, "middle of its gzip"),
    "bad checksum": (RAW | GZIP, PACKED[:-8] + bytes(8), 400, "not valid gzip"),
    "trailing bytes": (RAW | GZIP, PACKED + b"rest", 400, "not valid gzip"),
    "cut multipart": (MULTIPART, PART % b"file" + b"new", 400, "last boundary"),
    "padding": (MULTIPART | GZIP, gzip.compress(PART % b"other" + bytes(4 * MIB)), 413, "no file"),
    "other coding": (RAW | {"Content-Encoding": "br"}, b"new", 415, "br is not supported"),
}


@pytest.mark.parametrize(("headers", "body", "status", "cause"), BAD_BODIES.values(), ids=BAD_BODIES)
def test_malformed_body_leaves_the_old_file(server, sandbox, headers, body, status, cause):
    sandbox.files.write("file", "old")
    reply = server.request("POST", "/files?path=file", body, access(server, sandbox) | headers)
    assert (reply.status, sandbox.files.read("file")) == (status, "old")
    assert cause in reply.json()["message"]


def test_gzip_may_wrap_multipart_and_have_several_members(server, sandbox):
    data = os.urandom(MIB) + bytes(8 * MIB)
    body = gzip.compress(PART % b"file", 1) + gzip.compress(data + b"\r\n--b--\r\n", 1)
    reply = server.request("POST", "/files?path=file", body, access(server, sandbox) | MULTIPART | GZIP)
    assert reply.status == 200
    assert sandbox.files.read("file", format="bytes") == data


@SIZES
@pytest.mark.parametrize("inherited", [False, True], ids=["own", "inherited"])
def test_upload_keeps_what_an_existing_file_was(sandbox, size, inherited):
    sandbox.commands.run(
        "echo old | tee lone linked; ln linked other; ln -s lone link; ln -s sub/later dangling;"
        "chown daemon:games lone linked; chmod 4750 lone linked;"
        """python3 -c 'import os; os.setxattr("lone", "user.mine", b"kept")'""",
        user="root",
        cwd="/home/user",
    )
    if inherited:
        sandbox = fork_one(sandbox)
    for path in ("link", "linked", "dangling"):
        assert sandbox.files.write(path, bytes(size)).path == f"/home/user/{path}"
    script = (
        "stat -c '%n %U:%G %a %h %s' lone linked other sub/later; readlink link dangling;"
        "ls -A | grep -c coppice;"
        """python3 -c 'import os; print(os.getxattr("lone", "user.mine"))'"""
    )
    for each in (sandbox, fork_one(sandbox)):
        assert output_of(each, script, user="root", cwd="/home/user").splitlines() == [
            f"lone daemon:games 4750 1 {size}",
            f"linked daemon:games 4750 2 {size}",
            f"other daemon:games 4750 2 {size}",
            f"sub/later user:user 644 1 {size}",
            "lone",
            "sub/later",
            "0",
            "b'kept'",
        ]


def test_program_that_has_a_file_open_sees_the_upload(sandbox):
    sandbox.files.write("file", "the old text")
    script = "exec 3<file; touch opened; read; cat <&3"
    reader = sandbox.commands.run(script, background=True, stdin=True)
    wait_until(lambda: sandbox.files.exists("opened"))
    sandbox.files.write("file", "new")
    sandbox.commands.send_stdin(reader.pid, "\n")
    assert reader.wait().stdout == "new"


@SIZES
def test_upload_carries_on_in_the_source_and_is_unseen_in_a_child(server, sandbox, size):
    sandbox.files.write("folder/file", "old")
    data = os.urandom(size)
    with half_an_upload(server, sandbox, "folder/file", data) as connection:
        child = fork_one(sandbox)
        connection.sendall(data[size // 2 :])
        assert wire.read_to_end(connection).startswith(b"HTTP/1.1 200")
    assert output_of(child, "ls -A folder; cat folder/file") == "file\nold"
    assert not draft_sizes(agent_of(server, child))
    for each in (sandbox, fork_one(sandbox)):
        assert each.files.read("folder/file", format="bytes") == data


def test_download_carries_on_across_a_fork(sandbox):
    data = os.urandom(30 * MIB)
    sandbox.files.write("file", data)
    stream = iter(sandbox.files.read("file", format="stream"))
    first = next(stream)
    fork_one(sandbox).files.write("file", "the child's")
    assert first + b"".join(stream) == data


def test_download_of_a_file_that_shrinks_is_not_taken_for_whole(server, sandbox):
    sandbox.commands.run("truncate -s 200M file")
    with closing(http.client.HTTPConnection(server.address)) as connection:
        connection.request("GET", "/files?path=file", headers=access(server, sandbox))
        reply = connection.getresponse()
        sandbox.commands.run("truncate -s 0 file")
        with pytest.raises(http.client.IncompleteRead):
            reply.read()


@pytest.mark.timeout(600)
def test_two_gibibytes_stream_both_ways_in_constant_memory(private_server):
    sandbox, block, blocks = Sandbox.create(), os.urandom(MIB), 2049
    headers, memory_before = access(private_server, sandbox), wire.peak_memory_mib(private_server)
    sent = received = 0

    def body():
        nonlocal sent
        for number in range(blocks):
            chunk = number.to_bytes(8, "big") + block[8:]
            sent = zlib.crc32(chunk, sent)
            yield chunk

    with closing(http.client.HTTPConnection(private_server.address)) as connection:
        connection.request("POST", "/files?path=big", body(), headers | RAW)
        assert b"/home/user/big" in connection.getresponse().read()
        connection.request("GET", "/files?path=big", headers=headers)
        reply = connection.getresponse()
        while chunk := reply.read(MIB):
            received = zlib.crc32(chunk, received)
    assert (received, sandbox.files.get_info("big").size) == (sent, blocks * MIB)
    last = private_server.request("GET", "/files?path=big", headers=headers | {"Range": f"bytes={1 << 31}-"})
    assert last.body == (2048).to_bytes(8, "big") + block[8:]
    assert wire.peak_memory_mib(private_server) - memory_before < 16
    agent_status = (agent_of(private_server, sandbox) / "status").read_text()
    assert int(agent_status.split("VmHWM:")[1].split()[0]) < 16 * 1024


RANGES = {
    "bytes=2-4": (206, b"234", "bytes 2-4/10"),
    "bytes=7-": (206, b"789", "bytes 7-9/10"),
    "bytes=8-99": (206, b"89", "bytes 8-9/10"),
    "bytes=-2": (206, b"89", "bytes 8-9/10"),
    "bytes=-99": (206, b"0123456789", "bytes 0-9/10"),
    "bytes=10-": (416, None, "bytes */10"),
    "bytes=9223372036854775807-": (416, None, "bytes */10"),
    **dict.fromkeys(
        ["bytes=4-2", "bytes=0-1,4-5", "bytes=-", "bytes=--1", "lines=1-2"], (200, b"0123456789", None)
    ),
}


def test_ranges(server, sandbox):
    sandbox.files.write("file", "0123456789")
    token = access(server, sandbox)

    def get(headers, path="file"):
        reply = server.request("GET", f"/files?path={path}", headers=token | headers)
        return reply.status, reply.body if reply.status < 300 else None, reply.headers["Content-Range"]

    assert {
        text: get({"Range": text, "Accept-Encoding": "gzip" * (RANGES[text][0] > 200)}) for text in RANGES
    } == RANGES
    resume = {
        "Range": "bytes=7-",
        "If-Range": server.request("GET", "/files?path=file", headers=token).headers["ETag"],
    }
    assert get(resume) == RANGES["bytes=7-"]
    sandbox.files.write("file", "another version")
    assert get(resume) == (200, b"another version", None)
    assert get({"Range": "bytes=2-"}, "/proc/sys/kernel/ostype") == (200, b"Linux\n", None)


def test_download_is_compressed_only_on_a_plain_request(server, sandbox):
    sandbox.files.write("file", "text" * 1000)
    token = access(server, sandbox)
    for accepted, compressed in {
        "gzip": 1,
        "GZIP;q=0.5, br;q=0": 1,
        "gzip;q=0": 0,
        "gzip, deflate": 0,
    }.items():
        reply = server.request("GET", "/files?path=file", headers=token | {"Accept-Encoding": accepted})
        assert reply.headers["Content-Encoding"] == ("gzip" if compressed else None)
        assert (gzip.decompress(reply.body) if compressed else reply.body) == b"text" * 1000


def follow(server, url, body=None, headers=None):
    parts = urllib.parse.urlsplit(url)
    assert parts.netloc == server.address
    return server.request(
        "POST" if body else "GET", f"{parts.path}?{parts.query}", body, RAW | (headers or {})
    )


def test_signed_urls_find_their_sandbox_and_allow_only_what_was_signed(server, sandbox):
    child, name = fork_one(sandbox), "a b&é.html"
    for each in (sandbox, child):
        assert follow(server, each.upload_url(name), each.sandbox_id.encode()).status == 200
    for each in (sandbox, child):
        reply = follow(server, each.download_url(name, use_signature_expiration=60))
        assert reply.body.decode() == each.sandbox_id
    assert reply.headers["Content-Disposition"] == "attachment; filename*=UTF-8''a%20b%26%C3%A9.html"
    assert reply.headers["Access-Control-Allow-Origin"] == "*"
    assert (
        server.request("OPTIONS", "/files", headers={}).headers["Access-Control-Allow-Methods"] == "GET, POST"
    )

    url, timed = sandbox.download_url(name), sandbox.download_url(name, use_signature_expiration=-5)
    assert follow(server, url, headers={"E2b-Sandbox-Id": sandbox.sandbox_id}).status == 200
    assert follow(server, timed).json() == {"code": 401, "message": "signature is already expired"}
    refused = [
        follow(server, url, b"a write"),
        follow(server, sandbox.upload_url(name)),
        follow(server, url.replace(".html", ".htm")),
        follow(server, url + "&username=root"),
        follow(server, url.replace("signature=", "other=")),
        follow(server, timed.replace("expiration=", "expiration=9")),
        follow(server, url, headers={"E2b-Sandbox-Id": child.sandbox_id}),
        server.request(
            "POST",
            "/filesystem.Filesystem/Stat?" + sandbox.upload_url(name).split("?")[1],
            {},
            {"E2b-Sandbox-Id": sandbox.sandbox_id},
        ),
    ]
    assert [reply.status for reply in refused] == [401] * len(refused)


def test_long_removal_lets_requests_and_forks_through(server, sandbox):
    """Each name is a link to one file, whose count of names shows how far the removal has come."""
    sandbox.files.write("link.py", "import os\nfor n in range(60_000): os.link('counted', f'many/{n}')")
    sandbox.commands.run("mkdir many; touch counted; python3 link.py")
    body = b'{"path": "many"}'
    headers = access(server, sandbox) | {"Content-Length": len(body), "Connection": "close"}
    counted = agent_of(server, sandbox) / "root/home/user/counted"
    with wire.dial(server) as connection:
        connection.sendall(wire.head("POST", "/filesystem.Filesystem/Remove", headers) + body)
        while counted.stat().st_nlink > 60_000:
            pass
        sandbox.files.get_info("counted")
        assert counted.stat().st_nlink > 1, "the request waited for the removal"
        child = fork_one(sandbox)
        assert wire.read_to_end(connection).startswith(b"HTTP/1.1 200")
    assert not sandbox.files.exists("many")
    names, listed = output_of(child, "stat -c %h counted; ls many | wc -l").split()
    assert int(names) == int(listed) + 1


def test_uploads_to_one_path_at_once_leave_one_of_them_whole(server):
    sandbox = Sandbox.create("base")
    versions = [bytes([letter]) * (letter % 8 + 1) * 500_000 for letter in b"abcdefgh"]
    with ThreadPoolExecutor(len(versions)) as pool:
        for _ in range(10):
            sandbox.files.write("contested", "")
            list(pool.map(lambda version: sandbox.files.write("contested", version), versions))
            found = bytes(sandbox.files.read("contested", format="bytes"))
            assert (len(found), set(found)) in [(len(version), {version[0]}) for version in versions]
