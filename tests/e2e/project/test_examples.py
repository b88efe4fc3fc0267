"""The programs in docs/examples, run as their first lines say."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from support import NODE_22, REPOSITORY

pytestmark = pytest.mark.parametrize("language", ["py", "mjs"])


def run_example(name, server, folder):
    (folder / "node_modules").symlink_to(REPOSITORY / "tests/e2e/node_modules")
    script = shutil.copy(REPOSITORY / "docs/examples" / name, folder)
    env = {"PATH": os.defpath, "COPPICE_URL": server.url, "COPPICE_API_KEY": server.key} | server.e2b_env
    runner = sys.executable if name.endswith(".py") else NODE_22
    run = subprocess.run([runner, script], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def evaluate(server, sandbox_id, code):
    return json.loads(server.call("POST", f"/v1/sandboxes/{sandbox_id}/eval", {"code": code})["result"])


def test_best_of_n_keeps_only_the_best(server, tmp_path, language):
    before = server.sandbox_ids()
    printed = run_example(f"best_of_n.{language}", server, tmp_path)
    [winner] = re.findall(r"degree 3 wins, and runs on in (\w+)", printed)
    assert server.sandbox_ids() - before == {winner}
    assert evaluate(server, winner, "model.tolist()") == pytest.approx([4, 0, -3, 0], abs=0.2)

    nodes = {node["id"]: node for node in server.call("GET", "/v1/tree")["nodes"]}
    siblings = [node for node in nodes.values() if node["parent_id"] == nodes[winner]["parent_id"]]
    assert len(siblings) == 8
    assert max(siblings, key=lambda node: node["metadata"]["score"])["id"] == winner


def test_tree_search_backtracks_and_solves_its_puzzle(server, tmp_path, language):
    before = server.sandbox_ids()
    printed = run_example(f"tree_search.{language}", server, tmp_path)
    [winner] = re.findall(r"solved in (\w+)", printed)
    assert server.sandbox_ids() - before == {winner}
    assert evaluate(server, winner, "board") == [1, 2, 3, 4, 5, 6, 7, 8, 0]
    assert len(evaluate(server, winner, "path")) < printed.count(" after ") - 1
