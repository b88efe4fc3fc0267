"""Runs in a sandbox's interpreter, and notes each moment at which it was allowed to run."""

import threading
import time
from itertools import pairwise

ticks = [time.monotonic()]


def tick() -> None:
    while True:
        time.sleep(0.0002)
        ticks.append(time.monotonic())


def longest_gap_ms(since: float) -> float:
    moments = [since, *(moment for moment in ticks if moment > since), time.monotonic()]
    return 1000 * max(later - earlier for earlier, later in pairwise(moments))


threading.Thread(target=tick, daemon=True).start()
