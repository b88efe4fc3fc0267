"""From a write in a sandbox to its subscribers, against plain pipes. Readers only note what arrives and when;
all parsing waits until the run is over, so that the figures are the server's."""

import base64
import json
import os
import selectors
import socket
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median, quantiles

from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.uri import parse_uri

from bench.client import post_all
from bench.measure import BenchError, Row, Target, expect, interleave, program
from bench.sandboxes import Sandboxes
from harness import REQUEST_LIMIT_S, Server

PRINTERS = 100
LINES_A_SECOND = 100
LINES = 500
SUBSCRIBERS = 10
START_DELAY_S = 4  # for the printers to load
MAX_P99_MS = 50
END = b"the run is over\n"

Arrival = tuple[float, bytes]


def printer_command() -> list[str]:
    return ["-IS", "-c", program("printer"), *map(str, (time.time() + START_DELAY_S, LINES_A_SECOND, LINES))]


def record(fds: Sequence[int], is_last: Callable[[bytes], bool]) -> list[list[Arrival]]:
    """Reads each descriptor until its end, or until its latest bytes are the last."""
    arrivals: dict[int, list[Arrival]] = {fd: [(0, b"")] for fd in fds}
    with selectors.DefaultSelector() as selector:
        for fd in fds:
            selector.register(fd, selectors.EVENT_READ)
        while selector.get_map():
            if not (ready := selector.select(REQUEST_LIMIT_S)):
                raise BenchError(f"no output in {REQUEST_LIMIT_S} s")
            for key, _ in ready:
                data, earlier = os.read(key.fd, 1 << 16), arrivals[key.fd]
                if not data or is_last(earlier[-1][1][-100:] + data[-100:]):
                    selector.unregister(key.fd)
                earlier.append((time.time(), data))
    return [each[1:] for each in arrivals.values()]


def delays_ms(printed: Iterable[Arrival]) -> list[float]:
    """Of one printer's lines, which must all be there, once each and in order."""
    lines = [(arrived, line.split()) for arrived, data in printed for line in data.splitlines()]
    if [int(words[0]) for _, words in lines] != list(range(LINES)):
        raise BenchError(f"lines were lost, repeated or reordered: {len(lines)} of {LINES} arrived")
    return [(arrived - float(words[1])) * 1000 for arrived, words in lines]


def figures(name: str, delays: list[float]) -> dict[str, float]:
    return {
        f"{name} p50": median(delays),
        f"{name} p99": quantiles(delays, n=100)[98],
        f"{name} max": max(delays),
    }


class Subscriber:
    def __init__(self, server: Server, connection: socket.socket, root_id: str) -> None:
        self.protocol = ClientProtocol(parse_uri(f"ws://{server.address}/v1/ws?key={server.key}"))
        self.connection = connection
        self.protocol.send_request(self.protocol.connect())
        self.exchange()
        request = {"jsonrpc": "2.0", "id": 1, "method": "output.subscribe", "params": {"root_id": root_id}}
        self.protocol.send_text(json.dumps(request).encode())
        self.exchange()

    def exchange(self) -> None:
        self.connection.sendall(b"".join(self.protocol.data_to_send()))
        while not self.protocol.events_received():
            if not (data := self.connection.recv(1 << 16)):
                raise BenchError("the server closed a WebSocket")
            self.protocol.receive_data(data)

    def messages(self, arrivals: list[Arrival]) -> Iterator[Arrival]:
        message = b""
        for arrived, data in arrivals:
            self.protocol.receive_data(data)
            for frame in self.protocol.events_received():
                if isinstance(frame, Frame) and frame.opcode in (Opcode.TEXT, Opcode.CONT):
                    message += frame.data
                    if frame.fin:
                        yield arrived, message
                        message = b""

    def delays_ms(self, arrivals: list[Arrival], sandbox_ids: list[str]) -> list[float]:
        printed: dict[str, list[Arrival]] = defaultdict(list)
        for arrived, text in self.messages(arrivals):
            message = json.loads(text)
            expect(message["method"], "output.data", "a notification")
            params = message["params"]
            printed[params["sandbox_id"]].append((arrived, base64.b64decode(params["data"])))
        return [delay for each in sandbox_ids for delay in delays_ms(printed[each])]


def through_pipes() -> dict[str, float]:
    command = [sys.executable, *printer_command()]
    with ExitStack() as stack:
        printers = [
            stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)) for _ in range(PRINTERS)
        ]
        arrivals = record([each.stdout.fileno() for each in printers if each.stdout], lambda _: False)
    return figures("pipes", [delay for each in arrivals for delay in delays_ms(each)])


def through_server(server: Server) -> dict[str, float]:
    sandboxes = Sandboxes(server)
    [root] = sandboxes.make_children("/v1/sandboxes", {"snapshot_tag": "base"}, 1)
    children = sandboxes.make_children(f"/v1/sandboxes/{root}/fork", {}, PRINTERS)

    def print_all() -> None:
        paths = [f"/v1/sandboxes/{each}/exec" for each in children]
        post_all(server, paths, {"args": ["python3", *printer_command()]})
        server.call("POST", f"/v1/sandboxes/{root}/exec", {"args": ["printf", END.decode()]})

    with ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        connections = [stack.enter_context(socket.create_connection(address)) for _ in range(SUBSCRIBERS)]
        subscribers = [Subscriber(server, each, root) for each in connections]
        printing = stack.enter_context(ThreadPoolExecutor()).submit(print_all)
        end = base64.b64encode(END)
        arrivals = record([each.fileno() for each in connections], lambda latest: end in latest)
        printing.result()
    server.kill_sandboxes()
    pairs = zip(subscribers, arrivals, strict=True)
    return figures("server", [delay for each, own in pairs for delay in each.delays_ms(own, children)])


def run(server: Server, runs: int) -> list[Row]:
    samples = interleave([through_pipes, lambda: through_server(server)], runs)
    p99 = samples["server p99"]
    note = f"{median(p99) / median(samples['pipes p99']):.1f}x pipes; no line lost"
    return [
        Row(f"{PRINTERS} printers, plain pipes, 1 reader: p99", samples["pipes p99"], "ms"),
        Row(
            f"{PRINTERS} sandboxes, {SUBSCRIBERS} subscribers: p99",
            p99,
            "ms",
            note,
            [Target(f"< {MAX_P99_MS} ms", median(p99) < MAX_P99_MS)],
        ),
        Row("  median", samples["server p50"], "ms"),
        Row("  slowest line", samples["server max"], "ms"),
    ]
