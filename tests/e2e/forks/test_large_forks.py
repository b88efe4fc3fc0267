"""A large fork's children start before its memory file is written."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from e2b_code_interpreter import Sandbox

from forking import Conversation, fork_one
from harness import wait_until
from storage import name_of, processes_of, stored

HELD_MIB = 160
HOLD = f"""
import ctypes, mmap, os, zlib
held = os.urandom({HELD_MIB} << 20)
hidden = mmap.mmap(-1, 8 << 20, flags=mmap.MAP_PRIVATE)
hidden.write(os.urandom(8 << 20))

def protect(protection):
    start = ctypes.byref(ctypes.c_char.from_buffer(hidden))
    assert ctypes.CDLL(None).mprotect(start, 8 << 20, protection) == 0

def checksum():
    protect(mmap.PROT_READ)
    both = zlib.crc32(hidden, zlib.crc32(held))
    protect(0)
    return both

checksum()
"""


def large_source():
    source = Sandbox.create()
    checksum = source.run_code(HOLD).text
    assert checksum.isdigit()
    return source, checksum


def branch(server, sandbox):
    return server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/branch", {})


def checksum_after_restart(server, snapshot):
    server.restart()
    return Sandbox.create(snapshot["tag"]).run_code("checksum()").text


def test_the_memory_file_is_finished_without_the_source_and_is_shared_by_later_snapshots(private_server):
    source, checksum = large_source()
    child = fork_one(source)
    source.kill()
    snapshot = branch(private_server, child)
    assert snapshot["stored_bytes"] >> 20 < HELD_MIB / 8
    assert child.run_code("checksum()").text == checksum
    assert checksum_after_restart(private_server, snapshot) == checksum


HOLD_AND_ANSWER = "import os, zlib; held = os.urandom(66 << 20)\nwhile input(): print(zlib.crc32(held))"


@pytest.mark.parametrize("template", ["base", "python"])
def test_more_large_programs_than_can_be_written_late(server, template):
    source = Sandbox.create(template)
    programs = [Conversation.start(source, f"exec python3 -uc '{HOLD_AND_ANSWER}'") for _ in range(10)]
    checksums = [each.ask("?") for each in programs]
    child = fork_one(source)
    for descendant in child, fork_one(child):
        assert [each.within(descendant).ask("?") for each in programs] == checksums


def signal_writer(server, number):
    for pid in processes_of(server):
        with suppress(ProcessLookupError):
            if name_of(pid) == "coppice-writer":
                os.kill(int(pid), number)
                return int(pid)
    return None


def test_a_capture_that_waits_for_the_file_shares_it_and_leaves_it_usable(private_server):
    with ThreadPoolExecutor() as pool:
        for _ in range(10):
            source, checksum = large_source()
            forking = pool.submit(fork_one, source)
            while not (writer := signal_writer(private_server, signal.SIGSTOP)) and not forking.done():
                pass
            if writer:
                break
        child = forking.result()
        branching = pool.submit(branch, private_server, child)
        wait_until(
            lambda: "coppice-capture" in map(name_of, processes_of(private_server)) or branching.done()
        )
        with suppress(ProcessLookupError):
            os.kill(writer, signal.SIGCONT)
    assert branching.result()["stored_bytes"] >> 20 < HELD_MIB / 8
    assert fork_one(source).run_code("checksum()").text == checksum
    assert checksum_after_restart(private_server, branching.result()) == checksum


def test_a_memory_file_that_was_not_finished_is_never_relied_on(private_server):
    for _ in range(10):
        source, checksum = large_source()
        with ThreadPoolExecutor() as pool:
            forking = pool.submit(fork_one, source)
            while not signal_writer(private_server, signal.SIGKILL) and not forking.done():
                pass
        snapshot = branch(private_server, forking.result())
        # Otherwise the writer won the race.
        if snapshot["stored_bytes"] >> 20 >= HELD_MIB:
            break
        private_server.kill_sandboxes()
    assert snapshot["stored_bytes"] >> 20 >= HELD_MIB
    assert checksum_after_restart(private_server, snapshot) == checksum


def test_a_large_fork_leaves_no_file_or_process_behind(private_server):
    def holdings():
        return stored(private_server, "objects") | processes_of(private_server)

    before = holdings()
    fork_one(large_source()[0])
    assert holdings() - before
    private_server.kill_sandboxes()
    wait_until(lambda: not holdings() - before, "the clearing up")
