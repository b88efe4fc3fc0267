"""Dirty memory that nothing can shrink: random, never zero, and in 4 KiB pages."""

import mmap
import os
import re
import time
import zlib
from importlib import import_module
from pathlib import Path

numpy = import_module("numpy")

BALLAST_MIB = 1536
WORDS_PER_MIB = 2**20 // 8


class Ballast:
    def __init__(self) -> None:
        # A mapping of our own, since numpy asks for huge pages for its large arrays.
        self.memory = mmap.mmap(-1, BALLAST_MIB * 2**20, flags=mmap.MAP_PRIVATE)
        self.memory.madvise(mmap.MADV_NOHUGEPAGE)
        self.mebibytes = numpy.frombuffer(self.memory, numpy.uint64).reshape(BALLAST_MIB, WORDS_PER_MIB)
        for index in range(BALLAST_MIB):
            self.change_mebibyte(index)

        usage = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/self/smaps_rollup").read_text()))
        if int(usage["Anonymous"]) - int(usage["AnonHugePages"]) < BALLAST_MIB * 1024:
            raise RuntimeError("the ballast is not all resident in small pages")

    def change_mebibyte(self, index: int) -> None:
        self.mebibytes[index] = numpy.random.PCG64().random_raw(WORDS_PER_MIB) | numpy.uint64(1)

    def sample(self) -> int:
        """Depends on one word in every 64 MiB."""
        return zlib.crc32(self.mebibytes[::64, 0].tobytes())

    def checksum(self) -> int:
        """Reads every byte."""
        return zlib.crc32(self.memory)

    def fork_ms(self) -> float:
        started = time.perf_counter()
        if os.fork() == 0:
            os._exit(0)
        elapsed = time.perf_counter() - started
        os.wait()
        return elapsed * 1000

    def write_ms(self, fd: int) -> float:
        """As far as the page cache, since a fork does not wait for the disk either."""
        started = time.perf_counter()
        with open(fd, "wb") as file:
            file.write(self.memory)
        return (time.perf_counter() - started) * 1000


ballast = Ballast()
