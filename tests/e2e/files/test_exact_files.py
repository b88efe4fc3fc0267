"""Random file operations give the same in a sandbox as in a plain folder, whatever befalls the sandbox.

For a longer hunt: STRESS_SEEDS=1-50 make e2e ARGS='-k exact_files'
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from contextlib import closing

import pytest
from e2b import Sandbox

from forking import SOURCES, Conversation, fork_one, stress_seeds
from storage import roll_back

PROGRAM = SOURCES / "file_operations.py"
# A small folder of the image, so that the operations meet the image's files as well as their own.
TOP = "/usr/share/git-core"
MAX_STEPS = 120
# Looking at files flushes and caches them, so some events come unobserved, and some in mid-operation.
MOMENTS = ["observed", "unobserved", "busy"]


def differences(found, expected):
    """Of two descriptions, by file and fact."""
    return [
        f"{label}: {fact} is {ours.get(fact)!r:.300}, not {theirs.get(fact)!r:.300}"
        for label in sorted(found.keys() | expected.keys())
        for ours, theirs in [(found.get(label, {}), expected.get(label, {}))]
        for fact in sorted(ours.keys() | theirs.keys())
        if ours.get(fact) != theirs.get(fact)
    ]


def assert_same(found, expected, when):
    changes = differences(found, expected)
    assert not changes, "\n".join([f"{len(changes)} differences {when}", *changes[:20]])


class PlainFolder:
    """The same program on the host. It goes back by starting again."""

    def __init__(self, scratch, archive):
        self.scratch, self.archive = scratch, archive
        self.process, self.history = None, []

    def start(self):
        self.close()
        top, self.history = tempfile.mkdtemp(dir=self.scratch), []
        subprocess.run(["tar", "-xp", "--no-same-owner", "-C", top], input=self.archive, check=True)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.process = subprocess.Popen([sys.executable, PROGRAM, top], text=True, **pipes)

    def report_after(self, history):
        if not self.process or history[: len(self.history)] != self.history:
            self.start()
        print(*history[len(self.history) :], "report", sep="\n", file=self.process.stdin, flush=True)
        self.history = history
        return json.loads(self.process.stdout.readline())

    def close(self):
        if self.process:
            self.process.communicate()


class Subject:
    """The program in one sandbox, and the steps that have led there."""

    def __init__(self, running, history, plain, chance):
        self.running, self.history, self.plain, self.chance = running, history, plain, chance
        self.sandbox = running.sandbox

    def within(self, sandbox):
        return Subject(self.running.within(sandbox), self.history, self.plain, self.chance)

    def work(self):
        command = f"steps {self.chance.getrandbits(32)} {self.chance.randint(MAX_STEPS // 4, MAX_STEPS)}"
        self.history = [*self.history, command]
        self.running.say(f"{command}\n")

    def reach(self, moment):
        """Works up to a moment. Returns what the files show then, if it is observed."""
        self.work()
        if moment == "busy":
            time.sleep(self.chance.random() * 0.02)
        elif moment == "unobserved":
            assert self.running.ask("wait") == "done"
        return self.identity() if moment == "observed" else None

    def identity(self):
        return json.loads(self.running.ask("identity"))

    def check(self, when, identity=None):
        if identity:
            assert_same(self.identity(), identity, when)
        found, expected = json.loads(self.running.ask("report")), self.plain.report_after(self.history)
        print(when, *found["log"][-MAX_STEPS:], sep="\n  ")
        assert found["log"] == expected["log"], when
        assert (found["faults"], expected["faults"]) == ([], []), when
        assert_same(found["files"], expected["files"], f"from the plain folder {when}")


@pytest.fixture
def start(scratch):
    """Starts the program, given a seed, on the server that the E2B variables point to."""
    with closing(PlainFolder(scratch, b"")) as plain:

        def start_subject(seed):
            # From another sandbox, so that the subject's files are as yet untouched.
            donor = Sandbox.create("base")
            donor.commands.run(f"tar -cf top.tar -C {TOP} .")
            plain.archive = donor.files.read("top.tar", format="bytes")
            donor.kill()
            sandbox = Sandbox.create("base")
            sandbox.files.write("/file_operations.py", PROGRAM.read_text(), user="root")
            running = Conversation.start(sandbox, f"exec python3 /file_operations.py {TOP}", user="root")
            return Subject(running, [], plain, random.Random(seed))

        yield start_subject


def fork(_, subject, identity):
    child = subject.within(fork_one(subject.sandbox))
    child.check("in a child", identity)
    subject.check("in the source of a fork", identity)

    heir, other = subject.chance.sample([subject, child], 2)
    identity = heir.identity()
    other.work()
    other.check("after work on one side of a fork")
    other.sandbox.kill()
    assert_same(heir.identity(), identity, "after the other side of a fork worked and ended")
    return heir


def pause(_, subject, identity):
    subject.sandbox.pause()
    resumed = subject.within(subject.sandbox.connect())
    resumed.check("after a pause", identity)
    return resumed


def rollback(server, subject, identity):
    snapshot, history = subject.sandbox.create_snapshot(), subject.history
    subject.check("after a snapshot", identity)
    subject.reach(subject.chance.choice(MOMENTS))
    assert roll_back(server, subject.sandbox, snapshot).status == 200
    subject.history = history
    restored = subject.within(subject.sandbox)
    restored.check("after a rollback", identity)
    Sandbox.delete_snapshot(snapshot.snapshot_id)
    return restored


@pytest.mark.parametrize("seed", stress_seeds("1"))
def test_an_undisturbed_sandbox_is_like_a_plain_folder(server, start, seed):
    subject = start(f"undisturbed {seed}")
    for _ in range(10):
        subject.work()
        subject.check("with no fork")


@pytest.mark.parametrize("seed", stress_seeds("1-2"))
def test_files_show_no_fork_pause_or_rollback(server, start, seed):
    subject = start(seed)
    rounds = [(event, moment) for event in (fork, pause, rollback) for moment in MOMENTS]
    subject.chance.shuffle(rounds)
    for event, moment in rounds:
        print(f"{event.__name__}, {moment}")
        subject = event(server, subject, subject.reach(moment))


@pytest.mark.parametrize("seed", stress_seeds("1"))
def test_files_show_no_restart_of_the_server_during_a_pause(private_server, start, seed):
    subject = start(f"restart {seed}")
    for moment in "observed", "busy", "observed":
        identity = subject.reach(moment)
        subject.sandbox.pause()
        private_server.restart()
        subject = subject.within(subject.sandbox.connect())
        subject.check("after a restart", identity)
        # New files must not take the numbers of those from before the restart.
        subject.work()
        subject.check("after work that followed a restart")
