"""The command line and its settings."""

import re
import signal
import subprocess

import pytest

from harness import CACHE
from support import BINARY


def coppice(*arguments, **variables):
    env = {"COPPICE_CACHE": str(CACHE), "PATH": "/usr/bin:/usr/sbin"} | variables
    return subprocess.run([BINARY, *arguments], env=env, capture_output=True, text=True, timeout=60)


def test_help_and_version(server):
    assert "coppice serve" in coppice("--help").stdout == coppice("serve", "--help").stdout
    assert coppice("--version").stdout == f"coppice {server.call('GET', '/version')['version']}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["grow"], 'unknown command "grow"'),
        (["serve", "--port", "1"], 'unknown option "--port"'),
        (["serve", "--listen"], "--listen needs a value"),
        (["serve", "--engine", "microvm"], "not supported"),
        (["serve", "--packages", "gcc,,make"], '"" is not the name of a Debian package'),
        (["serve", "--packages", "gcc make"], '"gcc make" is not the name'),
        (["serve", "--packages", "./local.deb"], '"./local.deb" is not the name'),
        (["serve", "--packages", "sudo-"], '"sudo-" is not the name'),
        (["serve", "--packages", ",".join(["gcc"] * 257)], "at most 256 packages"),
        (["serve", "now"], 'unexpected argument "now"'),
        (["env", "--listen", "a:1"], "env does not take --listen"),
    ],
)
def test_bad_usage_is_named(arguments, cause):
    run = coppice(*arguments)
    assert (run.returncode, run.stdout) == (2, "")
    assert cause in run.stderr


def test_env_prints_what_a_shell_can_evaluate(server):
    exports = coppice("env", COPPICE_DATA=str(server.data_dir)).stdout
    printed = subprocess.run(
        ["/bin/sh", "-c", exports + "env"], env={}, capture_output=True, text=True
    ).stdout
    variables = dict(re.findall(r"^((?:E2B|COPPICE)_\w+)=(.*)$", printed, re.MULTILINE))
    assert variables == server.e2b_env | {"COPPICE_URL": server.url, "COPPICE_API_KEY": server.key}


def test_env_without_a_server_says_so(tmp_path):
    run = coppice("env", "--data", tmp_path)
    assert (run.returncode, run.stdout) == (1, "")
    assert "no server is running" in run.stderr


def test_failure_to_start_is_named(server, scratch):
    for data, variables, cause in [
        (scratch, {"COPPICE_LISTEN": server.address}, "Address already in use"),
        (scratch, {"COPPICE_LISTEN": "7862"}, "HOST:PORT"),
        (scratch, {"COPPICE_API_KEY": "a b"}, "COPPICE_API_KEY"),
        (server.data_dir, {}, str(server.data_dir)),
    ]:
        run = coppice("serve", "--data", data, **{"COPPICE_LISTEN": "127.0.0.1:0"} | variables)
        assert run.returncode == 1
        assert cause in run.stderr
    assert (server.data_dir / "url").read_text().strip() == server.url


def test_interrupt_exits_cleanly(private_server):
    private_server.process.send_signal(signal.SIGINT)
    assert private_server.process.wait(60) == 0
