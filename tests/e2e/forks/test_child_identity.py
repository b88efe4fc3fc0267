"""What a child must not share with its source: its ID, its random numbers and the past's clocks."""

import os
import time

import pytest
from e2b_code_interpreter import Sandbox

from forking import Conversation, fork_one, output_of
from storage import roll_back
from support import fork_through_sdk

pytestmark = [pytest.mark.any_engine, pytest.mark.usefixtures("server")]

# These come in pairs, so one draw leaves another waiting outside the generator proper.
DRAW = "random.gauss(0, 1), numpy.random.randn()"


def draws(sandboxes):
    """How many different numbers each of the two generators gives across the sandboxes."""
    pairs = [each.run_code(DRAW).text.strip("()").split(", ") for each in sandboxes]
    return tuple(len(set(column)) for column in zip(*pairs, strict=True))


@pytest.mark.microvm_core
def test_every_way_to_ask_gives_the_sandboxs_own_id(server):
    parent = Sandbox.create("python")
    parent.run_code("import os")
    reader = Conversation.start(parent, "while read; do cat /run/coppice/sandbox-id; done")

    def assert_knows_itself(sandbox):
        assert output_of(sandbox, "printenv E2B_SANDBOX_ID").strip() == sandbox.sandbox_id
        assert sandbox.run_code("os.environ['E2B_SANDBOX_ID']").text == sandbox.sandbox_id
        assert reader.within(sandbox).ask("") == sandbox.sandbox_id

    child = fork_one(parent)
    before_any_use = child.create_snapshot()
    for sandbox in (parent, child, Sandbox.create(before_any_use.snapshot_id)):
        assert_knows_itself(sandbox)
    child.pause()
    assert_knows_itself(child.connect())
    assert roll_back(server, child, before_any_use).status == 200
    assert_knows_itself(child)


@pytest.mark.parametrize("template", ["base", "python"])
@pytest.mark.parametrize(
    ("code", "different"),
    [
        ("", (4, 4)),
        ("random.seed(1)", (1, 4)),
        ("numpy.random.seed(seed=0)", (4, 1)),
        ("random.setstate(random.getstate()); numpy.random.set_state(numpy.random.get_state())", (1, 1)),
        ("random.seed(1); random.seed(); numpy.random.seed(1); numpy.random.seed(None)", (4, 4)),
        ("random.Random(1).seed(2); numpy.random.default_rng(1)", (4, 4)),
    ],
)
def test_generators_are_reseeded_unless_the_code_seeded_them(template, code, different):
    parent = Sandbox.create(template)
    assert parent.run_code(f"import random, numpy.random\n{DRAW}\n{code}").error is None
    children = fork_through_sdk(parent, 2)
    assert draws([parent, *children, fork_one(children[0])]) == different


def test_sandboxes_of_one_template_draw_different_numbers():
    sandboxes = [Sandbox.create("python") for _ in range(3)]
    for sandbox in sandboxes:
        sandbox.run_code("import random")
    assert draws(sandboxes) == (3, 3)


def test_the_same_sandbox_keeps_its_sequence_and_other_generators_are_copied(server):
    sandbox = Sandbox.create("python")
    sandbox.run_code("import random; own = numpy.random.default_rng()")
    snapshot = sandbox.create_snapshot()
    assert fork_one(sandbox).run_code("own.random()").text == sandbox.run_code("own.random()").text
    expected = sandbox.run_code(DRAW).text

    roll_back(server, sandbox, snapshot)
    sandbox.pause()
    assert sandbox.connect().run_code(DRAW).text == expected


def test_the_seeding_functions_still_pickle_and_a_module_of_the_codes_own_is_left_alone():
    code = "[loads(dumps(f)) is f for f in (random.seed, numpy.random.seed)]"
    assert (
        Sandbox.create("python").run_code(f"import random; from pickle import *; {code}").text
        == "[True, True]"
    )
    sandbox = Sandbox.create("base")
    sandbox.files.write("random.py", "seed = 7")
    sandbox.run_code("import random")
    assert fork_one(sandbox).run_code("random.seed").text == "7"


@pytest.mark.process_only
def test_clocks_are_right_and_sleeps_end_after_the_host_has_rebooted(scratch, start_server):
    if os.geteuid() != 0:
        pytest.skip("only root can give the server clocks of its own")
    # To a server, a reboot is monotonic time that has gone back.
    year_s = str(365 * 24 * 3600)
    long_uptime = ["unshare", "--time", "--monotonic", year_s, "--boottime", year_s]
    server = start_server(scratch / "data", prefix=long_uptime)
    sandbox = Sandbox.create("python")
    sandbox.run_code(
        "import threading, time\n"
        "def clocks(): return time.monotonic(), time.clock_gettime(time.CLOCK_BOOTTIME)\n"
        "before = clocks()\n"
        "sleepers = [threading.Thread(target=f, args=[3]) for f in (time.sleep, threading.Event().wait)]\n"
        "for sleeper in sleepers: sleeper.start()"
    )
    assert float(sandbox.run_code("min(before)").text) > int(year_s)
    snapshot = sandbox.create_snapshot()
    sandbox.pause()
    server.stop()
    start_server(scratch / "data", listen=server.address)

    for each in (sandbox.connect(), Sandbox.create(snapshot.snapshot_id), fork_one(sandbox)):
        earliest = time.time()
        assert earliest <= float(each.run_code("time.time()").text) <= time.time()
        assert each.run_code("[now >= then for now, then in zip(clocks(), before)]").text == "[True, True]"
        assert each.run_code("[s.join(30) or s.is_alive() for s in sleepers]").text == "[False, False]"
