"""The code-interpreter-v1 template: IPython's semantics and rich results."""

import base64
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import Template, TimeoutException
from e2b_code_interpreter import Sandbox

TEMPLATE = "code-interpreter-v1"
IS_WARM = "import sys; {'pandas', 'matplotlib.pyplot'} <= set(sys.modules)"
pytestmark = [pytest.mark.any_engine, pytest.mark.usefixtures("interpreter_image")]


def create():
    return Sandbox.create(TEMPLATE, request_timeout=600)  # The first warms it, perhaps under emulation.


@pytest.fixture
def sandbox(server):
    return create()


def run(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error.traceback
    return execution


def printed(execution):
    return "".join(execution.logs.stdout), "".join(execution.logs.stderr)


def chart_of(sandbox, code):
    [result] = run(sandbox, f"import matplotlib.pyplot as plt\n{code}\nplt.show()").results
    assert base64.b64decode(result.png).startswith(b"\x89PNG")
    return result.chart


def test_it_is_built_once_on_first_use_and_is_then_warm(private_server):
    size = "SELECT memory_bytes FROM nodes WHERE name = ?"
    assert not private_server.sql(size, TEMPLATE)[0][0]
    with ThreadPoolExecutor(3) as pool:
        sandboxes = list(pool.map(lambda _: create(), range(3)))
    assert private_server.sql(size, TEMPLATE)[0][0] > 0
    facts = [run(each, "import os, sys; id(sys.modules['pandas']), len(Out), len(In)") for each in sandboxes]
    assert {(each.text, each.execution_count) for each in facts} == {(facts[0].text, 1)}
    assert facts[0].text.endswith(", 0, 2)")
    assert run(sandboxes[0], IS_WARM).text == "True"


def test_a_template_built_from_it_has_the_same_interpreter(server):
    Template.build(Template().from_template(TEMPLATE).run_cmd("echo 7 > ~/seven"), "with-seven")
    sandbox = Sandbox.create("with-seven")
    assert run(sandbox, IS_WARM).text == "True"
    assert printed(run(sandbox, "!cat seven")) == ("7\n", "")


def test_last_expression_history_and_magics(sandbox):
    assert run(sandbox, "x = 20\nx + 1").text == "21"
    assert run(sandbox, "_ * 2, Out[1]").text == "(42, 21)"
    assert run(sandbox, "x;").results == []
    assert "Wall time" in printed(run(sandbox, "%time y = x"))[0]
    run(sandbox, "%matplotlib inline\n%cd /tmp")
    run(sandbox, "%%writefile note\nhello")
    assert sandbox.files.read("/tmp/note") == "hello\n"
    assert printed(run(sandbox, "%%bash\necho $((6 * 7))"))[0] == "42\n"
    assert "Return the number of items" in printed(run(sandbox, "len?"))[0]


def test_shell_commands_expand_variables_and_stay_in_order(sandbox):
    code = "name = 'é'\nprint(1)\n!echo {name} $name; echo bad >&2; exit 3\nprint(_exit_code)"
    assert printed(run(sandbox, code)) == ("1\né é\n3\n", "bad\n")
    assert run(sandbox, "lines = !seq 2\nlist(lines)").text == "['1', '2']"
    assert printed(run(sandbox, "!seq 200000"))[0].split() == [str(n + 1) for n in range(200000)]


def test_cells_share_one_event_loop(sandbox):
    run(sandbox, "import asyncio\ntask = asyncio.create_task(asyncio.sleep(0.05, 5))\nawait asyncio.sleep(0)")
    assert run(sandbox, "asyncio.run(asyncio.sleep(0, 1))").text == "1"
    [child] = sandbox.fork()
    assert [run(each, "await task").text for each in (sandbox, child)] == ["5", "5"]


@pytest.mark.parametrize(
    ("code", "name", "shown"),
    [
        ("def f():\n    return 1 / 0\nf()", "ZeroDivisionError", "return 1 / 0"),
        ("x = = 1", "SyntaxError", "x = = 1"),
        ("if 1:\npass", "IndentationError", "pass"),
        ("%nonsense", "UsageError", "%nonsense"),
        ("exit()", "SystemExit", "exit()"),
        ("import asyncio; await asyncio.sleep(0); {}['k']", "KeyError", "'k'"),
    ],
)
def test_an_error_shows_the_code_and_keeps_the_variables(sandbox, code, name, shown):
    run(sandbox, "kept = 1")
    error = sandbox.run_code(code).error
    assert error.name == name
    assert shown in error.traceback
    assert "coppice" not in error.traceback and "IPython/" not in error.traceback
    assert run(sandbox, "kept").text == "1"


@pytest.mark.parametrize("code", ["while True: pass", "!sleep 600", "await asyncio.sleep(600)"])
def test_an_interrupt_ends_the_whole_cell(sandbox, code):
    run(sandbox, "import asyncio; reached = False")
    with pytest.raises(TimeoutException):
        sandbox.run_code(f"{code}\nreached = True", timeout=1)
    assert run(sandbox, "await asyncio.sleep(0); reached, len(asyncio.all_tasks())").text == "(False, 1)"
    assert sandbox.commands.run("pgrep -x sleep || true").stdout == ""


def test_displays_come_in_order_with_their_formats(sandbox):
    code = """
from IPython.display import HTML, JSON, SVG, Latex, Markdown
from PIL import Image
display(HTML("<b>é\\u2028</b>"), Markdown("# a"), Latex("$x$"), JSON({"a": [1]}), SVG("<svg/>"))
display({"text/x-mine": "mine"}, raw=True)
Image.new("RGB", (2, 2))
"""
    html, markdown, latex, data, svg, mine, image = results = run(sandbox, code).results
    assert (html.html, markdown.markdown, latex.latex) == ("<b>é\u2028</b>", "# a", "$x$")
    assert (data.json, svg.svg, mine.extra) == ({"a": [1]}, "<svg/>", {"text/x-mine": "mine"})
    assert base64.b64decode(image.png).startswith(b"\x89PNG")
    assert [result.is_main_result for result in results] == [False] * 6 + [True]


def test_lists_and_dictionaries_are_also_json(sandbox):
    assert run(sandbox, "{'a': [2 ** 70, float('nan')]}").results[0].json == {"a": [2**70, None]}
    for code in ("[object]", "a = []; a.append(a); a"):
        [result] = run(sandbox, code).results
        assert result.text and result.json is None


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("{'n': numpy.int64(1), 'ok': numpy.bool_(True)}", {"n": 1, "ok": True}),
        ("[numpy.eye(2, dtype='float32')]", [[[1, 0], [0, 1]]]),
        ("{numpy.int64(1): 1, None: 2, datetime.date(2031, 1, 2): 3}", {"1": 1, "null": 2, "2031-01-02": 3}),
        ("[numpy.datetime64('2031-01-02T03:04:05', 'ns')]", ["2031-01-02T03:04:05"]),
        ("[uuid.UUID(int=0), enum.Enum('E', 'a').a]", ["00000000-0000-0000-0000-000000000000", 1]),
        ("[dataclasses.make_dataclass('Point', ['x'])(1)]", [{"x": 1}]),
    ],
)
def test_json_takes_the_usual_types_of_data_work(sandbox, code, expected):
    assert (
        run(sandbox, f"import dataclasses, datetime, enum, numpy, uuid\n{code}").results[0].json == expected
    )


@pytest.mark.parametrize("is_default", [True, False], ids=["default context", "new context"])
def test_an_image_that_is_saved_under_a_name_is_a_result(sandbox, is_default):
    context = None if is_default else sandbox.create_code_context()
    code = "import io; from PIL import Image\nImage.new({!r}, (3, 2)).save({})"
    [result] = run(sandbox, code.format("RGB", "'a.jpg'"), context=context).results
    assert base64.b64decode(result.png).startswith(b"\x89PNG")
    assert sandbox.files.read("a.jpg", format="bytes").startswith(b"\xff\xd8")
    for mode, target in ("RGB", "io.BytesIO(), 'PNG'"), ("CMYK", "'b.jpg'"):
        assert run(sandbox, code.format(mode, target), context=context).results == []


def test_a_data_frame_has_text_html_and_data(server, sandbox):
    code = """
import pandas as pd
pd.DataFrame({"n": [1.5, None], 2: ["a", "b"], "day": pd.to_datetime(["2024-05-06", None])})
"""
    [result] = run(sandbox, code).results
    assert result.data == {"n": [1.5, None], "2": ["a", "b"], "day": ["2024-05-06T00:00:00", None]}
    assert "<table" in result.html and "2024-05-06" in result.text
    native = server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/eval", {"code": code})
    assert native["result"] == result.text


def test_a_format_that_is_too_large_is_named(sandbox):
    [table] = run(sandbox, "import pandas; pandas.DataFrame({'n': range(500_001)})").results
    assert (table.data, table.extra) == (None, {"coppice/omitted": ["data"]})
    [page] = run(sandbox, "display({'text/html': 'x' * 2**23, 'text/latex': 'y'}, raw=True)").results
    assert (page.html, page.latex, page.extra) == (None, "y", {"coppice/omitted": ["html"]})


def test_a_figure_is_shown_at_the_end_of_its_cell_and_only_then(sandbox):
    lines, figure = run(sandbox, "import matplotlib.pyplot as plt; plt.plot([1, 2])").results
    assert lines.is_main_result and figure.png and not figure.is_main_result
    assert run(sandbox, "pass").results == []


def test_line_and_scatter_charts(sandbox):
    code = "plt.plot([1, 2], [3, 4], label='up'); plt.axhline(3); plt.xlabel('Time (s)'); plt.title('T')"
    chart = chart_of(sandbox, code)
    assert (chart.type, chart.title, chart.x_label, chart.x_unit) == ("line", "T", "Time (s)", "s")
    assert [(line.label, line.points) for line in chart.elements] == [("up", [(1, 3), (2, 4)])]
    assert len(chart.x_ticks) == len(chart.x_tick_labels) > 1

    chart = chart_of(sandbox, "from datetime import date; plt.scatter([date(2024, 5, 6)], ['a'])")
    assert (chart.type, chart.x_scale, chart.y_scale) == ("scatter", "datetime", "categorical")
    assert chart.elements[0].points == [("2024-05-06T00:00:00+00:00", "a")]


@pytest.mark.parametrize(
    ("frequency", "second"),
    [("D", "01-02T00:00"), ("B", "01-02T00:00"), ("MS", "02-01T00:00"), ("15min", "01-01T00:15")],
)
def test_a_time_series_has_dates_whatever_its_frequency(sandbox, frequency, second):
    index = f"pd.date_range('2031-01-01', periods=2, freq={frequency!r})"
    chart = chart_of(sandbox, f"import pandas as pd; pd.Series([1, 2], {index}).plot()")
    assert chart.x_scale == "datetime"
    assert chart.elements[0].points == [("2031-01-01T00:00:00+00:00", 1), (f"2031-{second}:00+00:00", 2)]
    assert chart.x_ticks[0].startswith("2031-01-01")


def test_bars_on_dates_are_named_by_them(sandbox):
    chart = chart_of(
        sandbox, "from datetime import date; plt.bar([date(2031, 1, 1), date(2031, 3, 9)], [1, 2])"
    )
    assert [bar.label[:19] for bar in chart.elements] == ["2031-01-01T00:00:00", "2031-03-09T00:00:00"]


@pytest.mark.parametrize(
    "call", ["errorbar({}, yerr=1, xerr=1, capsize=3)", "errorbar({}, yerr=1, uplims=True)", "stem({})"]
)
def test_the_parts_that_decorate_a_series_are_not_series(sandbox, call):
    chart = chart_of(sandbox, "plt.plot([], []); plt." + call.format("[1, 2], [3, 4], label='mean'"))
    assert [(line.label, line.points) for line in chart.elements] == [("mean", [(1, 3), (2, 4)])]


def test_bar_pie_and_box_charts_in_one_figure(sandbox):
    code = """
figure, axes = plt.subplots(2, 2)
figure.suptitle("All")
axes[0, 0].barh(["a", "b"], [3, 4], label="g")
axes[0, 1].pie([1, 3], labels=["x", "y"])
axes[1, 0].boxplot([[1, 2, 3, 4, 50]], tick_labels=["box"])
figure.colorbar(axes[1, 1].imshow([[1]]))
"""
    chart = chart_of(sandbox, code)
    bars, pie, boxes, picture = chart.elements
    assert (chart.type, chart.title, picture.type) == ("superchart", "All", "unknown")
    assert [(bar.label, bar.group, bar.value) for bar in bars.elements] == [("a", "g", 3), ("b", "g", 4)]
    assert [(wedge.label, wedge.angle) for wedge in pie.elements] == [("x", 90), ("y", 270)]
    assert list(vars(boxes.elements[0]).values()) == ["box", 1, 2, 3, 4, 4, [50]]


def test_children_keep_the_variables_and_draw_their_own_random_numbers(sandbox):
    run(sandbox, "import numpy, pandas; table = pandas.DataFrame({'n': [1]})")
    children = sandbox.fork(count=2)
    children[0].pause()
    children[0].connect()
    for number, child in enumerate(children):
        assert run(child, f"table['n'] += {number}; table").results[0].data == {"n": [1 + number]}
    assert len({run(each, "numpy.random.rand()").text for each in (sandbox, *children)}) == 3


def test_a_new_context_is_a_notebook_too(sandbox):
    context = sandbox.create_code_context(cwd="/tmp")
    assert printed(run(sandbox, "!pwd", context=context))[0] == "/tmp\n"
    assert run(sandbox, "import matplotlib.pyplot as p; p.plot([1]);", context=context).results[0].png
