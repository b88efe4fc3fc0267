"""Contexts, and the languages beside Python."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from support import wait_until

pytestmark = pytest.mark.any_engine

# For each language: set x, print it, print a variable of the environment, touch "started" and never end.
SNIPPETS = {
    "python": (
        "x = {}",
        "print(globals().get('x', 'unset'))",
        "import os; print(os.getenv('{}', 'unset'))",
        "open('started', 'w').close()\nwhile True: __import__('time').sleep(1)",
    ),
    "javascript": (
        "let x = {}",
        "console.log(typeof x === 'undefined' ? 'unset' : x)",
        "console.log(process.env.{} ?? 'unset')",
        "require('fs').writeFileSync('started', ''); await new Promise(() => {})",
    ),
    "bash": ("x={}", "echo ${x-unset}", "echo ${{{}-unset}}", "touch started; sleep 600"),
}
each_language = pytest.mark.parametrize("language", SNIPPETS)


@pytest.fixture
def sandbox(server):
    return Sandbox.create("python", envs={"KEPT": "sandbox"})


def output(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert (execution.error, execution.logs.stderr) == (None, [])
    return "".join(execution.logs.stdout).strip()


def set_x(sandbox, context, value):
    output(sandbox, SNIPPETS[context.language][0].format(value), context=context)


def get_x(sandbox, context):
    return output(sandbox, SNIPPETS[context.language][1], context=context)


def listed(sandbox):
    return {each.id: (each.language, each.cwd) for each in sandbox.list_code_contexts()}


def process_count(sandbox):
    return len(sandbox.commands.run("ps -e -o pid=").stdout.split())


def test_contexts_are_listed_separate_restartable_and_removable(sandbox):
    defaults = listed(sandbox)
    assert defaults == {language: (language, "/home/user") for language in ("python", "javascript")}
    context = sandbox.create_code_context(cwd="/tmp")
    assert listed(sandbox) == defaults | {context.id: ("python", "/tmp")}
    sandbox.run_code("x = 1")
    assert sandbox.run_code("'x' in dir()", context=context).execution_count == 1
    assert get_x(sandbox, context) == "unset"

    set_x(sandbox, context, 2)
    sandbox.restart_code_context(context)
    assert get_x(sandbox, context) == "unset"
    assert output(sandbox, "import os; print(os.getcwd())", context=context) == "/tmp"

    sandbox.remove_code_context(context)
    assert (listed(sandbox), sandbox.run_code("x").text) == (defaults, "1")
    for use in (sandbox.remove_code_context, sandbox.restart_code_context, lambda gone: get_x(sandbox, gone)):
        with pytest.raises(NotFoundException, match=context.id):
            use(context)
    sandbox.remove_code_context("python")
    assert sandbox.run_code("'x' in dir(), 'numpy' in dir()").text == "(False, True)"


def test_contexts_of_every_language_survive_forks_and_pauses(sandbox):
    for language in SNIPPETS:
        sandbox.create_code_context(language=language)
        sandbox.run_code("", language=language)
    contexts = sandbox.list_code_contexts()
    for number, context in enumerate(contexts):
        set_x(sandbox, context, number)
    [child] = sandbox.fork()
    child.pause()
    child.connect()
    [grandchild] = child.fork()
    for each in (grandchild, child, sandbox):
        assert listed(each) == listed(sandbox)
        for number, context in enumerate(contexts):
            assert get_x(each, context) == str(number)
            set_x(each, context, 99)
            code = SNIPPETS[context.language][2].format("E2B_SANDBOX_ID")
            assert output(each, code, context=context) == each.sandbox_id


@each_language
def test_variables_of_a_run_last_for_that_run(sandbox, language):
    code = SNIPPETS[language][2].format("KEPT")
    assert output(sandbox, code, language=language, envs={"KEPT": "it's $a \\ é"}) == "it's $a \\ é"
    assert output(sandbox, code, language=language) == "sandbox"


@each_language
@pytest.mark.parametrize(("verb", "name"), [("restart", "ContextRestarted"), ("remove", "ContextRemoved")])
def test_a_busy_context_blocks_no_other_and_can_be_stopped(sandbox, language, verb, name):
    before = process_count(sandbox)
    context = sandbox.create_code_context(language=language)
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(sandbox.run_code, SNIPPETS[language][3], context=context)
        wait_until(lambda: sandbox.files.exists("started"))
        assert sandbox.run_code("1").text == "1"
        getattr(sandbox, f"{verb}_code_context")(context)
        assert busy.result().error.name == name
    if verb == "restart":
        sandbox.remove_code_context(context)
    wait_until(lambda: process_count(sandbox) == before)


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("python", "while True: pass"),
        ("python", "import time; time.sleep(600)"),
        ("javascript", "while (true);"),
        ("javascript", "for (let n = 0; ; n++) process.stdout.write(n % 1e4 ? '' : '.')"),
        ("javascript", "await new Promise(() => {})"),
        ("bash", "f() { while :; do :; done; }; f; x=2"),
        ("bash", "for i in 1 2; do sleep 600; done; x=2"),
    ],
)
def test_a_client_that_leaves_interrupts_its_run_and_keeps_the_variables(sandbox, language, code):
    sandbox.run_code("", language=language)
    [context] = [each for each in sandbox.list_code_contexts() if each.language == language]
    set_x(sandbox, context, 1)
    for _ in range(2):
        with pytest.raises(TimeoutException):
            sandbox.run_code(code, context=context, timeout=0.5)
        assert get_x(sandbox, context) == "1"


@pytest.mark.parametrize(("language", "code"), [("js", "process.exit(5)"), ("bash", "sleep 9 & exit 5")])
def test_an_exit_is_reported_and_the_next_run_starts_afresh(sandbox, language, code):
    error = sandbox.run_code(code, language=language).error
    assert error.name == "InterpreterDied" and "status 5" in error.value
    assert output(sandbox, "", language=language) == ""


@pytest.mark.parametrize(
    ("language", "code"),
    [("python", "raise ValueError('é\"' * {})"), ("javascript", "throw new Error('é\"'.repeat({}))")],
)
def test_a_long_message_is_whole_up_to_the_limit_and_then_marked(sandbox, language, code):
    assert sandbox.run_code(code.format(4_000_000), language=language).error.value == 'é"' * 4_000_000
    value = sandbox.run_code(code.format(5_000_000), language=language).error.value
    assert value == 'é"' * 500_000 + "... [cut from 10000000 characters]"


def test_what_cannot_be_had_is_refused_by_name_and_leaves_nothing(sandbox):
    before = listed(sandbox)
    for language in ("ruby", "jav"):
        with pytest.raises(SandboxException, match=f'"{language}" is not supported'):
            sandbox.run_code("1", language=language)
        with pytest.raises(SandboxException, match=f'"{language}" is not supported'):
            sandbox.create_code_context(language=language)
    for cwd, reason in (("/missing", "'/missing' does not exist"), ("/root", "Permission denied")):
        with pytest.raises(SandboxException, match=reason):
            sandbox.create_code_context(cwd=cwd)
    assert listed(sandbox) == before


def test_the_number_of_contexts_is_limited(sandbox):
    contexts = [sandbox.create_code_context(language="bash") for _ in range(32)]
    [child] = sandbox.fork()
    with pytest.raises(SandboxException, match="32 contexts"):
        child.create_code_context()
    child.remove_code_context(contexts[0])
    assert get_x(child, child.create_code_context()) == "unset"


def test_javascript_awaits_imports_and_redeclares(sandbox):
    def value(code):
        execution = sandbox.run_code(code, language="js")
        assert execution.error is None
        return execution.text

    assert value("const a = await Promise.resolve(1); ({ a, b: [2n] })") == "{ a: 1, b: [ 2n ] }"
    assert value("const a = 'two'; async function f() { return a }; f()") == "two"
    assert [value(code) for code in ("null", "NaN", "undefined", "0")] == ["null", "NaN", None, "0"]
    assert value("import path, {\n sep as s } from 'path'\nimport * as o from 'os'; path.sep + s") == "//"
    assert value("(await import('node:path')).sep + require('path').sep + o.type()") == "//Linux"
    assert value("`import a from 'b'; import(c)`") == "import a from 'b'; import(c)"
    sandbox.files.write("mine.mjs", "export default 7")
    assert value("import seven from './mine.mjs'; seven") == "7"


def test_javascript_errors_and_output(sandbox):
    error = sandbox.run_code("let kept = 1;\nawait 0; null.x", language="js").error
    assert error.name == "TypeError" and "cell-1:2" in error.traceback
    assert sandbox.run_code("x = = 1", language="js").error.name == "SyntaxError"
    assert sandbox.run_code("throw 5", language="js").error.value == "5"
    code = "Promise.reject(new Error('stray')); console.log('é\u2028'.repeat(3e5)); kept"
    execution = sandbox.run_code(code, language="js")
    assert ("".join(execution.logs.stdout), execution.text) == ("é\u2028" * 300_000 + "\n", "1")
    assert "stray" in "".join(execution.logs.stderr)


def test_bash_keeps_its_state_and_reports_a_failure(sandbox):
    output(sandbox, 'cd /tmp\ngreet() { echo "hi $1!"; }\ncat\n. ~/.bashrc', language="bash")
    assert output(sandbox, "greet $PWD; cat <<E\n'é\nE", language="bash") == "hi /tmp!\n'é"
    execution = sandbox.run_code("echo bad >&2; (exit 3)", language="bash")
    assert (execution.logs.stderr, execution.error.name, execution.error.value) == (
        ["bad\n"],
        "ExitStatus",
        "3",
    )
    assert sandbox.run_code("echo 'unclosed", language="bash").error.value == "2"
    assert output(sandbox, "seq 100000", language="bash").split() == [str(n + 1) for n in range(100000)]
