"""A SQLite database of 256 MiB, which stays open for writing."""

import sqlite3
import zlib

ROWS = 4096
ROW_BYTES = 64 * 1024

database = sqlite3.connect("bench.db", isolation_level=None)
# With a journal file, SQLite refuses to write in a child, where the database has another inode number.
database.execute("PRAGMA journal_mode = MEMORY")
database.execute("CREATE TABLE blobs(id INTEGER PRIMARY KEY, data BLOB)")
database.execute("CREATE TABLE notes(text TEXT)")
database.execute(
    "WITH RECURSIVE ids(id) AS (VALUES(1) UNION ALL SELECT id + 1 FROM ids WHERE id < ?) "
    "INSERT INTO blobs SELECT id, randomblob(?) FROM ids",
    (ROWS, ROW_BYTES),
)


def checksum(every: int) -> int:
    """Of every so many rows, read from the file and not from SQLite's cache."""
    database.execute("PRAGMA shrink_memory")
    total = 0
    for row in range(every, ROWS + 1, every):
        [data] = database.execute("SELECT data FROM blobs WHERE id = ?", (row,)).fetchone()
        total = zlib.crc32(data, total)
    return total


def commit_note() -> int:
    """Returns how many notes there are then."""
    database.execute("INSERT INTO notes VALUES ('written')")
    return len(database.execute("SELECT * FROM notes").fetchall())
