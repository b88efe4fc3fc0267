"""A zygote keeps the pages that it has in common with a warm relative's, and no others."""

import os
import random
import re
import signal
from contextlib import suppress
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox

from forking import fork_one
from harness import wait_until
from storage import name_of, processes_of

REGION = """
import ctypes, mmap, os, random, zlib
libc = ctypes.CDLL(None)
libc.mmap.restype = ctypes.c_void_p
size_t = ctypes.c_size_t
MOVE_AND_LEAVE_ZEROS = 7
RW, PRIVATE, FIXED = 3, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 0x10
base = libc.mmap(None, size_t(PAGES << 12), RW, PRIVATE, -1, size_t(0))
ctypes.memmove(base, os.urandom(PAGES << 12), PAGES << 12)

def disturb(seed):
    dice = random.Random(seed)
    for _ in range(12):
        count = dice.randint(1, 40)
        start, size = ctypes.c_void_p(base + (dice.randrange(PAGES - count) << 12)), size_t(count << 12)
        other = ctypes.c_void_p(base + (dice.randrange(PAGES - count) << 12))
        libc.mprotect(start, size, RW)
        dice.choice([
            lambda: ctypes.memmove(start, dice.randbytes(size.value), size.value),
            lambda: ctypes.memset(start, 0, size.value),
            lambda: libc.madvise(start, size, mmap.MADV_DONTNEED),
            lambda: libc.mmap(start, size, RW, PRIVATE | FIXED, -1, size_t(0)),
            lambda: libc.mprotect(start, size, mmap.PROT_READ),
            lambda: libc.mremap(other, size, size, MOVE_AND_LEAVE_ZEROS, start),
            lambda: (ctypes.memset(start, 1, 1), (pid := os.fork()) or os._exit(0), os.waitpid(pid, 0)),
        ])()

def summary():
    spans = [line.split()[:2] for line in open("/proc/self/maps")]
    spans = [[int(edge, 16) for edge in span.split("-")] for span, access in spans if access == "r--p"]
    end = base + (PAGES << 12)
    read_only = [page for a, b in spans for page in range(max(a, base), min(b, end), 4096)]
    return zlib.crc32(ctypes.string_at(base, PAGES << 12)), zlib.crc32(str(read_only).encode())
"""
SMALL, LARGE = (f"PAGES = {pages}\n{REGION}" for pages in (2048, 20480))


def value_of(sandbox, code):
    execution = sandbox.run_code(code)
    assert not execution.error, execution.error.traceback
    return execution.text


def spawners_of(server):
    return [int(pid) for pid in processes_of(server) if name_of(pid) == "coppice-spawner"]


@pytest.mark.parametrize("restart", [False, True], ids=["parents first", "in any order after a restart"])
@pytest.mark.parametrize("region", [SMALL, LARGE], ids=["small", "large"])
def test_every_relative_has_its_own_memory(private_server, restart, region):
    dice = random.Random(7)
    root = Sandbox.create()
    value_of(root, region)
    family, summaries = [root], {}
    for seed in range(8):
        source = dice.choice(family)
        summary = value_of(source, f"disturb({seed}); summary()")
        tag = source.create_snapshot().snapshot_id
        summaries[tag] = summary
        family += [Sandbox.create(tag), fork_one(source)]
        assert [value_of(child, "summary()") for child in family[-2:]] == [summary] * 2
    assert len(set(summaries.values())) == len(summaries)

    if restart:
        private_server.restart()
    for tag in dice.sample(sorted(summaries), len(summaries)):
        assert value_of(Sandbox.create(tag), "summary()") == summaries[tag]


def own_share_of_memory(server, sandbox):
    """A page that its own zygote had loaded would be shared with no one else: half its own, or all."""
    [pid] = Path(f"/proc/{(agent := pid_of(server, sandbox))}/task/{agent}/children").read_text().split()
    kib = dict(re.findall(r"(\w+): +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text()))
    return int(kib["Pss_Anon"]) / int(kib["Anonymous"])


def test_generations_share_the_pages_of_their_template(server):
    assert own_share_of_memory(server, fork_one(Sandbox.create())) < 0.4


def test_a_line_of_large_forks_keeps_every_change_whoever_has_ended(private_server):
    before = set(spawners_of(private_server))
    sandbox = Sandbox.create()
    value_of(sandbox, LARGE)
    for seed in range(20):  # more than the generations that a zygote may have
        summary = value_of(sandbox, f"disturb({seed}); summary()")
        child = fork_one(sandbox)
        assert value_of(child, "summary()") == summary
        ended, sandbox = (child, sandbox) if seed % 5 == 4 else (sandbox, child)
        ended.kill()
    sandbox.kill()
    wait_until(lambda: set(spawners_of(private_server)) == before, "the spawners to go")


def test_a_large_fork_shares_the_pages_of_the_last_and_does_without_them(private_server):
    before = set(spawners_of(private_server))
    source = Sandbox.create()
    summary = value_of(source, f"{LARGE}\nsummary()")
    first = fork_one(source)
    children = [fork_one(source), fork_one(first)]
    assert max(own_share_of_memory(private_server, child) for child in children) < 0.3

    for spawner in set(spawners_of(private_server)) - before:
        with suppress(ProcessLookupError):
            os.kill(spawner, signal.SIGKILL)
    assert [value_of(fork_one(each), "summary()") for each in (source, first)] == [summary] * 2


def pid_of(server, sandbox):
    return server.call("GET", f"/v1/sandboxes/{sandbox.sandbox_id}")["pid"]


def test_a_fork_does_without_a_spawner_that_was_killed(private_server):
    source = Sandbox.create()
    value_of(source, "kept = 41")
    spawners = spawners_of(private_server)
    assert spawners
    for spawner in spawners:
        os.kill(spawner, signal.SIGKILL)
    assert value_of(fork_one(source), "kept + 1") == "42"
