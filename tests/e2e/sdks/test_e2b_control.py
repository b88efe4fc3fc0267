"""Metrics, logs, idempotency keys, and the refusal of what is not implemented."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from e2b import CommandExitException, Sandbox, Secret, Volume

from support import wait_until
from wire import api_key, create, dial, head

MIB = 1 << 20
pytestmark = [pytest.mark.core, pytest.mark.usefixtures("server")]


def get(server, path):
    return server.request("GET", path, headers=api_key(server))


def post(server, path, body, key):
    return server.request("POST", path, body, api_key(server) | {"Idempotency-Key": key})


def new_key():
    return str(uuid.uuid4())


def test_metrics_follow_memory_disk_and_processor():
    sandbox = Sandbox.create()
    [idle] = sandbox.get_metrics()
    info = sandbox.get_info()
    assert (idle.cpu_count, idle.mem_total) == (info.cpu_count, info.memory_mb * MIB)
    assert info.cpu_count <= 2 and info.memory_mb <= 4096
    assert max(idle.mem_used, idle.disk_used) < 10 * MIB

    sandbox.files.write("file", b"x" * 20 * MIB)
    sandbox.commands.run("python -c 'held = b\"x\" * 50_000_000\nwhile True: pass'", background=True)

    def busy():
        last = sandbox.get_metrics()[-1]
        return last.mem_used > 50_000_000 and last.disk_used >= 20 * MIB and 0 < last.cpu_used_pct <= 100

    wait_until(busy, "a sample of the load")
    assert sandbox.get_metrics()[0] == idle


def test_metrics_are_taken_unasked_and_outlast_a_pause(server):
    sandbox = Sandbox.create()
    path = f"/sandboxes/metrics?sandbox_ids=gone,{sandbox.sandbox_id}"
    latest = wait_until(lambda: get(server, path).json()["sandboxes"], "a sample")
    assert list(latest) == [sandbox.sandbox_id]
    sandbox.pause()
    assert sandbox.get_metrics()[0].mem_used == latest[sandbox.sandbox_id]["memUsed"]
    now, hour = datetime.now(UTC), timedelta(hours=1)
    assert sandbox.get_metrics(start=now - hour, end=now + hour) == sandbox.get_metrics()
    assert sandbox.get_metrics(end=now - hour) == sandbox.get_metrics(start=now + hour) == []


def test_logs_tell_a_sandboxs_life_after_it_has_ended(server):
    sandbox = Sandbox.create()
    with pytest.raises(CommandExitException):
        sandbox.commands.run(r"printf 'a\0b\377\\u0000' >&2; exit 3")
    sandbox.pause()
    sandbox.connect()
    sandbox.kill()

    def read(query=""):
        return get(server, f"/v2/sandboxes/{sandbox.sandbox_id}/logs?{query}").json()["logs"]

    entries = read()
    assert [(each["level"], each["fields"]["logger"], each["message"][:28]) for each in entries] == [
        ("info", "sandbox", "sandbox started"),
        ("info", "process", 'process started: ["/bin/bash'),
        ("info", "stderr", "a\ufffdb\ufffd\\u0000"),
        ("warn", "process", "process ended: exit status 3"),
        ("info", "sandbox", "sandbox paused"),
        ("info", "sandbox", "sandbox resumed"),
        ("info", "sandbox", "sandbox ended: killed"),
    ]
    assert len({each["fields"]["pid"] for each in entries[1:4]}) == 1
    assert read("level=warn") == read("search=status+3") == entries[3:4]
    assert read("direction=backward&limit=2") == entries[:-3:-1]
    paused = entries[4]["timestamp"]
    cursor = round(datetime.fromisoformat(paused).timestamp() * 1000)
    assert read(f"cursor={cursor}") == [each for each in entries if each["timestamp"] >= paused]
    older = get(server, f"/sandboxes/{sandbox.sandbox_id}/logs?start={cursor}").json()
    assert older["logEntries"] == read(f"cursor={cursor}")
    assert json.loads(older["logs"][-1]["line"])["message"] == "sandbox ended: killed"


@pytest.mark.parametrize(
    ("path", "status", "word"),
    [
        ("/sandboxes/gone/metrics", 404, "gone"),
        ("/sandboxes/gone/logs", 404, "gone"),
        ("/sandboxes/gone/metrics?start=9&end=8", 400, "end"),
        ("/sandboxes/metrics", 400, "sandbox_ids"),
        (f"/sandboxes/metrics?sandbox_ids={'a,' * 100}a", 400, "100"),
        ("/sandboxes/gone/logs?limit=1001", 400, "limit"),
        ("/sandboxes/gone/logs?level=warn", 400, "not supported"),
        ("/v2/sandboxes/gone/logs?level=loud", 400, "level"),
        ("/v2/sandboxes/gone/logs?direction=up", 400, "direction"),
        ("/v2/sandboxes?colour=red", 400, "colour"),
        ("/snapshots?sandbox=a", 400, "not supported"),
        ("/volumecontent/a/file?path=b", 501, "volumes are not supported"),
        ("/unstable/teams/a/limits", 501, "not supported"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_bad_request_names_its_cause(server, path, status, word):
    reply = get(server, path)
    assert (reply.status, reply.json()["code"]) == (status, status)
    assert word in reply.json()["message"]


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: Volume.create("data"),
        Volume.list,
        lambda: Secret.create("name", "value"),
        lambda: Sandbox.create(volume_mounts={"/data": "data"}),
        lambda: Sandbox.create(mcp={"duckduckgo": {}}),
        lambda: Sandbox.create(mcp={}),
        lambda: Sandbox.create(network={"rules": {"a.test": [{"transform": {"headers": {"A": "b"}}}]}}),
    ],
)
def test_what_is_not_implemented_says_so(server, attempt):
    before = server.sandbox_ids()
    with pytest.raises(Exception, match="not supported"):
        attempt()
    assert server.sandbox_ids() == before


def test_key_makes_create_fork_and_snapshot_happen_once(server):
    before, keys = server.sandbox_ids(), [new_key() for _ in range(3)]
    first, again = (Sandbox.create(idempotency_key=keys[0]) for _ in range(2))
    path = f"/sandboxes/{first.sandbox_id}"
    [children] = {post(server, f"{path}/fork", {"count": 2}, keys[1]).body for _ in range(2)}
    [snapshot] = {post(server, f"{path}/snapshots", {}, keys[2]).json()["snapshotID"] for _ in range(2)}
    assert first.sandbox_id == again.sandbox_id
    made = {child["sandbox"]["sandboxID"] for child in json.loads(children)}
    assert server.sandbox_ids() - before == {first.sandbox_id, *made}
    assert again.commands.run("echo hi").stdout == "hi\n"
    assert Sandbox.delete_snapshot(snapshot)


def test_key_belongs_to_the_first_request_that_succeeds(server):
    key, body = new_key(), {"templateID": "base", "metadata": {"a": "1", "b": "2"}}
    assert post(server, "/v2/sandboxes", {"templateID": "nope"}, key).status == 404
    first = post(server, "/v2/sandboxes", body, key)
    again = post(server, "/v2/sandboxes", {"metadata": {"b": "2", "a": "1"}, "templateID": "base"}, key)
    assert (again.status, again.body) == (201, first.body)
    for path, other in ("/sandboxes", body), ("/v2/sandboxes", body | {"metadata": {"a": "2", "b": "1"}}):
        refused = post(server, path, other, key)
        assert (refused.status, refused.json()["error_code"]) == (409, "idempotency_request_mismatch")
    assert server.request("POST", "/v2/sandboxes", body, {"Idempotency-Key": key}).status == 401
    for bad in "Upper", "a" * 256:
        assert post(server, "/v2/sandboxes", body, bad).status == 400


def test_racing_requests_with_one_key_fork_once(server):
    path, key = f"/sandboxes/{create(server)['sandboxID']}/fork", new_key()
    before = server.sandbox_ids()
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: post(server, path, {"count": 10}, key), range(8)))
    assert len({reply.body for reply in replies if reply.status == 201}) == 1
    assert all(r.status == 201 or r.json()["error_code"] == "idempotency_in_progress" for r in replies)
    assert len(server.sandbox_ids() - before) == 10


def test_request_with_a_key_outlives_its_client_but_not_the_server(private_server):
    server, body = private_server, b'{"count": 50}'
    path = f"/sandboxes/{create(server)['sandboxID']}/fork"

    def begin_and_leave(key):
        started = server.metric("coppice_sandboxes_started_total")
        headers = api_key(server) | {"Idempotency-Key": key, "Content-Length": len(body)}
        with dial(server) as connection:
            connection.sendall(head("POST", path, headers) + body)
            wait_until(lambda: server.metric("coppice_sandboxes_started_total") > started, "a child")

    begin_and_leave("first")
    wait_until(lambda: post(server, path, body, "first").status == 201, "the fork to finish")
    assert (len(server.sandbox_ids()), server.metric("coppice_sandboxes_started_total")) == (51, 51)
    begin_and_leave("second")
    server.stop()
