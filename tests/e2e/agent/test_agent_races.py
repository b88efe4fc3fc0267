"""Clients that leave, and sandboxes and servers that end, in the middle of a request."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Sandbox

from support import wait_until

pytestmark = pytest.mark.core


def create(server, tag="python"):
    return server.call("POST", "/v1/sandboxes", {"snapshot_tag": tag})[0]["id"]


def begin_request(server, path, body):
    """Sends a request and leaves its answer unread."""
    payload = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nHost: {server.address}\r\nAuthorization: Bearer {server.key}\r\n"
    connection = socket.create_connection(("127.0.0.1", server.port))
    connection.sendall(f"{head}Content-Length: {len(payload)}\r\n\r\n{payload}".encode())
    return connection


def test_children_that_nobody_waits_for_are_killed(server):
    source = create(server)
    others = server.sandbox_ids()
    with begin_request(server, f"/v1/sandboxes/{source}/fork", {"n": 1000}):
        wait_until(lambda: server.sandbox_ids() - others)
    wait_until(lambda: server.sandbox_ids() == others)
    query = """
        SELECT DISTINCT end_reason FROM ancestry JOIN nodes ON id = descendant_id
        WHERE ancestor_id = ? ORDER BY distance"""
    reasons = [("its fork is complete",), ("the request for it was cancelled",)]
    wait_until(lambda: server.sql(query, source) == reasons)


def test_a_kill_answers_every_request_in_flight(private_server):
    server = private_server
    requests = [
        ("fork", {"n": 3}),
        ("fork", {}),
        ("branch", {}),
        ("exec", {"args": ["sleep", "600"], "timeout_secs": 600}),
        ("eval", {"code": "import time; time.sleep(600)"}),
        ("eval", {"code": "1"}),
    ]
    delays = random.Random(1)
    with ThreadPoolExecutor(len(requests)) as pool:
        for _ in range(15):
            path = f"/v1/sandboxes/{create(server)}"
            replies = [pool.submit(server.request, "POST", f"{path}/{verb}", body) for verb, body in requests]
            time.sleep(delays.uniform(0, 0.08))
            server.call("DELETE", path)
            for reply in (future.result() for future in replies):
                assert reply.status in (200, 201, 404), reply.body

    # A fork that was answered as a success has whole children.
    for child in server.sandbox_ids():
        assert server.call("POST", f"/v1/sandboxes/{child}/exec", {"args": ["true"]})["exit_code"] == 0


def test_a_stop_in_the_middle_of_work_leaves_nothing_running(private_server):
    server = private_server
    source = create(server)
    with (
        begin_request(server, f"/v1/sandboxes/{source}/eval", {"code": "while True: pass"}),
        begin_request(server, f"/v1/sandboxes/{source}/fork", {"n": 500}),
        begin_request(server, f"/v1/sandboxes/{source}/branch", {}),
    ):
        wait_until(lambda: len(server.sandbox_ids()) > 1)
        server.stop()
    assert server.sql("SELECT DISTINCT state FROM nodes WHERE kind = 'sandbox'") == [("ended",)]


def test_output_flows_while_a_large_capture_is_being_written(server):
    source = Sandbox.create("base")
    code = (
        "import itertools, os, time; held = os.urandom(1 << 20) * 400\n"
        "for n in itertools.count(): print(n, flush=True); time.sleep(0.002)"
    )
    source.commands.run(f"exec python3 -c '{code}'", background=True, timeout=0)

    def numbers(sandbox, before=2**62):
        query = "SELECT text FROM output WHERE sandbox_id = ? AND sequence < ? ORDER BY sequence"
        text = "".join(row[0] for row in server.sql(query, sandbox.sandbox_id, before))
        return [int(line) for line in text.split("\n")[:-1] if line]

    wait_until(lambda: numbers(source))
    (child,) = source.fork()
    first_in_child = wait_until(lambda: numbers(child))[0]
    query = "SELECT min(sequence) FROM events JOIN nodes ON id = node_id WHERE parent_id = ?"
    before_it_was_written = numbers(source, server.sql(query, source.sandbox_id)[0][0])

    assert first_in_child in before_it_was_written
    assert before_it_was_written == list(range(len(before_it_was_written)))
