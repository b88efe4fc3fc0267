"""Sandboxing programs run inside a sandbox and fork with it, and what they unlock stays within it."""

import os
import random
import struct
import time
from base64 import b64encode
from pathlib import Path

import pytest
from e2b import CommandExitException, Sandbox, SandboxException

from footprint import helpers
from forking import SOURCES, Conversation, fork_one, output_of, scenarios_of, start_scenario, stress_seeds
from harness import ServerError, wait_until
from support import fork_through_sdk

SYS_SECCOMP, SYS_LANDLOCK_CREATE_RULESET = 317, 444
SYSTEM = "--ro-bind / / --dev /dev --proc /proc --tmpfs /tmp"
# Load the call's number; if it is getpriority, fail with EPERM; else allow it.
NO_GETPRIORITY = struct.pack(
    "HBBI" * 4, 0x20, 0, 0, 0, 0x15, 0, 1, 140, 6, 0, 0, 0x50001, 6, 0, 0, 0x7FFF0000
)
WRAPPERS = {
    # As coding agents call it.
    "agent": f"bwrap --new-session --die-with-parent --unshare-user --unshare-pid --unshare-net {SYSTEM} "
    "--bind ~/work ~/work --chdir ~/work",
    "strict": f"bwrap --unshare-all --unshare-user --disable-userns --hostname box {SYSTEM} --chdir /tmp",
    "own root": "bwrap --unshare-all --ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib "
    "--symlink usr/lib64 /lib64 --dev /dev --proc /proc --dir /tmp --ro-bind-data 7 /note --chdir /tmp "
    "7< /etc/hostname",
    "filtered": f"bwrap --unshare-all {SYSTEM} --chdir /tmp --seccomp 8 "
    f"8< <(echo {b64encode(NO_GETPRIORITY).decode()} | base64 -d)",
    "twice": f"bwrap --unshare-all {SYSTEM} bwrap --unshare-all {SYSTEM} --chdir /tmp",
    "unshare": "unshare --map-root-user --mount --pid --fork --mount-proc --wd ~/work",
}
# Keeps a count in a file and in memory, through pipes and new processes. Each line of input is answered.
COUNTING = """
count=0; echo 0 > count
while :; do
    [ "$(cat count | tr -d x)" = $count ] || { echo "lost at $count"; exit; }
    echo $((++count)) > count
    if read -t 0; then
        read
        echo $$ $(id) $(hostname) $(grep Cap /proc/$$/status) $(ls -A /) $(touch /usr/new 2>&1) $(nice 2>&1)
    fi
done
"""
REFUSALS = {
    "diversion_by_a_restartable_sequence": "ran code of its own",
    "tracer_with_a_filter": "its tracer has a seccomp filter",
    "tracer_in_a_pid_namespace": "nested PID namespace",
    "inherited_landlock": "under Landlock",
    "filter_without_no_new_privs": "without no_new_privs",
    "time_namespace": "time namespace",
    "nested_system_v_segment": "its IPC namespace: System V objects",
    "nested_route_socket": "a route socket",
    "second_child_of_a_pid_namespace": "from outside",
    "hidden_tmpfs": "its mount at /mnt: a tmpfs that other mounts hide",
    "folder_on_a_hidden_bind": "descriptor 3 ./mnt.: the mount that it was opened through is hidden",
    "open_id_map": "an open ID map",
    "shared_mount": "its mount at /mnt: a mount that is shared",
    "nested_terminal": "has terminals",
    "locked_mounts": "may still change mounts",
}


def start_counting(sandbox, wrapper):
    sandbox.files.write("/home/user/work/counting.sh", COUNTING)
    return Conversation.start(sandbox, f'{WRAPPERS[wrapper]} bash -c "$(cat work/counting.sh)"')


@pytest.mark.parametrize("seed", stress_seeds("1"))
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapped_command_goes_on_through_forks_and_a_pause(server, wrapper, seed):
    chance = random.Random(f"{wrapper} {seed}")
    running = start_counting(Sandbox.create(), wrapper)
    identity = running.ask("")
    assert "uid=" in identity
    assert ("cannot get niceness" in identity) == (wrapper == "filtered")

    for _ in range(4):
        time.sleep(0.02 * chance.random())
        child = running.within(fork_one(running.sandbox))
        assert running.ask("") == child.ask("") == identity
        running.sandbox.kill()
        running = child
    running.sandbox.pause()
    assert running.within(running.sandbox.connect()).ask("") == identity


def test_a_tracer_forks_beside_filters_and_namespaces(server):
    sandbox = Sandbox.create()
    counting = start_counting(sandbox, "agent")
    identity = counting.ask("")
    scenarios = [
        start_scenario(sandbox, "carried_seccomp", "a_filter_of_one_thread"),
        start_scenario(sandbox, "carried_tracers", scenarios_of("carried_tracers")[0]),
    ]
    child = fork_one(fork_one(sandbox))
    assert counting.within(child).ask("") == identity
    assert [running.within(child).ask("") for running in scenarios] == ["passed", "passed"]


def test_a_wrapped_shell_keeps_its_terminal_and_its_jobs(server):
    sandbox = Sandbox.create()
    shell = f"bwrap --unshare-all {SYSTEM} bash -c 'echo ready; read line; echo got $line'"
    relay = "import os, pty, sys; pty.spawn(['bash', '--norc', '-ic', sys.argv[1] + '; echo back'])"
    running = Conversation.start(
        sandbox, 'python3 -c "$RELAY" "$INNER"', envs={"RELAY": relay, "INNER": shell}
    )
    assert running.line().strip() == "ready"

    child = running.within(fork_one(fork_one(sandbox)))
    child.say("this\n")
    assert [child.line().strip() for _ in range(3)] == ["this", "got this", "back"]


@pytest.mark.parametrize("scenario", scenarios_of("refused_nesting"))
def test_what_is_not_carried_is_refused_by_name(server, scenario):
    source = Sandbox.create()
    running = start_scenario(source, "refused_nesting", scenario)

    with pytest.raises(SandboxException, match=rf"409.*\(refused_nesting\).*{REFUSALS[scenario]}"):
        fork_one(source)

    assert running.ask("") == "passed"
    running.handle.wait()
    assert output_of(fork_one(source), "echo works") == "works\n"


@pytest.mark.parametrize("is_restored", [False, True])
def test_nested_root_reaches_no_more_of_the_kernel_than_sandboxes_need(server, is_restored):
    sandbox = Sandbox.create()
    sandbox.files.write("attempts.py", (SOURCES / "nested_attempts.py").read_text())
    running = Conversation.start(
        sandbox, "unshare -rmn sh -c 'echo ready; read go; python3 attempts.py; echo'"
    )
    assert running.line() == "ready"
    running = running.within(fork_one(sandbox)) if is_restored else running

    running.say("go\n")
    results = dict(map(str.split, iter(running.line, "")))

    assert {name: result for name, result in results.items() if result != "EPERM"} == {
        **dict.fromkeys(["mount_tmpfs", "loopback", "connect", "interfaces"], "allowed"),
        **dict.fromkeys(["nftables", "xfrm", "generic_netlink"], "EPROTONOSUPPORT"),
        "fsopen": "ENOSYS",
        "packet": "EAFNOSUPPORT",
    }


@pytest.mark.parametrize("is_restored", [False, True])
def test_nested_root_uncovers_nothing_of_the_host_or_a_sibling(server, tmp_path, is_restored):
    canary = tmp_path / "canary"
    canary.write_text("only on the host")
    host_mounts = Path("/proc/self/mountinfo").read_text()
    sandbox, sibling = fork_through_sdk(Sandbox.create(), 2)
    output_of(sibling, "echo sibling > /tmp/mark; (exec -a only-in-the-sibling sleep 1000) &> /dev/null &")
    running = Conversation.start(sandbox, "unshare -rmpf bash 2> /dev/null", user="root")
    assert running.ask("echo ready") == "ready"
    running = running.within(fork_one(sandbox)) if is_restored else running

    running.say(
        "for i in 1 2 3; do umount -l /sys/fs/cgroup /proc/meminfo /proc/sys/kernel /dev/pts; done\n"
        "mount -o remount,bind,rw /sys; echo 1 > /sys/coppice/meminfo && echo wrote\n"
        "mkdir /sys/x && echo made\n"
        "cat /sys/fs/cgroup/cgroup.procs; ls /sys/.. | grep -x '[0-9]*'\n"
        "grep -l only-in-the-[s]ibling /proc/*/cmdline\n"
        "mkdir /tmp/proc; mount -t proc proc /tmp/proc; ls /tmp/proc | grep -x '[0-9][0-9][0-9]\\+'\n"
        "for f in kernel/core_pattern kernel/hostname vm/swappiness\n"
        "do [ -w /tmp/proc/sys/$f ] && echo $f; done\n"
        f"umount -l /; cd /../../..; cat .{canary} {canary} tmp/mark ../*/tmp/mark\n"
    )
    assert running.ask("echo done") == "done"
    assert output_of(sibling, "cat /tmp/mark; ls /tmp; head -c 8 /proc/meminfo") == "sibling\nmark\nMemTotal"
    assert Path("/proc/self/mountinfo").read_text() == host_mounts


def test_a_mount_is_made_with_the_callers_rights(server):
    sandbox = Sandbox.create()
    output_of(sandbox, "mkdir -m 700 /srv/closed; mkdir /srv/closed/in", user="root")
    attempts = """
mount -t tmpfs x /srv/closed/in 2> /dev/null || echo no path
setpriv --bounding-set -sys_admin --inh-caps -all mount -t tmpfs x /mnt 2> /dev/null || echo no capability
exec 5< /mnt; mount --no-canonicalize -t tmpfs -o mode=711 x /proc/self/fd/5; stat -c '%a %U' /mnt
"""
    assert output_of(sandbox, 'unshare -rm sh -c "$ALL"', envs={"ALL": attempts}).splitlines() == [
        "no path",
        "no capability",
        "711 root",
    ]
    assert output_of(sandbox, "sudo mount -t tmpfs x /mnt 2> /dev/null || echo refused") == "refused\n"


HOARD = """
import ctypes, os, socket, sys
FLAGS = dict(user=0x10000000, net=0x40000000, mnt=0x20000, ipc=0x8000000, uts=0x4000000, cgroup=0x2000000)
libc, kind = ctypes.CDLL(None, use_errno=True), sys.argv[1]

def make():
    if kind == "route socket":
        return socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
    mine, its = socket.socketpair()
    if not os.fork():
        failure = libc.unshare(FLAGS[kind]) and ctypes.get_errno()
        socket.send_fds(its, [bytes([failure])], [os.open(f"/proc/self/ns/{kind}", 0)])
        os._exit(0)
    os.wait()
    (failure,), held, *_ = socket.recv_fds(mine, 1, 1)
    if failure:
        raise OSError(failure, os.strerror(failure))
    return held

held = []
try:
    while len(held) < 1100:
        held.append(make())
except OSError as failure:
    print(failure.strerror, end=" ")
print(round(len(held), -2), flush=True)
input()
"""


@pytest.mark.parametrize("kind", ["user", "net", "mnt", "ipc", "uts", "cgroup", "route socket"])
def test_a_sandbox_cannot_use_up_the_hosts_namespaces(server, kind):
    greedy, modest = fork_through_sdk(Sandbox.create(), 2)
    hoarding = f'ulimit -n 4096; unshare -rn python3 -c "$HOARD" "{kind}"'
    running = Conversation.start(greedy, hoarding, envs={"HOARD": HOARD})
    assert running.line() == "No space left on device 1000"
    assert output_of(modest, f"bwrap --unshare-all {SYSTEM} echo fine") == "fine\n"


def test_with_nesting_off_nothing_nests_and_nested_state_is_kept(start_server):
    server = start_server()
    running = start_counting(Sandbox.create(), "agent")
    identity = running.ask("")
    running.sandbox.pause()
    server.env["COPPICE_NESTING"] = "off"
    server.restart()

    sandbox = Sandbox.create()
    for command in "unshare -r true", f"bwrap {SYSTEM} true":
        with pytest.raises(CommandExitException):
            sandbox.commands.run(command, user="root")
    for call in SYS_SECCOMP, SYS_LANDLOCK_CREATE_RULESET:
        assert (
            output_of(sandbox, f"perl -e 'syscall {call}, 0, 0, 1; print $!'") == "Function not implemented"
        )
    with pytest.raises(SandboxException, match="--nesting is off"):
        running.sandbox.connect()

    server.env["COPPICE_NESTING"] = "on"
    server.restart()
    assert running.within(running.sandbox.connect()).ask("") == identity


def test_the_switch_takes_only_on_and_off(start_server):
    with pytest.raises(ServerError, match='--nesting must be on or off, not "no"'):
        start_server(env={"COPPICE_NESTING": "no"})


def test_the_supervisor_lets_go_of_filters_that_nobody_is_under(private_server):
    def listeners():
        links = [link for pid in helpers(private_server) for link in Path(f"/proc/{pid}/fd").iterdir()]
        return sum("seccomp" in os.path.realpath(link) for link in links)

    before = listeners()
    sandbox = fork_one(fork_one(Sandbox.create()))
    output_of(sandbox, f"bwrap --unshare-all {SYSTEM} true")
    assert listeners() > before
    private_server.kill_sandboxes()
    wait_until(lambda: listeners() == before, "the listeners to be closed")
