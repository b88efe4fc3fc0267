"""Whether the example queries for ancestors and for a small subtree slow down as the lineage grows."""

import random
import sqlite3
import statistics
import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from itertools import islice

from bench.measure import Row, at_most, expect, interleave
from harness import REPOSITORY, Server, scratch_folder

SMALL, LARGE = 10_000, 1_000_000
MAX_TIMES_SMALL = 3
QUERIES_IN_A_RUN = 50

# Searches that fork three ways for five generations: 485 nodes each, down to depth 11.
FAN_OUT, LEAF_DEPTH = 3, 11
SEARCH_NODES = 485
# For each query: its label, the depth of the nodes that it is asked about, and the rows that it must give.
QUERIES = {"path_to_root": ("Ancestors", LEAF_DEPTH, 12), "subtree": ("Subtree of 16", LEAF_DEPTH - 4, 16)}

INSERT = """INSERT INTO node
        (id, kind, parent_id, root_id, depth, state, kept, created_at_ms, ended_at_ms, metadata)
    VALUES (?1, iif(?3 % 2, 'sandbox', 'snapshot'), ?2, 'tbase', ?3, iif(?3 % 2, 'ended', 'deleted'), 0, 1, 2,
        json_object('score', random() % 100))"""


def _search(parent: str = "tbase", depth: int = 1) -> Iterator[tuple[str, str, int]]:
    node = f"{'i' if depth % 2 else 's'}{random.getrandbits(80):020x}"
    yield node, parent, depth
    for _ in range(0 if depth == LEAF_DEPTH else 1 if depth % 2 else FAN_OUT):
        yield from _search(node, depth + 1)


def _fill(server: Server, count: int) -> dict[int, list[str]]:
    """Adds nodes through the schema's own triggers. Returns those of whole searches, by depth."""
    nodes = list(islice((node for _ in range(count) for node in _search()), count))
    server.stop()
    with closing(sqlite3.connect(server.data_dir / "lineage.db")) as database, database:
        database.execute("PRAGMA cache_size = -1000000")
        database.executemany(INSERT, nodes)
    server.start()
    whole = nodes[: count - count % SEARCH_NODES]
    return {depth: [node for node, _, at in whole if at == depth] for _, depth, _ in QUERIES.values()}


def _ask(server: Server, count: int, nodes: dict[int, list[str]]) -> dict[str, float]:
    # Or the small file alone would stay in the page cache, and the ratio would be the disk's.
    with open(server.data_dir / "lineage.db", "rb") as file:
        while file.read(1 << 20):
            pass
    figures = {}
    for name, (_, depth, rows) in QUERIES.items():
        sql = (REPOSITORY / f"db/examples/{name}.sql").read_text()
        inside, outside = [], []
        for node in random.choices(nodes[depth], k=QUERIES_IN_A_RUN):
            start = time.perf_counter()
            reply = server.call("POST", "/v1/sql", {"sql": sql, "params": {"id": node}})
            outside.append((time.perf_counter() - start) * 1000)
            inside.append(reply["elapsed_ms"])
            expect(len(reply["rows"]), rows, f"the rows of {name}")
        figures[f"{name} {count} in SQLite"] = statistics.median(inside)
        figures[f"{name} {count} at the client"] = statistics.median(outside)
    return figures


def run(server: Server, runs: int) -> list[Row]:
    with scratch_folder() as folder, Server(folder / "data") as second:
        trials = [
            partial(_ask, each, count, _fill(each, count))
            for each, count in ((server, SMALL), (second, LARGE))
        ]
        samples = interleave(trials, runs)
    rows = []
    for name, (label, _, _) in QUERIES.items():
        for where in ("in SQLite", "at the client"):
            small, large = (samples[f"{name} {count} {where}"] for count in (SMALL, LARGE))
            target = at_most(MAX_TIMES_SMALL, large, small, f"on {SMALL:,}")
            rows.append(Row(f"{label}, {SMALL:,} nodes, {where}", small, "ms"))
            rows.append(Row(f"{label}, {LARGE:,} nodes, {where}", large, "ms", *target))
    return rows
