"""Programs see the sandbox's size and use, not the host's."""

import json
import os

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one, output_of
from harness import TOOL_PACKAGES, Server, scratch_folder, wait_until
from support import point_sdks_at

MEMORY_MIB = 512
LIMITS = {"COPPICE_MEMORY_MIB": str(MEMORY_MIB), "COPPICE_CPUS": "1", "COPPICE_PROCESSES": "300"}
MEMORY_BYTES = MEMORY_MIB << 20

SIZES = {
    "nproc": 1,
    "getconf _NPROCESSORS_ONLN": 1,
    "grep -c ^processor /proc/cpuinfo": 1,
    "python3 -c 'import os; print(os.cpu_count())'": 1,
    "node -p 'os.cpus().length + os.availableParallelism()'": 2,
    "node -p 'os.totalmem()'": MEMORY_BYTES,
    "free -m | awk '/^Mem/ { print $2 }'": MEMORY_MIB,
    "cat /sys/fs/cgroup/memory.max": MEMORY_BYTES,
    "cat /sys/fs/cgroup/pids.max": 300,
}
if os.cpu_count() > 1:  # A quota of all that the host has is left out.
    SIZES["cat /sys/fs/cgroup/cpu.max"] = "100000 100000"
JAVA = """class Size { public static void main(String[] arguments) {
    System.out.println(Runtime.getRuntime().availableProcessors());
    System.out.println(Runtime.getRuntime().maxMemory());
} }"""
GO = 'package main\nimport "runtime"\nfunc main() { println(runtime.GOMAXPROCS(0)) }'


@pytest.fixture(scope="module")
def small_server():
    with scratch_folder() as folder, Server(folder / "data", env=LIMITS) as server:
        yield server


@pytest.fixture
def small(small_server, monkeypatch):
    point_sdks_at(small_server, monkeypatch)
    yield small_server
    small_server.kill_sandboxes()


def check_sizes(sandbox):
    assert {command: output_of(sandbox, command).strip() for command in SIZES} == {
        command: str(size) for command, size in SIZES.items()
    }


def used_mib(sandbox):
    return int(output_of(sandbox, "free -m | awk '/^Mem/ { print $3 }'"))


def test_programs_see_the_limits_and_may_still_run_on_every_processor(small):
    child = fork_one(Sandbox.create("base"))
    check_sizes(child)
    mask = output_of(child, "python3 -c 'import os; print(sorted(os.sched_getaffinity(0)))'")
    assert json.loads(mask) == sorted(os.sched_getaffinity(0))


@pytest.mark.usefixtures("tool_server")  # which builds the image
def test_the_jvm_and_go_size_themselves(start_server):
    start_server(env=LIMITS | {"COPPICE_PACKAGES": TOOL_PACKAGES})
    sandbox = Sandbox.create("base")
    sandbox.files.write("Size.java", JAVA)
    sandbox.files.write("size.go", GO)
    processors, heap_bytes = map(int, output_of(sandbox, "java Size.java").split())
    assert processors == 1
    assert heap_bytes <= MEMORY_BYTES // 4
    assert output_of(sandbox, "go run size.go 2>&1") == "1\n"


def test_a_sandbox_can_choose_its_own_thread_count(small):
    assert output_of(Sandbox.create("base", envs={"OMP_NUM_THREADS": "7"}), "nproc") == "7\n"


def test_use_is_live_and_its_own(small):
    sandbox, neighbour = Sandbox.create("base"), Sandbox.create("base")
    hog = Conversation.start(sandbox, "python3 -uc \"held = b'x' * (200 << 20); print('held'); input()\"")
    assert hog.line() == "held"
    wait_until(lambda: used_mib(sandbox) >= 200, "the use to show")
    assert int(output_of(sandbox, "cat /sys/fs/cgroup/memory.current")) >= 200 << 20
    assert used_mib(neighbour) < 50


def test_a_smaller_sandbox_and_its_children_see_their_own_size(small):
    if "not enforced" in small.log():
        pytest.skip("this host gives the server no cgroup of its own")
    reader = """
import os, sys
fds = [os.open(path, os.O_RDONLY) for path in ("/proc/meminfo", "/sys/fs/cgroup/memory.max")]
os.chdir("/sys/fs/cgroup")
for _ in sys.stdin:
    meminfo, limit = (os.pread(fd, 99, 0) for fd in fds)
    print(int(meminfo.split()[1]), int(limit), int(open("memory.max").read()))
"""
    source = Sandbox.create("base")
    running = Conversation.start(source, f"exec python3 -uc '{reader}'")
    assert running.ask("") == f"{MEMORY_BYTES >> 10} {MEMORY_BYTES} {MEMORY_BYTES}"
    small.call("POST", f"/v1/sandboxes/{source.sandbox_id}/branch", {"tag": "reading"})
    [made] = small.call("POST", "/v1/sandboxes", {"snapshot_tag": "reading", "memory_limit_mib": 64})
    smaller = Sandbox.connect(made["id"])
    for sandbox in smaller, fork_one(smaller):
        assert running.within(sandbox).ask("") == f"{64 << 10} {64 << 20} {64 << 20}"


def test_without_limits_it_has_the_hosts_size(start_server):
    start_server(env={"COPPICE_MEMORY_MIB": "0", "COPPICE_CPUS": "0"})
    said = output_of(Sandbox.create("base"), "nproc; head -n 1 /proc/meminfo")
    total_kib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") >> 10
    processors = len(os.sched_getaffinity(0))
    assert said.split() == f"{processors} MemTotal: {total_kib} kB".split()


def test_every_file_can_be_read_and_none_changed(small):
    script = """
        for file in /proc/{meminfo,cpuinfo,cgroups} $(find /sys -xdev -type f); do
            grep -q . $file || echo empty $file
        done
        for file in /proc/{meminfo,cpuinfo} $(find /sys -type f); do
            { echo 1 >$file || chmod 666 $file || rm $file; } 2>/dev/null && echo changed $file
        done
        for folder in $(find /sys -type d); do mkdir $folder/new 2>/dev/null && echo changed $folder; done
        ls /sys /sys/fs/cgroup/../..
    """
    top = ["coppice", "devices", "fs"]
    said = output_of(Sandbox.create("base"), script, user="root")
    assert said.split() == ["/sys:", *top, "/sys/fs/cgroup/../..:", *top]


def test_a_lock_on_one_of_them_stays_in_its_sandbox(small):
    holder = Conversation.start(Sandbox.create("base"), "flock /proc/meminfo sh -c 'echo locked; cat'")
    assert holder.line() == "locked"
    assert output_of(Sandbox.create("base"), "flock -n /proc/meminfo echo free") == "free\n"
