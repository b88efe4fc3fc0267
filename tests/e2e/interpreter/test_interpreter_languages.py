"""TypeScript, R and Java."""

import base64
import json
from typing import NamedTuple

import pytest
from e2b import SandboxException, TimeoutException
from e2b_code_interpreter import Sandbox

from forking import fork_one
from support import fork_through_sdk, wait_until


class Snippets(NamedTuple):
    set_x: str
    shown: str  # How a result shows the string {}.
    variable: str
    draw: str
    wait: str  # Prints, and then waits for the file "seen".
    busy: tuple[str, ...]
    exit: str


SNIPPETS = {
    "typescript": Snippets(
        "let x: string = '{}'",
        "{}",
        "process.env.{} ?? 'unset'",
        "Math.random()",
        "console.log(1); while (!require('fs').existsSync('seen'));",
        ("while (true as boolean);",),
        "process.exit(5)",
    ),
    "r": Snippets(
        "x <- '{}'",
        '[1] "{}"',
        "Sys.getenv('{}', 'unset')",
        "runif(3)",
        "cat(1); while (!file.exists('seen')) Sys.sleep(0.01)",
        ("repeat {}; x <- 'late'", "Sys.sleep(600)", "system('sleep 600')"),
        "quit(status = 5)",
    ),
    "java": Snippets(
        'var x = "{}";',
        "{}",
        'System.getProperty("{}", "unset")',
        "Math.random()",
        'System.out.print(1); while (!new File("seen").exists()) Thread.sleep(10);',
        ('while (true) {} x = "late";', "Thread.sleep(600_000)"),
        "System.exit(5)",
    ),
}
each_language = pytest.mark.parametrize("language", SNIPPETS)


@pytest.fixture
def sandbox(server):
    return Sandbox.create("code-interpreter-v1", envs={"KEPT": "sandbox"}, request_timeout=600)


@pytest.fixture
def base(server):
    return Sandbox.create("base")


def value_of(sandbox, language, code, **options):
    execution = sandbox.run_code(code, language=language, **options)
    assert (execution.error, execution.logs.stderr) == (None, [])
    return execution.text


def listed(sandbox):
    return [context.id for context in sandbox.list_code_contexts()]


@each_language
def test_a_context_lives_through_interrupts_forks_and_pauses_until_it_exits(sandbox, language):
    """One test, since a JVM takes seconds to start."""
    code = SNIPPETS[language]

    def check(where, source, expected, **options):
        assert value_of(where, language, source, **options) == code.shown.format(expected)

    assert value_of(sandbox, language, code.set_x.format("é"), envs={"FIRST": "run"}) is None
    check(sandbox, code.variable.format("KEPT"), "it's = é", envs={"KEPT": "it's = é"})
    check(sandbox, code.variable.format("KEPT"), "sandbox")
    check(sandbox, code.variable.format("FIRST"), "unset")

    value_of(sandbox, language, code.wait, on_stdout=lambda _: sandbox.files.write("seen", ""), timeout=20)
    for busy in code.busy:
        with pytest.raises(TimeoutException):
            sandbox.run_code(busy, language=language, timeout=0.7)
        check(sandbox, "x", "é", timeout=20)

    value_of(sandbox, language, code.draw)
    family = [sandbox, *fork_through_sdk(sandbox, 2)]
    family[1].pause()
    family[1].connect()
    assert len({value_of(each, language, code.draw) for each in family}) == len(family)
    for each in family:
        check(each, "x", "é")
        check(each, code.variable.format("E2B_SANDBOX_ID"), each.sandbox_id)

    error = family[1].run_code(code.exit, language=language).error
    assert error.name == "InterpreterDied" and "status 5" in error.value
    assert family[1].run_code("x", language=language).error.name != "InterpreterDied"


def test_typescript_is_transformed(base):
    def value(code):
        return value_of(base, "ts", code)

    declarations = """
        import type { Stats } from "no-such-package";
        import path, { type ParsedPath, sep } from "node:path";
        enum Colour { Red, Green }
        namespace Shapes { export const sides: number = 3; }
        interface Named { name: string }
        class Box<T> { constructor(public held: T) {} }
    """
    assert value(declarations) is None
    value("const box = await Promise.resolve(new Box<number>(Shapes.sides))")
    assert value("[box.held, Colour[1], sep] as const") == "[ 3, 'Green', '/' ]"
    assert value("const box: Named = { name: path.basename('a/b') }; box.name") == "b"
    assert value("'//# sourceMappingURL=,'") == "//# sourceMappingURL=,"
    assert value("") is None
    assert base.run_code("let typed: number = 1", language="js").error.name == "SyntaxError"


def test_typescript_errors_point_at_what_was_written(base):
    code = (
        "interface A {\n  a: 1\n}\nenum E { A, B, C }\nfunction fail(): never { throw new RangeError('far') }"
    )
    value_of(base, "ts", code)
    error = base.run_code("type B = 1\n\nfail()", language="ts").error
    assert (error.name, error.value) == ("RangeError", "far")
    assert "cell-1:5:" in error.traceback and "cell-2:3:" in error.traceback
    execution = base.run_code("\nlet x: = 1", language="ts")
    assert (execution.error.name, execution.execution_count) == ("SyntaxError", 3)
    assert "cell-3:2" in execution.error.traceback and "let x: = 1" in execution.error.traceback


def test_a_cell_that_never_finishes_outlives_a_garbage_collection(base):
    value_of(base, "js", "require('v8').setFlagsFromString('--expose-gc')")
    with pytest.raises(TimeoutException):
        base.run_code("await new Promise(() => {})", language="js", timeout=0.5)
    assert value_of(base, "js", "require('vm').runInNewContext('gc')(); 1") == "1"


def test_typescript_says_when_node_is_too_old(base):
    base.files.write("/tmp/old.cjs", "delete require('module').stripTypeScriptTypes")
    wrapper = '#!/bin/sh\nexec /opt/node/bin/node --require /tmp/old.cjs "$@"'
    base.files.write("/tmp/node", wrapper)
    base.commands.run("install /tmp/node /usr/local/bin/node", user="root")
    assert "needs Node 22.13" in base.run_code("1", language="ts").error.value


def test_import_finds_a_global_package_that_require_cannot(base):
    code = "import word from '@scope/modern'; word"
    assert "Cannot find package" in base.run_code(code, language="ts").error.value
    manifest = {"name": "@scope/modern", "version": "1.0.0", "exports": {"import": "./main.mjs"}}
    base.files.write("/tmp/modern/package.json", json.dumps(manifest))
    base.files.write("/tmp/modern/main.mjs", "export default await 'global'")
    base.commands.run("npm install --offline --global --install-links /tmp/modern")
    assert value_of(base, "ts", code) == "global"


@pytest.mark.parametrize("options", ["--global", ""])
def test_a_failed_attempt_does_not_hide_a_packages_manifest(base, options):
    base.files.write("node_modules/other.js", "exports.word = 'other'")
    assert value_of(base, "js", "require('other').word") == "other"
    codes = "require('classic').word", "import { word } from 'classic'; word"
    assert all(base.run_code(code, language="js").error for code in codes)
    manifest = {"name": "classic", "version": "1.0.0", "main": "lib/main.js"}
    base.files.write("/tmp/classic/package.json", json.dumps(manifest))
    base.files.write("/tmp/classic/lib/main.js", "exports.word = 'found'")
    base.commands.run(f"npm install --offline {options} --install-links /tmp/classic")
    assert [value_of(base, "js", code) for code in codes] == ["found"] * 2


def test_r_prints_warns_and_fails_as_at_its_prompt(sandbox):
    execution = sandbox.run_code("1:2; cat('é\\n'); message('note'); warning('mind'); getwd()", language="r")
    assert "".join(execution.logs.stdout) == "[1] 1 2\né\n"
    assert "".join(execution.logs.stderr) == "note\nWarning: mind\n"
    assert execution.text == '[1] "/home/user"'
    code = "print.mine <- function(x) cat('mine\\n'); c <- report <- stop; closeAllConnections()"
    assert value_of(sandbox, "r", code) is None
    assert value_of(sandbox, "r", "structure(1, class = 'mine')") == "mine"
    assert value_of(sandbox, "r", f"nchar('{'é' * 200_000}')") == "[1] 200000"

    error = sandbox.run_code("inner <- function(n) stop('deep'); (\\() inner(1))()", language="r").error
    assert (error.name, error.value) == ("simpleError", "deep")
    assert error.traceback.splitlines()[:3] == ["Error: deep", '3: stop("deep")', "2: inner(1)"]
    assert "unexpected" in sandbox.run_code("1 +* 2", language="r").error.value
    for code in "stop(simpleCondition('odd'))", "(f <- function() f())()":
        assert sandbox.run_code(code, language="r").error
        assert value_of(sandbox, "r", "is.function(inner)") == "[1] TRUE"

    error = sandbox.run_code("tools::pskill(Sys.getpid(), 9)", language="r").error
    assert error.name == "InterpreterDied" and "signal 9" in error.value


def test_r_shows_plots_and_repeats_a_seed(sandbox):
    *plots, last = sandbox.run_code("plot(1:3); lines(3:1); hist(1:9); 7", language="r").results
    images = {base64.b64decode(plot.png) for plot in plots}
    assert [image[:4] for image in images] == [b"\x89PNG"] * 2
    assert last.text == "[1] 7"
    assert sandbox.run_code("png('own.png'); plot(1)", language="r").results == []
    assert value_of(sandbox, "r", "lines(1); dev.off(); file.size('own.png') > 0") == "[1] TRUE"

    value_of(sandbox, "r", "set.seed(7)")
    assert value_of(fork_one(sandbox), "r", "runif(3)") == value_of(sandbox, "r", "runif(3)")
    value_of(sandbox, "r", "set.seed(NULL)")
    assert value_of(fork_one(sandbox), "r", "runif(3)") != value_of(sandbox, "r", "runif(3)")


def test_java_declares_prints_and_fails_as_in_jshell(sandbox):
    def value(code, **options):
        return value_of(sandbox, "java", code, **options)

    def error_of(code):
        return sandbox.run_code(code, language="java").error

    code = """
        record Point(int x, int y) {}
        int divide(int n) { return 1 / n; }
        var seeded = new Random(7);
        System.out.println("é"); System.err.print("note");
        Stream.of(new Point(1, 2)).toList() // The result.
    """
    execution = sandbox.run_code(code, language="java")
    assert ("".join(execution.logs.stdout), execution.logs.stderr) == ("é\n", ["note"])
    assert execution.text == "[Point[x=1, y=2]]"
    assert value(r'System.getProperty("user.dir") + "\n\"\\"') == '/home/user\n"\\'
    assert value('System.getenv("ONCE")', envs={"ONCE": "set"}) == "set"
    assert value('System.getenv("ONCE")') is None

    error = error_of("divide(0); seeded = null;")
    assert (error.name, error.value) == ("ArithmeticException", "/ by zero")
    assert "at divide(" in error.traceback
    for code, reason in [
        ('int n = "one";', "incompatible types"),
        ("if (true) {", "end of file"),
        ("int early() { return late(); } early()", "late()"),
    ]:
        error = error_of(code)
        assert error.name == "CompilationError" and reason in error.value

    value("var deck = new ArrayList<>(IntStream.range(0, 50).boxed().toList()); Collections.shuffle(deck);")
    child = fork_one(sandbox)
    for code in "Collections.shuffle(deck); deck", "ThreadLocalRandom.current().nextLong()":
        assert value_of(child, "java", code) != value(code)
    assert value_of(child, "java", "seeded.nextLong()") == value("seeded.nextLong()")


def test_a_missing_language_names_the_template_that_has_it(base):
    for language in "r", "java":
        with pytest.raises(SandboxException, match="code-interpreter-v1"):
            base.create_code_context(language=language)
    assert listed(base) == ["python", "javascript"]
    assert "coppice_driver" not in base.commands.run("ps -ww -eo args").stdout
    for language in "r", "java":
        error = base.run_code("1", language=language).error
        assert error.name == "LanguageUnavailable" and "code-interpreter-v1" in error.value


def test_a_default_context_is_listed_once_it_is_used(base):
    created = base.create_code_context(language="ts", cwd="/tmp")
    assert (created.language, listed(base)) == ("typescript", ["python", "javascript", created.id])
    assert base.run_code("process.cwd() as string", context=created).text == "/tmp"
    base.run_code("1", language="TS")
    assert listed(fork_one(base))[3:] == ["typescript"]
    base.remove_code_context("typescript")
    assert "typescript" not in listed(base)


def test_removing_a_context_ends_its_interpreter(sandbox):
    context = sandbox.create_code_context(language="r", cwd="/tmp")
    pid = sandbox.run_code("Sys.getpid()", context=context).text.split()[1]
    assert sandbox.commands.run(f"readlink /proc/{pid}/cwd", user="root").stdout == "/tmp\n"
    sandbox.remove_code_context(context)
    wait_until(lambda: pid not in sandbox.commands.run("ps -e -o pid=").stdout.split())
