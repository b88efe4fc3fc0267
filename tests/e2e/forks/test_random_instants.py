"""Forks a busy workload that checks itself, at random instants and several generations deep.

The seed fixes the workload's choices, the delays and the shape of the family; the scheduler adds the rest.
For a longer hunt: STRESS_SEEDS=1-50 make e2e ARGS='-k random_instant'
"""

import os
import random
import time

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one, install, scenarios_of

GENERATIONS = 6
FORKS_PER_GENERATION = 3
FIRST_SEED, _, LAST_SEED = os.environ.get("STRESS_SEEDS", "1").partition("-")


def expect_answer(running, request, answer):
    found = running.ask(request)
    complaints = running.sandbox.files.read("complaints")
    assert found == answer and not complaints, f"{found}\n{complaints}"


def finish(running):
    expect_answer(running, "f", "finished")
    running.sandbox.kill()


@pytest.mark.parametrize("seed", range(int(FIRST_SEED), int(LAST_SEED or FIRST_SEED) + 1))
@pytest.mark.parametrize("activity", [*scenarios_of("busy"), "everything"])
def test_a_fork_at_a_random_instant_disturbs_nothing(server, activity, seed):
    chance = random.Random(f"{activity} {seed}")
    sandbox = Sandbox.create()
    install(sandbox, "busy")
    source = Conversation.start(sandbox, f"exec ./busy {activity} {seed} 2>>complaints")
    expect_answer(source, "c", "working")

    for _ in range(GENERATIONS):
        # The last child is the heir, and may be forked before it has run for long.
        for remaining in reversed(range(FORKS_PER_GENERATION)):
            time.sleep(chance.choice([0, 0.002, 0.02]) * chance.random())
            child = source.within(fork_one(source.sandbox))
            if remaining:
                finish(child)
        if chance.random() < 0.5:
            finish(source)
        else:
            expect_answer(source, "c", "working")
            source.sandbox.kill()
        source = child
    finish(source)
