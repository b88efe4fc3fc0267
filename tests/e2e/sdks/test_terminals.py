"""Terminals, over the WebSocket and through E2B's SDK."""

import pytest
from e2b import CommandExitException, PtySize, Sandbox

from rpc import Client, decode, encode
from support import wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core]


@pytest.fixture
def client(server):
    with Client(server) as connected:
        yield connected


def open_terminal(client, script=None):
    sandbox = client.create()
    args = {"args": ["sh", "-c", script]} if script else {}
    return {
        "sandbox_id": sandbox,
        **client.call("terminal.open", sandbox_id=sandbox, cols=90, rows=30, **args),
    }


def press(client, terminal, keys, until=None):
    client.call("command.input", **terminal, data=encode(keys))
    return until and client.read(until, "command.", **terminal)


def test_shell_has_a_size_job_control_and_an_exit_code(client):
    terminal = open_terminal(client)
    press(
        client, terminal, b"echo $(stty size) $TERM $(stat -c %U $(tty))\r", b"30 90 xterm-256color user\r\n"
    )
    client.call("terminal.resize", **terminal, cols=132, rows=43)
    press(client, terminal, b"stty size\r", b"43 132\r\n")
    press(client, terminal, b"sh -c 'echo $((6*7))!; exec sleep 100'\r", b"42!")
    press(client, terminal, b"\x03", b"$ ")
    press(client, terminal, b"echo status $?\r", b"status 130")
    assert "Ctrl-D" in client.error("command.input", **terminal, eof=True)["message"]
    press(client, terminal, b"nohup sleep 100 & exit 7\r")
    assert client.finish(terminal)[1]["exit_code"] == 7


def test_all_output_arrives_though_a_background_job_keeps_the_terminal(client):
    terminal = open_terminal(client, "trap '' HUP; sleep 100 & seq 100000")
    output, end = client.finish(terminal)
    assert (output, end["exit_code"]) == (b"".join(b"%d\r\n" % n for n in range(1, 100001)), 0)


def test_program_that_closes_its_terminal_runs_on_and_takes_no_input(client):
    terminal = open_terminal(client, "stty raw; echo ready; exec sleep 100 <&- >&- 2>&-")
    client.read(b"ready", "command.")
    assert "closed" in client.error("command.input", **terminal, data=encode(bytes(300_000)))["message"]
    client.call("command.signal", **terminal, signal="SIGTERM")
    assert client.finish(terminal)[1]["signal"] == 15


def test_only_a_terminal_can_be_resized(client):
    sandbox = client.create()
    pid = client.call("command.start", sandbox_id=sandbox, args=["sleep", "100"])["pid"]
    assert (
        "no terminal"
        in client.error("terminal.resize", sandbox_id=sandbox, pid=pid, cols=1, rows=1)["message"]
    )


def test_shell_carries_on_in_forks_with_its_unfinished_line(client):
    terminal = open_terminal(client)
    press(client, terminal, b"x=kept; echo $((6*7))!\r", b"42!")
    press(client, terminal, b"echo $x $(stty size) ", b"size) ")
    children = client.fork(terminal["sandbox_id"], 2)
    for sandbox in [*children, *client.fork(children[0]), terminal["sandbox_id"]]:
        (listed,) = client.call("command.list", sandbox_id=sandbox)
        assert (listed["pid"], listed["terminal"]) == (terminal["pid"], True)
        copy = terminal | {"sandbox_id": sandbox}
        client.call("command.attach", **copy)
        press(client, copy, sandbox.encode() + b"\r", b"kept 30 90 " + sandbox.encode())
        client.call("terminal.resize", **copy, cols=100, rows=50)
        press(client, copy, b"stty size\r", b"50 100\r\n")


@pytest.mark.parametrize(
    "ballast_mib", [0, 100], ids=["small", "large enough to print on while it is stored"]
)
def test_fork_in_the_middle_of_a_flood_loses_and_repeats_nothing(server, client, ballast_mib):
    source = client.create()
    hold = f"import time; ballast = b'x' * ({ballast_mib} << 20); print(flush=True); time.sleep(1000)"
    client.run(source, f'mkfifo ready; python3 -c "{hold}" >ready 2>&1 & read line <ready')
    client.call("output.subscribe", root_id=source)
    client.call("tree.subscribe", root_id=source)
    script = "i=0; until [ -e stop ]; do seq $i $((i+999)); i=$((i+1000)); done; printf '!'"
    pid = client.call("terminal.open", sandbox_id=source, cols=80, rows=24, args=["sh", "-c", script])["pid"]
    client.call("command.detach", sandbox_id=source, pid=pid)
    events = [client.next("output.")]
    (child,) = client.fork(source)
    snapshot = client.next("tree.node")["node"]
    branched_at = snapshot["branch_seq"]
    for sandbox in (source, child):
        client.send("sandbox.exec", sandbox_id=sandbox, args=["touch", "stop"])
    for _ in range(2):
        events += client.until("output.", lambda event: decode(event).endswith(b"!"))

    for sandbox in (source, child):
        output = b"".join(decode(e) for e in events if e["sandbox_id"] == sandbox or e["seq"] < branched_at)
        *lines, _ = output.split(b"\r\n")
        assert lines == [b"%d" % n for n in range(len(lines))]
    stored = "SELECT branch_sequence FROM nodes WHERE id = ?"
    wait_until(lambda: server.sql(stored, snapshot["id"]) == [(branched_at,)])


def test_shell_survives_a_pause_and_a_restart(private_server):
    with Client(private_server) as client:
        terminal = open_terminal(client)
        press(client, terminal, b"x=kept; sh -c 'echo $((6*7))!; exec sleep 1000'\r", b"42!")
        client.call("sandbox.pause", sandbox_id=terminal["sandbox_id"])
        assert "paused" in client.finish(terminal)[1]["error"]
    private_server.restart()
    with Client(private_server) as client:
        client.call("sandbox.resume", sandbox_id=terminal["sandbox_id"])
        client.call("command.attach", **terminal)
        press(client, terminal, b"\x03", b"$ ")
        press(client, terminal, b"echo $x $?\r", b"kept 130")


@pytest.mark.usefixtures("server")
def test_sdk_creates_resizes_reconnects_and_kills():
    sandbox = Sandbox.create()
    terminal = sandbox.pty.create(PtySize(rows=24, cols=80), envs={"A": "b"}, cwd="/tmp")
    terminal.disconnect()
    (child,) = sandbox.fork()
    child.pty.resize(terminal.pid, PtySize(rows=40, cols=100))
    attached = child.pty.connect(terminal.pid)
    child.pty.send_stdin(terminal.pid, b"echo $A $PWD $(stty size); exit 3\n")
    chunks = []
    with pytest.raises(CommandExitException) as ended:
        attached.wait(on_pty=chunks.append)
    assert ended.value.exit_code == 3
    assert b"b /tmp 40 100\r\n" in b"".join(chunks)

    assert [process.pid for process in sandbox.commands.list()] == [terminal.pid]
    assert sandbox.pty.kill(terminal.pid)
    assert not sandbox.pty.kill(99999)
