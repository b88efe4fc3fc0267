"""Kill and timeout end all that a command has started, and nothing else."""

import pytest
from e2b import PtySize, Sandbox, TimeoutException

from support import wait_until

# Each leaves one `sleep 7777` behind, by another way out.
ESCAPES = [
    "sleep 7777 &",
    "setsid sleep 7777 &",
    "(setsid env -i nohup sleep 7777 >/dev/null 2>&1 &);",
    "sudo -b setsid -f sleep 7777;",
    "sudo su - user -c 'setsid -f sleep 7777';",
    "(ulimit -x 5; sleep 7777; true) &",
    "(trap '' TERM HUP; set -m; sleep 7777 & disown);",
]
FAMILY = " ".join([*ESCAPES, "wait"])


@pytest.fixture
def sandbox(server):
    return Sandbox.create()


def count(sandbox, seconds=7777):
    return int(sandbox.commands.run(f"pgrep -cxf 'sleep {seconds}' || true").stdout)


def wait_for(sandbox, sleepers):
    wait_until(lambda: count(sandbox) == sleepers, f"{sleepers} sleepers")


def test_kill_ends_the_whole_tree_and_spares_other_commands(sandbox):
    sandbox.commands.run("setsid -f sleep 8888 >/dev/null 2>&1")
    sandbox.commands.run("sleep 8888", background=True)
    handle = sandbox.commands.run(FAMILY, background=True)
    wait_for(sandbox, len(ESCAPES))
    assert handle.kill()
    wait_for(sandbox, 0)
    assert count(sandbox, 8888) == 2


@pytest.mark.parametrize("ending", ["sleep 1000", "exit"])
def test_timeout_ends_what_holds_the_output(sandbox, ending):
    handle = sandbox.commands.run(f"setsid -f sleep 7777; echo began; {ending}", background=True, timeout=3)
    printed = []
    with pytest.raises(TimeoutException):
        handle.wait(on_stdout=printed.append)
    assert printed == ["began\n"]
    wait_until(lambda: sandbox.commands.list() == [], "the deadline")
    wait_for(sandbox, 0)


def test_killing_a_terminal_ends_its_jobs(sandbox):
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80))
    sandbox.pty.send_stdin(terminal.pid, b"nohup sleep 7777 & setsid -f sleep 7777; sleep 7777\n")
    wait_for(sandbox, 3)
    assert sandbox.pty.kill(terminal.pid)
    wait_for(sandbox, 0)


def test_tree_is_known_in_a_fork_and_after_a_pause(sandbox):
    handle = sandbox.commands.run(FAMILY, background=True, timeout=0)
    wait_for(sandbox, len(ESCAPES))
    [child] = sandbox.fork()
    assert child.commands.kill(handle.pid)
    wait_for(child, 0)

    sandbox.pause()
    sandbox.connect()
    assert count(sandbox) == len(ESCAPES)
    assert sandbox.commands.kill(handle.pid)
    wait_for(sandbox, 0)


def test_tree_that_keeps_forking_is_caught(sandbox):
    hop = "hop() { sleep 0.01; hop & }"
    script = f"{hop}; hop; for n in $(seq 1000); do setsid -f sleep 7777; done; sleep 1000"
    handle = sandbox.commands.run(script, background=True)
    wait_until(lambda: count(sandbox) > 10, "some sleepers")
    assert handle.kill()
    wait_until(lambda: sandbox.commands.run("exec ps -eo comm=").stdout.split()[1:] == ["ps"], "all to end")


def test_sudo_works_without_a_password_or_a_warning(sandbox):
    result = sandbox.commands.run(
        "sudo useradd -m -G user guest && sudo -u guest id -un && sudo -i id -un && sudo su -c 'id -un'"
    )
    assert (result.stdout, result.stderr) == ("guest\nroot\nroot\n", "")
    assert sandbox.commands.run("echo $HOME $(id -Gn)", user="guest").stdout == "/home/guest guest user\n"
