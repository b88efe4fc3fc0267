"""The lineage views, and what is left of a tree after the server stops."""

import json
import re
import sqlite3
import subprocess
from contextlib import closing

import pytest

from support import REPOSITORY, ServerError, wait_until

pytestmark = pytest.mark.any_engine

MANUAL = (REPOSITORY / "docs/lineage.md").read_text()


def create(server, tag="base", **options):
    [sandbox] = server.call("POST", "/v1/sandboxes", {"snapshot_tag": tag, **options})
    return sandbox["id"]


def post(server, sandbox_id, action, **body):
    return server.call("POST", f"/v1/sandboxes/{sandbox_id}/{action}", body)


def rows(server, query, *parameters):
    """Waits for a query to give something, since the lineage is written in the background."""
    return wait_until(lambda: server.sql(query, *parameters), query)


def ending(server, node_id):
    return rows(server, "SELECT state, end_reason FROM nodes WHERE id = ? AND ended_at", node_id)[0]


def test_a_grandchild_traces_back_to_its_template(server):
    first = create(server, metadata={"role": "first"})
    snapshot = post(server, first, "branch", tag="lineage-step")["id"]
    second = create(server, "lineage-step", metadata={"role": "second"})
    third = post(server, second, "fork", n=2)[1]
    server.call("DELETE", "/v1/snapshots/lineage-step")
    assert ending(server, snapshot) == ("deleted", "deleted")

    path = server.sql(
        "SELECT distance, id, kind, depth, root_id FROM ancestry JOIN nodes ON id = ancestor_id"
        " WHERE descendant_id = ? ORDER BY distance",
        third["id"],
    )
    assert path == [
        (1, third["parent_id"], "snapshot", 4, "tbase"),
        (2, second, "sandbox", 3, "tbase"),
        (3, snapshot, "snapshot", 2, "tbase"),
        (4, first, "sandbox", 1, "tbase"),
        (5, "tbase", "template", 0, "tbase"),
    ]
    assert ending(server, third["parent_id"]) == ("deleted", "its fork is complete")
    query = "SELECT metadata ->> 'role', state, fork_ms > 0 FROM nodes WHERE id = ?"
    assert server.sql(query, third["id"]) == [("second", "running", 1)]
    assert server.sql("SELECT pause_ms > 0 FROM nodes WHERE id = ?", snapshot) == [(1,)]


def test_each_end_has_its_reason(server):
    killed, expired = create(server), create(server, timeout_secs=1)
    server.call("DELETE", f"/v1/sandboxes/{killed}")
    assert ending(server, killed) == ("ended", "killed")
    assert ending(server, expired) == ("ended", "timed out")


def test_commands_output_and_events_are_recorded_without_secrets(private_server):
    server = private_server  # other tests put the shared one's key into their commands
    sandbox = create(server, env={"HIDDEN": "sandbox-secret"})
    args = ["sh", "-c", "echo out; echo err >&2; exit 3"]
    post(server, sandbox, "exec", args=args, env={"ALSO_HIDDEN": "command-secret"})
    server.call("DELETE", f"/v1/sandboxes/{sandbox}")
    ending(server, sandbox)

    query = "SELECT id, argv, user, exit_code, ended_at >= started_at FROM commands WHERE sandbox_id = ?"
    [(command, argv, *rest)] = server.sql(query, sandbox)
    assert (json.loads(argv), rest) == (args, ["user", 3, 1])
    output = server.sql("SELECT stream, text FROM output WHERE command_id = ? ORDER BY stream", command)
    assert output == [("stderr", "err\n"), ("stdout", "out\n")]
    assert server.sql("SELECT kind, state FROM events WHERE node_id = ? ORDER BY sequence", sandbox) == [
        ("node_added", "running"),
        ("command_started", None),
        ("command_ended", None),
        ("node_changed", "ended"),
    ]
    stored = b"".join(file.read_bytes() for file in server.data_dir.glob("lineage.db*"))
    for secret in ("sandbox-secret", "command-secret", server.key):
        assert secret.encode() not in stored


def test_stored_output_is_capped_and_marked_while_the_client_gets_it_all(server):
    sandbox = create(server)
    printed = post(server, sandbox, "exec", args=["seq", "500000"])["stdout"]
    assert printed.endswith("\n500000\n")
    rows(server, "SELECT 1 FROM commands WHERE sandbox_id = ? AND ended_at", sandbox)
    *chunks, mark = server.sql(
        "SELECT text, truncated FROM output WHERE sandbox_id = ? ORDER BY sequence", sandbox
    )
    stored = "".join(text for text, _ in chunks)
    assert mark == ("", 1)
    assert 900_000 < len(stored) <= 1 << 20
    assert printed.startswith(stored)


def test_the_manual_names_every_column_and_its_queries_run(server):
    child = post(server, create(server), "fork")[0]["id"]
    post(server, child, "exec", args=["sh", "-c", "echo hello; exit 1"])
    rows(server, "SELECT 1 FROM commands WHERE sandbox_id = ? AND ended_at", child)
    for view in ("nodes", "ancestry", "commands", "output", "events"):
        section = MANUAL.split(f"### `{view}`")[1].split("\n#")[0]
        documented = re.findall(r"`(\w+)`", "".join(re.findall(r"^\|([^|]*)", section, re.MULTILINE)))
        assert documented == [name for (name,) in server.sql("SELECT name FROM pragma_table_info(?)", view)]
    with closing(sqlite3.connect(f"file:{server.data_dir}/lineage.db?mode=ro", uri=True)) as database:
        for query in re.findall(r"```sql\n(.*?)```", MANUAL, re.DOTALL):
            assert database.execute(query, {"id": child, "root": "tbase"}).fetchall(), query


@pytest.mark.parametrize(
    ("stop", "reason"), [("stop", "the server stopped"), ("kill", "the server stopped unexpectedly")]
)
def test_a_snapshot_outlives_the_server_and_its_source_does_not(private_server, stop, reason):
    server = private_server
    source = create(server, "python", env={"CARRIED": "yes"})
    post(server, source, "eval", code="value = numpy.arange(4)")
    snapshot = post(server, source, "branch", tag="kept")["id"]
    getattr(server, stop)()
    server.start()

    assert ending(server, source) == ("ended", reason)
    assert server.sandbox_ids() == set()
    child = create(server, "kept")
    assert post(server, child, "eval", code="int(value.sum())")["result"] == "6"
    assert post(server, child, "exec", args=["printenv", "CARRIED"])["stdout"] == "yes\n"
    query = "SELECT ancestor_id FROM ancestry WHERE descendant_id = ? ORDER BY distance"
    assert rows(server, query, child) == [(snapshot,), (source,), ("tpython",)]
    assert server.sql("SELECT count(*) FROM nodes WHERE kind = 'template'") == [(4,)]


def test_a_snapshot_that_is_damaged_is_refused_and_can_be_deleted(private_server):
    server = private_server
    snapshot = post(server, create(server), "branch", tag="damaged")["id"]
    server.stop()
    files = [file for file in server.data_dir.glob(f"**/{snapshot}/*") if file.is_file()]
    assert files
    for file in files:
        file.write_bytes(b"")
    server.start()

    with pytest.raises(ServerError, match=f"snapshot {snapshot} cannot be used: ."):
        create(server, "damaged")
    server.call("DELETE", "/v1/snapshots/damaged")
    assert ending(server, snapshot) == ("deleted", "deleted")


def test_a_second_server_leaves_a_folder_in_use_alone(server):
    sandbox = create(server)
    second = subprocess.run(
        [server.binary, "serve", "--data", server.data_dir, "--listen", "127.0.0.1:0"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert second.returncode != 0
    assert "another server is using" in second.stderr
    assert post(server, sandbox, "exec", args=["cat", "/etc/os-release"])["exit_code"] == 0


def test_metadata_has_a_limit_in_all_and_ended_nodes_make_way(private_server):
    server = private_server
    body = {"snapshot_tag": "base", "n": 30, "metadata": {"large": "x" * 250_000}}
    for _ in range(2):
        server.call("POST", "/v1/sandboxes", body)
    refused = server.request("POST", "/v1/sandboxes", body)
    assert (refused.status, "limit of 16 MiB" in refused.json()["error"]) == (429, True)

    for _ in range(2):
        server.kill_sandboxes()
        wait_until(lambda: server.request("POST", "/v1/sandboxes", body).status == 201)
    assert len(server.request("GET", "/v1/tree").body) < 17 << 20
    server.restart()
    assert len(server.request("GET", "/v1/tree").body) < 17 << 20
    assert server.sql("SELECT count(*) FROM nodes WHERE kind = 'sandbox'") == [(120,)]
