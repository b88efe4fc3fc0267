"""The pause of a warm numpy interpreter, against its cold start."""

from bench import baselines
from bench.measure import Row, at_most, interleave
from bench.sandboxes import ANSWER, CODE, Sandboxes, fork_rows
from harness import Server

MAX_TIMES_COLD = 0.1


def run(server: Server, runs: int) -> list[Row]:
    sandboxes = Sandboxes(server)
    image = baselines.find_image(server)

    def cold() -> dict[str, float]:
        return {"cold": baselines.cold_ms(image, 1, CODE, ANSWER)}

    def warm() -> dict[str, float]:
        fork = sandboxes.fork(sandboxes.start_source(CODE))
        server.kill_sandboxes()
        return fork.figures("warm")

    cold()  # a start that has to read the disk would flatter the ratio
    samples = interleave([cold, warm], runs)
    pause = at_most(MAX_TIMES_COLD, samples["warm"], samples["cold"], "cold start")
    return [
        Row("Cold start of a numpy interpreter", samples["cold"], "ms"),
        *fork_rows("Warm numpy interpreter", samples, "warm", pause),
    ]
