"""The search behind POST /v1/demo."""

import json

from support import wait_until

FOLDER = "/home/user/bill"


def start(server, step_ms=0):
    reply = server.request("POST", "/v1/demo", {"step_ms": step_ms})
    assert reply.status == 202, reply.body
    return reply.json()["root_id"]


def attempts(server, root_id):
    """The sandboxes under a root, by ID. `source` is the one that each was forked from."""
    nodes = {node["id"]: node for node in server.call("GET", "/v1/tree")["nodes"]}
    found = {root_id: nodes[root_id]}
    for node in nodes.values():
        source = nodes.get(node["parent_id"], {}).get("parent_id")
        if node["kind"] == "sandbox" and source in found:
            found[node["id"]] = node | {"source": found[source]}
    return found


def outcome(server, root_id):
    def ended():
        metadata = attempts(server, root_id)[root_id]["metadata"]
        return metadata["demo"] != "running" and metadata

    return wait_until(ended, "the search", 120)


def run_tests(server, sandbox_id):
    body = {"args": ["python3", "-B", "test_bill.py"], "cwd": FOLDER}
    return server.call("POST", f"/v1/sandboxes/{sandbox_id}/exec", body)


def test_the_search_expands_the_best_leaf_until_the_tests_pass(server):
    root_id = start(server)
    result = outcome(server, root_id)
    assert result["demo"] == "solved", result
    nodes = attempts(server, root_id)
    assert [id for id, node in nodes.items() if node["metadata"]["passed"]] == [result["winner"]]
    assert [id for id, node in nodes.items() if "demo" in node["metadata"]] == [root_id]

    for id, node in nodes.items():
        metadata = node["metadata"]
        made_worse = id != root_id and metadata["score"] < node["source"]["metadata"]["score"]
        assert node["state"] == ("ended" if made_worse else "running")
        if not made_worse:
            again = run_tests(server, id)
            assert again["stdout"].count("FAIL") == round((1 - metadata["score"]) * metadata["tests"])
            assert (again["exit_code"] == 0) == metadata["passed"]

    def turn(node):
        return node["metadata"].get("expanded", float("inf"))

    chosen = sorted((node for node in nodes.values() if "expanded" in node["metadata"]), key=turn)
    for choice in chosen[1:]:
        leaves = [n for n in nodes.values() if turn(n) >= turn(choice) and turn(n["source"]) < turn(choice)]
        assert choice["metadata"]["score"] == max(leaf["metadata"]["score"] for leaf in leaves)
    assert any(turn(node["source"]) < turn(node) - 1 for node in chosen[1:]), "it never backtracked"


def test_the_search_goes_on_without_a_leaf_and_fails_without_any(server):
    root_id = start(server, step_ms=1500)

    def first_level():
        children = [node for id, node in attempts(server, root_id).items() if id != root_id]
        return all("score" in child["metadata"] for child in children) and children

    best = max(wait_until(first_level), key=lambda node: node["metadata"]["score"])
    server.call("DELETE", f"/v1/sandboxes/{best['id']}")
    wait_until(
        lambda: any(
            n.get("source", {}).get("id") not in (None, root_id, best["id"])
            for n in attempts(server, root_id).values()
        )
    )

    def kill_all():
        for id in attempts(server, root_id):
            server.request("DELETE", f"/v1/sandboxes/{id}")
        return attempts(server, root_id)[root_id]["metadata"]["demo"] != "running"

    wait_until(kill_all)
    assert outcome(server, root_id)["error"] == "no running leaf is left to expand"


def test_demos_are_limited_and_end_with_the_server(private_server):
    server = private_server
    assert server.request("POST", "/v1/demo", {}, {}).status == 401
    assert server.request("POST", "/v1/demo", {"step_ms": -1}).status == 400
    roots = [start(server, step_ms=60_000) for _ in range(4)]
    refused = server.request("POST", "/v1/demo", {})
    assert (refused.status, refused.json()["error"]) == (429, "4 demos are running already")
    server.stop()
    for root_id in roots:
        [(metadata,)] = server.sql("SELECT metadata FROM nodes WHERE id = ?", root_id)
        assert json.loads(metadata).items() >= {"demo": "failed", "error": "the server stopped"}.items()
