"""Commands through the unmodified Python SDK."""

import hashlib
import os

import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    InvalidArgumentException,
    NotFoundException,
    Sandbox,
    SandboxException,
    TimeoutException,
)

from support import wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core]


@pytest.fixture
def commands(server):
    return Sandbox.create().commands


@pytest.mark.microvm_core
def test_failure_carries_the_code_and_both_streams(commands):
    with pytest.raises(CommandExitException) as failure:
        commands.run("echo out; echo err >&2; exit 3")
    result = failure.value
    assert (result.exit_code, result.stdout, result.stderr, result.error) == (
        3,
        "out\n",
        "err\n",
        "exit status 3",
    )


def test_output_arrives_while_the_command_runs(commands):
    handle = commands.run("echo ready; read answer; echo $answer >&2", background=True, stdin=True)
    errors = []
    handle.wait(on_stdout=lambda text: handle.send_stdin(f"saw {text}"), on_stderr=errors.append)
    assert errors == ["saw ready\n"]


@pytest.mark.microvm_core
def test_long_output_is_whole(commands):
    assert commands.run("seq 1000000").stdout == "".join(f"{n}\n" for n in range(1, 1_000_001))


def test_user_folder_and_variables(commands):
    assert commands.run("echo $(whoami) $PWD").stdout == "user /home/user\n"
    assert (
        commands.run("echo $(whoami) $PWD $A", user="root", cwd="/tmp", envs={"A": "é"}).stdout
        == "root /tmp é\n"
    )
    with pytest.raises(InvalidArgumentException, match="/nope"):
        commands.run("true", cwd="/nope")
    with pytest.raises(AuthenticationException, match="nobody-here"):
        commands.run("true", user="nobody-here")


def test_background_command_is_listed_until_it_is_killed(commands):
    handle = commands.run("sleep 1000", background=True, envs={"A": "b"}, cwd="/tmp")
    [listed] = commands.list()
    assert (listed.pid, listed.args[-1], listed.envs, listed.cwd) == (
        handle.pid,
        "sleep 1000",
        {"A": "b"},
        "/tmp",
    )

    assert handle.kill()
    with pytest.raises(CommandExitException) as failure:
        handle.wait()
    assert (failure.value.exit_code, failure.value.error) == (-1, "signal: killed")
    assert commands.list() == []
    assert not commands.kill(handle.pid)
    with pytest.raises(NotFoundException):
        commands.connect(99999)


def test_command_outlives_its_client(commands):
    first = commands.run("cat", background=True, stdin=True)
    first.disconnect()
    second = commands.connect(first.pid)
    second.send_stdin("still here")
    second.close_stdin()
    assert second.wait().stdout == "still here"


@pytest.mark.microvm_core
def test_stdin_can_be_streamed(commands):
    chunks = [os.urandom(300_000) for _ in range(20)]
    handle = commands.run("sha256sum", background=True, stdin=True)
    commands.stream_input(handle.pid, iter(chunks))
    handle.close_stdin()
    assert handle.wait().stdout.split()[0] == hashlib.sha256(b"".join(chunks)).hexdigest()


def test_input_to_a_closed_stdin_is_refused(commands):
    handle = commands.run("sleep 1000", background=True)
    with pytest.raises(SandboxException, match="stdin"):
        handle.send_stdin("lost")


def test_timeout_kills_the_command(commands):
    with pytest.raises(TimeoutException):
        commands.run("sleep 1000", timeout=1)
    wait_until(lambda: commands.list() == [], "the command to be killed")


def test_killing_the_sandbox_ends_its_streams(server):
    sandbox = Sandbox.create()
    handle = sandbox.commands.run("sleep 1000", background=True, timeout=0)
    sandbox.kill()
    with pytest.raises(TimeoutException, match="killed or reached its end of life"):
        handle.wait()
