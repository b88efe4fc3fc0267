"""Each supported release of E2B's SDKs and its CLI, unmodified. 2.45 is from before the v2 create route."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from e2b import Sandbox, Template

from support import NODE_22
from wildcard import resolver, run_client

HERE = Path(__file__).parents[1]
CLI = HERE / "node_modules/@e2b/cli/dist/index.js"
CLIENTS = Path(sys.prefix).parent / "clients"
PYTHONS = {"2.68.0": sys.executable, "2.45.0": CLIENTS / "python-2.45/bin/python"}


@pytest.fixture
def run(server, tmp_path):
    """Runs a client that can resolve no name outside this machine, and returns its stdout."""

    def run(*command, status=0, stdin=""):
        env = server.e2b_env | resolver() | {"HOME": str(tmp_path), "NO_COLOR": "1"}
        done = subprocess.run(command, env=env, cwd=tmp_path, input=stdin, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.mark.parametrize("kind", ["Sandbox", "AsyncSandbox"])
@pytest.mark.parametrize("release", PYTHONS)
def test_python(run, release, kind):
    assert run(PYTHONS[release], HERE / "clients/tour.py", kind) == f"{release}\n"


@pytest.mark.parametrize("package", ["e2b", "e2b-2.45"])
def test_javascript(run, package):
    assert run(NODE_22, HERE / "clients/tour.js", package) == "done\n"


def test_the_interpreters_first_javascript_sdk(server):
    printed = run_client(server, NODE_22, HERE / "clients/first_interpreter.js")
    assert printed.split() == ["42", "NameError", "ok"]


@pytest.mark.usefixtures("interpreter_image")
def test_e2bs_mcp_server(server):
    code = "import pandas; print(pandas.Series([40, 2]).sum())"
    answer = run_client(server, CLIENTS / "python-1.11/bin/python", HERE / "clients/mcp_call.py", code)
    assert json.loads(answer) == {"stdout": ["42\n"], "stderr": []}


def test_cli_drives_a_sandbox(server, run):
    def sandbox(*arguments, **options):
        return run(NODE_22, CLI, "sandbox", *arguments, **options)

    made = re.search(r"\bi[a-z0-9]{20}\b", sandbox("create", "base", "--detach"))[0]
    assert made in [each["sandboxId"] for each in json.loads(sandbox("list", "--format", "json"))]
    assert sandbox("exec", made, "tr a-z A-Z; exit 3", stdin="shout\n", status=3) == "SHOUT\n"
    assert json.loads(sandbox("metrics", made, "--format", "json").split()[0])["memUsed"] > 0
    sandbox("pause", made)
    assert json.loads(sandbox("info", made, "--format", "json"))["state"] == "paused"
    sandbox("resume", made)
    sandbox("kill", made)
    assert made not in server.sandbox_ids()
    log = [
        json.loads(line)["message"] for line in sandbox("logs", made, "--format", "json").split("\n") if line
    ]
    assert {"SHOUT\n", "sandbox resumed", "sandbox ended: killed"} <= set(log)


def test_cli_builds_lists_and_deletes_a_template(run, tmp_path):
    (tmp_path / "e2b.Dockerfile").write_text("FROM e2bdev/base\nRUN echo built > /note\n")
    run(NODE_22, CLI, "template", "create", "from-cli")
    assert Sandbox.create("from-cli").files.read("/note") == "built\n"
    assert "from-cli" in run(NODE_22, CLI, "template", "list")
    run(NODE_22, CLI, "template", "delete", "from-cli", "--yes")
    assert not Template.exists("from-cli")
