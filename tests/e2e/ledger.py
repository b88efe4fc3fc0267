"""Compares a data folder with its lineage."""

import os
import re
import time

from storage import engine_folder, stock_machines, stored

SETTLING_LIMIT_S = 60
OBJECT_NAME = re.compile(rb"\w+\.(?:blocks|memory)")


def column(server, query):
    return {value for (value,) in server.sql(query)}


def objects_named_in(server, *patterns):
    files = [file for pattern in patterns for file in (server.data_dir / "engine").glob(pattern)]
    return {name.decode() for file in files for name in OBJECT_NAME.findall(file.read_bytes())}


def reachable_objects(server):
    """From the disk. A running sandbox or a stock template holds more."""
    return objects_named_in(server, "snapshots/*/uses", "baselines/*", "remains/*/origin")


def assert_same(what, found, expected):
    assert found == expected, f"{what}: {found - expected} should not be there, {expected - found} should"


def check(server, stock):
    running = column(server, "SELECT id FROM nodes WHERE state = 'running'")
    paused = column(server, "SELECT id FROM nodes WHERE state = 'paused'")
    kept = column(server, "SELECT id FROM node WHERE kept AND state = 'ready'")
    pauses = column(server, "SELECT json_extract(resumption, '$.saved_id') FROM node WHERE state = 'paused'")
    steps = {name.partition(".")[2] for name in os.listdir(server.data_dir / "builds/steps")}
    unstored = {f"s{name[1:]}" for name in stored(server, "remains")}
    marks = [name.split(".")[1] for name in stored(server, "origins") if "." in name]

    assert not column(server, "SELECT id FROM node WHERE kind = 'snapshot' AND state = 'ready' AND NOT kept")
    assert_same("snapshots", stored(server, "snapshots") | unstored, kept | pauses | steps)
    assert stored(server, "baselines") <= running | paused
    assert sorted(name.partition(".")[0] for name in stored(server, "sandboxes")) == sorted(running)
    assert sorted(marks) == sorted(running)
    if engine_folder(server).name == "microvm":  # whose maps name their layers in binary
        assert running or paused or kept or steps or stock_machines(server) or not stored(server, "objects")
        return
    assert stored(server, "objects") >= reachable_objects(server)
    if not running:
        assert_same("objects", stored(server, "objects"), reachable_objects(server) | stock)


def assert_balanced(server, stock):
    """`stock` is the objects of the stock templates. Removals lag, so this waits for them."""
    deadline = time.monotonic() + SETTLING_LIMIT_S
    while True:
        try:
            return check(server, stock)
        except (AssertionError, FileNotFoundError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def stock_objects(server):
    """Just after a start: what has been made since. Anything older that is not reachable has leaked."""
    started_ns = (server.data_dir / "sequence").stat().st_mtime_ns
    folder = server.data_dir / "engine/objects"
    unreachable = stored(server, "objects") - reachable_objects(server)
    return {
        name
        for name in unreachable
        if (folder / name).exists() and (folder / name).stat().st_ctime_ns >= started_ns
    }
