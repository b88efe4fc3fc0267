"""Usage: COUNT PROGRAM ARGUMENT... Prints the median milliseconds from spawning it to reaping it."""

import os
import statistics
import sys
import time

ENV = {"PATH": "/usr/bin:/bin", "HOME": "/home/user"}

times = []
for _ in range(int(sys.argv[1])):
    started = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(sys.argv[2], sys.argv[2:], ENV), 0)
    times.append((time.perf_counter() - started) * 1000)
    if status:
        sys.exit(f"wait status {status}")
print(statistics.median(times))
