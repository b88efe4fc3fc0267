"""The WebSocket generation of E2B's SDKs: the two clients, then by hand what they cannot show."""

import itertools
import json
import os
import re
import signal
import sys
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import rpc
from support import NODE_22, wait_until
from wildcard import run_client
from wire import addressed_to, api_key, create, dial, head, peak_memory_mib

HERE = Path(__file__).parents[1]
LEGACY_PYTHON = Path(sys.prefix).parent / "clients/python-0.17/bin/python"
MIB = 1 << 20


def host_of(sandbox):
    return "49982-{sandboxID}-{clientID}.sbx.localhost".format(**sandbox)


def control(server, sandbox, action, body=None):
    return server.request("POST", f"/sandboxes/{sandbox['sandboxID']}/{action}", body, api_key(server))


class Client(rpc.Client):
    def __init__(self, server, sandbox, slow=False):
        options = {"max_queue": 1 if slow else None, "max_size": None, "ping_interval": None}
        self.opening = connect(f"ws://{host_of(sandbox)}/ws", sock=dial(server), close_timeout=0.1, **options)
        self.ids = itertools.count(1)
        self.unread = []

    def send(self, method, params):
        number = next(self.ids)
        self.socket.send(json.dumps({"jsonrpc": "2.0", "method": method, "params": params, "id": number}))
        return number

    def ask(self, method, *params):
        reply = self.reply(self.send(method, params))
        assert "result" in reply, reply
        return reply["result"]

    def refusal(self, method, *params):
        return self.reply(self.send(method, params))["error"]["message"]

    def follow(self, name):
        return [self.ask("process_subscribe", event, name) for event in ("onStdout", "onExit")]

    def start(self, name, script):
        subscriptions = self.follow(name)
        assert self.ask("process_start", name, script, {}, "") == name
        return subscriptions

    def result(self, subscription):
        return self.next("", subscription=subscription)["result"]


def sleepers(server, sandbox):
    script = "grep -lx sleep /proc/*/comm | wc -l"
    path = f"/v1/sandboxes/{sandbox['sandboxID']}/exec"
    return int(server.call("POST", path, {"args": ["sh", "-c", script]})["stdout"])


def test_python_0_17_needs_only_the_variables(server):
    run_client(server, LEGACY_PYTHON, HERE / "legacy_sdk.py")


def test_js_0_16_needs_only_the_variables(server):
    assert "# pass 6" in run_client(
        server, NODE_22, "--test", "--test-force-exit", HERE / "legacy_sdk.test.js"
    )


def test_only_a_sandboxs_own_client_id_opens_it(server):
    sandbox = create(server)
    child = control(server, sandbox, "fork").json()[0]["sandbox"]
    own = sandbox["clientID"]
    assert re.fullmatch("[a-z0-9]{32}", own)
    assert own not in sandbox["envdAccessToken"] + sandbox["trafficAccessToken"]
    assert len(host_of(sandbox).partition(".")[0]) <= 63
    assert server.request("GET", "/file?path=/etc/passwd", headers={"Host": host_of(sandbox)}).status == 200

    wrong = [sandbox | {"clientID": given} for given in ("", own[:-1], own + "0", child["clientID"])]
    for impostor in [*wrong, child | {"clientID": own}]:
        with pytest.raises(InvalidStatus, match="401"), Client(server, impostor):
            pass
        for method in "GET", "POST":
            assert (
                server.request(method, "/file?path=/etc/passwd", headers={"Host": host_of(impostor)}).status
                == 401
            )
    assert server.request("GET", "/file?path=/etc/passwd", headers=addressed_to(sandbox, 49982)).status == 401

    with rpc.Client(server) as native:
        viewer = {"X-API-Key": native.call("session.info")["view_key"]}
    for path in "/sandboxes", "/v2/sandboxes", f"/sandboxes/{sandbox['sandboxID']}":
        assert server.request("GET", path, headers=viewer).status == 403


def test_the_client_id_and_processes_outlast_a_pause_and_a_restart(private_server):
    server = private_server
    sandbox = create(server)
    with Client(server, sandbox) as client:
        stdout, exit_ = client.start("echo", "read first; echo ready; read second; echo $first $second")
        client.ask("process_stdin", "echo", "before\n")
        assert client.result(stdout)["line"] == "ready"
        assert control(server, sandbox, "pause").status == 204
        assert client.result(exit_) == -1
        assert "paused" in client.refusal("filesystem_list", "/")
    with pytest.raises(InvalidStatus, match="502"), Client(server, sandbox):
        pass
    assert control(server, sandbox, "refreshes").status == 404

    server.restart()
    assert control(server, sandbox, "connect").json()["clientID"] == sandbox["clientID"]
    with Client(server, sandbox) as client:
        stdout, _ = client.follow("echo")
        client.ask("process_stdin", "echo", "after\n")
        assert client.result(stdout)["line"] == "before after"

        client.start("sleeper", "sleep 1000")
        client.ask("filesystem_subscribe", "watchDir", "/tmp")
        client.result(client.ask("codeSnippet_subscribe", "scanOpenedPorts"))
        server.stop()  # which must be clean, with all of these open


def test_a_request_wakes_a_sandbox_that_has_auto_resume(server):
    sandbox = create(server, autoPause=True, autoResume={"enabled": True})
    assert control(server, sandbox, "pause").status == 204
    with Client(server, sandbox) as client:
        assert "root:" in client.ask("filesystem_read", "/etc/passwd")


def test_a_refresh_only_extends_the_deadline(server):
    sandbox = create(server, timeout=5)

    def end_after(duration):
        before = datetime.now(UTC)
        assert control(server, sandbox, "refreshes", {"duration": duration}).status == 204
        detail = server.request("GET", f"/sandboxes/{sandbox['sandboxID']}", headers=api_key(server)).json()
        end = datetime.fromisoformat(detail["endAt"])
        assert (end - before).total_seconds() > max(duration, 15) - 1
        return end

    assert end_after(0) < end_after(600) == end_after(0)
    assert control(server, sandbox, "refreshes", {"duration": -1}).status == 400


def test_a_process_ends_with_its_last_subscription_but_not_in_a_child(server):
    sandbox = create(server)
    with Client(server, sandbox) as second:
        stdout, exit_ = second.follow("shared")
        with Client(server, sandbox) as first:
            first.start("shared", "cat")
            first.start("own", "setsid sleep 1000 & wait")
            first.ask("terminal_subscribe", "onData", "own")
            first.ask("terminal_start", "own", 80, 24, None, "sleep 1000", None)
            wait_until(lambda: sleepers(server, sandbox) == 2)
            child = control(server, sandbox, "fork").json()[0]["sandbox"]
        wait_until(lambda: sleepers(server, sandbox) == 0)
        with Client(server, child) as visitor:
            visitor.ask("filesystem_list", "/")
        assert sleepers(server, child) == 2

        assert second.ask("process_unsubscribe", exit_) is True
        second.ask("process_stdin", "shared", "alive\n")
        assert second.result(stdout)["line"] == "alive"
        second.ask("process_unsubscribe", stdout)
        wait_until(lambda: "error" in second.reply(second.send("process_stdin", ["shared", ""])))


def test_a_client_that_leaves_during_a_start_leaves_no_process(server):
    sandbox = create(server)
    with Client(server, sandbox) as client:
        subscription = client.ask("process_subscribe", "onExit", "brief")
        starts = [client.send("process_start", ["brief", "sleep 1000"]) for _ in range(2)]
        client.send("process_unsubscribe", [subscription])
        assert [client.reply(start)["result"] for start in starts] == ["brief"] * 2
    with rpc.Client(server) as native:
        wait_until(lambda: not native.call("command.list", sandbox_id=sandbox["sandboxID"]))


def test_lines_and_characters_arrive_whole_and_before_the_exit(server):
    with Client(server, create(server)) as client:
        script = r"printf 'a\303'; read; printf '\251\n\n\377\n'; yes é | head -n 1500000 | tr -d '\n'"
        stdout, exit_ = client.start("p", script)
        client.ask("process_stdin", "p", "\n")
        *lines, last = client.until("process_", lambda event: event["subscription"] == exit_)
        assert last["result"] == 0
        assert {line["subscription"] for line in lines} == {stdout}
        texts, times = ([line["result"][key] for line in lines] for key in ("line", "timestamp"))
        assert texts[:3] == ["aé", "", "\ufffd"]
        assert len(texts) > 4
        assert "".join(texts[3:]) == "é" * 1500000
        assert times == sorted(set(times))

        data = client.ask("terminal_subscribe", "onData", "t")
        client.ask("terminal_start", "t", 80, 24, {}, r"stty -echo; printf 'a\303'; read; printf '\251'", "")
        assert client.result(data) == "a"
        client.ask("terminal_data", "t", "\n")
        assert client.result(data) == "é"


def test_a_slow_client_holds_its_process_back_and_loses_nothing(private_server):
    sandbox = create(private_server)
    with Client(private_server, sandbox, slow=True) as client:
        before = peak_memory_mib(private_server)
        client.follow("never started")  # is held back with the rest
        stdout, _ = client.start("p", "yes $(printf '%0100000d' 7) | head -n 700; touch /tmp/done")
        probe = {"args": ["sh", "-c", "sleep 2; test -e /tmp/done"]}
        assert (
            private_server.call("POST", f"/v1/sandboxes/{sandbox['sandboxID']}/exec", probe)["exit_code"] == 1
        )
        assert all(client.result(stdout)["line"] == "7".zfill(100000) for _ in range(700))
        assert peak_memory_mib(private_server) < before + 40


def test_files_have_their_mode_and_their_limit(server):
    with Client(server, create(server)) as client:
        client.ask("filesystem_write", "/tmp/empty", "")
        assert (
            client.ask("filesystem_read", "/tmp/empty")
            == client.ask("filesystem_readBase64", "/tmp/empty")
            == ""
        )
        client.ask("filesystem_writeBase64", "/tmp/full", rpc.encode(bytes(16 * MIB)))
        assert client.ask("filesystem_readBase64", "/tmp/full") == rpc.encode(bytes(16 * MIB))
        assert "limit of 16 MiB" in client.refusal("filesystem_write", "/tmp/full", "x" * (16 * MIB + 1))
        stdout, _ = client.start("p", "echo >>/tmp/full; stat -c '%a %U %s' /tmp/full")
        assert client.result(stdout)["line"] == f"755 user {16 * MIB + 1}"
        assert "limit of 16 MiB" in client.refusal("filesystem_read", "/tmp/full")

        # JS puts the ID first and Python last. JS's own 10 seconds are too few for this on a busy machine.
        request = {"id": "js", "method": "filesystem_write", "params": ["/tmp/x", "x" * 32 * MIB]}
        client.socket.send(json.dumps(request, separators=(",", ":")))
        assert "limit of 32 MiB" in client.reply("js")["error"]["message"]


def test_bad_requests_name_their_cause(server):
    with Client(server, create(server)) as client:
        client.follow("taken")
        for cause, *request in [
            ("unknown method", "process_dance"),
            ('"cmd" is required', "process_start", "p"),
            ('"id" must be', "process_start", "", "true"),
            ('"id" must be', "process_kill", "p" * 257),
            ('"cmd" cannot hold NUL', "process_start", "p", "true\0"),
            ('"envVars" cannot hold NUL', "process_start", "p", "true", {"A\0": "a"}),
            ('"envVars" must', "process_start", "p", "true", {"A": 1}),
            ("at most 1 params", "process_kill", "p", "q"),
            ("no event", "terminal_subscribe", "onStderr", "t"),
            ("already has", "process_subscribe", "onExit", "taken"),
            ("was not found", "process_unsubscribe", "x"),
            ('"cols" must be', "terminal_start", "t", 0, 24),
            ("cwd '/missing'", "terminal_start", "t", 80, 24, {}, None, "/missing"),
            ("is not running", "terminal_resize", "t", 80, 24),
            ('"path" cannot hold NUL', "filesystem_remove", "/tmp\0/x"),
            ("'/tmp/no' does not exist", "filesystem_write", "/tmp/no/file", "text"),
            ("not valid base64", "filesystem_writeBase64", "/tmp/x", "?"),
            ("/etc/passwd", "filesystem_makeDir", "/etc/passwd"),
            ("/missing", "filesystem_subscribe", "watchDir", "/missing"),
            ("longer than", "filesystem_subscribe", "watchDir", "/" * 5000),
            ("must be scanOpenedPorts", "codeSnippet_subscribe", "other"),
        ]:
            assert cause in client.refusal(*request), request
        assert (
            "must be an array"
            in client.reply(client.send("filesystem_list", {"path": "/"}))["error"]["message"]
        )
        assert client.ask("process_kill", "unknown") is None


@contextmanager
def agent_stopped(server, sandbox):
    """So that requests stay under way."""
    pid = server.call("GET", f"/v1/sandboxes/{sandbox['sandboxID']}")["pid"]
    os.kill(pid, signal.SIGSTOP)
    yield
    os.kill(pid, signal.SIGCONT)


def test_a_connections_subscriptions_and_requests_are_limited(server):
    sandbox = create(server)
    with Client(server, sandbox) as client, Client(server, sandbox) as other:
        asked = [client.send("process_subscribe", ["onExit", f"p{n}"]) for n in range(1024)]
        subscriptions = [client.reply(number)["result"] for number in asked]
        assert "at most 1024 subscriptions" in client.refusal("process_subscribe", "onExit", "more")
        assert client.ask("process_unsubscribe", subscriptions[0])
        assert client.ask("process_subscribe", "onExit", "more")

        other.start("cat", "exec cat")
        with agent_stopped(server, sandbox):
            asked = [other.send("process_stdin", ["cat", "x"]) for _ in range(1024)]
            assert "at most 1024 requests" in other.refusal("filesystem_list", "/")
        assert all("result" in other.reply(number) for number in asked)
        assert other.ask("filesystem_list", "/")


def sparse_file(server, sandbox, size, path="/tmp/zeros"):
    server.call(
        "POST", f"/v1/sandboxes/{sandbox['sandboxID']}/exec", {"args": ["truncate", "-s", size, path]}
    )


def test_a_connections_files_under_way_are_limited(server):
    sandbox = create(server)
    sparse_file(server, sandbox, "17M")  # so each read holds its 16 MiB, and needs no large reply
    with Client(server, sandbox) as client:
        with agent_stopped(server, sandbox):
            asked = [client.send("filesystem_read", ["/tmp/zeros"]) for _ in range(12)]
            client.follow("something that needs no agent")
        errors = [client.reply(number)["error"]["message"] for number in asked]
        assert 1 <= sum("at most 128 MiB of files under way" in error for error in errors) <= 5
        assert "limit of 16 MiB" in client.refusal("filesystem_read", "/tmp/zeros")


def test_a_connection_that_leaves_its_replies_unread_is_closed(server):
    sandbox = create(server)
    upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": 13}
    opening = head("GET", "/ws", upgrade | {"Sec-WebSocket-Key": "a" * 22 + "=="})
    read = b'{"jsonrpc": "2.0", "id": 1, "method": "filesystem_read", "params": ["/tmp/zeros"]}'
    with Client(server, sandbox) as client, dial(server) as stalled:
        sparse_file(server, sandbox, "15M")
        stalled.sendall(opening.replace(b"test", host_of(sandbox).encode(), 1))
        assert stalled.recv(1000).startswith(b"HTTP/1.1 101 ")
        # JSON takes six bytes for a NUL, so three of these replies are more than 256 MiB.
        stalled.sendall((bytes([0x81, 0x80 | len(read)]) + bytes(4) + read) * 4)
        assert stalled.recv(1)
        sparse_file(server, sandbox, "17M", "/tmp/larger")
        client.refusal("filesystem_read", "/tmp/larger")  # which ends after those
        received = bytearray()
        while not received.endswith(b"the client reads too slowly"):
            received += (piece := stalled.recv(MIB))
            assert piece
            assert len(received) < 64 * MIB
