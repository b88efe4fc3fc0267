"""A model of sandboxes and snapshots, and the same actions on a real server.

A world maps labels to things. A write adds a number to a sandbox's files, and to the memory of a process.
"""

import itertools
import re
from dataclasses import dataclass, replace

RUNNING, PAUSED, SNAPSHOT = "running", "paused", "ready"
CHANGES = {"pause", "resume", "rollback", "kill"}
LINES = 2000
WRITE = f"yes $0 | head -{LINES} > .draft && mv .draft $0 && {{ (sleep infinity; :) >/dev/null 2>&1 & }}"
READ = "cat value* 2>/dev/null | uniq -c; echo memory; grep -aho 'value[0-9]\\+' /proc/[0-9]*/cmdline"
WEIGHTS = {
    "write": 4,
    "fork": 3,
    "branch": 4,
    "pause": 3,
    "resume": 3,
    "rollback": 3,
    "create": 2,
    "kill": 2,
    "delete": 2,
}

serials = itertools.count()


@dataclass(frozen=True)
class Thing:
    state: str
    files: frozenset = frozenset()
    memory: frozenset = frozenset()
    source: str = ""  # of a snapshot

    @property
    def contents(self):
        return self.files, self.memory

    def turned(self, state, keeps_memory=True, source=""):
        return Thing(state, self.files, self.memory if keeps_memory else frozenset(), source)


@dataclass(frozen=True)
class Action:
    kind: str
    sandbox: str = ""
    snapshot: str = ""
    made: str = ""  # the label of what it makes, or the number that it writes
    memory: bool = True


def predict(world, action):
    """The status, and the world afterwards."""
    sandbox = world.get(action.sandbox)
    snapshot = Thing(SNAPSHOT) if action.snapshot == "base" else world.get(action.snapshot)
    if (action.sandbox and not sandbox) or (action.snapshot and not snapshot):
        return 404, world
    needed = {"resume": PAUSED, **dict.fromkeys(["write", "fork", "branch", "pause"], RUNNING)}
    if action.kind in needed and sandbox.state != needed[action.kind]:
        return 409, world
    match action.kind:
        case "write":
            written = replace(
                sandbox, files=sandbox.files | {action.made}, memory=sandbox.memory | {action.made}
            )
            return 200, world | {action.sandbox: written}
        case "create":
            return 201, world | {action.made: snapshot.turned(RUNNING)}
        case "fork":
            return 201, world | {action.made: sandbox}
        case "branch":
            return 201, world | {action.made: sandbox.turned(SNAPSHOT, action.memory, action.sandbox)}
        case "pause" | "resume":
            state = PAUSED if action.kind == "pause" else RUNNING
            return 200, world | {action.sandbox: sandbox.turned(state, action.memory)}
        case "rollback" if snapshot.source != action.sandbox:
            return 400, world
        case "rollback":
            return 200, world | {action.sandbox: snapshot.turned(RUNNING)}
    gone = action.sandbox or action.snapshot
    return 204, {label: thing for label, thing in world.items() if label != gone}


def choose(chance, world, sandbox=None, most_of_a_kind=4):
    """Mostly an action that will succeed, and never one that lets the world grow large."""
    sandboxes = [label for label, thing in world.items() if thing.state != SNAPSHOT]
    snapshots = [label for label in world if label not in sandboxes]
    while True:
        (kind,) = chance.choices(list(WEIGHTS), list(WEIGHTS.values()))
        action = Action(
            kind,
            sandbox=sandbox or chance.choice(sandboxes or ["none"])
            if kind not in {"create", "delete"}
            else "",
            snapshot=chance.choice(snapshots or ["base" if kind == "create" else "none"])
            if kind in {"create", "delete", "rollback"}
            else "",
            made=f"{'value' if kind == 'write' else 'thing'}{next(serials)}",
            memory=chance.random() < 0.8,
        )
        crowd = {"create": sandboxes, "fork": sandboxes, "branch": snapshots}.get(kind, [])
        if len(crowd) < most_of_a_kind and (predict(world, action)[0] < 300 or chance.random() < 0.15):
            return action


class Driver:
    """Knows a sandbox by a label in its metadata, and a snapshot by its tag."""

    def __init__(self, server):
        self.server = server
        self.ids = {"none": "inone"}

    def perform(self, action):
        path = f"/v1/sandboxes/{self.ids.get(action.sandbox)}"
        labelled = {"metadata": {"label": action.made}}
        reply = self.server.request(
            *{
                "write": ("POST", f"{path}/exec", {"args": ["sh", "-c", WRITE, action.made]}),
                "create": ("POST", "/v1/sandboxes", {"snapshot_tag": action.snapshot, **labelled}),
                "fork": ("POST", f"{path}/fork", labelled),
                "branch": ("POST", f"{path}/branch", {"tag": action.made, "memory": action.memory}),
                "pause": ("POST", f"{path}/pause", {"memory": action.memory}),
                "resume": ("POST", f"{path}/resume", {"memory": action.memory}),
                "rollback": ("POST", f"{path}/rollback", {"snapshot_tag": action.snapshot}),
                "kill": ("DELETE", path),
                "delete": ("DELETE", f"/v1/snapshots/{action.snapshot}"),
            }[action.kind]
        )
        if reply.status == 201 and action.kind != "branch":
            (child,) = reply.json()
            self.ids[action.made] = child.get("id")
            reply.status = 500 if "error" in child else reply.status
        if reply.status == 200 and action.kind == "write" and reply.json()["exit_code"]:
            reply.status = 500
        return reply

    def states(self):
        sandboxes = {
            each["metadata"].get("label"): each["state"] for each in self.server.call("GET", "/v1/sandboxes")
        }
        return sandboxes | {each["tag"]: SNAPSHOT for each in self.server.call("GET", "/v1/snapshots")}

    def read_sandbox(self, sandbox_id):
        output = self.server.call("POST", f"/v1/sandboxes/{sandbox_id}/exec", {"args": ["sh", "-c", READ]})
        files, memory = output["stdout"].split("memory\n")
        counted = re.findall(r"(\d+) (.*)", files)
        assert all(int(count) == LINES for count, _ in counted), f"{sandbox_id} has a torn file: {files}"
        return frozenset(name for _, name in counted), frozenset(memory.split())

    def read_snapshot(self, tag):
        (child,) = self.server.call("POST", "/v1/sandboxes", {"snapshot_tag": tag})
        assert "error" not in child, f"{tag}: {child}"
        contents = self.read_sandbox(child["id"])
        self.server.call("DELETE", f"/v1/sandboxes/{child['id']}")
        return contents
