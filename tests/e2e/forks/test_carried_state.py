"""Each kind of state is the same after a fork: in the source, a child, a second child and a grandchild."""

import pytest
from e2b import Sandbox

from forking import carried_scenarios, fork_one, start_scenario

pytestmark = pytest.mark.core


@pytest.mark.parametrize(("program", "scenario"), carried_scenarios())
def test_state_is_carried(server, program, scenario):
    source = Sandbox.create()
    running = start_scenario(source, program, scenario)
    child = fork_one(source)
    family = {"child": child, "second child": fork_one(source), "grandchild": fork_one(child)}

    assert running.ask("") == "passed"
    for name, sandbox in family.items():
        assert running.within(sandbox).ask("") == "passed", name
