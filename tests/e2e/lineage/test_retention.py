"""Old history is pruned."""

import sqlite3
from contextlib import closing

import pytest

from lineage.test_lineage import create, post
from lineage.test_sql import query
from support import ServerError, wait_until

DAY_MS = 86_400_000


def edit_database(server, script):
    with closing(sqlite3.connect(server.data_dir / "lineage.db")) as database:
        database.executescript(script)


def ids_in(server, view, column):
    return {row[0] for row in server.sql(f"SELECT {column} FROM {view}") if row[0][0] != "t"}


def test_old_branches_go_whole_and_ancestors_of_what_is_kept_stay(private_server):
    server = private_server
    ancestor, saver, recent, old = (create(server) for _ in range(4))
    paused, sibling = post(server, ancestor, "fork", n=2)
    snapshot = post(server, saver, "branch")["id"]
    old_child = post(server, old, "fork")[0]["id"]
    for sandbox in (ancestor, recent, old, old_child, sibling["id"]):
        post(server, sandbox, "exec", args=["echo", "hello"])
    post(server, paused["id"], "pause")
    server.stop()
    # More than one slice of pruning takes, and the holder of the last sequence number.
    edit_database(
        server,
        f"""WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 20000)
        INSERT INTO node
            (id, kind, parent_id, root_id, depth, state, kept, created_at_ms, ended_at_ms, metadata)
        SELECT 'i' || i, 'sandbox', 'tbase', 'tbase', 1, 'ended', 0, 1, 1 + {8 * DAY_MS}, '{{}}' FROM n;
        UPDATE node SET ended_at_ms = ended_at_ms - {DAY_MS} * iif(id = '{recent}', 6, 8);""",
    )
    server.start()
    assert query(server, "SELECT count(*) FROM nodes")["rows"] == [[20_014]], "nothing is pruned by default"
    server.stop()

    server.env["COPPICE_RETENTION_DAYS"] = "7"
    server.start()
    kept = {ancestor, paused["parent_id"], paused["id"], saver, snapshot, recent}
    wait_until(lambda: ids_in(server, "nodes", "id") == kept, "the pruning")
    assert ids_in(server, "events", "node_id") == ids_in(server, "ancestry", "descendant_id") == kept
    assert (
        ids_in(server, "output", "sandbox_id")
        == ids_in(server, "command", "sandbox_id")
        == {ancestor, recent}
    )
    assert server.sql("SELECT count(*) FROM path WHERE parent_key NOT IN (SELECT key FROM node)") == [(0,)]
    assert {node["id"] for node in server.call("GET", "/v1/tree")["nodes"] if node["parent_id"]} <= kept
    post(server, paused["id"], "resume")
    child = post(server, paused["id"], "fork")[0]["id"]
    assert query(server, "SELECT count(*) FROM ancestry WHERE descendant_id = ?", [child])["rows"] == [[5]]


def test_pruning_never_lets_a_sequence_number_repeat(private_server):
    server = private_server
    sandbox = create(server)
    for _ in range(10):
        post(server, sandbox, "exec", args=["echo"])
    server.stop()
    [(last,)] = server.sql("SELECT max(sequence) FROM events")
    edit_database(server, "DELETE FROM node WHERE kind = 'sandbox'")
    assert server.sql("SELECT sequence FROM pruned") == [(last,)]
    server.start()
    assert server.call("GET", "/v1/tree")["seq"] > last


@pytest.mark.parametrize("days", ["-1", "1.5", "week", "36501"])
def test_a_bad_retention_is_refused(start_server, days):
    with pytest.raises(ServerError, match=r"(?i)retention.days"):
        start_server(env={"COPPICE_RETENTION_DAYS": days})
