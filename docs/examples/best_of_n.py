"""Best of N: prepare once, try N candidates in forks, and keep the winner's whole sandbox.

eval "$(coppice env)"; pip install e2b-code-interpreter; python best_of_n.py
"""

import os
from concurrent.futures import ThreadPoolExecutor

import httpx
from e2b_code_interpreter import Sandbox

# Without `coppice env` this stops here, before the SDK can turn to E2B's cloud.
URL, KEY = os.environ["COPPICE_URL"], os.environ["COPPICE_API_KEY"]
api = httpx.Client(base_url=URL, headers={"Authorization": f"Bearer {KEY}"})

# The slow part of a real job: clone, install, load. Every child inherits the result.
PREPARE = """
x = numpy.linspace(-1, 1, 60)
y = 4 * x**3 - 3 * x + numpy.random.RandomState(1).normal(0, 0.05, x.size)
train, held_out = slice(8, -8), numpy.r_[:8, -8:0]
"""
SCORE = "float(-abs(numpy.polyval(model, x[held_out]) - y[held_out]).mean())"

# A language model would write these.
CANDIDATES = {f"degree {n}": f"model = numpy.polyfit(x[train], y[train], {n})" for n in range(1, 9)}


def attempt(child, name):
    child.run_code(CANDIDATES[name])
    score = float(child.run_code(SCORE).text)
    # Now the dashboard, `coppice tree` and SQL show it too.
    metadata = {"candidate": name, "score": score}
    api.patch(f"/v1/nodes/{child.sandbox_id}", json={"metadata": metadata}).raise_for_status()
    return score, name, child


parent = Sandbox.create("python")
parent.run_code(PREPARE)
children = parent.fork(count=len(CANDIDATES))
for child in children:
    if isinstance(child, Exception):  # the SDK returns a child's failure in its place
        raise child

with ThreadPoolExecutor() as pool:
    results = sorted(pool.map(attempt, children, CANDIDATES), key=lambda result: -result[0])
for score, name, _ in results:
    print(f"{name}: {score:.3f}")

(_, name, winner), *losers = results
for sandbox in parent, *(child for _, _, child in losers):
    sandbox.kill()
print(f"{name} wins, and runs on in {winner.sandbox_id}: {winner.run_code('model.round(1).tolist()').text}")
