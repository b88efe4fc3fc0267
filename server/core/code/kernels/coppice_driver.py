"""Drives an interpreter in another process, so that it need know nothing of JSON or of the server's limits.

The two exchange lists of fields on a pair of pipes, whose paths are the interpreter's last two arguments. A
list is a count, and then a length and the bytes for each field; the numbers are 32 bits, big-endian.

    request  run CODE SEED CHANGE...    CHANGE is NAME=VALUE, or NAME to unset it
    reports  start                      from here on, it may be interrupted
             png BYTES                  any number
             end | end TEXT | end NAME VALUE TRACEBACK

SEED is a number in the first request and in the first after a fork, and otherwise empty. The interpreter's
output goes straight to the sandbox's pipes.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
from base64 import b64encode
from contextlib import suppress
from typing import Any, NoReturn

import coppice_python
from coppice_python import printable, write_all

MAX_FORMATS_BYTES = 8 * 1024 * 1024


def failure(name: str, value: str, traceback: str) -> dict[str, str]:
    return {"name": printable(name), "value": printable(value, whole=True), "traceback": printable(traceback)}


def die_like(status: int) -> NoReturn:
    """The server knows only this process, and reports how it ended."""
    if status < 0:
        with suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    os._exit(status)


class Driver(coppice_python.Kernel):
    language: str
    command: tuple[str, ...]  # The paths of the interpreter's source and of the pipes follow it.

    def __init__(self) -> None:
        super().__init__()
        self.source = os.environ.pop("COPPICE_DRIVEN")
        self.child: subprocess.Popen[bytes] | None = None
        self.child_env: dict[str, str] = {}
        self.run_env: dict[str, str] = {}
        self.seeded_for = ""
        self.in_cell = self.interrupted = False

    def interrupt_child(self) -> None:
        raise NotImplementedError

    def start_child(self) -> None:
        source = os.memfd_create("kernel")
        write_all(source, self.source.encode())
        requests, self.requests = os.pipe()
        reports, their_reports = os.pipe()
        self.reports = os.fdopen(reports, "rb")
        passed = source, requests, their_reports
        self.child_env = dict(os.environ)
        self.child = subprocess.Popen(
            [*self.command, *(f"/proc/self/fd/{fd}" for fd in passed)],
            stdin=subprocess.DEVNULL,
            pass_fds=passed,
            start_new_session=True,
        )
        for fd in passed:
            os.close(fd)
        signal.signal(signal.SIGCHLD, self.follow_child)
        self.follow_child()

    def follow_child(self, *_: object) -> None:
        if self.child and (status := self.child.poll()) is not None:
            die_like(status)

    def tell(self, *texts: str) -> None:
        fields = [text.encode("utf-8", "replace") for text in texts]
        body = b"".join(len(field).to_bytes(4, "big") + field for field in fields)
        with suppress(BrokenPipeError):  # The next read finds out why.
            write_all(self.requests, len(fields).to_bytes(4, "big") + body)

    def read(self, size: int) -> bytes:
        assert self.child
        data = self.reports.read(size)
        return data if len(data) == size else die_like(self.child.wait())

    def read_number(self) -> int:
        return int.from_bytes(self.read(4), "big")

    def next_report(self) -> list[bytes]:
        return [self.read(self.read_number()) for _ in range(self.read_number())]

    def on_interrupt(self, *_: object) -> None:
        self.interrupted = self.interruptible
        if self.in_cell:
            self.interrupt_child()

    def env_changes(self) -> list[str]:
        old, new = self.child_env, {**os.environ, **self.run_env}
        self.child_env = new
        changed = [f"{name}={value}" for name, value in new.items() if old.get(name) != value]
        return [*changed, *(old.keys() - new.keys())]

    def new_seed(self) -> str:
        last, self.seeded_for = self.seeded_for, self.sandbox_env["E2B_SANDBOX_ID"]
        return "" if last == self.seeded_for else str(int.from_bytes(os.urandom(6), "big"))

    def show(self, png: bytes) -> None:
        formats = f'"png":"{b64encode(png).decode()}"'
        if len(formats) > MAX_FORMATS_BYTES:
            formats = '"extra":{"coppice/omitted":["png"]}'
        self.send({"type": "result", "main": False, "text": "<plot>", "formats": formats})

    def run(self, request: dict[str, Any]) -> dict[str, str]:
        self.interrupted = False
        self.run_env = request.pop("env", {})  # Kept out of the environment that the child starts with.
        return super().run(request)

    def evaluate(self, source: str) -> dict[str, str]:
        if not self.child:
            if not shutil.which(self.command[0]):
                value = (
                    f"{self.language} is not installed in this sandbox (there is no {self.command[0]} on "
                    "its PATH); the template code-interpreter-v1 has it"
                )
                return failure("LanguageUnavailable", value, f"LanguageUnavailable: {value}\n")
            self.start_child()
        self.tell("run", source, self.new_seed(), *self.env_changes())
        self.next_report()
        self.in_cell = True
        if self.interrupted:
            self.interrupt_child()
        while (report := self.next_report())[0] == b"png":
            self.show(report[1])
        self.in_cell = False
        if self.interrupted:
            raise KeyboardInterrupt
        texts = [field.decode("utf-8", "backslashreplace") for field in report[1:]]
        if len(texts) > 1:
            return failure(*texts)
        return {"result": printable(texts[0], whole=True)} if texts else {}
