"""POST /v1/sql, and the example queries in db/examples."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest

import wire
from lineage.test_lineage import create, post
from lineage.test_metadata import patch
from support import REPOSITORY, wait_until

EXAMPLES = {path.stem: path.read_text() for path in (REPOSITORY / "db/examples").glob("*.sql")}
COUNTING = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
ENDLESS = COUNTING + "SELECT count(*) FROM n"


def query(server, sql, params=None):
    return server.call("POST", "/v1/sql", {"sql": sql, "params": params})


def refusal(server, sql, params=None):
    reply = server.request("POST", "/v1/sql", {"sql": sql, "params": params})
    assert reply.status == 400, reply.body
    return reply.json()["error"]


def query_processes(server):
    """Only the threads that run queries start them."""
    return [
        int(pid)
        for task in Path(f"/proc/{server.pid}/task").iterdir()
        if (task / "comm").read_text() == "queries\n"
        for pid in (task / "children").read_text().split()
    ]


def send_query(server, sql):
    body = json.dumps({"sql": sql}).encode()
    headers = {"Authorization": f"Bearer {server.key}", "Content-Length": len(body)}
    connection = wire.dial(server)
    connection.sendall(wire.head("POST", "/v1/sql", headers) + body)
    return connection


def test_the_example_queries_answer_for_a_known_tree(server):
    top = create(server)
    left, right, idle = (child["id"] for child in post(server, top, "fork", n=3))
    deep, deeper = post(server, left, "fork", n=2)
    lower = deep["parent_id"]
    upper = server.call("GET", f"/v1/sandboxes/{left}")["parent_id"]
    for node, score in {left: 99, right: "9", deep["id"]: 10, deeper["id"]: -1.5}.items():
        patch(server, node, {"score": score})
    for node, program in [(right, "false"), (right, "false"), (idle, "true"), (top, "false")]:
        post(server, node, "exec", args=[program])
    untested = set(EXAMPLES)

    def run(name, *columns, **params):
        untested.discard(name)
        reply = query(server, EXAMPLES[name], params)
        return [tuple(row[reply["columns"].index(column)] for column in columns) for row in reply["rows"]]

    path = [deep["id"], lower, left, upper, top, "tbase"]
    assert run("path_to_root", "distance", "id", id=deep["id"]) == list(enumerate(path))
    below = [(1, lower), (2, deep["id"]), (2, deeper["id"])]
    assert sorted(run("subtree", "distance", "id", id=left)) == sorted(below)
    assert run("best_leaf", "id", "score", id=top) == [(deep["id"], 10), (right, "9"), (deeper["id"], -1.5)]
    counts = ("branch_id", "children", "failed_children", "failed_commands")
    assert run("failures_per_branch", *counts, id=top) == [(upper, 3, 1, 2), (lower, 2, 0, 0)]
    split = ("id", "distance_to_id", "distance_to_other")
    assert run("divergence", *split, id=deep["id"], other=right) == [(upper, 3, 1)]
    assert run("divergence", *split, id=left, other=deep["id"]) == [(left, 0, 2)]
    assert run("divergence", *split, id=left, other="tpython") == []
    assert not untested


@pytest.mark.parametrize("name", sorted(EXAMPLES))
def test_no_example_reads_a_whole_table(server, name):
    plan = query(server, f"EXPLAIN QUERY PLAN {EXAMPLES[name]}", {"id": "tbase", "other": "tbase"})["rows"]
    assert any(step.startswith("SEARCH path") for *_, step in plan)
    scanned = {step.split()[1] for *_, step in plan if step.startswith("SCAN")}
    assert scanned <= {"CONSTANT", "outcome", "first", "second"}


def test_a_query_sees_what_has_just_happened(server):
    sandbox = create(server)
    for score in range(20):
        patch(server, sandbox, {"score": score})
        reply = query(server, "SELECT metadata ->> 'score' AS score FROM nodes WHERE id = ?", [sandbox])
        assert (reply["columns"], reply["rows"], reply["truncated"]) == (["score"], [[score]], False)


def test_values_keep_their_types_both_ways(server):
    values = [None, 7, 0.1 + 0.2, "'; DROP TABLE node; -- é\n", ""]
    assert query(server, "SELECT ?, ?, ?, ?, ?; -- done", values)["rows"] == [values]
    named = {"a": True, ":b": [1, "x"], "unused": 0}
    assert query(server, "SELECT typeof(@a), value FROM json_each(:b)", named)["rows"] == [
        ["integer", 1],
        ["integer", "x"],
    ]
    odd = query(server, "SELECT 9223372036854775807, 1e999, x'00ff', x'', CAST(x'61ff0062' AS TEXT)")
    assert odd["rows"] == [[2**63 - 1, None, "00FF", "", "a\ufffd\0b"]]


def test_every_view_can_be_read_counted_and_described(server):
    post(server, create(server), "exec", args=["echo"])
    for view in ("nodes", "ancestry", "commands", "output", "events"):
        columns = query(server, f"SELECT * FROM {view} LIMIT 1")["columns"]
        described = query(server, "SELECT name FROM pragma_table_info(?)", [view])["rows"]
        assert [[name] for name in columns] == described
        assert query(server, f"SELECT count(*) > 0 FROM {view.upper()}")["rows"] == [[1]]


@pytest.mark.parametrize(
    ("sql", "params", "cause"),
    [
        ("SELEC 1", None, "syntax error"),
        ("SELECT nothing_like_it FROM nodes", None, "no such column: nothing_like_it"),
        (" -- a comment", None, "no statement"),
        ("SELECT 1; SELECT 2", None, "more than one statement"),
        ("SELECT 1; DELETE FROM node", None, "more than one statement"),
        ("SELECT :id", {"other": 1}, "no value for :id"),
        ("SELECT ?", None, "no value for ?"),
        ("SELECT ?", {"a": 1}, "no value for ?"),
        ("SELECT ?", [1, 2], "takes 1 parameters"),
        ("SELECT ?", "text", "must be an array or an object"),
        ("SELECT json('{')", None, "malformed JSON"),
    ],
)
def test_a_mistake_is_named(server, sql, params, cause):
    assert cause in refusal(server, sql, params)


def test_nothing_can_be_written_and_no_other_file_reached(server, tmp_path):
    target = tmp_path / "other.db"
    for sql in [
        "DELETE FROM node",
        "UPDATE node SET metadata = '{}' RETURNING id",
        "WITH x AS (SELECT 1) INSERT INTO pruned SELECT * FROM x",
        "DROP VIEW nodes",
        "CREATE TEMP TABLE t (a)",
        "BEGIN",
        "ANALYZE",
        "REINDEX",
        "VACUUM",
        f"VACUUM INTO '{target}'",
        f"ATTACH '{target}' AS other",
        "PRAGMA journal_mode = DELETE",
        "PRAGMA hard_heap_limit = 0",
        "SELECT file FROM pragma_database_list",
        f"SELECT load_extension('{target}')",
        "SELECT fts3_tokenizer('simple')",
        "SELECT * FROM dbstat",
        "SELECT id FROM node",
        "WITH nodes AS (SELECT resumption FROM main.node) SELECT * FROM nodes",
    ]:
        error = refusal(server, sql)
        assert any(words in error for words in ("not authorized", "prohibited", "constructor failed")), sql
    assert not target.exists()
    assert "no such function" in refusal(server, "SELECT readfile('api-key')")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT * FROM node AS one NATURAL FULL JOIN node AS other",
        "SELECT resumption FROM (SELECT NULL AS resumption) FULL JOIN node USING (resumption)",
        "SELECT 1 FROM node JOIN (SELECT 'a guess' AS resumption) USING (resumption)",
        "WITH nodes AS (SELECT * FROM node AS one NATURAL FULL JOIN node AS other) SELECT * FROM nodes",
        ";SELECT * FROM node AS one NATURAL FULL JOIN node AS other",
    ],
)
def test_a_join_cannot_reach_a_column_that_no_view_shows(server, sql):
    """SQLite does not ask the authorizer about the columns that a join matches by name."""
    assert "not authorized" in refusal(server, sql)


def test_no_view_holds_a_key_a_token_or_an_environment_value(private_server):
    server = private_server
    sandbox = wire.create(server, envVars={"HIDDEN": "sandbox-secret"})
    post(server, sandbox["sandboxID"], "exec", args=["true"], env={"HIDDEN": "command-secret"})
    post(server, sandbox["sandboxID"], "pause")
    views = query(server, "SELECT name FROM sqlite_master WHERE type = 'view'")["rows"]
    everything = json.dumps([query(server, f"SELECT * FROM {view}") for [view] in views])
    assert sandbox["sandboxID"] in everything
    for secret in ("sandbox-secret", "command-secret", sandbox["envdAccessToken"], server.key):
        assert secret not in everything


def test_rows_and_bytes_are_cut_off_and_marked(server):
    exact = query(server, COUNTING + "SELECT i FROM n LIMIT 10000")
    assert (len(exact["rows"]), exact["truncated"]) == (10_000, False)
    more = query(server, COUNTING + "SELECT i FROM n")
    assert (more["rows"], more["truncated"]) == (exact["rows"], True)
    wide = query(server, COUNTING + "SELECT i, hex(zeroblob(500000)) FROM n")
    assert ([row[0] for row in wide["rows"]], wide["truncated"]) == (list(range(1, 9)), True)
    escaped = query(server, "SELECT CAST(zeroblob(2000000) AS TEXT)")
    assert (escaped["rows"], escaped["truncated"]) == ([], True)


def test_memory_is_limited(server):
    assert "memory limit of 256 MiB" in refusal(server, "SELECT length(randomblob(300000000))")
    assert "memory limit" in refusal(server, COUNTING + "SELECT zeroblob(1000000) FROM n ORDER BY -i")


def test_time_is_limited_even_inside_one_function_and_forks_go_on(server):
    one_long_call = "SELECT instr(hex(zeroblob(20000000)), hex(zeroblob(10000000)) || 'x')"
    source = create(server)
    with ThreadPoolExecutor() as pool:
        errors = [pool.submit(refusal, server, sql) for sql in (ENDLESS, one_long_call)]
        wait_until(lambda: len(query_processes(server)) == 2)
        assert len(post(server, source, "fork", n=3)) == 3
        assert all("time limit of 5 seconds" in error.result() for error in errors)
    assert query_processes(server) == []


def test_the_queue_is_limited_and_a_dropped_query_ends(start_server):
    server = start_server(env={"COPPICE_API_KEY": "e2b_5ec4e7"})
    source = create(server)
    with ExitStack() as stack:
        for _ in range(140):
            stack.enter_context(send_query(server, ENDLESS))
        assert len(post(server, source, "fork", n=3)) == 3
        full = server.request("POST", "/v1/sql", {"sql": "SELECT 1"})
        assert (full.status, full.json()["error"]) == (429, "128 queries are already waiting")
        process = Path(f"/proc/{wait_until(lambda: query_processes(server))[0]}")
        wait_until(lambda: b"coppice-query" in (process / "cmdline").read_bytes())
        assert server.key.encode() not in (process / "environ").read_bytes()
    # Left to run, they would take five minutes.
    wait_until(lambda: server.request("POST", "/v1/sql", {"sql": "SELECT 1"}).status == 200)
    with send_query(server, ENDLESS):
        wait_until(lambda: query_processes(server))
        server.stop()
