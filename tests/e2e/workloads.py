"""Real programs that check their own work without pause, and the branches that are taken meanwhile."""

import io
import tarfile
import time
from functools import cache
from pathlib import Path

import playwright
from e2b import Sandbox

from forking import SOURCES, Conversation, fork_one
from harness import REPOSITORY
from storage import roll_back
from support import NODE_22

DRIVER = Path(playwright.__file__).parent / "driver"
VITE = (
    "vite esbuild @esbuild rollup @rollup postcss nanoid picocolors source-map-js fdir picomatch tinyglobby"
)
BUBBLEWRAP = "bwrap --unshare-all --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp --bind ~ ~"
DEBUGGEE = "gcc -D_GNU_SOURCE -g -o debuggee debuggee.c"
# Each answers a line with "working" once it has done more. They are grouped by the image that they need.
WITH_BROWSERS = {
    "chromium": "./node chromium.mjs",
    "headed chromium": "xvfb-run ./node chromium.mjs",
    "firefox": "./node firefox.mjs",
    "nginx": "./node nginx.mjs",
    "vite": "./node vite.mjs",
    "watcher": "./node watcher.mjs",
    "bubblewrap": "./node wrapping.mjs",
    "unix": "./node unix.mjs",
    "unix in bubblewrap": f"{BUBBLEWRAP} ./node unix.mjs",
}
WITH_TOOLS = {
    "postgresql": "./node postgresql.mjs",
    "jvm": "java -Xmx128m -XX:+UseG1GC Ledger.java on",
    "strace": f"{DEBUGGEE} && strace -f -o /dev/null ./debuggee",
    # It stops for good if it sees a round twice, or misses one.
    "gdb": f"{DEBUGGEE} && gdb -q -nx -batch -ex 'set $seen = {{0, 0, 0}}' "
    "-ex 'break visit if $seen[worker]++ != round' -ex 'run >&3' ./debuggee 3>&1 >&2",
}
STEPS = ["fork", "fork", "fork", "pause", "roll back"]


@cache
def prepared_snapshot(server):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        archive.add(SOURCES / "serving", ".")
        for name in "real/Ledger.java", "debuggee.c", "busy.h", "scenario.h":
            archive.add(SOURCES / name, Path(name).name)
        archive.add(DRIVER / "package", "playwright")
        archive.add(NODE_22, "node")
        for name in VITE.split():
            archive.add(REPOSITORY / "tests/e2e/node_modules" / name, f"node_modules/{name}")
    sandbox = Sandbox.create()
    sandbox.files.write("/tmp/programs.tar", packed.getvalue())
    sandbox.commands.run("tar xf /tmp/programs.tar && rm /tmp/programs.tar")
    return sandbox.create_snapshot().snapshot_id


def start_workload(server, name):
    sandbox = Sandbox.create(prepared_snapshot(server), timeout=3600)
    return Conversation.start(sandbox, (WITH_BROWSERS | WITH_TOOLS)[name])


def is_working(running):
    assert running.ask("") == "working"


def take_step(server, running, step, chance, check):
    """Checks every sandbox that results, and returns the conversation to go on with."""
    time.sleep(chance.choice([0.005, 0.05]) * chance.random())
    sandbox = running.sandbox
    if step == "fork":
        running, other = chance.sample([running, running.within(fork_one(sandbox))], 2)
        check(other)
        other.sandbox.kill()
    elif step == "pause":
        sandbox.pause()
        running = running.within(sandbox.connect())
    else:
        snapshot = sandbox.create_snapshot()
        reply = roll_back(server, sandbox, snapshot)
        assert reply.status == 200, reply.body
        Sandbox.delete_snapshot(snapshot.snapshot_id)
        running = running.within(sandbox)
    check(running)
    return running


def disturb(server, running, chance, check=is_working):
    check(running)
    for step in chance.sample(STEPS, len(STEPS)):
        running = take_step(server, running, step, chance, check)
    return running
