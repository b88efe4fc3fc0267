"""The steps that benchmarks take with sandboxes. Each checks the answers that it gets."""

import subprocess
import time
from dataclasses import dataclass
from statistics import median

from bench import host
from bench.client import Answer, post_all
from bench.measure import Row, Samples, Target, expect, program
from harness import AS_ROOT, REQUEST_LIMIT_S, Server

CHILDREN = 100
CODE = "numpy.zeros(5).tolist()"
ANSWER = "[0.0, 0.0, 0.0, 0.0, 0.0]"


@dataclass
class Fork:
    child: str
    gap_ms: float
    reported_ms: float
    answer_ms: float

    def figures(self, name: str) -> dict[str, float]:
        return {name: self.gap_ms, f"{name} reported": self.reported_ms, f"{name} answer": self.answer_ms}


def fork_rows(
    label: str,
    samples: Samples,
    name: str,
    pause: tuple[str, list[Target]] | None = None,
    answer: tuple[str, list[Target]] | None = None,
) -> list[Row]:
    """Shows Fork.figures(name). The pause and the time to answer may each have a ratio and targets."""
    reported = f"reported as {median(samples[f'{name} reported']):.1f} ms"
    ratio, targets = pause or ("", [])
    return [
        Row(f"{label}: pause", samples[name], "ms", f"{ratio}; {reported}" if ratio else reported, targets),
        Row("  until a child answers", samples[f"{name} answer"], "ms", *(answer or ("", []))),
    ]


class Sandboxes:
    def __init__(self, server: Server) -> None:
        self.server = server

    def evaluate(self, sandbox: str, code: str) -> str:
        reply = self.server.call("POST", f"/v1/sandboxes/{sandbox}/eval", {"code": code})
        expect(reply["error"], None, "the interpreter's error")
        return str(reply["result"])

    def ask(self, sandboxes: list[str], code: str, expected: str) -> list[Answer]:
        answers = post_all(self.server, [f"/v1/sandboxes/{each}/eval" for each in sandboxes], {"code": code})
        for answer in answers:
            expect((answer.json["result"], answer.json["error"]), (expected, None), code)
        return answers

    def expect_same(self, source: str, children: list[str], code: str) -> None:
        self.ask(children, code, self.evaluate(source, code))

    def start_source(self, *cells: str) -> str:
        """A new sandbox each time, so that no run profits from an earlier capture."""
        [source] = self.server.call("POST", "/v1/sandboxes", {"snapshot_tag": "python", "n": 1})
        for code in program("ticker"), *cells:
            self.evaluate(source["id"], code)
        host.settle()
        return str(source["id"])

    def make_children(self, path: str, body: dict[str, object], count: int) -> list[str]:
        [created] = post_all(self.server, [path], body | {"n": count})
        expect([child for child in created.json if "id" not in child], [], "children that failed")
        children = [child["id"] for child in created.json]
        expect(len(set(children)), count, "distinct children")
        return children

    def fork(self, source: str, code: str = CODE) -> Fork:
        """One child, which must evaluate the code as its source did. The source ticks until it has."""
        expected = self.evaluate(source, code)
        self.evaluate(source, "ticker = Ticker()")
        started = time.perf_counter()
        [created] = post_all(self.server, [f"/v1/sandboxes/{source}/fork"], {"n": 1})
        [child] = created.json
        expect(child.get("error"), None, "the child's error")
        [answer] = self.ask([child["id"]], code, expected)
        gap_ms = float(self.evaluate(source, "ticker.stop()"))
        self.evaluate(child["id"], "ticker.stop()")
        return Fork(child["id"], gap_ms, child["pause_ms"], (answer.arrived - started) * 1000)

    def run(self, sandbox: str, script: str) -> str:
        """A shell script, which must succeed. Returns its output."""
        body = {"args": ["sh", "-ec", script], "timeout_secs": REQUEST_LIMIT_S}
        reply = self.server.call("POST", f"/v1/sandboxes/{sandbox}/exec", body)
        expect((reply["exit_code"], reply["stderr"]), (0, ""), script)
        return str(reply["stdout"])

    def start_from(self, tag: str) -> str:
        [sandbox] = self.make_children("/v1/sandboxes", {"snapshot_tag": tag}, 1)
        return sandbox

    def keep(self, sandbox: str) -> str:
        """Branches it, and returns the snapshot's tag."""
        return str(self.server.call("POST", f"/v1/sandboxes/{sandbox}/branch", {})["tag"])

    def delete(self, sandbox: str) -> None:
        self.server.call("DELETE", f"/v1/sandboxes/{sandbox}")

    def delete_snapshots(self) -> None:
        for snapshot in self.server.call("GET", "/v1/snapshots"):
            if "branched_from" in snapshot:
                self.server.call("DELETE", f"/v1/snapshots/{snapshot['tag']}")

    def delete_all_and_their_files(self) -> None:
        """Files go in the background, which can take a minute on a disk that discards each freed block."""
        self.server.kill_sandboxes()
        self.disk_mib_at_rest()

    def disk_mib_at_rest(self) -> float:
        """Once nothing more is being deleted, which would hide growth that follows."""
        earlier_mib = float("inf")
        while (now_mib := self.disk_mib()) < earlier_mib:
            earlier_mib = now_mib
        return now_mib

    def disk_mib(self) -> float:
        """The blocks under the data folder, less the lineage. Hard links count once, reflinks each time."""
        host.settle()
        command = [*AS_ROOT, "du", "-sxk", "--exclude=lineage.db*", str(self.server.data_dir)]
        # du fails, and still gives the total, if a file goes while it counts.
        return int(subprocess.run(command, capture_output=True).stdout.split()[0]) / 1024
