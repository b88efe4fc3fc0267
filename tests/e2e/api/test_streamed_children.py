"""With `stream`, each child is named as soon as it runs."""

import http.client
import json
from contextlib import closing, contextmanager

import pytest

from rpc import Client
from support import wait_until

pytestmark = pytest.mark.core


@contextmanager
def streamed(server, path, **body):
    with closing(http.client.HTTPConnection(server.address, timeout=60)) as connection:
        headers = {"Authorization": f"Bearer {server.key}"}
        connection.request("POST", path, json.dumps(body | {"stream": True}), headers)
        with connection.getresponse() as reply:
            yield reply


def evaluate(server, sandbox, code):
    return server.call("POST", f"/v1/sandboxes/{sandbox}/eval", {"code": code})["result"]


def start(server):
    source = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "python"})[0]["id"]
    evaluate(server, source, "x = 7")
    return source


def audited(server, source):
    query = {"sql": "SELECT made FROM audit WHERE target = ? AND status = 201", "params": [source]}
    [[made]] = wait_until(lambda: server.call("POST", "/v1/audit", query)["rows"])
    return json.loads(made)


def test_each_child_is_stored_and_answers_when_its_line_comes_and_may_be_killed_at_once(server):
    source, children = start(server), []
    with streamed(server, f"/v1/sandboxes/{source}/fork", n=40) as reply:
        assert (reply.status, reply.headers["Content-Type"]) == (201, "application/x-ndjson")
        for child in map(json.loads, reply):
            children.append(child["id"])
            assert server.sql("SELECT state FROM nodes WHERE id = ?", child["id"]) == [("running",)]
            assert child["pause_ms"] > 0
            assert evaluate(server, child["id"], "x") == "7"
            server.call("DELETE", f"/v1/sandboxes/{child['id']}")
    assert len(set(children)) == 40
    assert audited(server, source) == children


def test_a_dropped_request_keeps_the_children_that_were_named_and_no_others(private_server):
    server, source = private_server, start(private_server)
    with streamed(server, f"/v1/sandboxes/{source}/fork", n=1000) as reply:
        first = json.loads(reply.readline())["id"]
    named = audited(server, source)
    assert named[0] == first
    assert len(named) < 1000
    wait_until(lambda: server.sandbox_ids() == {source, *named})
    assert evaluate(server, first, "x") == "7"


def test_children_without_room_get_a_line_too_and_a_refusal_is_an_ordinary_reply(start_server):
    server = start_server(env={"COPPICE_MAX_SANDBOXES": "5"})
    with streamed(server, "/v1/sandboxes", snapshot_tag="base", n=8) as reply:
        lines = [json.loads(line) for line in reply]
    assert {line["id"] for line in lines if "error" not in line} == server.sandbox_ids() != set()
    assert len(lines) == 8
    assert "limit of 5" in lines[-1]["error"]
    with streamed(server, "/v1/sandboxes/none/fork") as reply:
        assert (reply.status, reply.headers["Content-Type"]) == (404, "application/json")


def test_a_websocket_gets_them_as_parts_before_the_result(server):
    source = start(server)
    with Client(server) as client:
        request = client.send("sandbox.fork", sandbox_id=source, n=20, stream=True)
        assert client.reply(request)["result"] == {}
        assert len(client.unread) == 20
        children = [client.next("result.part", request=request)["part"]["id"] for _ in range(20)]
    assert [evaluate(server, child, "x") for child in set(children)] == ["7"] * 20
    assert audited(server, source) == children
