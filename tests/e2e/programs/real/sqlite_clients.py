"""A writer and a reader of one database in WAL mode. Another process tests their locks."""

import sqlite3
import subprocess

from rounds import keep_working


def connect(name):
    connection = sqlite3.connect(name, isolation_level=None, timeout=60, check_same_thread=False)
    assert connection.execute("PRAGMA journal_mode = WAL").fetchone() == ("wal",)
    connection.execute("PRAGMA wal_autocheckpoint = 20")
    connection.execute("CREATE TABLE IF NOT EXISTS entries(id INTEGER PRIMARY KEY, amount, padding)")
    return connection


def shell(name, sql):
    done = subprocess.run(["sqlite3", name, sql], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.stdout.strip()


def write(number):
    writer.execute("BEGIN IMMEDIATE")
    for row, amount in enumerate([number, -number], 2 * number):
        writer.execute("INSERT INTO entries VALUES (?, ?, randomblob(1000))", (row, amount))
    writer.execute("COMMIT")


def read(_):
    [(rows, total)] = reader.execute("SELECT count(*), total(amount) FROM entries").fetchall()
    assert rows % 2 == 0 and total == 0


writer, reader, holder = connect("busy.db"), connect("busy.db"), connect("held.db")
holder.execute("BEGIN IMMEDIATE")
holder.execute("INSERT INTO entries VALUES (1, 42, '')")

rounds, _ = keep_working(write, read)

assert "database is locked" in shell("held.db", "DELETE FROM entries")
assert shell("held.db", "SELECT count(*) FROM entries") == "0"
holder.execute("COMMIT")
assert shell("held.db", "SELECT amount FROM entries") == "42"
assert shell("busy.db", "PRAGMA integrity_check; SELECT count(*) FROM entries") == f"ok\n{2 * rounds}"
print("passed", flush=True)
