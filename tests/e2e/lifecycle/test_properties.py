"""Seeded random actions on a real server, against a model. SEEDS=N tries more."""

import itertools
import os
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ledger import assert_balanced, stock_objects
from model import CHANGES, PAUSED, RUNNING, SNAPSHOT, Action, Driver, choose, predict
from storage import PRODUCT_DEFAULTS, processes_of, stored
from support import wait_until

pytestmark = pytest.mark.timeout(600)

SEEDS = range(int(os.environ.get("SEEDS", "1")))
TRANSITIONS = {(None, RUNNING), *itertools.product([RUNNING, PAUSED], [RUNNING, PAUSED, "ended"])}


class Run:
    """Follows every world that the replies so far allow, since a race may hide its order until later."""

    def __init__(self, server, seed):
        self.server, self.driver, self.chance = server, Driver(server), random.Random(seed)
        self.worlds = [{}]
        self.stock = stock_objects(server)

    @property
    def world(self):
        return self.worlds[0]

    def narrow(self, worlds, evidence):
        assert worlds, f"{evidence} fits none of {self.worlds}"
        self.worlds = list({frozenset(world.items()): world for world in worlds}.values())

    def act(self, *actions):
        """All at once. Some order of them must explain the replies."""
        with ThreadPoolExecutor(len(actions)) as pool:
            replies = list(pool.map(self.driver.perform, actions))
        print(
            *(f"{action} -> {reply.status}" for action, reply in zip(actions, replies, strict=True)),
            sep="\n  ",
        )
        changed = {action.sandbox for action in actions if action.kind in CHANGES}
        steps = [
            (action, reply.status)
            for action, reply in zip(actions, replies, strict=True)
            # A change cuts off the captures that are under way, which then have no effect.
            if not (action.kind in {"fork", "branch"} and action.sandbox in changed and reply.status == 409)
        ]

        def follow(world, order):
            for action, status in order:
                expected, world = predict(world, action)
                if status != expected:
                    return None
            return world

        ends = [follow(world, order) for world in self.worlds for order in itertools.permutations(steps)]
        self.narrow([world for world in ends if world is not None], [reply.body for reply in replies])
        self.look({label for action in actions for label in (action.sandbox, action.made)})

    def look(self, labels):
        states = {label: state for label, state in self.driver.states().items() if label.startswith("thing")}
        self.narrow(
            [world for world in self.worlds if {k: v.state for k, v in world.items()} == states], states
        )
        for label in sorted(labels & states.keys()):
            if states[label] == RUNNING:
                found = self.driver.read_sandbox(self.driver.ids[label])
            elif states[label] == SNAPSHOT:
                found = self.driver.read_snapshot(label)
            else:
                continue
            self.narrow([world for world in self.worlds if world[label].contents == found], (label, found))

    def race(self):
        first = choose(self.chance, self.world)
        actions = [first, *(choose(self.chance, self.world, first.sandbox) for _ in range(3))]
        # A write is many steps in the sandbox, so a capture could come between them.
        self.act(*[action for action in actions if action.kind != "write"] or [first])

    def wander(self, steps):
        for _ in range(steps):
            if self.chance.random() < 0.3:
                self.race()
            else:
                self.act(choose(self.chance, self.world))

    def act_on_all(self, kind, state):
        for label in [label for label, thing in self.world.items() if thing.state == state]:
            self.act(Action(kind, **{"snapshot" if state == SNAPSHOT else "sandbox": label}))

    def restart(self):
        self.server.stop()
        assert_balanced(self.server, set())
        self.server.start()
        self.stock = stock_objects(self.server)
        self.worlds = [
            {label: each.turned(PAUSED) if each.state == RUNNING else each for label, each in world.items()}
            for world in self.worlds
        ]


@pytest.fixture(params=SEEDS)
def run(request, start_server):
    return Run(start_server(env=PRODUCT_DEFAULTS), request.param)


def test_sandboxes_follow_their_state_machine(run):
    run.wander(80)
    run.restart()
    run.wander(80)
    run.act_on_all("resume", PAUSED)
    run.look(set(run.world))

    query = "SELECT node_id, state FROM events WHERE node_id LIKE 'i%' AND state NOT NULL ORDER BY sequence"
    latest = {}
    for sandbox_id, state in run.server.call("POST", "/v1/sql", {"sql": query})["rows"]:
        assert (latest.get(sandbox_id), state) in TRANSITIONS
        latest[sandbox_id] = state
    assert {key for key, state in latest.items() if state != "ended"} == run.server.sandbox_ids()


def test_stored_objects_are_those_that_are_reachable_and_all_space_returns(run):
    server = run.server
    wait_until(lambda: not stored(server, "sandboxes"), "the templates' builders to go")
    processes = processes_of(server)
    run.chance.seed(f"references {run.chance.random()}")
    for _ in range(6):
        run.wander(20)
        assert_balanced(server, run.stock)
        run.act_on_all("pause", RUNNING)
        assert_balanced(server, run.stock)
        run.look(set(run.world))

    run.act_on_all("delete", SNAPSHOT)
    run.act_on_all("resume", PAUSED)
    run.act_on_all("kill", RUNNING)
    assert_balanced(server, run.stock)
    assert stored(server, "objects") == run.stock
    wait_until(lambda: processes_of(server) == processes, "the zygotes to go")
    server.stop()
    assert list(server.data_dir.glob("engine/*/*")) == []
