"""HTTP itself: framing, keep-alive, limits and back-pressure."""

import http.client
import json
import re
from contextlib import closing
from pathlib import Path

import pytest

import wire
from support import wait_until

pytestmark = pytest.mark.core

MIB = 1 << 20


def exchange(server, request):
    with wire.dial(server) as connection:
        connection.sendall(request)
        return wire.read_to_end(connection)


def statuses(replies):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+) ", replies)]


def bearer(server):
    return {"Authorization": f"Bearer {server.key}"}


def test_pipelined_requests_are_answered_in_order(server):
    body = json.dumps({"snapshot_tag": "base"}).encode()
    slow = wire.head("POST", "/v1/sandboxes", bearer(server) | {"Content-Length": len(body)}) + body
    quick = wire.head("GET", "/nowhere", {}) + wire.head("GET", "/healthz", {}) * 500
    last = wire.head("GET", "/v1/tree", {"Connection": "close"})
    assert statuses(exchange(server, slow + quick + last)) == [201, 404, *[200] * 500, 401]


def test_chunked_body_may_arrive_a_byte_at_a_time(server):
    headers = bearer(server) | {"Transfer-Encoding": "chunked", "Connection": "close"}
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in b'{"snapshot_tag": "missing"}') + b"0\r\n\r\n"
    with wire.dial(server) as connection:
        for byte in wire.head("POST", "/v1/sandboxes", headers) + chunks:
            connection.sendall(bytes([byte]))
        reply = wire.read_to_end(connection)
    assert statuses(reply) == [404]
    assert b"missing" in reply


def test_continue_is_sent_only_when_the_body_is_wanted(server):
    headers = {"Expect": "100-continue", "Content-Length": 2, "Connection": "close"}
    assert statuses(exchange(server, wire.head("POST", "/v1/sandboxes", headers))) == [401]
    with wire.dial(server) as connection:
        connection.sendall(wire.head("POST", "/v1/sandboxes", headers | bearer(server)))
        assert statuses(connection.recv(100)) == [100]
        connection.sendall(b"{}")
        assert statuses(wire.read_to_end(connection)) == [400]


def test_body_of_a_refused_request_is_not_read_as_a_request(server):
    inner = wire.head("GET", "/healthz", {})
    request = wire.head("POST", "/nowhere", {"Content-Length": len(inner)}) + inner
    assert statuses(exchange(server, request)) == [404]


@pytest.mark.parametrize(
    ("request_bytes", "status", "cause"),
    [
        (b"hello there\r\n\r\n", 400, "method"),
        (b"GET / HTTP/2.0\r\n\r\n", 505, "HTTP/1.1"),
        (wire.head("GET", "/?a=%00", {}), 400, "NUL"),
        (wire.head("GET", "/", {"Big": "x" * 40_000}), 431, "32 KiB"),
        (wire.head("GET", "/", {f"H{n}": n for n in range(101)}), 431, "100 headers"),
        (
            wire.head("POST", "/", {"Content-Length": 1, "Transfer-Encoding": "chunked"}),
            400,
            "Content-Length",
        ),
    ],
    ids=["garbage", "version", "query", "large head", "many headers", "two framings"],
)
def test_broken_request_is_refused_and_closed(server, request_bytes, status, cause):
    reply = exchange(server, request_bytes)
    assert statuses(reply) == [status]
    assert cause in json.loads(reply.partition(b"\r\n\r\n")[2])["message"]


def test_bad_chunk_is_refused(server):
    headers = bearer(server) | {"Transfer-Encoding": "chunked"}
    assert statuses(exchange(server, wire.head("POST", "/v1/sandboxes", headers) + b"zz\r\n")) == [400]


def test_head_has_no_body_and_http_1_0_closes(server):
    reply = exchange(server, b"HEAD / HTTP/1.0\r\n\r\n")
    assert statuses(reply) == [200]
    assert reply.endswith(b"\r\n\r\n")


@pytest.mark.parametrize(
    ("path", "media_type"), [("/", "text/html"), ("/app.js", "text/javascript"), ("/app.css", "text/css")]
)
def test_page_is_served_under_a_strict_policy(server, path, media_type):
    reply = server.request("GET", path, headers={})
    assert (reply.status, reply.headers.get_content_type()) == (200, media_type)
    assert "default-src 'none'; script-src 'self';" in reply.headers["Content-Security-Policy"]
    assert reply.headers["X-Content-Type-Options"] == "nosniff"
    assert reply.body
    assert server.key.encode() not in reply.body


def test_quiet_stream_gets_keepalives(server):
    headers = wire.signed_for(wire.create(server)) | wire.STREAM_TYPE | {"Keepalive-Ping-Interval": "1"}
    with closing(http.client.HTTPConnection(server.address)) as connection:
        connection.request("POST", wire.START, wire.shell("sleep 1000"), headers)
        reply = connection.getresponse()
        assert "start" in wire.frames(reply.read1())[0]["event"]
        assert wire.frames(reply.read1()) == [{"event": {"keepalive": {}}}]


def test_large_file_streams_both_ways_in_constant_memory(private_server):
    server, size = private_server, 192 * MIB
    headers = wire.signed_for(wire.create(server))
    before = wire.peak_memory_mib(server)
    with closing(http.client.HTTPConnection(server.address)) as connection:
        chunks = (bytes([n]) * MIB for n in range(size // MIB))
        connection.request(
            "POST", "/files?path=big", chunks, headers | {"Content-Type": "application/octet-stream"}
        )
        assert json.load(connection.getresponse())[0]["path"] == "/home/user/big"
        connection.request("GET", "/files?path=big", headers=headers)
        reply = connection.getresponse()
        for n in range(size // MIB):
            assert reply.read(MIB) == bytes([n]) * MIB
        assert reply.read() == b""
    assert wire.peak_memory_mib(server) - before < 48


def test_client_that_does_not_read_holds_back_only_its_own_command(server):
    sandbox = wire.create(server)
    body = wire.shell("echo $$ > /tmp/pid; exec yes")
    headers = wire.signed_for(sandbox) | wire.STREAM_TYPE | {"Content-Length": len(body)}

    def bytes_written():
        script = "sleep 0.2; sed -n 's/^wchar: //p' /proc/$(cat /tmp/pid)/io"
        reply = server.call(
            "POST", f"/v1/sandboxes/{sandbox['sandboxID']}/exec", {"args": ["sh", "-c", script]}
        )
        return int(reply["stdout"] or 0)

    with wire.dial(server) as connection:
        connection.sendall(wire.head("POST", wire.START, headers) + body)
        stalled_at = wait_until(lambda: (count := bytes_written()) == bytes_written() and count)
        assert stalled_at < 32 * MIB
    wait_until(lambda: bytes_written() > stalled_at, "the command to go on once its reader has left")


def test_clients_that_leave_midway_leave_no_descriptor(private_server):
    server = private_server
    sandbox = wire.create(server)
    upload = wire.signed_for(sandbox) | {"Content-Type": "application/octet-stream", "Content-Length": 1000}
    halves = [
        b"GET /heal",
        wire.head("POST", "/v1/sandboxes", bearer(server) | {"Content-Length": 100}) + b"{",
        wire.head("POST", "/files?path=cut", upload) + b"some",
        wire.head("GET", "/files?path=/usr/bin/python3", wire.signed_for(sandbox)),
    ]

    def descriptors():
        """Sockets alone: the server opens namespaces for later sandboxes whenever it is idle."""
        return sum(path.is_socket() for path in Path(f"/proc/{server.pid}/fd").iterdir())

    before = descriptors()
    for request in halves * 50:
        with wire.dial(server) as connection:
            connection.sendall(request)
    assert server.call("POST", f"/v1/sandboxes/{sandbox['sandboxID']}/ping")["pong"]
    wait_until(lambda: descriptors() <= before, "the connections to close")


def test_shutdown_is_clean_with_streams_open(private_server):
    server, body = private_server, wire.shell("yes")
    headers = wire.signed_for(wire.create(server)) | wire.STREAM_TYPE | {"Content-Length": len(body)}
    with wire.dial(server) as streaming, wire.dial(server) as idle:
        streaming.sendall(wire.head("POST", wire.START, headers) + body)
        assert statuses(streaming.recv(100)) == [200]
        server.stop()
        assert idle.recv(1) == b""
    assert not (server.data_dir / "url").exists()
