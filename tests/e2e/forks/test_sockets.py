"""Sockets beyond what programs/carried_*sockets.c check in one family of forks."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one, output_of, scenarios_of, start_scenario

GENERATIONS = 8

REFUSALS = {
    "unix_request_not_yet_accepted": "written to or closed before being accepted",
    "large_tcp_request_not_yet_accepted": "more than 128 KiB were sent to a connection",
    "urgent_byte_not_yet_passed": "urgent data",
    "member_for_one_source": "for some sources only",
    "message_with_credentials": "messages with credentials",
    "datagram_peer_connected_elsewhere": "whose peer is connected to a third",
}

# Accepts one client at each address, and then does as each line says.
INSIDE = """
import socket, sys
listeners = [socket.create_server(("127.0.0.1", 8000))]
listeners.append(socket.create_server("\\0door", family=socket.AF_UNIX))
print("listening", flush=True)
accepted = [listener.accept()[0] for listener in listeners]
print("accepted", flush=True)

def echo(connection):
    try:
        connection.sendall(connection.recv(100).upper())
        return "echoed"
    except OSError as error:
        return type(error).__name__

def has_client(listener):
    listener.setblocking(False)
    try:
        return bool(listener.accept())
    except BlockingIOError:
        return False

for line in sys.stdin:
    print(*eval(line), flush=True)
"""

# Connects twice to each address, so that the second connection waits to be accepted.
OUTSIDE = """
import socket, sys
connections = []
for family, address in 2 * [(socket.AF_INET, ("127.0.0.1", 8000)), (socket.AF_UNIX, "\\0door")]:
    connections.append(socket.socket(family))
    connections[-1].connect(address)
print("connected", flush=True)
sys.stdin.readline()
for connection in connections[:2]:
    connection.sendall(b"still here")
print([connection.recv(100).decode() for connection in connections[:2]])
"""

EMPTY_DATAGRAM = """
import socket
sender, receiver = socket.socketpair(type=socket.SOCK_DGRAM)
for datagram in b"one", b"", b"two":
    sender.send(datagram)
print("sent", flush=True)
input()
print([receiver.recv(9, socket.MSG_DONTWAIT) for _ in range(3)], flush=True)
input()
"""


@pytest.mark.parametrize("scenario", scenarios_of("carried_busy_sockets"))
def test_traffic_survives_a_branch_in_each_generation(server, scenario):
    sandbox = Sandbox.create()
    running = start_scenario(sandbox, "carried_busy_sockets", scenario)
    for generation in range(GENERATIONS):
        child = fork_one(sandbox)
        assert running.ask("") == "passed", f"generation {generation}"
        sandbox, running = child, running.within(child)
    assert running.ask("") == "passed"


@pytest.mark.parametrize("scenario", scenarios_of("refused_sockets"))
def test_a_refused_socket_is_named_and_unharmed(server, scenario):
    source = Sandbox.create()
    running = start_scenario(source, "refused_sockets", scenario)

    reply = server.request("POST", f"/v1/sandboxes/{source.sandbox_id}/branch", {})

    assert reply.status == 409
    for words in (f"process {running.pid} (refused_sockets)", "descriptor ", REFUSALS[scenario]):
        assert words in reply.json()["error"]
    assert running.ask("") == "passed"


def test_an_empty_datagram_behind_others_is_never_dropped(server):
    source = Sandbox.create()
    source.files.write("queue_up.py", EMPTY_DATAGRAM)
    running = Conversation.start(source, "exec python3 queue_up.py")
    assert running.line() == "sent"

    child = fork_one(source)
    again = server.request("POST", f"/v1/sandboxes/{source.sandbox_id}/branch", {})

    assert again.status == 409
    assert "empty datagram" in again.json()["error"]
    assert running.ask("") == running.within(child).ask("") == "[b'one', b'', b'two']"
    assert output_of(fork_one(source), "echo works") == "works\n"


def descendants_of(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):
            for child in children.read_text().split():
                yield child
                yield from descendants_of(child)


def host_pid_in(server, sandbox):
    namespace = output_of(sandbox, "readlink /proc/self/ns/net").strip()
    for pid in descendants_of(server.pid):
        with suppress(OSError):
            if os.readlink(f"/proc/{pid}/ns/net") == namespace:
                return pid
    raise AssertionError(f"no process of the server is in {namespace}")


def test_a_connection_from_outside_stays_up_in_the_source_and_is_reset_in_a_child(server):
    source = Sandbox.create()
    source.files.write("inside.py", INSIDE)
    inside = Conversation.start(source, "exec python3 inside.py")
    assert inside.line() == "listening"
    as_owner = [] if os.geteuid() == 0 else ["--user", "--preserve-credentials"]
    enter = ["nsenter", "--target", host_pid_in(server, source), *as_owner, "--net"]

    with subprocess.Popen(
        [*enter, sys.executable, "-c", OUTSIDE], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as outside:
        try:
            assert outside.stdout.readline() == "connected\n"
            assert inside.line() == "accepted"

            in_child = inside.within(fork_one(source))

            assert in_child.ask("map(echo, accepted)") == "ConnectionResetError ConnectionResetError"
            assert in_child.ask("map(has_client, listeners)") == "False False"
            assert inside.ask("map(has_client, listeners)") == "True True"
            inside.say("map(echo, accepted)\n")
            assert outside.communicate("\n")[0] == "['STILL HERE', 'STILL HERE']\n"
        finally:
            outside.kill()


@pytest.mark.parametrize(("family", "protocol"), [("AF_INET", "IPPROTO_MPTCP"), ("AF_INET6", "IPPROTO_SCTP")])
def test_protocols_that_cannot_be_carried_are_absent(server, family, protocol):
    create = f"from socket import *; socket({family}, SOCK_STREAM, {protocol})"
    assert "Protocol not supported" in output_of(Sandbox.create(), f"python3 -c '{create}' 2>&1 || true")
