"""Every mistake gets the right status and a message that names it, in the form that its dialect expects."""

import pytest

import wire

pytestmark = pytest.mark.core

MIB = 1 << 20


def native(**fields):
    return {"snapshot_tag": "base", **fields}


def e2b(**fields):
    return {"templateID": "base", **fields}


def case_id(value):
    return value[:40] if isinstance(value, str) else ""


NATIVE = [
    ("POST /v1/sandboxes", b'{"snapshot_tag": ', 400, "malformed JSON"),
    ("POST /v1/sandboxes", b'{"snapshot_tag": "base\\u0000x"}', 400, "NUL"),
    ("POST /v1/sandboxes", b'{"snapshot_tag": "\xff"}', 400, "UTF-8"),
    ("POST /v1/sandboxes", b"[" * 5000, 400, "nested"),
    ("POST /v1/sandboxes", [], 400, "must be a JSON object"),
    ("POST /v1/sandboxes", None, 400, '"snapshot_tag" is required'),
    ("POST /v1/sandboxes", native(n="2"), 400, '"n" must be an integer, not a string'),
    *[("POST /v1/sandboxes", native(n=n), 400, "from 1 to 1000") for n in (0, -1, 1001, 1.5, 2**32 + 1)],
    ("POST /v1/sandboxes", native(count=2), 400, '"count" is not a known field'),
    ("POST /v1/sandboxes", native(memory_limit_mib=1), 400, '"memory_limit_mib"'),
    ("POST /v1/sandboxes", native(metadata={"a": 1}), 400, '"metadata" must hold only strings'),
    ("POST /v1/sandboxes", native(metadata={str(n): "" for n in range(1025)}), 413, "1024 entries"),
    ("POST /v1/sandboxes", native(snapshot_tag="nope"), 404, '"nope" was not found'),
    ("POST /v1/sandboxes", b" " * (20 * MIB), 413, "1 MiB"),
    ("GET /v1/sandboxes/nope", None, 404, '"nope" was not found'),
    ("GET /v1/sandboxes/%zz", None, 400, "percent-encoded"),
    *[(f"POST /v1/sandboxes/nope/{verb}", {}, 404, '"nope"') for verb in ("fork", "branch", "ping")],
    ("POST /v1/sandboxes/ID/exec", {"args": "ls"}, 400, '"args" must be an array'),
    ("POST /v1/sandboxes/ID/exec", {"args": []}, 400, '"args" must not be empty'),
    ("POST /v1/sandboxes/ID/exec", {"args": ["ls"], "cwd": "/nope"}, 400, "/nope"),
    ("POST /v1/sandboxes/ID/exec", {"args": ["ls"], "user": "nope"}, 400, "nope"),
    ("POST /v1/sandboxes/ID/eval", {"code": 1}, 400, '"code" must be a string'),
    ("POST /v1/sandboxes/ID/branch", {"tag": "../x"}, 400, '"tag" must be'),
    ("POST /v1/sandboxes/ID/branch", {"tag": "base"}, 409, "base"),
    ("POST /v1/sandboxes/ID/branch", {"mode": "live", "diff": True}, 400, "cannot be given with"),
    ("POST /v1/sandboxes/ID/resume", {"timeout_secs": 0}, 400, '"timeout_secs" must be'),
    ("POST /v1/sandboxes/ID/rollback", {}, 400, '"snapshot_tag" is'),
    ("POST /v1/sandboxes/ID/rollback", {"snapshot_tag": "nope"}, 404, "was not found"),
    ("POST /v1/sandboxes/ID/rollback", {"snapshot_tag": "base"}, 400, "is not a snapshot of sandbox"),
    ("DELETE /v1/snapshots/base", None, 400, "template"),
    ("POST /v1/snapshots", {}, 501, "not supported"),
    ("PUT /v1/sandboxes", {}, 405, "takes GET, POST"),
    ("GET /v1/nowhere", None, 404, "unknown route: GET /v1/nowhere"),
    ("GET /v1/ws", None, 400, "WebSocket"),
]

E2B = [
    ("POST /v2/sandboxes", b"{'templateID': 'base'}", 400, "malformed JSON"),
    ("POST /v2/sandboxes", {"templateID": 1}, 400, '"templateID" must be a string'),
    ("POST /sandboxes", e2b(templateID="nope"), 404, '"nope" was not found'),
    ("POST /v2/sandboxes", e2b(timeout=0), 400, '"timeout" must be an integer from 1'),
    ("POST /v2/sandboxes", e2b(envVars={"A=B": "c"}), 400, "A=B"),
    ("POST /v2/sandboxes", e2b(autoPauseMemory=False), 400, 'can be false only with "autoPause"'),
    (
        "POST /v2/sandboxes",
        e2b(autoPause=True, autoPauseMemory=False, autoResume={"enabled": True}),
        400,
        'without "autoResume"',
    ),
    ("POST /v2/sandboxes", e2b(network={"rules": {"x": []}}), 400, '"rules" is not supported'),
    ("POST /v2/sandboxes", e2b(metadata={"a": "x" * MIB}), 413, "1 MiB"),
    ("POST /sandboxes/ID/fork", {"count": 1001}, 400, "from 1 to 1000"),
    ("POST /sandboxes/ID/timeout", {}, 400, '"timeout" is required'),
    ("POST /sandboxes/ID/snapshots", {"memory": "no"}, 400, '"memory" must be'),
    ("POST /sandboxes/ID/snapshots", {"name": "a b"}, 400, "name"),
    ("POST /sandboxes/ID/pause", {"memory": 0}, 400, '"memory" must be'),
    ("POST /sandboxes/ID/resume", {}, 409, "already running"),
    ("DELETE /sandboxes/nope", None, 404, '"nope" was not found'),
    *[
        (f"GET /v2/sandboxes?{name}=x", None, 400, name)
        for name in ("limit", "state", "order", "nextToken", "startedAfter")
    ],
    ("GET /nowhere", None, 404, "unknown route"),
]

FILES = [
    ("GET /files", None, "", 400, '"path" is required'),
    ("GET /files?path=/nope", None, "", 404, "/nope"),
    ("GET /files?path=/etc", None, "", 400, "/etc"),
    ("GET /files?path=a&username=nope", None, "", 401, "nope"),
    ("POST /files?path=a", b"x", "text/plain", 415, "Content-Type"),
    ("POST /files?path=/etc", b"x" * (8 * MIB), "application/octet-stream", 400, "/etc"),
    ("POST /files", b"x", "multipart/form-data", 400, "boundary"),
    ("POST /files", b"--b--", "multipart/form-data; boundary=b", 400, 'no part named "file"'),
    (
        "POST /files?path=a",
        b"--b\r\nContent-Disposition: form-data; name=file\r\n\r\ncut short",
        "multipart/form-data; boundary=b",
        400,
        "ended before its last boundary",
    ),
]


@pytest.fixture
def sandbox(server):
    return wire.create(server)


def send(server, sandbox, line, body, headers=None):
    method, path = line.replace("ID", sandbox["sandboxID"]).split()
    before = server.sandbox_ids()
    reply = server.request(method, path, body, headers)
    assert server.sandbox_ids() == before
    return reply


@pytest.mark.parametrize(("line", "body", "status", "cause"), NATIVE, ids=case_id)
def test_native(server, sandbox, line, body, status, cause):
    reply = send(server, sandbox, line, body)
    assert cause in reply.json()["error"]
    assert reply.status == status


@pytest.mark.parametrize(("line", "body", "status", "cause"), E2B, ids=case_id)
def test_e2b_control_plane(server, sandbox, line, body, status, cause):
    reply = send(server, sandbox, line, body, wire.api_key(server))
    assert cause in reply.json()["message"]
    assert reply.status == reply.json()["code"] == status


@pytest.mark.parametrize(("line", "body", "content_type", "status", "cause"), FILES, ids=case_id)
def test_files(server, sandbox, line, body, content_type, status, cause):
    reply = send(server, sandbox, line, body, wire.signed_for(sandbox) | {"Content-Type": content_type})
    assert cause in reply.json()["message"]
    assert reply.status == reply.json()["code"] == status


@pytest.mark.parametrize(
    ("method", "body", "code", "cause"),
    [
        ("Start", b'{"process": {"cmd": "ls"}}', "invalid_argument", "one Connect frame"),
        ("Start", wire.frame({"process": {"cmd": "ls", "args": [1]}}), "invalid_argument", '"args"'),
        ("Start", wire.frame({"process": {"cmd": "ls"}, "pty": {"size": 3}}), "invalid_argument", "size"),
        ("Connect", wire.frame({"process": {"pid": 999}}), "not_found", "999"),
        (
            "StreamInput",
            wire.frame({"data": {"input": {"stdin": "YQ=="}}}),
            "invalid_argument",
            "must follow",
        ),
        ("StreamInput", wire.frame({"keepalive": {}})[:-1], "invalid_argument", "inside a frame"),
        ("StreamInput", b"\0\xff\xff\xff\xff", "invalid_argument", "8 MiB"),
    ],
    ids=case_id,
)
def test_process_streams_report_in_their_last_frame(server, sandbox, method, body, code, cause):
    reply = server.request(
        "POST", f"/process.Process/{method}", body, wire.signed_for(sandbox) | wire.STREAM_TYPE
    )
    [last] = wire.frames(reply.body)
    assert (reply.status, last["error"]["code"]) == (200, code)
    assert cause in last["error"]["message"]


def test_process_calls_use_connects_codes(server, sandbox):
    body = {"process": {"pid": 1}, "input": {"stdin": "not base64"}}
    reply = server.request("POST", "/process.Process/SendInput", body, wire.signed_for(sandbox))
    assert (reply.status, reply.json()) == (
        400,
        {"code": "invalid_argument", "message": '"stdin" must be base64'},
    )


@pytest.mark.parametrize(
    ("port", "line"), [(49983, "GET /health"), (49983, f"POST {wire.START}"), (49999, "POST /execute")]
)
def test_unknown_sandbox_is_a_bad_gateway(server, port, line):
    reply = server.request(*line.split(), headers=wire.addressed_to({"sandboxID": "nope"}, port))
    missing = {"code": 502, "message": "The sandbox was not found", "sandboxId": "nope"}
    assert (reply.status, reply.json()) == (502, missing)


@pytest.mark.parametrize("framing", [{"Content-Length": 1 << 40}, {"Transfer-Encoding": "chunked"}])
def test_oversized_body_is_refused_before_it_ends(server, framing):
    with wire.dial(server) as connection:
        connection.sendall(wire.head("POST", "/v2/sandboxes", wire.api_key(server) | framing))
        connection.sendall(b"ffffff\r\n" + b" " * (2 * MIB))
        assert wire.read_to_end(connection).startswith(b"HTTP/1.1 413 ")
