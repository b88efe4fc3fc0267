"""Puts this process into the state that its argument names, says so, and waits."""

import ctypes
import mmap
import os
import resource
import signal
import struct
import sys
import threading
from pathlib import Path

libc = ctypes.CDLL(None, use_errno=True)
kept = []


def map_file(path):
    Path(path).write_bytes(bytes(mmap.PAGESIZE))
    with open(path, "r+b") as file:
        kept.extend(mmap.mmap(file.fileno(), 0, flags) for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE))


def run_code(code):
    """In a child, since it never returns."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    page.write(code)
    if os.fork() == 0:
        ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()


def a_name_that_looks_like_more_fields():
    libc.prctl(15, b") Z 1\nPid:\t1%n\xff")


def files_named_like_the_kernels_own():
    for path in "/x (deleted)", "/line\n0-1000 rw-p 0 0:0 0 [vdso]", "/\udcff%s":
        map_file(path)


def a_file_named_like_a_system_v_segment():
    map_file("/SYSV00000000")


def a_mapping_named_like_the_restorer():
    fd = os.memfd_create("coppice-restorer")
    os.ftruncate(fd, mmap.PAGESIZE)
    kept.append(mmap.mmap(fd, 0))


def a_mapping_past_the_end_of_its_file():
    map_file("/tmp/shrunk")
    kept[1][0] = 1
    os.truncate("/tmp/shrunk", 0)


def a_sparse_terabyte_without_a_name():
    fd = os.memfd_create("sparse")
    os.pwrite(fd, b"x", 1 << 40)


def a_working_folder_deeper_than_any_path():
    for _ in range(30):
        os.mkdir("d" * 200)
        os.chdir("d" * 200)


def a_working_folder_outside_its_root():
    os.mkdir("/tmp/cell")
    os.chroot("/tmp/cell")
    os.chdir("../../..")


def no_vdso():
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "[vdso]" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            libc.munmap(ctypes.c_void_p(start), ctypes.c_size_t(end - start))


def no_stack():
    run_code(
        b"\x48\x31\xe4" + b"\xb8" + struct.pack("<I", 34) + b"\x0f\x05\xeb\xf7"
    )  # rsp = 0; pause for ever


def no_room_for_anything():
    for limit in (
        resource.RLIMIT_NOFILE,
        resource.RLIMIT_AS,
        resource.RLIMIT_NPROC,
        resource.RLIMIT_SIGPENDING,
    ):
        resource.setrlimit(limit, (0, 0))


def a_child_that_is_stopped_and_continued_without_end():
    if (child := os.fork()) == 0:
        signal.pause()

    def pester():
        while not threading.Event().wait(0.0001):
            os.kill(child, signal.SIGSTOP)
            os.kill(child, signal.SIGCONT)

    threading.Thread(target=pester, daemon=True).start()


def a_dev_folder_that_is_a_link():
    os.rename("/dev", "/old-dev")
    os.symlink("/", "/dev")


globals()[sys.argv[1]]()
os.write(1, b"ready\n")
while os.read(0, 100):
    os.write(1, b"alive\n")
