"""A server that has no cgroups still caps a sandbox's processes and memory. Nothing here is unbounded."""

import os

import pytest
from e2b import CommandExitException, Sandbox

from forking import Conversation, fork_one, output_of
from harness import wait_until
from isolation.test_limits import LIMITS, MEMORY_MIB, PROCESSES, holding
from isolation.test_own_size import used_mib
from isolation.test_rootless import start_as_ordinary_user  # noqa: F401

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can hide the cgroups")

HIDE_CGROUPS = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"', "sh"]

# Each child is another user, since the usual RLIMIT_NPROC counts one user's alone.
SPAWNER = f"""
import os, signal
for made in range({3 * PROCESSES}):
    try:
        if not os.fork():
            os.setuid(2000 + made)
            signal.pause()
    except BlockingIOError:
        break
print(made, flush=True)
signal.pause()
"""


def await_two_looks(sandbox):
    """Each sleeper shows in the count of processes once the watch has looked."""
    sleepers = "sleep 99 & " * 10
    output_of(
        sandbox,
        f"""for least in 15 25; do {sleepers}
        until read -r count </sys/fs/cgroup/pids.current; [ $count -ge $least ]; do :; done
        done >/dev/null 2>&1; kill $(jobs -p); wait""",
    )


def check_sizes_and_ping():
    said = output_of(
        fork_one(Sandbox.create("base")), "nproc; cat /sys/fs/cgroup/memory.max; ping -c 1 127.0.0.1"
    )
    assert said.split()[:2] == ["1", str(MEMORY_MIB << 20)]
    assert "1 received" in said


def check_processes():
    for sandbox in Sandbox.create("base"), fork_one(Sandbox.create("base")):
        spawner = Conversation.start(sandbox, f"exec python3 -c '{SPAWNER}'", user="root")
        assert PROCESSES - 5 < int(spawner.line()) < PROCESSES


def check_memory():
    sandbox = fork_one(Sandbox.create("base"))
    smaller = Conversation.start(sandbox, holding(40))
    assert smaller.line() == "held"
    wait_until(lambda: used_mib(sandbox) >= 40, "the use to show")
    with pytest.raises(CommandExitException) as raised:
        sandbox.commands.run(f"exec {holding(MEMORY_MIB)}", stdin=True)
    assert raised.value.error == "signal: killed (out of memory)"
    smaller.say("\n")
    assert smaller.handle.wait().exit_code == 0


@pytest.mark.parametrize("as_root", [True, False])
def test_processes_and_memory_are_capped(start_server, start_as_ordinary_user, as_root):  # noqa: F811
    if as_root:
        server = start_server(prefix=HIDE_CGROUPS, env=LIMITS)
    else:
        server = start_as_ordinary_user(prefix=HIDE_CGROUPS, **LIMITS)
    assert "memory is only watched, processor time is unlimited, RLIMIT_NPROC caps processes" in server.log()
    check_sizes_and_ping()
    check_processes()
    check_memory()


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("rewritten_mib", [0, 15])
def test_shared_pages_and_a_captures_copies_count_once(start_server, rewritten_mib):
    start_server(prefix=HIDE_CGROUPS, env=LIMITS)
    script = f"""
import os, signal
held = bytearray(b"x") * (100 << 20)
def work():
    held[: {rewritten_mib} << 20 : 4096] = bytes({rewritten_mib} << 8)
    os.kill(os.getpid(), signal.SIGSTOP)
children = [os.fork() or work() for _ in range(3)]
[os.waitpid(child, os.WUNTRACED) for child in children]
while True:
    print(sum(os.waitpid(child, os.WNOHANG) == (0, 0) for child in children), flush=True)
    input()
"""
    source = Sandbox.create("base")
    running = Conversation.start(source, f"exec python3 -c '{script}'")
    assert running.line() == "3"
    child = fork_one(source)
    child.pause()
    for sandbox in source, child.connect(), fork_one(child):
        await_two_looks(sandbox)
        assert running.within(sandbox).ask("") == "3"
