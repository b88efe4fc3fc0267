"""What the outbound network costs a fork that never uses it, and the first connection of one that does."""

import os
import socket
import sys
import time
from functools import partial

from bench import host
from bench.measure import Row, at_most, expect, interleave
from bench.sandboxes import ANSWER, CHILDREN, CODE, Sandboxes
from harness import Server, scratch_folder
from island import PUBLIC, Island

MAX_TIMES_OFFLINE = 1.05
RETRANSMIT_MS = 1000
RESTOCK_S = 2  # the server prepares namespaces only once it has been idle for a moment
DOWNLOAD_MIB = 256

TOOLS = f"""
import socket, time
def timed_ms(port):
    started, buffer, count = time.perf_counter(), bytearray(1 << 20), 0
    with socket.create_connection(("{PUBLIC}", port)) as connection:
        while size := connection.recv_into(buffer):
            count += size
    assert count == port << 20 if port > 1 else count == 0
    return (time.perf_counter() - started) * 1000
"""


def send_download(connection: socket.socket) -> None:
    chunk = bytes(1 << 20)
    for _ in range(DOWNLOAD_MIB):
        connection.sendall(chunk)


def fan_out(name: str, server: Server) -> dict[str, float]:
    sandboxes = Sandboxes(server)
    source = sandboxes.start_source(CODE)
    time.sleep(RESTOCK_S)
    started = time.perf_counter()
    children = sandboxes.make_children(f"/v1/sandboxes/{source}/fork", {}, CHILDREN)
    last = max(answer.arrived for answer in sandboxes.ask(children, CODE, ANSWER))
    server.kill_sandboxes()
    time.sleep(RESTOCK_S)
    return {name: (last - started) * 1000}


def connections(island: Island, server: Server) -> dict[str, float]:
    sandboxes = Sandboxes(server)
    child = sandboxes.fork(sandboxes.start_source(TOOLS, "socket.getaddrinfo('localhost', 1)")).child
    host.settle()
    ports = {"first": 1, "later": 1, "download": DOWNLOAD_MIB}
    figures = {name: float(sandboxes.evaluate(child, f"timed_ms({port})")) for name, port in ports.items()}
    server.kill_sandboxes()

    started, buffer, count = time.perf_counter(), bytearray(1 << 20), 0
    with island.host.entered(), socket.create_connection((PUBLIC, DOWNLOAD_MIB)) as connection:
        while size := connection.recv_into(buffer):
            count += size
    expect(count, DOWNLOAD_MIB << 20, "bytes downloaded")
    return figures | {"direct": (time.perf_counter() - started) * 1000}


def run(_: Server, runs: int) -> list[Row]:
    """The given server has built the image, which cannot be done from an island."""
    if os.geteuid() != 0:
        print("network: left out, since only root can move between network namespaces", file=sys.stderr)
        return []
    with (
        scratch_folder() as folder,
        Island(folder) as island,
        Server(folder / "on", **island.server_options()) as online,
        Server(folder / "off", **island.server_options(COPPICE_EGRESS="off")) as offline,
    ):
        # A port sends as many MiB as its number says, except that 1 sends nothing.
        island.serve_tcp(island.outside, 1, lambda _: None)
        island.serve_tcp(island.outside, DOWNLOAD_MIB, send_download)
        # In both orders and apart from the downloads, since a fork's time depends on what ran before it.
        off, on = partial(fan_out, "off", offline), partial(fan_out, "on", online)
        samples = interleave([off, on, on, off], runs) | interleave(
            [partial(connections, island, online)], runs
        )
    unused = at_most(MAX_TIMES_OFFLINE, samples["on"], samples["off"], "--egress off")
    first = at_most(0.05, samples["first"], [RETRANSMIT_MS], "the wait for a retransmit")
    return [
        Row(f"Fork of {CHILDREN} with --egress off", samples["off"], "ms"),
        Row("  with a network that they do not use", samples["on"], "ms", *unused),
        Row("A child's first connection", samples["first"], "ms", *first),
        Row("  a later one", samples["later"], "ms"),
        Row(f"Download of {DOWNLOAD_MIB} MiB on the host", samples["direct"], "ms"),
        Row("  in a sandbox", samples["download"], "ms"),
    ]
