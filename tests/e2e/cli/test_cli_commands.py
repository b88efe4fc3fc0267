"""coppice run, exec and shell."""

import os
import signal
import subprocess

import pytest

from command_line import Client, Terminal
from support import BINARY


@pytest.fixture
def cli(server):
    return Client(server)


@pytest.fixture
def sandbox(cli):
    return cli("run", "base")


def test_exec_passes_arguments_streams_and_status(cli, sandbox):
    script = 'echo "$PWD $(id -un) $A $*"; echo problem >&2; exit 7'
    options = ["--cwd", "/tmp", "-u", "root", "-e", "A=b=c"]
    run = cli.run("exec", sandbox, *options, "sh", "-c", script, "sh", "--json", "$HOME", "--", "-h")
    assert (run.returncode, run.stdout, run.stderr) == (
        7,
        b"/tmp root b=c --json $HOME -- -h\n",
        b"problem\n",
    )
    assert cli.json("exec", sandbox, "--", "echo", "é") == {
        "sandbox_id": sandbox,
        "stdout": "é\n",
        "stderr": "",
        "exit_code": 0,
        "timed_out": False,
        "truncated": False,
    }


def test_the_status_tells_the_commands_failures_from_coppices(cli, sandbox):
    for arguments, status in [
        ([sandbox, "no-such-program"], 127),
        ([sandbox, "sh", "-c", "kill -SEGV $$"], 139),
        ([sandbox, "--timeout", "1", "sleep", "100"], 124),
        ([sandbox, "--user", "nobody-at-all", "true"], 125),
        (["nothing", "true"], 125),
        ([sandbox, "echo", b"\xff"], 2),
    ]:
        assert cli.run("exec", *arguments).returncode == status, arguments


def test_stdin_is_sent_on_request_byte_for_byte(cli, sandbox):
    data = os.urandom(20 << 20)  # more than a sandbox may have unread
    run = cli.run("exec", "-i", sandbox, "cat", input=data)
    assert (run.returncode, run.stdout == data) == (0, True), run.stderr
    assert cli("exec", sandbox, "wc", "-c", input=b"unread") == "0"
    assert cli("exec", "-i", sandbox, "head", "-c", "2", input=b"y" * (4 << 20)) == "yy"
    with cli.start("exec", "-i", sandbox, "true") as never_given_an_end:
        assert never_given_an_end.wait(30) == 0


@pytest.mark.parametrize(("closed", "status"), [("<&-", 0), (">&-", 125), ("2>&-", 125)])
def test_a_closed_stream_is_not_mistaken_for_another_file(cli, sandbox, closed, status):
    script = f'exec "$0" exec -i {sandbox} sh -c "head -c 1 | wc -c; echo >&2" {closed}'
    run = subprocess.run(
        ["sh", "-c", script, BINARY], env=cli.env, input=b"", capture_output=True, timeout=60
    )
    assert run.returncode == status, run.stderr
    assert status or run.stdout == b"0\n"


def test_run_leaves_no_sandbox_however_it_ends(cli, server):
    before = server.sandbox_ids()
    assert cli("run", "python", "python3", "-c", "print(6 * 7)") == "42"
    assert cli.run("run", "base", "--cwd", "/missing", "true").returncode == 125
    with cli.start("run", "base", "yes") as run:
        run.stdout.readline()
        run.stdout.close()
        assert (run.wait(30), run.stderr.read()) == (141, b"")
    with cli.start("run", "base", "sh", "-c", "echo; exec sleep 100") as run:
        run.stdout.readline()
        run.terminate()
        assert run.wait(30) == 143
    assert server.sandbox_ids() == before

    kept = cli.json("run", "--keep", "base", "touch", "here")["sandbox_id"]
    assert cli("exec", kept, "ls") == "here"


def test_an_interrupt_reaches_the_command_and_a_second_kills_it(cli, sandbox):
    script = "trap 'echo caught' INT; echo ready; while :; do sleep 0.05; done"
    with cli.start("exec", sandbox, "sh", "-c", script) as run:
        for line in b"ready\n", b"caught\n":
            assert run.stdout.readline() == line
            run.send_signal(signal.SIGINT)
        assert run.wait(30) == 137


def test_losing_the_sandbox_or_the_server_is_not_success(private_server):
    cli = Client(private_server)
    for end in private_server.kill_sandboxes, private_server.kill:
        with cli.start("run", "base", "sh", "-c", "echo; sleep 100") as run:
            run.stdout.readline()
            end()
            assert (run.wait(30), run.stderr.read().startswith(b"coppice: error: ")) == (125, True)


def test_shell_is_a_real_terminal(cli, sandbox):
    with Terminal(cli, "shell", sandbox) as terminal:
        terminal.expect("$ ")
        terminal.type("stty size; tty\r")
        terminal.expect("30 100\r\n/dev/pts/")

        terminal.type("sh -c 'trap \"stty size\" WINCH; echo wait$((1))ng; while :; do sleep 0.05; done'\r")
        terminal.expect("wait1ng")
        terminal.resize(40, 120)
        terminal.expect("40 120")
        terminal.type("\x03")
        terminal.expect("$ ")

        terminal.type("ech\t $? é\r")
        terminal.expect("130 é\r\n")
        assert not terminal.is_as_it_was()
        terminal.type("exit 3\r")
        assert terminal.status() == 3
        assert terminal.is_as_it_was()


@pytest.mark.parametrize(("ending", "status"), [("signal", 129), ("kill", 125)])
def test_shell_restores_the_terminal_however_it_ends(cli, sandbox, ending, status):
    with Terminal(cli, "shell", "--user", "root", sandbox) as terminal:
        terminal.expect("# ")
        if ending == "signal":
            terminal.process.terminate()
        else:
            cli("kill", sandbox)
        assert terminal.status() == status
        assert terminal.is_as_it_was()


def test_shell_can_be_scripted(cli, sandbox):
    assert "=42=" in cli("shell", sandbox, input=b"echo =$((6 * 7))=\n")
    assert cli("shell", sandbox, "sh", "-c", "cat >/dev/null; wc -c", input=b"no line end").endswith("0\r")
    assert cli.json("shell", sandbox, "stty", "size")["stdout"].endswith("24 80\r\n")
