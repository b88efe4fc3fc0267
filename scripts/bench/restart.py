"""A server with a thousand running sandboxes is killed, or restarts in place."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from bench import host
from bench.client import post_all
from bench.measure import Row, at_most, expect, interleave
from bench.sandboxes import Sandboxes
from footprint import footprint_at_rest, server_mib
from harness import Server, ServerError

COUNT = 1000
MAX_TIMES_CREATION = 0.5
ASKING_LIMIT_S = 120
ECHO = {"args": ["sh", "-c", "echo $E2B_SANDBOX_ID"]}


def crash(server: Server) -> None:
    server.crash()
    server.launch()


def reload(server: Server) -> None:
    assert server.process
    (server.data_dir / "url").unlink()
    server.process.send_signal(signal.SIGUSR2)


def await_answer(server: Server, sandbox: str) -> None:
    deadline = time.monotonic() + ASKING_LIMIT_S
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if (server.data_dir / "url").exists():
                answer = server.call("POST", f"/v1/sandboxes/{sandbox}/exec", ECHO)
                return expect(answer["stdout"], f"{sandbox}\n", "the first answer")
        time.sleep(0.002)
    raise ServerError("the server did not come back")


def trial(server: Server) -> dict[str, float]:
    footprint_at_rest(server)
    started = time.perf_counter()
    sandboxes = Sandboxes(server).make_children("/v1/sandboxes", {"snapshot_tag": "base"}, COUNT)
    figures = {"create": (time.perf_counter() - started) * 1000}
    restarts: list[Callable[[Server], None]] = [crash, reload]
    for restart in restarts:
        host.settle()
        started = time.perf_counter()
        restart(server)
        await_answer(server, sandboxes[-1])
        figures[restart.__name__] = (time.perf_counter() - started) * 1000
        answers = post_all(server, [f"/v1/sandboxes/{each}/exec" for each in sandboxes], ECHO)
        expect(sorted(each.json["stdout"].strip() for each in answers), sorted(sandboxes), "the answers")
        server.wait_until_ready()
    server.kill_sandboxes()
    footprint_at_rest(server)
    time.sleep(6)  # the server returns memory after a quiet period
    return figures | {"memory": server_mib(server)}


def run(server: Server, runs: int) -> list[Row]:
    samples = interleave([partial(trial, server)], runs)
    return [
        Row(f"Creating {COUNT:,} sandboxes", samples["create"], "ms"),
        *(
            Row(
                label,
                samples[name],
                "ms",
                *at_most(MAX_TIMES_CREATION, samples[name], samples["create"], "creating"),
            )
            for name, label in (
                ("crash", "  kill -9, until a command answers"),
                ("reload", "  a restart in place, likewise"),
            )
        ),
        Row("  the server's memory once they have gone", samples["memory"], "MiB"),
    ]
