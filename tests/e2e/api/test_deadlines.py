"""Slow clients, too many of them, and builds that never end. The server's clock skips the waiting."""

import http.client
import mmap
import select
import subprocess
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest

import wire
from building import announce, control
from harness import Server, scratch_folder, wait_until

DESCRIPTORS = 1000
MAX_CONNECTIONS = DESCRIPTORS // 2
NEVER_READS = """
import socket, sys, time
listener = socket.create_server(("", 8000))
print(flush=True)
connection, _ = listener.accept()
if sys.argv[1] == "tunnel":
    connection.sendall(b"HTTP/1.1 101 OK\\r\\nConnection: Upgrade\\r\\nUpgrade: websocket\\r\\n\\r\\n")
time.sleep(1000)
"""


class SkippingServer(Server):
    def __init__(self, folder, **variables):
        library, clock = folder / "skipping_clock.so", folder / "skipped"
        source = Path(__file__).parents[1] / "programs/skipping_clock.c"
        subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
        clock.write_bytes(bytes(8))
        with clock.open("r+b") as file:
            self.skipped = memoryview(mmap.mmap(file.fileno(), 8)).cast("q")
        env = {"SKIPPED_SECONDS_FILE": str(clock)} | variables
        prefix = ["prlimit", f"--nofile={DESCRIPTORS}", "env", f"LD_PRELOAD={library}"]
        super().__init__(folder / "data", env=env, prefix=prefix)

    def leap(self, seconds, times=1):
        """A request wakes the loop after each leap."""
        with closing(http.client.HTTPConnection(self.address)) as client:
            for _ in range(times):
                self.skipped[0] += seconds
                client.request("GET", "/healthz")
                client.getresponse().read()

    def live_through(self, seconds):
        """One at a time, since connections count the ticks that the server was awake for."""
        self.leap(1, times=seconds)


@pytest.fixture(scope="module")
def skipping_server(server):
    """The shared server has built the image."""
    with scratch_folder() as folder, SkippingServer(folder) as running:
        yield running


@pytest.fixture
def timed(skipping_server):
    yield skipping_server
    skipping_server.kill_sandboxes()


def server_side(server, connection):
    """What `ss` says of the server's end while it is established: unread bytes, unsent ones and more."""
    ends = f"sport = :{server.port} and dport = :{connection.getsockname()[1]}"
    return subprocess.check_output(["ss", "-Htno", "state", "established", ends], text=True).split()


def live_until_closed(server, connection, seconds, each_second=lambda: None):
    """Fails if the server still serves the connection a little after so many seconds."""
    for _ in range(seconds + 10):
        with suppress(ConnectionError):
            each_second()
        server.leap(1)
        if select.select([connection], [], [], 0)[0]:
            return wire.read_to_end(connection)
    raise AssertionError("the connection is still open")


def post_head(server, length):
    headers = {"Authorization": f"Bearer {server.key}", "Content-Length": length, "Expect": "100-continue"}
    return wire.head("POST", "/v1/sql", headers)


def start_post(server, length):
    """A connection whose body the server is waiting for."""
    connection = wire.dial(server)
    connection.sendall(post_head(server, length))
    assert connection.recv(100).startswith(b"HTTP/1.1 100 ")
    return connection


def send_until_blocked(connection):
    connection.settimeout(0.3)
    with pytest.raises(TimeoutError):
        for _ in range(4096):
            connection.sendall(bytes(1 << 16))


def assert_dropped_after_640_seconds(server, connection):
    server.live_through(300)
    assert server_side(server, connection)
    server.live_through(340)
    # Buffers may have gone on filling for a while, which starts the count again.
    wait_until(
        lambda: server.live_through(20) or not server_side(server, connection), "the server to give up"
    )


@pytest.mark.parametrize("opening", [b"", b"\x16\x03\x01"], ids=["plain", "tls"])
def test_a_client_that_never_asks_is_closed(timed, opening):
    with wire.dial(timed) as connection:
        connection.sendall(opening)
        assert b"HTTP" not in live_until_closed(timed, connection, 30)


def test_a_head_that_trickles_is_refused(timed):
    with wire.dial(timed) as connection:
        connection.sendall(b"GET / HTTP/1.1\r\nSlow: ")
        reply = live_until_closed(timed, connection, 30, lambda: connection.sendall(b"x"))
    assert reply.startswith(b"HTTP/1.1 408 ")
    assert b"head took more than 30 seconds" in reply


@pytest.mark.parametrize("each_second", [b"", b" "], ids=["stalls", "trickles"])
def test_a_body_that_is_too_slow_is_refused(timed, each_second):
    with start_post(timed, 10_000) as connection:
        reply = live_until_closed(timed, connection, 120, lambda: connection.sendall(each_second))
    assert reply.startswith(b"HTTP/1.1 408 ")
    assert b"body stalled" in reply


def test_a_body_that_keeps_coming_may_take_its_time(timed):
    body = b'{"sql": "SELECT 1"}'.ljust(30 * 1024)
    with start_post(timed, len(body)) as connection:
        for start in range(0, len(body), 1024):
            timed.live_through(10)
            connection.sendall(body[start : start + 1024])
        assert connection.recv(100).startswith(b"HTTP/1.1 200 ")


def test_an_idle_connection_outlasts_the_sdks_pool_and_is_then_closed(timed):
    with closing(http.client.HTTPConnection(timed.address)) as client:
        client.request("GET", "/healthz")
        client.getresponse().read()
        wait_until(lambda: "keepalive" in str(server_side(timed, client.sock)), "TCP's keep-alive")
        assert_dropped_after_640_seconds(timed, client.sock)


def test_a_reply_that_is_never_read_is_given_up(timed):
    body = wire.shell("exec yes")
    headers = wire.signed_for(wire.create(timed, timeout=86400)) | wire.STREAM_TYPE
    with wire.dial(timed) as connection:
        connection.sendall(wire.head("POST", wire.START, headers | {"Content-Length": len(body)}) + body)
        wait_until(lambda: int(server_side(timed, connection)[1]), "the reply to back up")
        assert_dropped_after_640_seconds(timed, connection)


@pytest.mark.parametrize(
    ("kind", "method", "headers"),
    [
        ("upload", "POST", {"Content-Length": 1 << 40}),
        ("tunnel", "GET", {"Connection": "Upgrade", "Upgrade": "websocket"}),
    ],
)
def test_what_a_sandbox_never_reads_does_not_hold_a_connection_for_ever(timed, kind, method, headers):
    sandbox = wire.create(timed, timeout=86400)
    script = 'python3 -c "$0" "$1" > ready 2> /dev/null & until [ -s ready ]; do sleep 0.02; done'
    timed.call(
        "POST",
        f"/v1/sandboxes/{sandbox['sandboxID']}/exec",
        {"args": ["sh", "-c", script, NEVER_READS, kind]},
    )
    with wire.dial(timed) as connection:
        connection.sendall(wire.head(method, "/", wire.addressed_to(sandbox, 8000) | headers))
        assert kind == "upload" or connection.recv(100).startswith(b"HTTP/1.1 101 ")
        send_until_blocked(connection)
        assert_dropped_after_640_seconds(timed, connection)


def test_a_client_beyond_the_limit_is_told_so_at_once(timed):
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS + 1):
            connection = stack.enter_context(wire.dial(timed))
            connection.sendall(post_head(timed, 2))
            if not (reply := connection.recv(1000)).startswith(b"HTTP/1.1 100 "):
                break
        assert reply.startswith(b"HTTP/1.1 503 ")
        assert b"limit of connections" in reply
    wait_until(lambda: timed.request("GET", "/healthz").status == 200, "the connections to be released")


def test_clients_that_ask_nothing_give_way_to_one_that_does(timed):
    with ExitStack() as stack:
        busy = stack.enter_context(start_post(timed, 2))
        idle = [stack.enter_context(wire.dial(timed)) for _ in range(MAX_CONNECTIONS)]
        timed.live_through(4)
        assert timed.request("GET", "/healthz").status == 200
        assert idle[0].recv(1) == b""
        busy.sendall(b"{}")
        assert b'"sql\\" is required' in busy.recv(1000)


@pytest.mark.parametrize(
    ("recipe", "minutes", "reason"),
    [
        (
            {"steps": [{"type": "RUN", "args": ["echo wait$((1+1)); sleep 1000"]}]},
            60,
            "end within 60 minutes",
        ),
        ({"readyCmd": "echo wait$((1+1)); sleep 1000"}, 10, "become ready within 10 minutes"),
    ],
    ids=["step", "ready"],
)
def test_a_build_that_never_ends_fails_at_its_deadline(timed, recipe, minutes, reason):
    path = announce(timed)
    assert control(timed, "POST", f"/v2{path}", {"fromTemplate": "base", **recipe}).status == 202

    def status():
        return control(timed, "GET", f"{path}/status").json()

    wait_until(lambda: "wait2" in str(status()), "the command to start")
    timed.leap(minutes * 30)
    assert status()["status"] == "building"
    timed.leap(minutes * 30)
    wait_until(lambda: status()["status"] == "error", "the build to fail")
    assert f"it did not {reason}: wait2" in status()["reason"]["message"]
