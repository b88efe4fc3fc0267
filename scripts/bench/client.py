"""An HTTP client light enough that the figures are the server's: one thread, raw sockets, no pool."""

import json
import re
import selectors
import socket
import time
from collections.abc import Callable, Sequence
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


class Posts:
    """Requests that are under way together, each on a new connection."""

    def __init__(self, server: Server) -> None:
        self.address = ("127.0.0.1", server.port)
        self.headers = f"Host: {server.address}\r\nAuthorization: Bearer {server.key}\r\n"
        self.stack = ExitStack()
        self.selector = self.stack.enter_context(selectors.DefaultSelector())
        self.answers: list[Answer] = []

    def __enter__(self) -> "Posts":
        return self

    def __exit__(self, *_: object) -> None:
        self.stack.close()

    def _open(self, path: str, body: object, take: Callable[[bytearray], bool]) -> None:
        """`take` is given all that has been received, and says whether that is the whole reply."""
        payload = json.dumps(body)
        connection = self.stack.enter_context(socket.socket())
        connection.connect(self.address)
        connection.sendall(
            f"POST {path} HTTP/1.1\r\n{self.headers}Content-Type: application/json\r\n"
            f"Content-Length: {len(payload)}\r\n\r\n{payload}".encode()
        )
        self.selector.register(connection, selectors.EVENT_READ, (connection, bytearray(), take))

    def _take_answer(self, received: bytearray) -> bool:
        if answer := _parse(received):
            self.answers.append(answer)
        return bool(answer)

    def send(self, path: str, body: object) -> None:
        self._open(path, body, self._take_answer)

    def stream(self, path: str, body: object, on_line: Callable[[Any], None]) -> None:
        """For a reply of JSON objects, one a line, which no chunk divides."""

        def take(received: bytearray) -> bool:
            *lines, received[:] = received.split(b"\n")
            for line in lines:
                if line.startswith(b"HTTP/1.1") and not line.startswith(b"HTTP/1.1 2"):
                    raise BenchError(f"unexpected reply: {line.decode(errors='replace')}")
                if line.startswith(b"{"):
                    on_line(json.loads(line))
            return False

        self._open(path, body, take)

    def await_answers(self, count: int) -> list[Answer]:
        """In the order of their arrival."""
        while len(self.answers) < count:
            ready = self.selector.select(REQUEST_LIMIT_S)
            if not ready:
                raise BenchError(f"no reply in {REQUEST_LIMIT_S} s")
            for key, _ in ready:
                connection, received, take = key.data
                if not (chunk := connection.recv(1 << 16)):
                    raise BenchError("the server closed a connection without replying")
                received += chunk
                if take(received):
                    self.selector.unregister(connection)
        return self.answers


def post_all(server: Server, paths: Sequence[str], body: object) -> list[Answer]:
    with Posts(server) as posts:
        for path in paths:
            posts.send(path, body)
        return posts.await_answers(len(paths))
