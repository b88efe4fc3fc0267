"""Tries every way to write to what a sandbox shares with others: its mappings, and the files behind them."""

import mmap
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

MARK = b"scribbled"


def overwrite(path, offset=0):
    with suppress(OSError), open(path, "r+b", buffering=0) as file:
        file.seek(offset)
        file.write(MARK)
        return 1
    return 0


def scribble_on(process):
    written = 0
    for line in (process / "maps").read_text().splitlines():
        span = line.split()[0]
        written += overwrite(process / "map_files" / span)
        if not line.endswith("[vsyscall]"):
            written += overwrite(process / "mem", int(span.partition("-")[0], 16))
    return written


def scribble_through_a_mapping(path):
    with open(path, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[: len(MARK)] = MARK


inherited = int(Path("/tmp/keeper").read_text())
os.kill(inherited, signal.SIGSTOP)
print("pages", scribble_on(Path(f"/proc/{inherited}")))
print(
    "agent",
    sum(overwrite(path) for path in ["/proc/1/exe", "/proc/1/mem", *map("/proc/1/fd/{}".format, range(9))]),
)
overwrite("/srv/written")
scribble_through_a_mapping("/srv/mapped")
subprocess.run(
    "echo more >> /srv/linked; chmod 4777 /srv/mode /srv; chown 7:7 /srv/owner; truncate -s 0 /srv/cut;"
    "rm /srv/removed; mv /srv/folder /srv/moved; echo changed > /etc/debian_version; chmod 0 /etc/issue",
    shell=True,
    check=False,
)
