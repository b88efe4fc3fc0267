"""The audit trail, and logs as JSON lines."""

import http.client
import json
import socket
import sqlite3
import time
import urllib.request
from contextlib import closing

import pytest
from e2b import FileNotFoundException, Sandbox

import rpc
from command_line import Client, coppice
from harness import ServerError, fork_through_sdk, wait_until

COLUMNS = "credential, protocol, action, target, outcome, status, made"


def ask(server, sql, *params):
    return [tuple(row) for row in server.call("POST", "/v1/audit", {"sql": sql, "params": params})["rows"]]


@pytest.fixture
def trail(server):
    """Gives the rows since it was last called."""
    last = ask(server, "SELECT coalesce(max(id), 0) FROM audit")[0][0]

    def since():
        nonlocal last
        rows = ask(server, f"SELECT id, {COLUMNS} FROM audit WHERE id > ? ORDER BY id", last)
        last = rows[-1][0] if rows else last
        return [(*row[1:-1], row[-1] and json.loads(row[-1])) for row in rows]

    return since


def view_key(server):
    with rpc.Client(server) as client:
        return client.call("session.info")["view_key"]


def test_rest_and_websocket_calls_are_recorded_and_reads_are_not(server, trail):
    ids = [each["id"] for each in server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": 2})]
    for path in "/v1/sandboxes", "/v1/tree", "/metrics", "/health", "/":
        assert server.request("GET", path).status == 200
    server.request("DELETE", "/v1/sandboxes/gone")
    with rpc.Client(server) as client:
        client.call("tree.subscribe")
        child = client.call("sandbox.fork", sandbox_id=ids[0])[0]["id"]
        client.call("sandbox.kill", sandbox_id=child)

    assert trail() == [
        ("key", "rest", "POST /v1/sandboxes", "base", "done", 201, ids),
        ("key", "rest", "DELETE /v1/sandboxes/*", "gone", "failed", 404, None),
        ("key", "websocket", "GET /v1/ws", None, "done", 101, None),
        ("key", "websocket", "sandbox.fork", ids[0], "done", 201, [child]),
        ("key", "websocket", "sandbox.kill", child, "done", 204, None),
    ]
    assert Client(server)(
        "sql", "--audit", "SELECT target FROM audit WHERE made LIKE ?", f"%{child}%"
    ).split() == [
        "target",
        ids[0],
    ]


def test_e2b_calls_are_recorded_with_their_credential_and_a_stream_when_it_begins(server, trail):
    sandbox = Sandbox.create("base")
    name = sandbox.sandbox_id
    [child] = fork_through_sdk(sandbox, 1)
    running = sandbox.commands.run("cat", background=True, stdin=True)
    sandbox.commands.send_stdin(running.pid, "a keystroke")
    sandbox.files.write("note", "text")
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("missing")
    assert (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(sandbox.download_url("note")).read()
    )

    assert trail() == [
        ("key", "e2b", "POST /v2/sandboxes", "base", "done", 201, [name]),
        ("key", "e2b", "POST /sandboxes/*/fork", name, "done", 201, [child.sandbox_id]),
        ("sandbox token", "e2b", "POST /process.Process/Start", name, "done", 200, None),
        ("sandbox token", "e2b", "POST /files", name, "done", 200, None),
        ("sandbox token", "e2b", "GET /files", name, "failed", 404, None),
        ("signed URL", "e2b", "GET /files", name, "done", 200, None),
    ]


def test_denials_and_addresses_are_recorded_and_the_view_only_key_cannot_read_them(server, trail):
    viewer = {"Authorization": f"Bearer {view_key(server)}"}
    trail()
    with closing(http.client.HTTPConnection(server.address, source_address=("127.0.0.7", 0))) as stranger:
        stranger.request(
            "GET", "/v1/tree", headers={"Authorization": "Bearer wrong", "X-Forwarded-For": "::2"}
        )
        assert stranger.getresponse().status == 401
    assert server.request("POST", "/v1/audit", {"sql": "SELECT * FROM audit"}, viewer).status == 403
    for sql in "SELECT * FROM audit", f"ATTACH '{server.data_dir}/audit.db' AS other":
        assert server.request("POST", "/v1/sql", {"sql": sql}, viewer).status == 400
    assert server.request("POST", "/v1/audit", {"sql": "DELETE FROM request"}).status == 400

    assert trail() == [
        ("none", "rest", "GET /v1/tree", None, "denied", 401, None),
        ("view-only key", "rest", "POST /v1/audit", None, "denied", 403, None),
    ]
    assert ask(server, "SELECT address FROM audit ORDER BY id DESC LIMIT 2") == [
        ("127.0.0.1",),
        ("127.0.0.7",),
    ]


def test_a_request_whose_client_leaves_is_recorded(server, trail):
    head = f"POST /v1/sandboxes HTTP/1.1\r\nHost: {server.address}\r\nAuthorization: Bearer {server.key}\r\n"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}Content-Length: 9\r\n\r\n{{".encode())
    assert wait_until(trail) == [("key", "rest", "POST /v1/sandboxes", None, "abandoned", None, None)]


def test_json_logs_are_whole_lines_with_no_secret_and_nobody_can_forge_one(start_server):
    server = start_server(env={"COPPICE_LOG_FORMAT": "json"})
    sandbox = Sandbox.create("base", envs={"PASSWORD": "hunter2"})
    sandbox.commands.run("echo hunter2")
    forged = '"}%0A{"level":"forged"}%1B%E2%80%A8'
    server.request("DELETE", f"/v1/sandboxes/{forged}?key={server.key}")
    server.request(
        "GET", "/files", headers={"E2b-Sandbox-Id": "\xff" + "x" * 5000, "X-Access-Token": "hunter2"}
    )
    secrets = ["hunter2", server.key, view_key(server), sandbox._envd_access_token]
    server.stop()

    lines = [json.loads(line) for line in server.log().splitlines()]
    assert all(line["time"].endswith("Z") and line["level"] in {"info", "audit"} for line in lines)
    assert {"ready", f"dashboard: {server.url}"} <= {line.get("message") for line in lines}
    requests = [line for line in lines if line["level"] == "audit"]
    assert requests[0]["made"] == [sandbox.sandbox_id]
    assert [line["target"] for line in requests[2:4]] == ['"}\n{"level":"forged"}\x1b\u2028', "?" + "x" * 199]
    written = server.log().encode() + b"".join(
        path.read_bytes() for path in server.data_dir.glob("audit.db*")
    )
    assert [secret for secret in secrets if secret.encode() in written] == []

    failed = coppice("serve", "--log-format", "json", "--data", "/proc/none")
    assert (failed.returncode, json.loads(failed.stderr)["level"]) == (1, "error")
    assert "must be text or json" in coppice("serve", "--log-format", "xml").stderr


def test_the_trail_outlasts_a_lock_and_a_restart_and_is_bounded(start_server):
    server = start_server(env={"COPPICE_AUDIT_DAYS": "2"})
    insert = (
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < ?) "
        "INSERT INTO request (at_ms, address, credential, protocol, action, outcome, made, stranger) "
        "SELECT ?, '', '', '', ?, '', zeroblob(?), iif(?, i, NULL) FROM n"
    )
    counts = "SELECT action, count(*) FROM audit GROUP BY action"

    def plant(database, count, days_ago, action, size=0):
        at_ms = int((time.time() - days_ago * 86400) * 1000)
        database.execute(insert, (count, at_ms, action, size, action == "stranger"))

    with closing(sqlite3.connect(server.data_dir / "audit.db")) as database, database:
        database.execute("BEGIN IMMEDIATE")
        plant(database, 5, 3, "old")
        plant(database, 5, 1, "recent")
        plant(database, 10_000, 0, "stranger")
        server.request("DELETE", "/v1/snapshots/one")
        server.request("GET", "/v1/tree", headers={})
        wait_until(lambda: "write the audit trail: database is locked; trying again" in server.log())
    server.restart()
    expected = {"recent": 5, "stranger": 9_999, "GET /v1/tree": 1, "DELETE /v1/snapshots/*": 1}
    assert dict(ask(server, counts)) == expected

    with closing(sqlite3.connect(server.data_dir / "audit.db")) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        plant(database, 2_700, 0, "large", 100_000)
    server.request("DELETE", "/v1/snapshots/two")
    left = dict(ask(server, counts))
    assert set(left) == {"large", "DELETE /v1/snapshots/*"} and 1_500 < left["large"] < 2_685


def test_the_trail_can_be_turned_off_and_a_newer_one_is_refused(start_server):
    server = start_server(env={"COPPICE_AUDIT_DAYS": "0"})
    server.request("DELETE", "/v1/snapshots/one")
    assert ask(server, "SELECT count(*) FROM audit") == [(0,)]
    server.stop()
    with closing(sqlite3.connect(server.data_dir / "audit.db")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(ServerError, match=r"audit\.db: its schema is version 99"):
        server.start()
