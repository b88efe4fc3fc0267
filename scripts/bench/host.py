"""The state of the whole machine."""

import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

# Longer than the server waits before it makes namespaces ahead, so that their memory counts.
QUIET_WINDOW_S = 0.45
QUIET_CORES = 0.15
SETTLE_LIMIT_S = 5


def busy_s(with_disk: bool = False) -> float:
    user, nice, system, _, iowait, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + iowait * with_disk + irq + softirq) / os.sysconf("SC_CLK_TCK")


def settle() -> bool:
    """Waits for the machine to fall idle: the kernel tears namespaces down well after their last process."""
    deadline = time.monotonic() + SETTLE_LIMIT_S
    while time.monotonic() < deadline:
        before = busy_s(with_disk=True)
        time.sleep(QUIET_WINDOW_S)
        if busy_s(with_disk=True) - before < QUIET_CORES * QUIET_WINDOW_S:
            return True
    return False


@dataclass
class Memory:
    free_bytes: int
    cache_bytes: int

    @staticmethod
    def now() -> "Memory":
        kib = {
            name: int(size) for name, size in re.findall(r"(\S+): +(\d+)", Path("/proc/meminfo").read_text())
        }
        # Free pages on the per-CPU lists are missing from MemFree, and can run to hundreds of MiB.
        listed_pages = sum(map(int, re.findall(r"\bcount: +(\d+)", Path("/proc/zoneinfo").read_text())))
        return Memory(
            free_bytes=kib["MemFree"] * 1024 + listed_pages * os.sysconf("SC_PAGE_SIZE"),
            cache_bytes=(kib["Active(file)"] + kib["Inactive(file)"]) * 1024,
        )

    def bytes_taken_since(self, earlier: "Memory") -> int:
        """Counts every page, the kernel's and the page cache's too. Evicted cache is no saving."""
        return earlier.free_bytes - self.free_bytes + max(0, earlier.cache_bytes - self.cache_bytes)
