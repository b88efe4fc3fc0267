"""Times ROUNDS of a tree search with bare forks. Run it as PID 1 of a namespace, whose end ends the rest."""

import json
import os
import signal
import sys
import time
from importlib import import_module

rounds, width, code = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
names = {"numpy": import_module("numpy"), "depth": 0}
report_read, report_write = os.pipe()


def expand() -> None:
    """Returns in the child that is kept. Its ancestors end, or each would make every later fork slower."""
    if os.fork():
        os._exit(0)
    answers, answer = os.pipe()
    chosen, choose = os.pipe()
    children = []
    for _ in range(width):
        if not (pid := os.fork()):
            os.write(answer, f"{eval(code, names)!r}\n".encode())
            os.read(chosen, 1)
            for fd in answers, answer, chosen, choose:
                os.close(fd)
            return
        children.append(pid)
    with open(answers) as pipe:
        if len({pipe.readline() for _ in children}) != 1:
            os.write(report_write, b"{}\n")
    for pid in children[1:]:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
    os.write(choose, b"!")
    os._exit(0)


if os.fork():
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with open(report_read) as report:
        print(report.readline(), flush=True)
    os._exit(0)

started = time.perf_counter()
for _ in range(rounds):
    exec("depth += 1", names)
    expand()
figures = {"ms": (time.perf_counter() - started) * 1000, "answer": repr(eval(code, names))}
os.write(report_write, f"{json.dumps(figures)}\n".encode())
