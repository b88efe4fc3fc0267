"""What a child costs the whole machine, and how much of that cannot be spread over more cores."""

from pathlib import Path
from statistics import median

from bench import fan_out, host
from bench.measure import Row, Target, interleave
from bench.sandboxes import ANSWER, CHILDREN, CODE
from harness import Server

MAX_LOOP_PERCENT = 10


class Trials(fan_out.Trials):
    def _loop_s(self) -> float:
        return int(Path(f"/proc/{self.server.pid}/schedstat").read_text().split()[0]) / 1e9

    def _rest(self) -> float:
        """Until slots are restocked and the kernel has freed what it frees late."""
        host.settle()
        host.settle()
        return host.busy_s()

    def whole_life(self) -> dict[str, float]:
        source = self.start_source(CODE)
        before, loop_before = self._rest(), self._loop_s()
        self.ask(self.make_children(f"/v1/sandboxes/{source}/fork", {}, CHILDREN), CODE, ANSWER)
        answered, loop_s = host.busy_s(), self._loop_s() - loop_before
        restocked = self._rest()
        self.server.kill_sandboxes(keep={source})
        ended = self._rest()
        self.server.kill_sandboxes()
        spans = {"start": answered - before, "stock": restocked - answered, "end": ended - restocked}
        figures = {name: span * 1000 / CHILDREN for name, span in spans.items()}
        return figures | {"life": sum(figures.values()), "loop": 100 * loop_s / spans["start"]}


def run(server: Server, runs: int) -> list[Row]:
    samples = interleave([Trials(server).whole_life], runs)
    serial = Target(f"< {MAX_LOOP_PERCENT}%", median(samples["loop"]) < MAX_LOOP_PERCENT)
    return [
        Row(f"Processor time for each of {CHILDREN} children, in all", samples["life"], "ms"),
        Row("  until it has answered", samples["start"], "ms"),
        Row("    of that, on the server's loop", samples["loop"], "%", targets=[serial]),
        Row("  restocking its slot", samples["stock"], "ms"),
        Row("  killing it", samples["end"], "ms"),
    ]
