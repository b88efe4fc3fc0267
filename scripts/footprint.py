"""What a server holds on the host, counted from outside."""

import os
import re
import time
from contextlib import suppress
from pathlib import Path

from harness import Server, wait_until

Footprint = dict[str, int]

# Longer than the server waits before it makes slots ahead, on a busy host too.
REST_S = 2.2


def resident_mib(pid: int) -> float:
    """All its resident pages, those of shared libraries too."""
    [kib] = re.findall(r"^Rss: +(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
    return int(kib) / 1024


def server_mib(server: Server) -> float:
    """The resident memory of the server and of the processes that serve its sandboxes."""
    return sum(map(resident_mib, [server.pid, *helpers(server)]))


def helpers(server: Server) -> list[int]:
    """They may outlast a server, so they need not be its children."""
    mounts, found = os.readlink(f"/proc/{server.pid}/ns/mnt"), []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            name = (folder / "comm").read_text().strip()
            if name in {"coppice-files", "coppice-seccomp"} and os.readlink(folder / "ns/mnt") == mounts:
                found.append(int(folder.name))
    return found


def _children(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for path in lists for child in path.read_text().split()]


def _descendants(pid: int) -> list[int]:
    children = _children(pid)
    return [*children, *(below for child in children for below in _descendants(child))]


def _footprint(server: Server) -> Footprint | None:
    """None if something went while it was being counted."""
    try:
        processes = [server.pid, *{*_descendants(server.pid), *helpers(server)}]
        descriptors = {pid: list(Path(f"/proc/{pid}/fd").iterdir()) for pid in processes}
        cgroup_trees = [fd for fd in descriptors[server.pid] if "/coppice." in os.readlink(fd)]
        return {
            "processes": len(processes),
            "descriptors": sum(map(len, descriptors.values())),
            "mounts": sum(Path(f"/proc/{pid}/mountinfo").read_text().count("\n") for pid in processes),
            "cgroups": sum(len(list(tree.glob("*/cgroup.procs"))) for tree in cgroup_trees),
            "folders": len(list(server.data_dir.glob("engine/*/*"))),
        }
    except OSError:
        return None


def footprint_at_rest(server: Server) -> Footprint:
    """Of the server and all below it, once it has cleared away what ended and restocked its slots."""

    def unchanged() -> Footprint | None:
        if server.metric('coppice_jobs{kind="teardown"}'):
            return None
        earlier = _footprint(server)
        time.sleep(REST_S)
        return earlier if earlier == _footprint(server) else None

    return wait_until(unchanged, "the server to come to rest", timeout_s=300)
