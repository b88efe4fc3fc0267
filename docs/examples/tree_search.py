"""Best-first tree search, in which every state is a sandbox and no action ever has to be undone.

eval "$(coppice env)"; pip install e2b-code-interpreter; python tree_search.py
"""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
from e2b_code_interpreter import Sandbox

# Without `coppice env` this stops here, before the SDK can turn to E2B's cloud.
URL, KEY = os.environ["COPPICE_URL"], os.environ["COPPICE_API_KEY"]
api = httpx.Client(base_url=URL, headers={"Authorization": f"Bearer {KEY}"})
MAX_EXPANSIONS = 50

# A sliding puzzle that lives in the interpreter's memory. It could as well be a database.
PUZZLE = """
board, path = [1, 5, 2, 7, 0, 3, 8, 4, 6], []  # 0 is the gap

def steps(a, b):
    return abs(a // 3 - b // 3) + abs(a % 3 - b % 3)

def moves():
    return [tile for at, tile in enumerate(board) if steps(at, board.index(0)) == 1 and [tile] != path[-1:]]

def slide(tile):
    gap, at = board.index(0), board.index(tile)
    board[gap], board[at] = tile, 0
    path.append(tile)

def score():
    return -sum(steps(at, tile - 1) for at, tile in enumerate(board) if tile)
"""


def ask(sandbox, expression):
    return json.loads(sandbox.run_code(expression).text)


def act(child, tile):
    if isinstance(child, Exception):  # the SDK returns a child's failure in its place
        raise child
    score = ask(child, f"slide({tile}); score()")
    metadata = {"move": tile, "score": score}
    api.patch(f"/v1/nodes/{child.sandbox_id}", json={"metadata": metadata}).raise_for_status()
    return score, child


root = Sandbox.create("python")
root.run_code(PUZZLE)
leaves = [(ask(root, "score()"), root)]

for _ in range(MAX_EXPANSIONS):
    leaves.sort(key=lambda leaf: -leaf[0])
    score, best = leaves.pop(0)
    print(f"{score:>3} after {ask(best, 'path')}")
    if score == 0:
        break
    moves = ask(best, "moves()")  # a language model would propose these
    with ThreadPoolExecutor() as pool:
        leaves += pool.map(act, best.fork(count=len(moves)), moves)
    best.kill()  # its children do not need it

for _, leaf in leaves:
    leaf.kill()
if score != 0:
    raise SystemExit(f"not solved in {MAX_EXPANSIONS} expansions")
print(f"solved in {best.sandbox_id}; see: coppice tree {root.sandbox_id}")
