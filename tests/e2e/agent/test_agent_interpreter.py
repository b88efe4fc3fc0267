"""The Python interpreter behind run_code and eval."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b_code_interpreter import Sandbox

from support import fork_through_sdk, wait_until

pytestmark = pytest.mark.core


@pytest.fixture
def sandbox(server):
    return Sandbox.create("python", envs={"KEPT": "sandbox", "CHANGED": "sandbox"})


def evaluate(server, sandbox, code):
    return server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/eval", {"code": code})


def wait_for_file(sandbox, path):
    sandbox.commands.run(f"until [ -e {path} ]; do sleep 0.02; done")


def test_the_template_is_warm_and_shows_no_trace_of_its_warming(sandbox):
    execution = sandbox.run_code("[name for name in dir() if not name.startswith('__')]")
    assert (execution.text, execution.execution_count) == ("['numpy']", 1)
    assert sandbox.commands.list() == []


def test_base_starts_an_interpreter_on_first_use(server):
    sandbox = Sandbox.create("base")
    sandbox.files.write("json.py", "raise SystemExit('shadowed')")
    sandbox.files.write("mine.py", "answer = 42")
    assert sandbox.run_code("import mine\nmine.answer").text == "42"


def test_output_of_subprocesses_and_odd_bytes_belongs_to_the_run(server, sandbox):
    code = "import os; os.write(1, b'raw\\n'); os.system('echo shell'); print('a\\0b\\ud800', end='')"
    assert evaluate(server, sandbox, code)["stdout"] == "raw\nshell\na\0b\\ud800"


def test_large_output_and_results_are_whole_or_marked(server, sandbox):
    answer = evaluate(server, sandbox, "print('é' * 2_000_000); 'x' * 2_000_000")
    assert answer["stdout"] == "é" * 2_000_000 + "\n"
    assert answer["result"] == repr("x" * 2_000_000)
    assert evaluate(server, sandbox, "'x' * 17_000_000")["result"].endswith(
        "x... [cut from 17000002 characters]"
    )


@pytest.mark.parametrize(
    ("code", "name", "shown"),
    [
        ("def f():\n    return 1 / 0\nf()", "ZeroDivisionError", "return 1 / 0"),
        ("x = = 1", "SyntaxError", "x = = 1"),
        ("raise SystemExit(3)", "SystemExit", "SystemExit: 3"),
        ("raise ValueError('\\0\\ud800')", "ValueError", "\\x00\\ud800"),
    ],
)
def test_an_error_shows_the_code_and_keeps_the_context(sandbox, code, name, shown):
    sandbox.run_code("kept = 1")
    error = sandbox.run_code(code).error
    assert error.name == name
    assert shown in error.traceback
    assert "coppice" not in error.traceback
    assert sandbox.run_code("kept").text == "1"


def test_await_threads_and_worker_processes_work(server, sandbox):
    assert sandbox.run_code("import asyncio\nawait asyncio.sleep(0, 5)").text == "5"
    code = """
import multiprocessing, threading
thread = threading.Thread(target=print, args=["thread"]); thread.start(); thread.join()
process = multiprocessing.Process(target=print, args=["process"]); process.start(); process.join()
"""
    assert sorted(evaluate(server, sandbox, code)["stdout"].split()) == ["process", "thread"]


def test_variables_are_those_of_the_run_the_code_and_the_sandbox(sandbox):
    sandbox.run_code("import os; os.environ['CHANGED'] = 'code'")
    assert sandbox.run_code("[os.getenv('KEPT')]", envs={"KEPT": "run"}).text == "['run']"
    [child] = fork_through_sdk(sandbox, 1)
    for each in (sandbox, child):
        values = each.run_code("[os.getenv(name) for name in ('KEPT', 'CHANGED', 'E2B_SANDBOX_ID')]").text
        assert values == repr(["sandbox", "code", each.sandbox_id])


def test_a_death_during_a_run_is_reported_and_the_next_run_starts_afresh(sandbox):
    error = sandbox.run_code("import os; lost = 1; os._exit(5)").error
    assert error.name == "InterpreterDied"
    assert "status 5" in error.value
    assert sandbox.run_code("'lost' in dir(), 'numpy' in dir()").text == "(False, True)"


def test_a_death_between_runs_is_not_silent_even_in_a_child(sandbox):
    pid = sandbox.run_code("import os; os.getpid()").text
    sandbox.commands.run(f"kill -KILL {pid}; while [ -e /proc/{pid} ]; do sleep 0.02; done")
    [child] = fork_through_sdk(sandbox, 1)
    for each in (sandbox, child):
        assert "killed by signal 9" in each.run_code("1").error.value
        assert each.run_code("1").text == "1"


def test_a_run_in_flight_answers_the_source_and_finishes_in_the_child(server, sandbox):
    code = """
import os, time
open("started", "w").close()
while not os.path.exists("go"):
    time.sleep(0.01)
word = open("go").read()
print("heard", word)
word
"""
    with ThreadPoolExecutor(1) as pool:
        in_flight = pool.submit(evaluate, server, sandbox, code)
        wait_for_file(sandbox, "started")
        [child] = fork_through_sdk(sandbox, 1)
        for each, word in ((child, "child"), (sandbox, "source")):
            each.commands.run(f"printf {word} > next; mv next go")
        assert in_flight.result()["stdout"] == "heard source\n"

    answer = evaluate(server, child, "word * 2")
    assert (answer["result"], answer["stdout"]) == ("'childchild'", "")
    query = "SELECT 1 FROM output WHERE sandbox_id = ? AND text = 'heard child' || char(10)"
    wait_until(lambda: server.sql(query, child.sandbox_id))
