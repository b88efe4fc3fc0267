"""/v1/ws: the tree and output, resuming, and slow subscribers."""

import random
import sqlite3
from contextlib import ExitStack, closing

import pytest

import wire
from harness import wait_until
from rpc import Client, decode

pytestmark = pytest.mark.any_engine

# More than the server keeps in memory, so that what came before is read from the database.
FLOOD = "head -c 20M /dev/zero"


@pytest.fixture
def client(server):
    with Client(server) as connected:
        yield connected


def numbers(first, last):
    return b"".join(b"%d\n" % n for n in range(first, last + 1))


def flood(client, sandbox_id, script=FLOOD):
    pid = client.call("command.start", sandbox_id=sandbox_id, args=["sh", "-c", script])["pid"]
    client.call("command.detach", sandbox_id=sandbox_id, pid=pid)
    wait_until(lambda: not client.call("command.list", sandbox_id=sandbox_id), timeout_s=100)


def ends(sandbox_id):
    return lambda event: {"id": sandbox_id, "state": "ended"}.items() <= event.get("node", {}).items()


def essence(event):
    """What is the same whether an event is live or comes from the database."""
    node = event.get("node", {})
    fields = ("id", "parent_id", "seq", "state", "created_at", "ended_at", "end_reason")
    return event["seq"], event["method"], event.get("command"), [node.get(field) for field in fields]


def test_tree_gives_the_present_and_then_each_change(client):
    earlier = client.create()
    tree = client.call("tree.subscribe")
    nodes = {node["id"]: node for node in tree["nodes"]}
    assert nodes[nodes[earlier]["parent_id"]]["kind"] == "template"

    later = client.create()
    client.call("sandbox.kill", sandbox_id=later)
    added, ended = client.until("tree.", ends(later))
    assert tree["seq"] < added["seq"] == added["node"]["seq"] == ended["node"]["seq"] < ended["seq"]
    assert (added["node"]["id"], added["node"]["state"], added["node"]["ended_at"]) == (
        later,
        "running",
        None,
    )
    assert ended["node"]["end_reason"] == "killed"

    client.call("tree.unsubscribe")
    client.create()
    assert client.unread == []


def test_subtree_has_its_descendants_and_nothing_else(client):
    root = client.create()
    inside, outside = client.fork(root, 2)
    (grandchild,) = client.fork(inside)
    nodes = client.call("tree.subscribe", root_id=inside)["nodes"]
    assert [node["id"] for node in nodes] == [inside, nodes[2]["parent_id"], grandchild]
    client.call("output.subscribe", root_id=inside)

    for sandbox in (root, outside, *client.fork(outside)):
        client.run(sandbox, "echo outside")
    assert client.unread == []
    (newest,) = client.fork(grandchild)
    client.run(newest, "echo inside")
    assert client.read(b"\n", sandbox_id=newest) == b"inside\n"
    assert client.until("tree.node", lambda event: event["node"]["id"] == newest)


def test_commands_are_announced_as_the_view_has_them(server, client):
    sandbox = client.create()
    client.call("tree.subscribe", root_id=sandbox)
    client.call("sandbox.exec", sandbox_id=sandbox, args=["sh", "-c", "exit 4", 'é"'], user="root")
    started, ended = (client.next("tree.command")["command"] for _ in range(2))
    assert started == ended | {"ended_at": None, "exit_code": None, "duration_ms": None}
    stored = server.call(
        "POST", "/v1/sql", {"sql": "SELECT * FROM commands WHERE id = ?", "params": [ended["id"]]}
    )
    row = dict(zip(stored["columns"], stored["rows"][0], strict=True))
    assert ended == row | {"argv": ["sh", "-c", "exit 4", 'é"']}
    assert ended["exit_code"] == 4


@pytest.mark.parametrize(
    ("printed", "line"),
    [
        (r"one\ntwo\n\n  \n", "two"),
        (r"10%%\r20%%", "20%"),
        (r"\033]0;title\a\033[1;31m<b>red\033(B\033[m\tend\r\n\033[?2004h", "<b>red end"),
        ("x" + "é" * 300, "x" + "é" * 99),
    ],
    ids=["blank", "progress", "escapes", "long"],
)
def test_activity_gives_the_last_line_as_plain_text(client, printed, line):
    sandbox = client.create()
    client.call("tree.subscribe", root_id=sandbox, activity=True)
    client.run(client.create(), "echo elsewhere")
    client.run(sandbox, f"printf '{printed}'")
    assert client.next("tree.activity")["nodes"] == [{"id": sandbox, "line": line}]
    assert client.call("tree.subscribe", root_id=sandbox)["nodes"][0]["last_line"] == line


def test_output_joins_the_backlog_to_what_is_live(client):
    sandbox = client.create()
    client.run(sandbox, "seq 1 20000")
    client.call("output.subscribe", sandbox_id=sandbox)
    assert "already" in client.error("output.subscribe", sandbox_id=sandbox)["message"]
    client.run(sandbox, "seq 20001 40000")
    assert client.read(b"40000\n") == numbers(1, 40000)
    assert client.call("output.unsubscribe", sandbox_id=sandbox) == {}
    client.run(sandbox, "echo unheard")
    assert client.unread == []
    assert "yet to come" in client.error("output.subscribe", sandbox_id=sandbox, after_seq=2**52)["message"]


@pytest.mark.parametrize("by", ["sandbox_ids", "root_id"])
def test_reconnecting_at_random_loses_and_repeats_nothing(server, client, by):
    root, noisy = client.create(), client.create()
    children = client.fork(root, 4)
    scope = {by: children if by == "sandbox_ids" else root}
    script = "import time\nfor n in range(1, 1501): print(n, flush=True); time.sleep(0.001)"
    for child in children:
        client.send("sandbox.exec", sandbox_id=child, args=["python3", "-c", script])

    output, sequences, chance = dict.fromkeys(children, b""), [0], random.Random(1)
    finished = dict.fromkeys(children, numbers(1, 1500))
    while sum(map(len, output.values())) < sum(map(len, finished.values())):
        if chance.random() < 0.3:
            flood(client, noisy)
        with Client(server) as reader:
            reader.call("output.subscribe", **scope, after_seq=sequences[-1])
            for _ in range(chance.randrange(1, 1500)):
                event = reader.next("output.")
                sequences.append(event["seq"])
                output[event["sandbox_id"]] += decode(event)
                if output == finished:
                    break
    assert output == finished
    assert sequences == sorted(set(sequences))


def test_resuming_works_beyond_the_stored_output_and_marks_only_real_gaps(client):
    sandbox = client.create()
    flood(client, sandbox, "head -c 2M /dev/zero")
    seq = client.call("tree.subscribe", root_id=sandbox)["seq"]
    client.run(sandbox, "echo recent")
    client.call("output.subscribe", sandbox_id=sandbox, after_seq=seq)
    recent = client.next("output.")
    assert decode(recent) == b"recent\n"
    client.call("output.unsubscribe", sandbox_id=sandbox)

    flood(client, client.create())
    client.run(sandbox, "echo new")
    whole = client.call("output.subscribe", sandbox_id=sandbox, after_seq=recent["seq"])["subscription"]
    holed = client.call("output.subscribe", root_id=sandbox, after_seq=seq)["subscription"]
    assert client.read(b"\n", subscription=whole) == b"new\n"
    gap = client.next("output.", subscription=holed)
    assert (gap["method"], gap["sandbox_id"]) == ("output.gap", sandbox)
    assert client.read(b"\n", subscription=holed) == b"new\n"


def test_subscriptions_resume_across_a_restart(private_server):
    with Client(private_server) as client:
        root = client.create()
        start = client.call("tree.subscribe", root_id=root)["seq"]
        child, paused = client.fork(root, 2)
        client.run(child, "seq 1 30000")
        client.call("sandbox.exec", sandbox_id=child, args=["sh", "-c", "kill $$"])
        client.call("command.start", sandbox_id=paused, args=["sleep", "100"])
        client.call("sandbox.pause", sandbox_id=paused)
        client.call("sandbox.kill", sandbox_id=child)
        live = client.until("tree.", ends(child))
        client.call("output.subscribe", sandbox_id=child)
        first = client.next("output.")
        flood(client, root, "head -c 2M /dev/zero")
    private_server.restart()

    with Client(private_server) as client:
        for scope in ({}, {"root_id": root}):
            for seen, after in [(0, start), (3, live[2]["seq"])]:
                result = client.call("tree.subscribe", **scope, after_seq=after)
                assert (result["resumed"], result["nodes"]) == (True, [])
                replayed = [client.next("tree.", subscription=result["subscription"]) for _ in live[seen:]]
                assert list(map(essence, replayed)) == list(map(essence, live[seen:]))
        client.call("output.subscribe", sandbox_id=child, after_seq=first["seq"])
        assert decode(first) + client.read(b"30000\n") == numbers(1, 30000)
        node = client.call("tree.subscribe", root_id=child)["nodes"][0]
        assert (node["seq"], node["last_line"]) == (live[-1]["node"]["seq"], "30000")
        assert not client.call("tree.subscribe", after_seq=2**52)["resumed"]


def test_crash_reuses_no_sequence_and_marks_what_it_may_have_lost(private_server):
    server = private_server
    with Client(server) as client, closing(sqlite3.connect(server.data_dir / "lineage.db")) as database:
        sandbox = client.create()
        stored = client.call("tree.subscribe")["seq"]
        server.call("POST", "/v1/sql", {"sql": "SELECT 1"})  # which waits for the write
        database.execute("BEGIN IMMEDIATE")
        client.run(sandbox, "echo never stored")
        unstored = client.call("tree.subscribe")["seq"]
        server.kill()
    server.start()

    with Client(server) as client:
        fresh = client.call("tree.subscribe", after_seq=unstored)
        assert (fresh["resumed"], sandbox in {node["id"] for node in fresh["nodes"]}) == (False, True)
        assert client.call("tree.subscribe", root_id=sandbox, after_seq=stored)["resumed"]
        assert client.until("tree.", ends(sandbox))[-1]["seq"] > unstored
        client.call("output.subscribe", sandbox_id=sandbox, after_seq=stored)
        assert client.next("output.")["method"] == "output.gap"


def test_pruned_history_is_a_gap_and_an_evicted_sandbox_can_be_read(private_server):
    server = private_server
    with Client(server) as client:
        start = client.call("tree.subscribe")["seq"]
        client.call("tree.unsubscribe")
        evicted, pruned = client.create(), client.create()
        client.run(evicted, "echo old")
        for sandbox in (evicted, pruned):
            client.call("sandbox.kill", sandbox_id=sandbox)
        for _ in range(70):  # the tree has room for 16 MiB of metadata
            client.call("sandbox.kill", sandbox_id=client.create(metadata={"a": "x" * 250_000}))
        assert "not found" in client.error("tree.subscribe", root_id=evicted)["message"]
        client.call("output.subscribe", sandbox_id=evicted)
        assert client.read(b"\n") == b"old\n"

        with closing(sqlite3.connect(server.data_dir / "lineage.db")) as database, database:
            database.execute("DELETE FROM node WHERE id = ?", (pruned,))
        client.call("tree.subscribe", after_seq=start)
        assert client.next("tree.")["method"] == "tree.gap"
        assert client.next("tree.")["node"]["id"] == evicted
        number = client.call("tree.subscribe", root_id=evicted, after_seq=start)["subscription"]
        assert client.next("tree.node", subscription=number)["node"]["state"] == "running"


def test_slow_subscribers_get_a_gap_and_cost_nothing(private_server):
    server = private_server
    with Client(server) as quick, ExitStack() as stack:
        noisy, quiet = quick.create(), quick.create()
        slow_ones = [stack.enter_context(Client(server, slow=True)) for _ in range(10)]
        for slow in slow_ones:
            slow.call("output.subscribe", sandbox_ids=[noisy, quiet])
            slow.call("tree.subscribe", root_id=quiet)
        quick.call("output.subscribe", sandbox_id=quiet)
        before = wire.peak_memory_mib(server)
        for part in range(2):
            flood(quick, noisy, "head -c 64M /dev/zero")
            quick.run(quiet, f"echo {part}")
            assert quick.read(b"\n") == b"%d\n" % part
        quick.call("sandbox.kill", sandbox_id=quiet)
        assert wire.peak_memory_mib(server) - before < 48

        slow = slow_ones[0]
        events = slow.until("output.", lambda event: event.get("data") == "MQo=")
        assert {event["sandbox_id"] for event in events if event["method"] == "output.gap"} == {noisy}
        assert [decode(event) for event in events if event["sandbox_id"] == quiet] == [b"0\n", b"1\n"]
        assert len(slow.until("tree.", ends(quiet))) == 5
        quick.run(noisy, "echo again")
        assert slow.read(b"\n") == b"again\n"
