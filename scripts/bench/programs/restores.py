"""Checkpoints PROGRAM in IMAGE with a peer, then times COUNT restores that each evaluate CODE.

It must be the first process of new PID, mount and network namespaces. Its exit then ends every restored
process and drops every file. As sandboxes do, the restored live on until all have answered.
"""

import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

peer_name, platform, image, program, count, code = sys.argv[1:]
PYTHON = ["/usr/bin/python3", "-I", "-B", "-c", program]
# In memory. CRIU also keeps here what it has learnt about the kernel.
FOLDER = Path("/run")
ROOT, CHECKPOINT = FOLDER / "root", FOLDER / "checkpoint"

Process = subprocess.Popen[str]


def call(*command: str | Path) -> None:
    if status := subprocess.run(command, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        sys.exit(f"{command[0]} exited with status {status}")


def start(command: list[str]) -> Process:
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)


def read_line(process: Process) -> str:
    assert process.stdout
    return process.stdout.readline().strip() or sys.exit(f"{peer_name} ended without an answer")


def start_source(command: list[str]) -> Process:
    source = start(command)
    read_line(source)
    return source


def checkpoint_with_criu() -> list[str]:
    """Returns the command that restores. Only PIDs get a namespace, without which copies would clash."""
    call("ip", "link", "set", "lo", "up")  # for its tests of the kernel
    call("mount", "-t", "tmpfs", "peers", ROOT / "tmp")  # it writes to the source's working folder
    source = start_source(["unshare", "--pid", "--fork", f"--root={ROOT}", "--wd=/tmp", *PYTHON])
    [pid] = Path(f"/proc/{source.pid}/task/{source.pid}/children").read_text().split()
    pipes = [f"--inherit-fd=fd[{fd}]:{os.readlink(f'/proc/{pid}/fd/{fd}')}" for fd in (0, 1)]
    options = ["--no-default-config", f"--images-dir={CHECKPOINT}", "--manage-cgroups=ignore", "-v1"]
    call("criu", "dump", *options, "--tree", pid)
    source.wait()
    return ["criu", "restore", *options, "--restore-detached", *pipes]


def runsc_options(command: str, *wanted: str) -> list[str]:
    """Those that this version knows."""
    usage = subprocess.run(["runsc", "help", command], capture_output=True, text=True)
    known = (usage.stdout + usage.stderr).split()
    return [f"-{option}" for option in wanted if option.partition("=")[0] in known]


def checkpoint_with_runsc() -> list[str]:
    """Returns the command that restores, which lacks only a name for the container."""
    spec = {
        "ociVersion": "1.0.0",
        "root": {"path": str(ROOT), "readonly": True},
        "process": {"args": PYTHON, "cwd": "/", "user": {"uid": 0, "gid": 0}},
        "linux": {"namespaces": [{"type": kind} for kind in ("pid", "mount", "ipc", "uts")]},
    }
    (FOLDER / "config.json").write_text(json.dumps(spec))
    runsc = ["runsc", f"--platform={platform}", "--network=none", "--ignore-cgroups", "--overlay2=none"]
    runsc.append(f"--root={FOLDER / 'containers'}")
    bundle, files = f"--bundle={FOLDER}", f"--image-path={CHECKPOINT}"
    source = start_source([*runsc, "run", bundle, "source"])
    smallest = runsc_options("checkpoint", "-compression=none", "-exclude-committed-zero-pages")
    call(*runsc, "checkpoint", files, *smallest, "source")
    source.wait()
    return [*runsc, "restore", bundle, files, "--detach", *runsc_options("restore", "-background")]


def ask(command: list[str]) -> tuple[Process, str]:
    process = start(command)
    assert process.stdin
    process.stdin.write(f"{code}\n")
    return process, read_line(process)


def restore_and_ask(number: int) -> tuple[Process, str]:
    if peer_name == "criu":
        return ask(restore)
    name = f"copy-{number:05}"
    process, answer = ask([*restore, f"--pid-file={FOLDER / name}", name])
    process.wait()
    # An idle systrap sandbox polls, and a hundred of them would starve the later restores.
    os.kill(int((FOLDER / name).read_text()), signal.SIGSTOP)
    return process, answer


if os.getpid() != 1:
    sys.exit("this needs namespaces of its own")
call("mount", "-t", "tmpfs", "peers", FOLDER)
os.chdir(FOLDER)
ROOT.mkdir()
CHECKPOINT.mkdir()
call("mount", "--bind", "-o", "ro", image, ROOT)
restore = {"criu": checkpoint_with_criu, "runsc": checkpoint_with_runsc}[peer_name]()
warm_up = restore_and_ask(int(count))

started = time.perf_counter()
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    restored = list(pool.map(restore_and_ask, range(int(count))))
elapsed = time.perf_counter() - started
print(json.dumps({"ms": elapsed * 1000, "answers": [answer for _, answer in restored]}))
