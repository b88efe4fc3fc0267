"""Runs in a sandbox's interpreter, and notes the longest time for which it was not allowed to run."""

import threading
import time


class Ticker(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.stopping = False
        self.longest_gap_s = 0.0
        self.last_tick = time.monotonic()
        self.start()

    def run(self) -> None:
        while not self.stopping:
            time.sleep(0.0002)
            now = time.monotonic()
            self.longest_gap_s = max(self.longest_gap_s, now - self.last_tick)
            self.last_tick = now

    def stop(self) -> float:
        """The longest gap, in milliseconds."""
        self.stopping = True
        self.join()
        return self.longest_gap_s * 1000
