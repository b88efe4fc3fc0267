"""A fan-out whose children are each asked as soon as they are named."""

import json
import time

from websockets.sync.client import connect

from bench import fan_out
from bench.client import Answer, Posts
from bench.measure import BenchError, Row, at_most, expect, interleave
from bench.sandboxes import ANSWER, CHILDREN, CODE
from harness import REQUEST_LIMIT_S, Server

MAX_FIRST_TIMES_LAST = 0.25
FORK = {"n": CHILDREN, "stream": True}


def _figures(name: str, started: float, answers: list[Answer]) -> dict[str, float]:
    expect([answer.json["result"] for answer in answers], [ANSWER] * CHILDREN, "the children's answers")
    first, last = ((answer.arrived - started) * 1000 for answer in (answers[0], answers[-1]))
    return {name: last, f"{name} first": first}


class Trials(fan_out.Trials):
    def over_http(self) -> dict[str, float]:
        source = self.start_source(CODE)
        started = time.perf_counter()
        with Posts(self.server) as posts:
            posts.stream(
                f"/v1/sandboxes/{source}/fork",
                FORK,
                lambda child: posts.send(f"/v1/sandboxes/{child['id']}/eval", {"code": CODE}),
            )
            answers = posts.await_answers(CHILDREN)
        self.server.kill_sandboxes()
        return _figures("http", started, answers)

    def over_websocket(self) -> dict[str, float]:
        source = self.start_source(CODE)
        with connect(f"ws://{self.server.address}/v1/ws?key={self.server.key}", proxy=None) as link:

            def send(request: str, method: str, params: dict[str, object]) -> None:
                link.send(json.dumps({"jsonrpc": "2.0", "id": request, "method": method, "params": params}))

            answers: list[Answer] = []
            started = time.perf_counter()
            send("fork", "sandbox.fork", {"sandbox_id": source, **FORK})
            while len(answers) < CHILDREN:
                message = json.loads(link.recv(REQUEST_LIMIT_S))
                if "error" in message:
                    raise BenchError(message["error"]["message"])
                if "params" in message:
                    child = message["params"]["part"]["id"]
                    send(child, "sandbox.eval", {"sandbox_id": child, "code": CODE})
                elif message["id"] != "fork":
                    answers.append(Answer(message["result"], time.perf_counter()))
        self.server.kill_sandboxes()
        return _figures("websocket", started, answers)


def run(server: Server, runs: int) -> list[Row]:
    trials = Trials(server)
    samples = interleave([trials.floor, trials.from_live, trials.over_http, trials.over_websocket], runs)

    def last(label: str, name: str) -> Row:
        ratio = at_most(fan_out.MAX_TIMES_FLOOR["live"], samples[name], samples["floor"], "floor")
        return Row(label, samples[name], "ms", *ratio)

    def first(name: str) -> Row:
        times = samples[f"{name} first"]
        return Row(
            "  the first", times, "ms", *at_most(MAX_FIRST_TIMES_LAST, times, samples[name], "the last")
        )

    return [
        Row(f"Floor: {CHILDREN} bare os.fork() calls", samples["floor"], "ms"),
        last(f"{CHILDREN} live children, in one reply", "live"),
        last("Streamed over HTTP", "http"),
        first("http"),
        last("Streamed over the WebSocket", "websocket"),
        first("websocket"),
    ]
