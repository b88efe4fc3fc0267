"""SQLite knows a database by its device and inode numbers, which are new in every child."""

import pytest
from e2b_code_interpreter import Sandbox

from forking import SOURCES, Conversation, fork_one


def child_with_open_database(journal_mode, *statements):
    source = Sandbox.create()
    source.run_code("import sqlite3; old = sqlite3.connect('a.db', isolation_level=None)")
    for sql in f"PRAGMA journal_mode = {journal_mode}", "CREATE TABLE t(x)", *statements:
        assert source.run_code(f"old.execute({sql!r}).fetchall()").error is None
    return fork_one(source)


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
def test_an_inherited_connection_can_write(server, journal_mode):
    error = child_with_open_database(journal_mode).run_code("old.execute('INSERT INTO t VALUES (1)')").error
    assert error is None, error.value


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
def test_an_inherited_transaction_locks_out_a_new_connection_of_the_same_process(server, journal_mode):
    child = child_with_open_database(journal_mode, "BEGIN IMMEDIATE", "INSERT INTO t VALUES (1)")
    error = child.run_code("sqlite3.connect('a.db', timeout=0).execute('BEGIN IMMEDIATE')").error
    assert error and error.value == "database is locked"


def test_closing_a_new_connection_leaves_the_inherited_one_its_log(server):
    child = child_with_open_database("wal", "INSERT INTO t VALUES (1)")
    child.run_code("new = sqlite3.connect('a.db'); new.execute('SELECT * FROM t').fetchall(); new.close()")
    assert child.run_code("old.execute('INSERT INTO t VALUES (2)')").error is None
    assert (
        child.run_code("sqlite3.connect('a.db').execute('SELECT * FROM t').fetchall()").text == "[(1,), (2,)]"
    )


def test_connections_stay_in_step_through_generations_and_a_pause(server):
    sandbox = child_with_open_database("delete", "BEGIN IMMEDIATE", "INSERT INTO t VALUES (1)")
    sandbox.pause()
    sandbox = fork_one(fork_one(sandbox.connect()))
    error = sandbox.run_code("sqlite3.connect('a.db', timeout=0).execute('BEGIN IMMEDIATE')").error
    assert error and error.value == "database is locked"
    assert sandbox.run_code("old.execute('COMMIT'); old.execute('INSERT INTO t VALUES (2)')").error is None


def test_a_database_that_is_still_empty_or_only_read_is_known_again(server):
    source = child_with_open_database("delete")
    source.run_code(
        "old.close(); empty = sqlite3.connect('b.db', isolation_level=None)\n"
        "reader = sqlite3.connect('file:a.db?mode=ro', uri=True, isolation_level=None)\n"
        "reader.execute('BEGIN'); reader.execute('SELECT * FROM t').fetchall()"
    )
    child = fork_one(source)
    assert child.run_code("empty.executescript('CREATE TABLE t(x); INSERT INTO t VALUES (1)')").error is None
    error = child.run_code("sqlite3.connect('a.db', timeout=0).execute('BEGIN EXCLUSIVE')").error
    assert error and error.value == "database is locked"


def test_the_same_numbers_in_a_programs_own_data_are_left_alone(server):
    source = child_with_open_database("wal")
    source.run_code(
        "import array, ctypes, os\n"
        "status = os.stat('a.db'); numbers = array.array('Q', [status.st_dev, status.st_ino])\n"
        "fd = next(fd for fd in range(3, 99) if os.path.realpath(f'/proc/self/fd/{fd}').endswith('/a.db'))\n"
        "address = numbers.buffer_info()[0]; lookalike = array.array('Q', [address, address, address, fd])"
    )
    assert fork_one(source).run_code("numbers.tolist()").text == source.run_code("numbers.tolist()").text


@pytest.mark.parametrize("journal_mode", ["wal", "delete"])
def test_no_commit_is_lost_by_a_process_that_keeps_reconnecting(server, journal_mode):
    sandbox = Sandbox.create()
    for name in "rounds.py", "sqlite_reconnects.py":
        sandbox.files.write(name, (SOURCES / "real" / name).read_bytes())
    family = [Conversation.start(sandbox, f"python3 sqlite_reconnects.py {journal_mode}")]
    assert family[0].line() == "ready"
    for _ in range(8):
        child = fork_one(family[-1].sandbox)
        assert family[-1].ask("") == "passed", family[-1].stderr
        family.append(family[-1].within(child))
    assert family[-1].ask("") == "passed", family[-1].stderr
