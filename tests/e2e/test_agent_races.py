"""Clients that leave, and sandboxes and servers that end, in the middle of a request."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from support import wait_until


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
