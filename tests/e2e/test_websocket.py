"""/v1/ws: JSON-RPC, the tree and output."""

import base64
import json

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import wire


def open_socket(server, query="", **options):
    return connect(f"ws://{server.address}/v1/ws{query}", proxy=None, max_size=None, **options)


@pytest.fixture
def client(server):
    with open_socket(server, f"?key={server.key}") as websocket:
        yield websocket


def receive(client):
    return json.loads(client.recv(timeout=60))


def call(client, method, **params):
    """Its reply must be the next message."""
    client.send(json.dumps({"jsonrpc": "2.0", "id": method, "method": method, "params": params}))
    reply = receive(client)
    assert reply["id"] == method
    return reply


def spawn(server):
    return server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base"})[0]["id"]


def run(server, sandbox_id, script):
    body = {"args": ["sh", "-c", script], "timeout_secs": 100}
    assert server.call("POST", f"/v1/sandboxes/{sandbox_id}/exec", body)["exit_code"] == 0


def read_output(client, length):
    output = b""
    while len(output) < length:
        message = receive(client)
        assert (message["method"], message["params"]["stream"]) == ("output.data", "stdout")
        output += base64.b64decode(message["params"]["data"])
    return output


def test_key_and_origin_are_checked(server):
    key = f"?key={server.key}"
    for query, origin, status in [
        ("", None, 401),
        ("?key=x", None, 401),
        (key, "http://a.test", 403),
        (key, "null", 403),
    ]:
        with pytest.raises(InvalidStatus) as refusal:
            open_socket(server, query, origin=origin)
        assert refusal.value.response.status_code == status
    with open_socket(
        server, origin=server.url, additional_headers={"Authorization": f"Bearer {server.key}"}
    ) as client:
        assert "result" in call(client, "tree.subscribe")


def test_tree_gives_the_present_and_then_each_change(server, client):
    earlier = spawn(server)
    tree = call(client, "tree.subscribe")["result"]
    nodes = {node["id"]: node for node in tree["nodes"]}
    assert nodes[nodes[earlier]["parent_id"]]["kind"] == "template"

    later = spawn(server)
    server.call("DELETE", f"/v1/sandboxes/{later}")
    added, ended = (receive(client)["params"] for _ in range(2))
    assert tree["seq"] < added["seq"] < ended["seq"]
    assert (added["node"]["id"], added["node"]["state"], added["node"]["ended_at"]) == (
        later,
        "running",
        None,
    )
    assert ended["node"]["id"] == later
    assert ended["node"]["ended_at"] and ended["node"]["end_reason"]


def test_output_joins_the_backlog_to_what_is_live(server, client):
    sandbox = spawn(server)
    run(server, sandbox, "seq 1 20000")
    assert call(client, "output.subscribe", sandbox_id=sandbox)["result"] == {}
    run(server, sandbox, "seq 20001 40000")
    expected = "".join(f"{n}\n" for n in range(1, 40001)).encode()
    assert read_output(client, len(expected)) == expected

    assert call(client, "output.unsubscribe", sandbox_id=sandbox)["result"] == {}
    run(server, sandbox, "echo unheard")
    assert "result" in call(client, "tree.subscribe")


def test_slow_subscriber_gets_a_gap_and_costs_nothing(private_server):
    server = private_server
    sandbox = spawn(server)
    with open_socket(server, f"?key={server.key}", max_queue=1, ping_interval=None) as client:
        call(client, "output.subscribe", sandbox_id=sandbox)
        before = wire.peak_memory_mib(server)
        run(server, sandbox, "yes $(seq -s , 100) | head -c 256M")
        assert wire.peak_memory_mib(server) - before < 96
        while (message := receive(client))["method"] == "output.data":
            pass
        assert (message["method"], message["params"]) == ("output.gap", {"sandbox_id": sandbox})
        run(server, sandbox, "echo again")
        assert read_output(client, 6) == b"again\n"


@pytest.mark.parametrize(
    ("text", "code", "cause"),
    [
        ("{", -32700, "malformed JSON"),
        ("", -32700, "malformed JSON"),
        ("[]", -32600, "must be a JSON object"),
        ('{"id": 1, "method": "tree.subscribe"}', -32600, "jsonrpc"),
        ('{"jsonrpc": "2.0", "id": 1, "method": "nope"}', -32601, "nope"),
        ('{"jsonrpc": "2.0", "id": 1, "method": "output.subscribe"}', -32602, "sandbox_id"),
        (
            '{"jsonrpc": "2.0", "id": 1, "method": "output.subscribe", "params": {"sandbox_id": "x"}}',
            -32000,
            "not found",
        ),
    ],
)
def test_bad_request_gets_an_error_and_the_connection_goes_on(client, text, code, cause):
    client.send(text)
    error = receive(client)["error"]
    assert error["code"] == code
    assert cause in error["message"]
    assert "result" in call(client, "tree.subscribe")


def test_fragments_are_joined_and_pings_answered(client):
    client.send(['{"jsonrpc": "2.0", ', " " * 200_000, '"id": 7, "method": "tree.subscribe"}'])
    assert receive(client)["id"] == 7
    assert client.ping().wait(60)


@pytest.mark.parametrize(
    ("message", "code"), [(b"{}", 1003), (" " * (1 << 20) + "{}", 1009)], ids=["binary", "large"]
)
def test_unusable_message_closes_with_its_reason(client, message, code):
    with pytest.raises(ConnectionClosed) as closed:
        client.send(message)
        receive(client)
    assert closed.value.rcvd.code == code


def test_shutdown_is_clean_with_subscribers(private_server):
    with open_socket(private_server, f"?key={private_server.key}") as client:
        call(client, "output.subscribe", sandbox_id=spawn(private_server))
        call(client, "tree.subscribe")
        private_server.stop()
        with pytest.raises(ConnectionClosed):
            receive(client)
