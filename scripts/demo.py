"""`make demo`: grows a fork tree through the official E2B SDK, then stays up for the dashboard."""

import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice

from e2b import CommandHandle, NotFoundException
from e2b_code_interpreter import Sandbox

from harness import Server, ServerError, fork_through_sdk, scratch_folder

CHILDREN = 100
THREADS = 16
LIFETIME_S = 3600
RENEW_EVERY_S = 600

# The server gets its own session, so that Ctrl-C reaches it once, through us, and it ends if we are killed.
SERVER_PREFIX = ["setpriv", "--pdeathsig", "TERM", "setsid"]
# Unlike a test's, its sandboxes have the network that `coppice serve` would give them.
SERVER_ENV = {"COPPICE_EGRESS": os.environ.get("COPPICE_EGRESS", "")}

# Its token and its count exist only in its memory.
COUNTER = """\
import itertools, pathlib, secrets, time

token = secrets.token_hex(3)
for count in itertools.count(1):
    sandbox = pathlib.Path("/run/coppice/sandbox-id").read_text().strip()
    print(f"token {token} count {count} in {sandbox}", flush=True)
    time.sleep(0.25)
"""


class DemoError(Exception):
    pass


@contextmanager
def timed(step: str) -> Iterator[None]:
    started = time.perf_counter()
    yield
    print(f"{step:<58}{(time.perf_counter() - started) * 1000:>7.0f} ms")


def require_free(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
        socket.create_server((host.strip("[]"), int(port)), family=family).close()
    except (OSError, ValueError, OverflowError) as error:
        raise DemoError(
            f"cannot listen on {address}: {error}\n"
            "Stop what is using it, or choose another: COPPICE_LISTEN=127.0.0.1:7863 make demo"
        ) from error


def ask(child: Sandbox, row: int) -> None:
    """Row r of the parent's table holds the 1,000 numbers from 1000 r up."""
    execution = child.run_code(f"total = int(table[{row}].sum()); print('row {row} sums to', total); total")
    if execution.text != str(sum(range(1000 * row, 1000 * (row + 1)))):
        raise DemoError(f"child {child.sandbox_id} gave a wrong answer: {execution}")


def fan_out() -> list[Sandbox]:
    with timed("Start a sandbox with Python and numpy warm"):
        parent = Sandbox.create("python", timeout=LIFETIME_S)
        parent.run_code(f"import numpy; table = numpy.arange({CHILDREN} * 1000).reshape({CHILDREN}, 1000)")
    with timed(f"Fork it into {CHILDREN} children"):
        children = fork_through_sdk(parent, CHILDREN, LIFETIME_S)
    with timed(f"All {CHILDREN} answer from the parent's array"), ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(ask, children, range(CHILDREN)))
    return [parent, *children]


def lines_of(command: CommandHandle) -> Iterator[str]:
    pending = ""
    for stdout, _, _ in command:
        *lines, pending = (pending + (stdout or "")).split("\n")
        yield from lines


def branch_mid_run(source: Sandbox) -> Sandbox:
    source.files.write("counter.py", COUNTER)
    counter = source.commands.run("python3 counter.py", background=True, timeout=0)
    source_lines = lines_of(counter)
    before = list(islice(source_lines, 3))
    with timed("Branch one child while a program runs in it"):
        [branch] = fork_through_sdk(source, 1, LIFETIME_S)
    twin = branch.commands.connect(counter.pid, timeout=0)
    in_source, in_branch = list(islice(source_lines, 3)), list(islice(lines_of(twin), 3))
    counter.disconnect()
    twin.disconnect()

    print(f"\nProcess {counter.pid} carries on in both, with what it held in memory:")
    for place, lines in ("before", before), ("source", in_source), ("branch", in_branch):
        if len(lines) < 3 or any(line.split()[1] != before[0].split()[1] for line in lines):
            raise DemoError(f"the counter did not carry on: {place} printed {lines}")
        for line in lines:
            print(f"  {place}  {line}")
    return branch


def stay_up(server: Server, sandboxes: list[Sandbox]) -> None:
    while not server.exits_within(RENEW_EVERY_S):
        for sandbox in sandboxes:
            with suppress(NotFoundException):
                sandbox.set_timeout(LIFETIME_S)


def run() -> None:
    address = os.environ.get("COPPICE_LISTEN", "127.0.0.1:7862")
    require_free(address)
    with (
        scratch_folder() as folder,
        Server(
            folder / "data", listen=address, env=SERVER_ENV, prefix=SERVER_PREFIX, show_log=True
        ) as server,
    ):
        os.environ.update(server.e2b_env)
        print("\nThrough the official E2B SDK:")
        sandboxes = fan_out()
        branch = branch_mid_run(sandboxes[1])
        print(f"\nWatch the tree: {server.dashboard_url}&node={branch.sandbox_id}")
        print(f'Use the SDK:    eval "$({server.binary} env --data {server.data_dir})"')
        print(f"Run a search:   {server.binary} demo --data {server.data_dir}")
        print(f"{len(sandboxes) + 1} sandboxes are running. Press Ctrl-C to stop.", flush=True)
        stay_up(server, [*sandboxes, branch])


def main() -> None:
    for number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        run()
    except KeyboardInterrupt:
        print("\nStopped.")
    except (DemoError, ServerError) as error:
        sys.exit(f"demo: {error}")


if __name__ == "__main__":
    main()
