"""An HTTP client light enough that the figures are the server's: one thread, raw sockets, no pool."""

import json
import re
import selectors
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from bench.measure import BenchError
from harness import REQUEST_LIMIT_S, Server

CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)


@dataclass
class Answer:
    json: Any
    arrived: float  # on the perf_counter clock


def _parse(received: bytearray) -> Answer | None:
    head, blank_line, body = received.partition(b"\r\n\r\n")
    if not blank_line:
        return None
    length = CONTENT_LENGTH.search(head)
    if length and len(body) < int(length[1]):
        return None
    if not length or not head.startswith(b"HTTP/1.1 2"):
        raise BenchError(f"unexpected reply: {received.decode(errors='replace')}")
    return Answer(json.loads(body), time.perf_counter())


def post_all(server: Server, paths: Sequence[str], body: object) -> list[Answer]:
    """Posts to every path at once, each on a new connection. Answers come in the order of their arrival."""
    payload = json.dumps(body)
    rest = (
        f"HTTP/1.1\r\nHost: {server.address}\r\nAuthorization: Bearer {server.key}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(payload)}\r\n\r\n{payload}"
    )
    address = ("127.0.0.1", server.port)
    answers: list[Answer] = []
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        for path in paths:
            connection = stack.enter_context(socket.socket())
            connection.connect(address)
            connection.sendall(f"POST {path} {rest}".encode())
            selector.register(connection, selectors.EVENT_READ, (connection, bytearray()))

        while len(answers) < len(paths):
            ready = selector.select(REQUEST_LIMIT_S)
            if not ready:
                raise BenchError(f"no reply in {REQUEST_LIMIT_S} s")
            for key, _ in ready:
                connection, received = key.data
                if not (chunk := connection.recv(1 << 16)):
                    raise BenchError("the server closed a connection without replying")
                received += chunk
                if answer := _parse(received):
                    answers.append(answer)
                    selector.unregister(connection)
    return answers
