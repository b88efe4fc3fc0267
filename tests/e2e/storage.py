"""What a server holds on the host: processes, and files in its engine's folder."""

import os
import re
import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

from harness import AS_ROOT, DEFAULT_SETTINGS

PRODUCT_DEFAULTS = {"COPPICE_ON_STOP": "", "COPPICE_RECOVERY_HOURS": ""}


def name_of(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/comm").read_text().strip()


def children_of(parent):
    pids = set()
    for children in Path(f"/proc/{parent}/task").glob("*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):
            pids.update(children.read_text().split())
    return pids


def processes_of(server):
    """The PIDs of the server's lasting children: an agent or a monitor for each sandbox, and the zygotes."""
    pids = children_of(server.pid)
    pids = pids.union(*(children_of(pid) for pid in pids if name_of(pid) == "coppice-machine"))
    return {pid for pid in pids if name_of(pid) not in {"slots", "coppice-files", "coppice-machine", None}}


def engine_folder(server):
    return server.data_dir / DEFAULT_SETTINGS.get("COPPICE_ENGINE", "engine")


def stock_machines(server):
    """The microvm engine keeps the stock templates of its latest start among its snapshots."""
    until_ready = server.log().rpartition("coppice: ready")[0]
    return set(re.findall(r"snapshot (\w+): paused", until_ready)[-2:])


def stored(server, folder):
    return set(os.listdir(engine_folder(server) / folder)) - stock_machines(server)


def stored_mib(server):
    command = [*AS_ROOT, "du", "-sm", engine_folder(server)]
    return int(subprocess.run(command, capture_output=True, check=False).stdout.split()[0])


def state_in_lineage(server, sandbox):
    return server.sql("SELECT state FROM nodes WHERE id = ?", sandbox.sandbox_id)[0][0]


def edit_lineage(server, statement, *parameters):
    with closing(sqlite3.connect(server.data_dir / "lineage.db")) as database, database:
        database.execute(statement, parameters)


def roll_back(server, sandbox, snapshot):
    path = f"/v1/sandboxes/{sandbox.sandbox_id}/rollback"
    return server.request("POST", path, {"snapshot_tag": snapshot.snapshot_id})
