"""Root in a sandbox turns on what the server shares, captures and listens to, and harms only itself."""

import ctypes
import hashlib
import os
import random
import re
import struct
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException

from forking import Conversation, fork_one, output_of
from harness import fork_through_sdk, wait_until

PROGRAMS = Path(__file__).parents[1] / "programs"
ODD_STATES = re.findall(r"^def ((?:a|no|files)_\w+)", (PROGRAMS / "odd_states.py").read_text(), re.MULTILINE)
SYS_PIDFD_GETFD, AGENT_CHANNEL_FD = 438, 3
# From coppice/wire.h.
START, REPLY, FAILURE, OUTPUT, EXIT, DATA, WRITTEN = 2, *range(64, 70)
KEEPER = """
import hashlib, mmap, os
memory = bytearray(os.urandom(1 << 20))
shared = mmap.mmap(-1, 1 << 16)
shared.write(os.urandom(1 << 16))
library = mmap.mmap(os.open("/srv/library", os.O_RDONLY), 0, mmap.MAP_SHARED, mmap.PROT_READ)
open("/tmp/keeper", "w").write(str(os.getpid()))
while input():
    print(hashlib.sha256(memory + shared[:] + library[:]).hexdigest(), flush=True)
"""
SURVEY = "find /srv /etc/{issue,debian_version} -printf '%p %m %U\\n' -type f -exec md5sum {} + | sort"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can look into the server from outside")


def as_root(sandbox, script):
    return output_of(sandbox, script, user="root")


def run_program(sandbox, name, arguments=""):
    sandbox.files.write(f"/tmp/{name}", (PROGRAMS / name).read_text())
    return Conversation.start(sandbox, f"exec python3 /tmp/{name} {arguments}", user="root")


def stored_files(server):
    """The segments and memory files, with their attributes and contents."""
    found = {}
    for path in (server.data_dir / "engine/objects").rglob("*"):
        status = path.lstat()
        body = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
        found[path] = status.st_mode, status.st_uid, body
    return found


@pytest.fixture(scope="module")
def neighbour(server):
    sandbox = Sandbox.create(timeout=3600)
    yield Conversation.start(sandbox, "exec cat")
    sandbox.kill()


def test_signals_to_everyone_stay_inside(server):
    source = Sandbox.create()
    echo = Conversation.start(source, "exec cat", user="root")
    sender, sibling = fork_through_sdk(source, 2)
    host_pids = [server.pid, *(row["pid"] for row in server.call("GET", "/v1/sandboxes"))]

    # The agent's session and group must be the sandbox's own: 0 stands for one that has members outside.
    assert as_root(sender, "cut -d' ' -f5,6 /proc/1/stat") == "1 1\n"
    aim = f"for pid in {' '.join(map(str, host_pids))}; do kill -0 $pid 2> /dev/null && echo $pid; done; true"
    assert as_root(sender, aim) == ""
    assert as_root(sender, "kill -KILL -1; echo sent") == "sent\n"

    wait_until(lambda: not sender.commands.list(), "its own processes to die")
    assert echo.ask("source") == "source"
    assert echo.within(sibling).ask("sibling") == "sibling"


def test_no_path_or_device_leads_to_a_host_file(server, tmp_path):
    canary = tmp_path / "canary"
    canary.write_text("only on the host")
    sandbox = fork_one(Sandbox.create())
    climb = (
        "import os; os.chroot('/tmp'); os.chdir('../' * 30); os.chroot('.'); print(*sorted(os.listdir('/')))"
    )
    assert as_root(sandbox, f'python3 -c "{climb}"').split() == as_root(sandbox, "LC_ALL=C ls -A /").split()

    starts = "/ /.. /proc/[0-9]*/{root,cwd}/../../../../.. /proc/[0-9]*/fd/*/../../../../.."
    assert as_root(sandbox, f"for start in {starts}; do cat $start{canary} 2> /dev/null; done; true") == ""
    assert (
        as_root(sandbox, "find /dev -type b; grep -w sysfs /proc/mounts; cat /dev/tty 2> /dev/null; true")
        == ""
    )
    for path in f"/../../..{canary}", f"/proc/1/root/../..{canary}", f"/proc/self/cwd/../..{canary}":
        with pytest.raises(SandboxException):
            sandbox.files.read(path, user="root")


@needs_root
def test_shared_segments_and_memory_cannot_be_changed(private_server):
    source = Sandbox.create()
    names = "written mapped linked mode owner cut removed library folder/inner"
    as_root(
        source, f"cd /srv; mkdir folder; for f in {names}; do echo was $f before > $f; done; ln linked twin"
    )
    source.files.write("/tmp/keeper.py", KEEPER)
    keeper = Conversation.start(source, "exec python3 /tmp/keeper.py", user="root")
    memory, files = keeper.ask("?"), as_root(source, SURVEY)
    snapshot = source.create_snapshot().snapshot_id
    vandal, sibling = Sandbox.create(snapshot), Sandbox.create(snapshot)
    stored = stored_files(private_server)
    assert any(b"was written" in body for *_, body in stored.values())

    vandal.files.write("/tmp/scribble.py", (PROGRAMS / "scribble.py").read_text())
    counts = dict(map(str.split, as_root(vandal, "python3 /tmp/scribble.py").splitlines()))
    assert int(counts["pages"]) > 10
    assert counts["agent"] == "0"
    assert as_root(vandal, "head -qc9 /srv/written /srv/mapped") == "scribbled" * 2

    after = stored_files(private_server)
    assert [path for path in stored if after.get(path) != stored[path]] == []
    for other in sibling, Sandbox.create(snapshot):
        assert (keeper.within(other).ask("?"), as_root(other, SURVEY)) == (memory, files)


@needs_root
def test_a_capture_follows_no_link(private_server, tmp_path):
    secret = hashlib.sha256(b"only on the host").hexdigest()
    (tmp_path / "note").write_text(secret)
    untouched = [(path.stat().st_ctime_ns, path.name) for path in (tmp_path, tmp_path / "note")]
    sandbox = Sandbox.create()
    as_root(sandbox, "cd /srv; for f in held inherited swapped; do mkdir $f; echo inside > $f/note; done")
    sandbox = fork_one(sandbox)
    # Links in place of what is open, of what a layer has, and of a folder while the capture is walking it.
    swap = "import ctypes\nwhile True: ctypes.CDLL(None).renameat2(-100, b'swapped', -100, b'link', 2)"
    as_root(
        sandbox,
        f"""cd /srv; ln -s {tmp_path} link; ln -s {tmp_path}/note file; ln -s {"../" * 20}{tmp_path} relative
        (cd held; exec sleep 1000 3<> note) &> /dev/null &
        until [ -e /proc/$!/fd/3 ]; do sleep 0.01; done
        rm -r held inherited; ln -s {tmp_path} held; ln -s {tmp_path} inherited; chown -h 7:7 file held
        nice python3 -c "{swap}" &> /dev/null &""",
    )

    for _ in range(4):
        child = Sandbox.create(sandbox.create_snapshot().snapshot_id)
        assert as_root(child, "readlink /srv/held /srv/file") == f"{tmp_path}\n{tmp_path}/note\n"
        assert secret not in as_root(child, "cat /srv/file /srv/*/note /proc/*/fd/3 2> /dev/null; true")
        child.kill()
        for path in "swapped/note", "link/note", "held/note", "relative/note", "file":
            reply = private_server.request("GET", f"/v1/sandboxes/{sandbox.sandbox_id}/diff?path=/srv/{path}")
            assert secret.encode() not in reply.body
    assert not any(secret.encode() in body for *_, body in stored_files(private_server).values())

    private_server.kill_sandboxes()
    private_server.stop()  # which waits until their files are removed
    assert [(path.stat().st_ctime_ns, path.name) for path in (tmp_path, *tmp_path.iterdir())] == untouched


@pytest.mark.parametrize("state", ODD_STATES)
def test_an_odd_process_is_forked_or_refused_and_harms_nobody(server, neighbour, state):
    sandbox = Sandbox.create()
    odd = run_program(sandbox, "odd_states.py", state)
    assert odd.line() == "ready"

    reply = server.request("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/fork", {})
    outcome = reply.json()[0] if reply.status == 201 else reply.json()
    if "error" in outcome:
        assert re.search(r"process \d+|/dev is not a folder", outcome["error"]), outcome
    else:
        assert odd.within(Sandbox.connect(outcome["id"])).ask("?") == "alive"
    assert odd.ask("?") == "alive"
    assert neighbour.ask(state) == state


@contextmanager
def agents_end(server, sandbox_id):
    """The agent's end of its channel, as whoever had subverted it would hold it."""
    pidfd = os.pidfd_open(server.call("GET", f"/v1/sandboxes/{sandbox_id}")["pid"])
    fd = ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, pidfd, AGENT_CHANNEL_FD, 0)
    os.close(pidfd)
    with open(fd, "wb", buffering=0) as channel, suppress(ConnectionError):
        yield channel


def agent_frame(kind, exchange, payload=b"", length=None):
    return struct.pack("<IIQ", len(payload) if length is None else length, kind, exchange) + payload


def end_reason(server, sandbox_id):
    query = "SELECT end_reason FROM nodes WHERE id = ? AND state = 'failed'"
    return wait_until(lambda: server.sql(query, sandbox_id), "the sandbox to fail")[0][0]


BAD_FRAMES = {
    "oversized": (agent_frame(DATA, 1, length=0xFFFFFFFF), "oversized"),
    "text": (b"Segmentation fault (core dumped)\n", "oversized"),
    "zeros": (bytes(64), "malformed"),
    "a request": (agent_frame(START, 1), "malformed"),
    "an unknown type": (agent_frame(WRITTEN + 1, 1), "malformed"),
    "an answer to nothing": (agent_frame(REPLY, 1 << 63), "malformed"),
    "a second start": (agent_frame(REPLY, 1, struct.pack("<Q", 7)), "malformed"),
    "an exit cut short": (agent_frame(EXIT, 1, b"\0"), "malformed"),
    "output on no stream": (agent_frame(OUTPUT, 1, struct.pack("<Q", 1 << 40) + b"x"), "malformed"),
    "output beyond its credit": (agent_frame(OUTPUT, 1, struct.pack("<Q", 1) + bytes(2 << 20)), "malformed"),
    "a text past its frame": (agent_frame(FAILURE, 1, struct.pack("<QQ", 5, 1 << 62)), "malformed"),
}


@needs_root
@pytest.mark.parametrize("case", BAD_FRAMES)
def test_a_bad_frame_ends_that_sandbox_alone(server, neighbour, case):
    frame, cause = BAD_FRAMES[case]
    sandbox = Sandbox.create()
    command = sandbox.commands.run("exec sleep 1000", background=True, timeout=0)
    with agents_end(server, sandbox.sandbox_id) as channel:
        channel.write(frame)

    assert cause in end_reason(server, sandbox.sandbox_id)
    with pytest.raises(SandboxException):
        command.wait()
    assert neighbour.ask(case) == case


@needs_root
def test_half_a_frame_holds_up_that_sandbox_alone(server, neighbour):
    sandbox = Sandbox.create()
    with agents_end(server, sandbox.sandbox_id) as channel:
        channel.write(agent_frame(DATA, 1, b"begun", length=1 << 20))
    assert neighbour.ask("still here") == "still here"
    assert sandbox.kill()


@needs_root
@pytest.mark.parametrize("seed", range(3))
def test_random_answers_to_requests_in_flight_harm_nobody_else(server, neighbour, seed):
    chance = random.Random(seed)
    numbers = [0, 1, 2, 3, 255, 1 << 31, (1 << 32) - 1, 1 << 62, (1 << 64) - 1]
    source = Sandbox.create()
    output_of(source, "mkdir /tmp/watched")
    for sandbox in fork_through_sdk(source, 4):
        sandbox.commands.run("exec cat", background=True, stdin=True, timeout=0)
        sandbox.files.watch_dir("/tmp/watched")
        with agents_end(server, sandbox.sandbox_id) as channel:
            for _ in range(200):
                payload = b"".join(
                    struct.pack("<Q", n) for n in chance.choices(numbers, k=chance.randrange(4))
                )
                channel.write(agent_frame(chance.randint(REPLY, WRITTEN), chance.randint(1, 4), payload))
            channel.write(bytes(16))
        assert "malformed" in end_reason(server, sandbox.sandbox_id)
    assert neighbour.ask(str(seed)) == str(seed)
    assert output_of(fork_one(source), "ls /tmp") == "watched\n"
