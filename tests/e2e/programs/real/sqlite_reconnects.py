"""One lasting connection and a stream of brief ones add to the same counter."""

import sqlite3
import sys
from contextlib import closing

from rounds import keep_working


def connect():
    connection = sqlite3.connect("counter.db", isolation_level=None, timeout=60, check_same_thread=False)
    connection.execute("PRAGMA synchronous = OFF")
    return connection


def add_briefly(_):
    with closing(connect()) as brief:
        brief.execute("UPDATE counter SET n = n + 1")
    lasting.execute("UPDATE counter SET n = n + 1")


lasting = connect()
lasting.executescript(f"PRAGMA journal_mode = {sys.argv[1]}; CREATE TABLE counter AS SELECT 0 AS n")
[rounds] = keep_working(add_briefly)
assert connect().execute("SELECT n FROM counter").fetchall() == [(2 * rounds,)]
print("passed", flush=True)
