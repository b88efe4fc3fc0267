"""Holds the given number of MiB, and forks workers that each disturb their copy in another way.

For each line of input, every process disturbs it a little more or, for an empty line, only prints a checksum.
"""

import ctypes
import mmap
import os
import random
import sys
import zlib
from ctypes import c_size_t, c_void_p
from multiprocessing import Pipe

PAGE, RW = mmap.PAGESIZE, mmap.PROT_READ | mmap.PROT_WRITE
libc = ctypes.CDLL(None)
libc.mmap.restype = c_void_p
size = int(sys.argv[1]) << 20
start = libc.mmap(None, c_size_t(size), RW, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, c_size_t(0))
for offset in range(0, size, 1 << 20):
    ctypes.memmove(start + offset, os.urandom(1 << 20), 1 << 20)
protection = RW


def disturb(dice):
    for _ in range(12):
        length = dice.randint(1, 8) * PAGE
        last = start + size - length
        at = dice.choice([start, last, *(dice.randrange(start, last, PAGE) for _ in range(8))])
        match dice.randrange(3):
            case 0:
                ctypes.memmove(at, dice.randbytes(length), length)
            case 1:
                ctypes.memset(at, 0, length)
            case _:
                libc.madvise(c_void_p(at), c_size_t(length), mmap.MADV_DONTNEED)


def access():
    with open("/proc/self/maps") as maps:
        for span, letters, *_ in map(str.split, maps):
            low, high = (int(edge, 16) for edge in span.split("-"))
            if low <= start and start + size <= high:
                return letters
    return "divided"


def answer(line):
    letters = access()
    libc.mprotect(c_void_p(start), c_size_t(size), RW)
    if line:
        disturb(random.Random(f"{line} {os.getpid()}"))
    checksum = zlib.crc32((ctypes.c_char * size).from_address(start))
    libc.mprotect(c_void_p(start), c_size_t(size), protection)
    return f"{letters}:{checksum}"


workers = []
for trimmed, wanted in (0, RW), (0, 0), (0, mmap.PROT_READ), (3 * PAGE, RW):
    ours, theirs = Pipe()
    if not os.fork():
        libc.munmap(c_void_p(start), c_size_t(trimmed))
        libc.munmap(c_void_p(start + size - trimmed), c_size_t(trimmed))
        start, size, protection = start + trimmed, size - 2 * trimmed, wanted
        while True:
            theirs.send(answer(theirs.recv()))
    workers.append(ours)

for line in map(str.strip, sys.stdin):
    for worker in workers:
        worker.send(line)
    print(answer(line), *(worker.recv() for worker in workers), flush=True)
