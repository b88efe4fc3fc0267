"""Updating a node's metadata."""

import pytest
from e2b import Sandbox

from lineage.test_lineage import create, post, rows

pytestmark = pytest.mark.any_engine


def patch(server, node_id, metadata):
    return server.call("PATCH", f"/v1/nodes/{node_id}", {"metadata": metadata})["metadata"]


def test_a_patch_merges_any_json_and_null_removes(server):
    sandbox = create(server, metadata={"role": "a", "gone": "soon"})
    first = {"score": 0.1 + 0.2, "seed": 2**53 - 1, "tests": {"a": True, "b": [1, None]}, "Role": 'é"\n'}
    assert patch(server, sandbox, first | {"gone": None}) == {"role": "a", **first}
    assert patch(server, sandbox, {"tests": {"a": None, "c": 3}})["tests"] == {"b": [1, None], "c": 3}
    query = "SELECT metadata ->> 'seed' FROM nodes WHERE id = ? AND metadata ->> '$.tests.c'"
    assert rows(server, query, sandbox) == [(2**53 - 1,)]


def test_strings_reach_the_sdk_and_forks_while_a_score_stays(server):
    sandbox = create(server, metadata={"role": "a", "turns": "text"})
    patch(server, sandbox, {"role": "b", "turns": 1, "score": 5})
    assert Sandbox.get_info(sandbox).metadata == {"role": "b"}
    assert patch(server, post(server, sandbox, "fork")[0]["id"], {}) == {"role": "b"}


def test_every_kind_and_state_of_node_keeps_its_update_across_a_restart(private_server):
    server = private_server
    ended, paused = create(server), create(server)
    snapshot = post(server, ended, "branch")["id"]
    server.call("DELETE", f"/v1/sandboxes/{ended}")
    post(server, paused, "pause")
    scores = {ended: 1, paused: 2, snapshot: 3, "tbase": 4}
    for node, score in scores.items():
        patch(server, node, {"score": score})
    server.restart()
    post(server, paused, "resume")
    tree = server.call("GET", "/v1/tree")["nodes"]
    assert {node["id"]: node["metadata"]["score"] for node in tree if node["metadata"]} == scores


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        ({}, 400, '"metadata"'),
        ({"metadata": [1]}, 400, "must be an object"),
        ({"metadata": {}, "state": "ended"}, 400, '"state"'),
        (b'{"metadata": {"score": 1e999}}', 400, "out of range"),
        ({"metadata": {"more": "x" * 100_000}}, 413, "the limit is 262144"),
        ({"metadata": {str(n): n for n in range(1024)}}, 413, "the limit is 1024"),
        ({"metadata": {"in": {str(n): n for n in range(1025)}}}, 413, "the limit is 1024"),
    ],
    ids=range(7),
)
def test_a_bad_patch_changes_nothing(server, body, status, cause):
    before = {"large": "x" * 200_000}
    sandbox = create(server, metadata=before)
    reply = server.request("PATCH", f"/v1/nodes/{sandbox}", body)
    assert (reply.status, cause in reply.json()["error"]) == (status, True)
    assert patch(server, sandbox, {}) == before


def test_updates_count_against_the_limit_for_the_whole_tree(private_server):
    server = private_server
    assert server.request("PATCH", "/v1/nodes/nothing", {"metadata": {}}).status == 404
    large = {"large": "x" * 250_000}
    full = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": 67, "metadata": large})
    assert server.request("PATCH", "/v1/nodes/tbase", {"metadata": large}).status == 429
    patch(server, full[0]["id"], {"large": None})
    assert patch(server, "tbase", large) == large
