"""Runs `coppice` as a user would: from a script, or in a terminal."""

import fcntl
import json
import os
import pty
import select
import struct
import subprocess
import termios
from contextlib import suppress

from harness import CACHE
from support import BINARY, wait_until

COMMANDS = [
    "serve",
    "env",
    "doctor",
    "prefetch",
    "backup",
    "df",
    "prune",
    "demo",
    "ls",
    "tree",
    "run",
    "exec",
    "shell",
    "fork",
    "branch",
    "snapshot",
    "logs",
    "diff",
    "sql",
    "template",
    "kill",
]
# The home is not the tester's, whose own server might be found there.
LOCAL = {
    "COPPICE_CACHE": str(CACHE),
    "COPPICE_EGRESS": "off",
    "PATH": "/usr/bin:/usr/sbin",
    "HOME": "/nonexistent",
}


def coppice(*arguments, **variables):
    return subprocess.run(
        [BINARY, *arguments], env=LOCAL | variables, capture_output=True, text=True, timeout=60
    )


class Client:
    def __init__(self, server):
        self.env = LOCAL | {"COPPICE_URL": server.url, "COPPICE_API_KEY": server.key}

    def run(self, *arguments, input=b""):
        return subprocess.run(
            [BINARY, *arguments], env=self.env, input=input, capture_output=True, timeout=60
        )

    def __call__(self, *arguments, input=b""):
        """What a command that must succeed prints."""
        run = self.run(*arguments, input=input)
        assert run.returncode == 0, run.stderr
        return run.stdout.decode().removesuffix("\n")

    def json(self, command, *arguments):
        return json.loads(self(command, "--json", *arguments))

    def start(self, *arguments):
        pipe = subprocess.PIPE
        return subprocess.Popen([BINARY, *arguments], env=self.env, stdin=pipe, stdout=pipe, stderr=pipe)


class Terminal:
    """A command on a real pseudo-terminal, which is its controlling one."""

    def __init__(self, client, *arguments):
        self.master, self.slave = pty.openpty()
        self.resize(30, 100)
        self.usual_mode = termios.tcgetattr(self.slave)
        self.screen = b""
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], self.slave)
        self.process = subprocess.Popen(["setsid", "--ctty", BINARY, *arguments], env=client.env, **streams)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read(self):
        with suppress(OSError):
            while select.select([self.master], [], [], 0)[0]:
                self.screen += os.read(self.master, 65536)
        return self.screen

    def expect(self, text):
        """Waits for text, and forgets all up to its end."""
        try:
            wait_until(lambda: text.encode() in self.read(), repr(text))
        except TimeoutError as error:
            raise AssertionError(self.screen) from error
        self.screen = self.screen.partition(text.encode())[2]

    def status(self):
        wait_until(lambda: (self.read(), self.process.poll())[1] is not None, "the command's end")
        self.read()
        return self.process.returncode

    def is_as_it_was(self):
        return termios.tcgetattr(self.slave) == self.usual_mode
