"""The command line and its settings."""

import json
import re
import signal
import subprocess

import pytest

from command_line import COMMANDS, LOCAL, coppice
from support import BINARY, REPOSITORY


def test_help_and_version(server):
    assert re.findall(r"^  coppice (\w+) ", coppice("--help").stdout, re.MULTILINE) == COMMANDS
    assert coppice("--version").stdout == f"coppice {server.call('GET', '/version')['version']}\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help_and_the_manual_has_its_flags(command):
    run = coppice(command, "--help")
    assert (run.returncode, run.stderr) == (0, "")
    assert f"Usage: coppice {command} " in run.stdout == coppice("help", command).stdout
    flags = re.findall(r"^ .{5}(--[\w-]+)", run.stdout, re.MULTILINE)
    assert "--json" in flags
    manual = (REPOSITORY / "docs/cli.md").read_text()
    assert [word for word in [f"`{command}", *flags] if word not in manual] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["grow"], 'unknown command "grow"'),
        (["serve", "--port", "1"], 'unknown option "--port"'),
        (["serve", "--listen"], "--listen needs a value"),
        (["serve", "--engine", "jail"], "not supported"),
        (["serve", "--engine", "microvm", "--memory-mib", "0"], "at least 128"),
        (["serve", "--accel", "fast"], "must be kvm or tcg"),
        (["serve", "--packages", "gcc,,make"], '"" is not the name of a Debian package'),
        (["serve", "--packages", "gcc make"], '"gcc make" is not the name'),
        (["serve", "--packages", "./local.deb"], '"./local.deb" is not the name'),
        (["serve", "--packages", "sudo-"], '"sudo-" is not the name'),
        (["serve", "--packages", ",".join(["gcc"] * 257)], "at most 256 packages"),
        (["serve", "--egress", "yes"], "--egress must be on or off"),
        (["serve", "--egress-allow", "10.0.0.0/33"], '--egress-allow: "10.0.0.0/33" is not an address'),
        (["serve", "--on-stop", "kill"], "--on-stop must be pause or end"),
        (["serve", "now"], 'unexpected argument "now"'),
        (["env", "--listen", "a:1"], "env does not take --listen"),
        (["exec", "i1"], "exec needs SANDBOX COMMAND..."),
        (["ls", "-f"], "ls does not take --follow"),
        (["ls", "-sZs"], 'unknown option "-sZs"'),
        (["fork", "i1", "-n", "0"], "--count must be a whole number from 1 to 1000"),
        (["fork", "i1", "-n", "2x"], 'not "2x"'),
        (["run", "-e", "HOME", "base"], "--env must be NAME=VALUE"),
        (["ls", "--url", "127.0.0.1:1"], "must be like http://HOST:PORT"),
        (["ls", "--url", "http://127.0.0.1:1/#key=a"], "must be like http://HOST:PORT"),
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
    assert json.loads(coppice("env", "--json", "--data", server.data_dir).stdout) == variables


def test_serve_can_announce_itself_in_json(server, scratch):
    command = [BINARY, "serve", "--json", "--data", scratch, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=LOCAL) as serve:
        try:
            announced = json.loads(serve.stdout.readline())
            url, key = ((scratch / name).read_text().strip() for name in ("url", "api-key"))
        finally:
            serve.terminate()
    assert announced == {"url": url, "key": key, "dashboard": f"{url}/#key={key}"}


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
