"""run_code through the unmodified code interpreter SDK."""

import pytest
from e2b_code_interpreter import Sandbox

pytestmark = pytest.mark.any_engine


@pytest.fixture
def sandbox(server):
    return Sandbox.create("python")


def test_output_and_result(sandbox):
    run = sandbox.run_code("import sys\nprint('out')\nprint('err', file=sys.stderr)\nnumpy.zeros(2).tolist()")
    assert ("".join(run.logs.stdout), "".join(run.logs.stderr)) == ("out\n", "err\n")
    assert (run.text, run.error) == ("[0.0, 0.0]", None)
    assert sandbox.run_code("'text'").text == "text"
    assert sandbox.run_code("x = 1").results == []


def test_error_keeps_the_variables(sandbox):
    error = sandbox.run_code("x = 5\nraise ValueError('no good')").error
    assert (error.name, error.value) == ("ValueError", "no good")
    assert "no good" in error.traceback
    assert sandbox.run_code("x").text == "5"


def test_characters_survive_being_split_across_chunks(sandbox):
    text = "é€🌳\u2028\x85" * 50_000
    assert "".join(sandbox.run_code(f"print({text[:5]!r} * 50_000, end='')").logs.stdout) == text


def test_forks_start_from_the_parents_variables(sandbox):
    sandbox.run_code("seen = ['parent']")
    for number, child in enumerate(sandbox.fork(count=3)):
        assert child.run_code(f"seen.append({number}); seen").text == f"['parent', {number}]"
    assert sandbox.run_code("seen").text == "['parent']"
