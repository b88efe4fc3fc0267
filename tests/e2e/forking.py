"""Runs the C programs in programs/ inside sandboxes, across forks."""

import fcntl
import os
import subprocess
from functools import cache
from pathlib import Path

from support import BINARY, fork_through_sdk

SOURCES = Path(__file__).parent / "programs"


def stress_seeds(default):
    """STRESS_SEEDS=7 picks one, and STRESS_SEEDS=1-50 makes a longer hunt."""
    first, _, last = (os.environ.get("STRESS_SEEDS") or default).partition("-")
    return range(int(first), int(last or first) + 1)


@cache
def compiled(name):
    """Static, so that it runs whatever the image's C library is."""
    target = BINARY.parent / "programs" / name
    inputs = [SOURCES / f"{name}.c", *SOURCES.glob("*.h")]
    flags = ["-std=c17", "-D_GNU_SOURCE", "-O1", "-Wall", "-Wextra", "-Werror", "-static", "-s"]
    with inputs[0].open() as lock:  # Tests run side by side.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists() or target.stat().st_mtime < max(path.stat().st_mtime for path in inputs):
            target.parent.mkdir(exist_ok=True)
            subprocess.run(["cc", *flags, "-o", target, inputs[0], "-lm"], check=True)
    return target


def scenarios_of(name):
    return subprocess.run([compiled(name)], check=True, capture_output=True, text=True).stdout.split()


def carried_scenarios():
    programs = sorted(path.stem for path in SOURCES.glob("carried_*.c"))
    return [(program, scenario) for program in programs for scenario in scenarios_of(program)]


def install(sandbox, name):
    sandbox.files.write(name, compiled(name).read_bytes())
    sandbox.commands.run(f"chmod +x {name}")


def fork_one(sandbox):
    return fork_through_sdk(sandbox, 1)[0]


def output_of(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout


class Conversation:
    """A running command, spoken to in lines."""

    def __init__(self, sandbox, handle):
        self.sandbox, self.handle, self.pid = sandbox, handle, handle.pid
        self.events, self.unread, self.stderr = iter(handle), "", ""

    @classmethod
    def start(cls, sandbox, command, **options):
        handle = sandbox.commands.run(command, background=True, stdin=True, timeout=0, **options)
        return cls(sandbox, handle)

    def within(self, descendant):
        """The same command in a descendant of the sandbox."""
        return Conversation(descendant, descendant.commands.connect(self.pid, timeout=0))

    def say(self, text):
        self.sandbox.commands.send_stdin(self.pid, text)

    def line(self):
        while "\n" not in self.unread:
            event = next(self.events, None)
            assert event, f"the command ended after {self.unread!r}: {self.stderr}"
            self.unread += event[0] or ""
            self.stderr += event[1] or ""
        line, _, self.unread = self.unread.partition("\n")
        return line

    def ask(self, text):
        self.say(f"{text}\n")
        return self.line()


def start_scenario(sandbox, program, scenario):
    install(sandbox, program)
    user = "root" if scenario.startswith("as_root_") else "user"
    running = Conversation.start(sandbox, f"exec ./{program} {scenario}", user=user, cwd="/home/user")
    assert running.line() == "ready"
    return running
