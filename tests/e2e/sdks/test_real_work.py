"""Whole tasks as E2B's users do them, with no route out and stand-ins for the package indexes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox

from forking import Conversation, fork_one, output_of
from network.test_egress import internet, island_server, online  # noqa: F401
from support import REPOSITORY
from web import fetch
from workloads import VITE

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="only root can move between network namespaces")

ANALYSIS = """
import greeting, pandas
from sklearn.linear_model import LinearRegression
sales = pandas.read_csv("sales.csv")
sales.plot(x="month", y="销售额", title=greeting.TEXT)
round(float(LinearRegression().fit(sales[["month"]], sales["销售额"]).coef_[0]), 3)
"""


def next_cell(last):
    """Stands in for a model, which installs what it finds missing and tries again."""
    missing = last and last.error and re.fullmatch(r"No module named '(\w+)'", last.error.value)
    return f"!pip install {missing[1]}" if missing else ANALYSIS


@pytest.mark.usefixtures("interpreter_image", "online")
def test_a_notebook_installs_a_package_and_then_analyses(internet):  # noqa: F811
    internet.publish_wheel()
    index = {"PIP_INDEX_URL": "http://files.test/simple", "PIP_TRUSTED_HOST": "files.test"}
    sandbox = Sandbox.create("code-interpreter-v1", envs=index, request_timeout=600)
    sandbox.files.write("sales.csv", "month,销售额\n1,10\n2,13\n3,16\n")
    runs = [None]
    for _ in range(3):
        runs.append(sandbox.run_code(next_cell(runs[-1])))
    assert [run.error and run.error.name for run in runs[1:]] == ["ModuleNotFoundError", None, None]

    for run in runs[-1], fork_one(sandbox).run_code(ANALYSIS):
        slope, figure = run.results
        assert (slope.text, figure.chart.title, run.logs.stderr) == ("3.0", "from pip", [])
        assert figure.chart.elements[0].points == [(1, 10), (2, 13), (3, 16)]


@pytest.mark.usefixtures("online")
def test_a_vite_app_is_installed_built_and_served(internet, island_server):  # noqa: F811
    internet.publish_node_modules(REPOSITORY / "tests/e2e/node_modules", [*VITE.split(), "@types"])
    sandbox = Sandbox.create("base", envs={"npm_config_registry": "http://files.test/npm/"})
    sandbox.files.write("app/index.html", '<script type="module" src="/main.ts"></script>')
    sandbox.files.write("app/main.ts", "const answer: number = 6 * 7; document.title = `is ${answer}`;")
    output_of(sandbox, "cd app && npm init --yes && npm install --no-audit vite && npx vite build")
    preview = Conversation.start(sandbox, "cd app && npx vite preview --port 8000 --strictPort")
    while "Local" not in preview.line():
        pass

    for each in sandbox, fork_one(sandbox):
        page = fetch(island_server, each).body.decode()
        [script] = re.findall(r'src="(/assets/.*?)"', page)
        assert re.search(r"=42;document\.title=|is 42", fetch(island_server, each, script).body.decode())


@pytest.mark.usefixtures("server")
def test_a_c_project_is_compiled_and_each_child_rebuilds_only_its_change():
    sandbox = Sandbox.create("base")
    files = {
        "Makefile": "LDLIBS = -lm\nroot: root.o value.o\n",
        "root.c": "#include <math.h>\n#include <stdio.h>\nint value(void);\n"
        'int main(void) { printf("%g", sqrt(value())); }',
        "value.c": "int value(void) { return 4; }",
    }
    sandbox.files.write_files([{"path": f"/code/{name}", "data": text} for name, text in files.items()])
    assert output_of(sandbox, "make -s -j$(nproc) -C /code && /code/root") == "2"
    for root, child in enumerate(sandbox.fork(count=2), 3):
        child.files.write("/code/value.c", f"int value(void) {{ return {root * root}; }}")
        assert re.findall(r"\w+\.c", output_of(child, "make -C /code")) == ["value.c"]
        assert output_of(child, "/code/root") == str(root)


NO_REFUSAL = "Expected exception PermissionError"
# Each with its symptom. The reasons are in envd's source.
FAILS_ON_E2B = {
    # A command is one argument of bash, which the kernel limits to 128 KiB.
    "test_exec_large_command": "longer than 131071 bytes",
    # Death by a signal is exit code -1.
    "test_exec_timeout_not_raised_on_fast_signal_death": "got -1",
    # Files are read and written as root, and the user only becomes their owner.
    "test_read_file_as_user": NO_REFUSAL,
    "test_read_file_not_allowed": NO_REFUSAL,
    "test_write_binary_file_without_permissions": NO_REFUSAL,
    "test_write_file_as_user": NO_REFUSAL,
    "test_write_text_file_without_permissions": NO_REFUSAL,
}


@pytest.mark.timeout(300)
def test_inspects_self_check_fails_only_where_e2b_does(internet, island_server):  # noqa: F811
    python = Path(sys.prefix).parent / "clients/inspect/bin/python"
    script = Path(__file__).parents[1] / "clients/inspect_checks.py"
    with internet.host.entered():
        run = subprocess.run([python, script], env=island_server.e2b_env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    outcomes = json.loads(run.stdout)
    failures = {name: outcome for name, outcome in outcomes.items() if outcome != "passed"}
    assert len(outcomes) == 50
    assert failures.keys() == FAILS_ON_E2B.keys(), json.dumps(failures, indent=1)
    for name, symptom in FAILS_ON_E2B.items():
        assert symptom in failures[name]
