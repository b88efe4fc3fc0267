"""/v1/ws: credentials, JSON-RPC, and the methods that act."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

import wire
from harness import REPOSITORY, wait_until
from rpc import Client, decode, encode, open_socket

pytestmark = [pytest.mark.any_engine, pytest.mark.core]

MANUAL = (REPOSITORY / "docs/websocket.md").read_text()
VIEWING = {"session.info", "tree.subscribe", "tree.unsubscribe", "output.subscribe", "output.unsubscribe"}


@pytest.fixture
def client(server):
    with Client(server) as connected:
        yield connected


def start(client, sandbox_id, script, **params):
    result = client.call("command.start", sandbox_id=sandbox_id, args=["sh", "-c", script], **params)
    return {"sandbox_id": sandbox_id, **result}


def test_key_and_origin_are_checked(server):
    key = f"?key={server.key}"
    for query, origin, status in [
        ("", None, 401),
        ("?key=", None, 401),
        ("?key=x", None, 401),
        (key, "http://a.test", 403),
        (key, "null", 403),
    ]:
        with pytest.raises(InvalidStatus) as refusal:
            open_socket(server, query, origin=origin)
        assert refusal.value.response.status_code == status
    headers = {"Authorization": f"Bearer {server.key}"}
    with open_socket(server, origin=server.url, additional_headers=headers) as socket:
        socket.send('{"jsonrpc": "2.0", "id": 1, "method": "session.info"}')
        assert json.loads(socket.recv(60))["result"]["can_act"]


def test_view_only_key_watches_and_cannot_act(server, client, pytestconfig):
    info = client.call("session.info")
    sandbox, key = client.create(), info.pop("view_key")
    assert (info["engine"], info["can_act"]) == (pytestconfig.getoption("engine"), True)
    methods = set(re.findall(r'METHOD\("(.*?)"', (REPOSITORY / "server/api/ws/methods.c").read_text()))
    assert methods > VIEWING
    assert not [method for method in methods if f"`{method}`" not in MANUAL]

    with Client(server, key) as viewer:
        assert viewer.call("session.info") == info | {"can_act": False}
        for method in methods - VIEWING:
            assert viewer.error(method, sandbox_id=sandbox)["data"] == {"status": 403}, method
        assert sandbox in {node["id"] for node in viewer.call("tree.subscribe")["nodes"]}
        viewer.call("output.subscribe", sandbox_id=sandbox)
        client.run(sandbox, "echo seen")
        assert viewer.read(b"\n") == b"seen\n"

    bearer = {"Authorization": f"Bearer {key}", "X-API-Key": key}
    for method, path, body, status in [
        ("GET", "/v1/tree", None, 200),
        ("POST", "/v1/sql", {"sql": "SELECT 1"}, 200),
        ("GET", f"/v1/sandboxes/{sandbox}/diff", None, 200),
        ("GET", f"/v1/sandboxes/{sandbox}/usage", None, 200),
        ("GET", f"/v1/sandboxes/{sandbox}/diff", None, 200),
        ("GET", f"/v1/sandboxes/{sandbox}/usage", None, 200),
        ("GET", "/metrics", None, 200),
        ("GET", "/v1/sandboxes", None, 403),
        ("POST", "/v1/demo", {}, 403),
        ("PATCH", f"/v1/nodes/{sandbox}", {"metadata": {}}, 403),
        ("POST", f"/v1/sandboxes/{sandbox}/exec", {"args": ["true"]}, 403),
        ("DELETE", f"/v1/sandboxes/{sandbox}", None, 403),
        ("GET", f"/sandboxes/{sandbox}", None, 403),
        ("POST", f"/sandboxes/{sandbox}/connect", {"timeout": 9}, 403),
    ]:
        assert server.request(method, path, body, bearer).status == status, path


def test_one_connection_takes_a_sandbox_through_its_life(server, client):
    sandbox = client.create("python", metadata={"role": "root"})
    client.call("sandbox.eval", sandbox_id=sandbox, code="x = 1")
    tag = client.call("sandbox.branch", sandbox_id=sandbox)["tag"]
    client.call("sandbox.eval", sandbox_id=sandbox, code="x = 2")
    children = client.fork(sandbox, 3)
    asked = [client.send("sandbox.eval", sandbox_id=child, code="x") for child in children]
    assert [client.reply(number)["result"]["result"] for number in asked] == ["2"] * 3

    assert client.call("sandbox.pause", sandbox_id=sandbox)["state"] == "paused"
    assert client.error("sandbox.eval", sandbox_id=sandbox, code="x")["data"] == {"status": 409}
    assert client.call("sandbox.resume", sandbox_id=sandbox)["state"] == "running"
    rolled_back = client.call("sandbox.rollback", sandbox_id=sandbox, snapshot_tag=tag)
    assert rolled_back == server.call("GET", f"/v1/sandboxes/{sandbox}")
    assert client.call("sandbox.eval", sandbox_id=sandbox, code="x")["result"] == "1"
    node = client.call("node.update", node_id=sandbox, metadata={"score": 0.5})
    assert node["metadata"] == {"role": "root", "score": 0.5}
    assert client.call("snapshot.delete", snapshot_tag=tag) == {}

    assert client.call("sandbox.kill", sandbox_id=sandbox) == {}
    assert server.sandbox_ids() & {sandbox, *children} == set(children)


def test_killing_a_subtree_spares_the_rest(server, client):
    root = client.create()
    doomed, spared = client.fork(root, 2)
    below = client.fork(doomed, 2)
    client.call("sandbox.pause", sandbox_id=below[0])
    client.call("sandbox.kill", sandbox_id=doomed)
    assert client.call("sandbox.kill", sandbox_id=doomed, subtree=True) == {"killed": 2}
    assert server.sandbox_ids() & {root, doomed, spared, *below} == {root, spared}


def test_command_streams_takes_input_and_reports_its_end(client):
    sandbox = client.create()
    script = 'echo "$A $PWD $USER" >&2; cat; exit 3'
    command = start(client, sandbox, script, stdin=True, env={"A": "a"}, cwd="/tmp", user="root")
    assert client.read(b"\n", "command.", stream="stderr") == b"a /tmp root\n"
    everything = bytes(range(256)) * 2000
    client.send("command.input", **command, data=encode(everything))
    client.send("command.input", **command, data=encode(b"last"), eof=True)
    output, end = client.finish(command)
    assert (output, end["exit_code"], end["signal"]) == (everything + b"last", 3, None)


def test_command_can_end_by_signal_deadline_or_with_its_sandbox(client):
    sandbox = client.create()
    late = start(client, sandbox, "exec sleep 100", timeout_secs=1)
    for signal, number in [("SIGINT", 2), (9, 9)]:
        command = start(client, sandbox, "exec sleep 100")
        client.call("command.signal", **command, signal=signal)
        assert client.finish(command)[1]["signal"] == number
    assert client.finish(late)[1]["timed_out"]

    command = start(client, sandbox, "exec sleep 100")
    client.call("sandbox.kill", sandbox_id=sandbox)
    end = client.finish(command)[1]
    assert end["exit_code"] is None
    assert "killed" in end["error"]


def test_command_outlives_its_connection_and_attaching_twice_is_once(server, client):
    with Client(server) as first:
        command = start(first, first.create(), "cat", stdin=True)
    listed = client.call("command.list", sandbox_id=command["sandbox_id"])
    assert listed == [{"pid": command["pid"], "args": ["sh", "-c", "cat"], "terminal": False}]
    client.call("command.attach", **command)
    client.call("command.detach", **command)
    client.call("output.subscribe", sandbox_id=command["sandbox_id"])
    client.call("command.input", **command, data=encode(b"unheard\n"))
    client.read(b"unheard\n")
    client.call("command.attach", **command)
    client.call("command.attach", **command)
    client.call("command.input", **command, data=encode(b"once"), eof=True)
    assert client.finish(command)[0] == b"once"


def test_attaching_many_times_amid_output_repeats_nothing(client):
    command = start(client, client.create(), "seq 1000000")
    for _ in range(200):
        client.send("command.attach", **command)
    output = b"".join(map(decode, client.until("command.", lambda event: "data" not in event)[:-1]))
    assert output == b"".join(b"%d\n" % n for n in range(1, 1000001))


def test_command_waits_for_its_slow_caller_and_loses_nothing(private_server):
    size = 100 << 20
    with Client(private_server, slow=True) as slow, Client(private_server) as other:
        sandbox = other.create()
        before = wire.peak_memory_mib(private_server)
        command = start(slow, sandbox, f"head -c {size} /dev/zero")
        other.run(sandbox, "sleep 1")
        assert len(other.call("command.list", sandbox_id=sandbox)) == 1
        received = 0
        while (event := slow.next("command.", **command))["method"] == "command.output":
            received += len(decode(event))
        assert (received, event["exit_code"]) == (size, 0)
        assert wire.peak_memory_mib(private_server) - before < 48


@pytest.mark.skipif(not os.environ.get("SOAK"), reason="it takes six minutes, so `make soak` runs it")
@pytest.mark.timeout(600)
def test_a_caller_that_reads_nothing_for_longer_than_a_ping_takes_is_kept(server):
    with Client(server, slow=True) as slow:
        command = start(slow, slow.create(), f"head -c {64 << 20} /dev/zero")
        time.sleep(330)
        assert len(slow.finish(command)[0]) == 64 << 20


def test_dropped_connection_interrupts_its_code(server, client):
    sandbox = client.create("python")
    client.call("output.subscribe", sandbox_id=sandbox)
    with Client(server) as leaver:
        leaver.send("sandbox.eval", sandbox_id=sandbox, code="print('began', flush=True)\nwhile True: pass")
        client.read(b"began")
    assert client.call("sandbox.eval", sandbox_id=sandbox, code="1")["result"] == "1"


def test_requests_and_subscriptions_are_limited(server, client):
    sandbox = client.create()
    command = start(client, sandbox, "exec sleep 100", stdin=True)
    client.send("command.input", **command, data=encode(bytes(200_000)))
    stuck = [client.send("command.input", **command, data="eA==") for _ in range(1023)]
    assert client.error("session.info")["data"] == {"status": 429}
    with Client(server) as other:
        other.call("command.signal", **command, signal="SIGKILL")
    assert all("closed" in client.reply(number)["error"]["message"] for number in stuck)
    client.finish(command)

    for count in range(1, 1001):
        client.call("output.subscribe", sandbox_ids=[sandbox] * count)
    for node in [client.create() for _ in range(12)]:
        client.call("output.subscribe", root_id=node)
        client.call("tree.subscribe", root_id=node)
    assert client.error("tree.subscribe")["data"] == {"status": 429}


def request(method, **params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


@pytest.mark.parametrize(
    ("message", "code", "cause"),
    [
        ("{", -32700, "malformed JSON"),
        ("", -32700, "malformed JSON"),
        ("[]", -32600, "must be a JSON object"),
        (b"{}", -32600, "must be text"),
        pytest.param(" " * (3 << 20) + "{}", -32600, "1 MiB", id="large"),
        ('{"id": 1, "method": "tree.subscribe"}', -32600, "jsonrpc"),
        ('{"jsonrpc": "2.0", "id": [], "method": "session.info"}', -32600, '"id"'),
        ('{"jsonrpc": "2.0", "id": 1, "method": "sandbox.fork", "params": [1]}', -32602, "JSON object"),
        ('{"jsonrpc": "2.0", "id": 1, "method": "sandbox.fork"}', -32602, "sandbox_id"),
        (request("nope"), -32601, "nope"),
        (request("sandbox.create", snapshot_tag="base", n=0), -32602, '"n"'),
        (request("sandbox.create", snapshot_tag="x"), -32000, "not found"),
        (request("sandbox.kill", sandbox_id="x", subtree=True), -32000, "not found"),
        (request("sandbox.kill", sandbox_id="x", force=True), -32602, "force"),
        (request("command.start", sandbox_id="x", args=[]), -32602, "empty"),
        (request("command.start", sandbox_id="x", args=["true"]), -32000, "not found"),
        (request("command.input", sandbox_id="x", pid=2, data="?"), -32602, "base64"),
        (request("command.signal", sandbox_id="x", pid=2, signal="STOP"), -32602, "SIGINT"),
        (request("terminal.open", sandbox_id="x", cols=80), -32602, "rows"),
        (request("tree.subscribe", root_id="x"), -32000, "not found"),
        (request("tree.subscribe", root_id="x", after_seq=1), -32000, "not found"),
        (request("tree.subscribe", after_seq=-1), -32602, "after_seq"),
        (request("output.subscribe"), -32602, "sandbox_id"),
        (request("output.subscribe", sandbox_id="x", root_id="x"), -32602, "only one"),
        (request("output.subscribe", sandbox_id="x", until="later"), -32602, "caught_up"),
        (request("output.subscribe", root_id="x", until="ended"), -32602, "for one sandbox"),
        (request("output.subscribe", sandbox_ids=[]), -32602, "1 to 1000"),
        (request("output.subscribe", sandbox_id='x"' * 99), -32000, "not found"),
        (request("output.subscribe", root_id="x"), -32000, "not found"),
    ],
)
def test_bad_request_gets_an_error_and_the_connection_goes_on(client, message, code, cause):
    client.socket.send(message)
    error = client.take(lambda _: True)["error"]
    assert error["code"] == code
    assert cause in error["message"]
    assert client.call("session.info")


def test_ids_come_back_exactly_and_a_notification_gets_no_reply(server, client):
    sandbox = client.create()
    for method in ("nope", "sandbox.kill"):
        client.socket.send(
            json.dumps({"jsonrpc": "2.0", "method": method, "params": {"sandbox_id": sandbox}})
        )
    for number in (0, 2**53 - 1, 1.5, 'é"\n'):
        client.socket.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": "session.info"}))
        assert client.take(lambda _: True)["id"] == number
    wait_until(lambda: sandbox not in server.sandbox_ids())


def test_fragments_are_joined_and_pings_answered_amid_output(client):
    client.socket.send(['{"jsonrpc": "2.0", ', " " * 200_000, '"id": 77, "method": "session.info"}'])
    assert "result" in client.reply(77)
    command = start(client, client.create(), "head -c 20M /dev/zero")
    for _ in range(20):
        assert client.socket.ping().wait(60)
    assert client.finish(command)[0] == bytes(20 << 20)


def test_shutdown_is_clean_with_work_under_way(private_server):
    with Client(private_server) as client, Client(private_server, slow=True) as stuck:
        sandbox = client.create()
        stuck.send("command.start", sandbox_id=client.create(), args=["yes"])
        client.call("output.subscribe", sandbox_id=sandbox)
        client.call("tree.subscribe", activity=True)
        client.run(sandbox, "sleep 1")
        client.send("sandbox.exec", sandbox_id=sandbox, args=["sleep", "100"])
        client.call("terminal.open", sandbox_id=sandbox, cols=80, rows=24)
        private_server.stop()
        with pytest.raises(ConnectionClosed):
            client.take(lambda _: False)


def test_shutdown_is_clean_with_requests_still_unread(private_server):
    """What is on its way in must not be served by a core that has closed."""
    request = json.dumps(
        {"jsonrpc": "2.0", "method": "tree.subscribe", "params": {"activity": True}}
    ).encode()
    frames = (bytes([0x81, 0x80 | len(request), 0, 0, 0, 0]) + request) * 10_000

    def send_many(connection):
        with suppress(OSError):
            for _ in range(100):
                connection.sendall(frames)

    with Client(private_server) as busy, Client(private_server) as other, ThreadPoolExecutor() as pool:
        pool.submit(send_many, busy.socket.socket)
        for _ in range(20):
            other.call("session.info")
        private_server.stop()


def test_examples_in_the_manual_print_what_it_says(server):
    examples = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)
    printed = re.findall(r"```text\n(.*?)```", MANUAL, re.DOTALL)
    env = {"COPPICE_URL": server.url, "COPPICE_API_KEY": server.key}
    ran = subprocess.run(
        [sys.executable, "-c", "\n".join(examples)],
        env=env,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    assert printed
    assert (ran.stderr, ran.stdout) == ("", "".join(printed))
