"""Debian's own programs, forked in the middle of their work and judged by their results."""

import json
import re

import pytest
from e2b import Sandbox

from forking import SOURCES, Conversation, fork_one, output_of
from harness import TOOL_PACKAGES, wait_until
from support import point_sdks_at

pytestmark = pytest.mark.timeout(180)


@pytest.fixture
def source(tool_server, monkeypatch):
    point_sdks_at(tool_server, monkeypatch)
    sandbox = Sandbox.create()
    for path in (SOURCES / "real").glob("*.*"):
        sandbox.files.write(path.name, path.read_bytes())
    yield sandbox
    tool_server.kill_sandboxes()


def family_of(source):
    """The source, a child, a grandchild and a second child, each from another instant."""
    child = fork_one(source)
    return [source, child, fork_one(child), fork_one(source)]


def conversations_in_family(running):
    return [running, *map(running.within, family_of(running.sandbox)[1:])]


def test_any_spelling_of_the_packages_finds_the_same_image(tool_server, start_server):
    respelled = ",".join([*reversed(TOOL_PACKAGES.split(",")), "gdb"])
    assert "image:" not in start_server(env={"COPPICE_PACKAGES": respelled}).log()
    assert output_of(Sandbox.create(), "sqlite3 :memory: 'SELECT 6 * 7'") == "42\n"


SELF_CHECKING = {
    "python": "python3 concurrency.py",
    "numpy": "python3 matrices.py",
    "go": "go build garbage.go && ./garbage",
    "jvm": "java -Xmx128m -XX:+UseG1GC Ledger.java",
    "redis": "python3 redis_clients.py",
    "sqlite_wal": "python3 sqlite_clients.py",
}


@pytest.mark.parametrize("program", SELF_CHECKING)
def test_a_busy_program_finishes_its_work(source, program):
    running = Conversation.start(source, SELF_CHECKING[program])
    assert running.line() == "ready"
    for each in conversations_in_family(running):
        assert each.ask("") == "passed", each.stderr


def test_a_node_server_answers_old_and_new_clients(source):
    running = Conversation.start(source, "node http_server.js")
    assert running.line() == "ready"
    for each in conversations_in_family(running):
        assert each.ask("") == "passed", each.stderr
        assert output_of(each.sandbox, "curl -sS -d hello http://127.0.0.1:8000 | gunzip") == "hello"


def test_an_interactive_bash_resumes_its_suspended_job(source):
    def press(relay, keys, awaited="prompt> "):
        screen = json.loads(relay.ask(json.dumps([keys, awaited])))
        assert screen.endswith(awaited)
        return screen

    running = Conversation.start(source, "python3 terminal_relay.py")
    press(running, "")
    press(running, "(while read -r n; do echo total=$((total += n)); done) | cat\n40\n", "total=40")
    assert "Stopped" in press(running, "\x1a")
    press(running, "sleep 1000 &\n")
    press(running, "echo half$((1 + ", "1 + ")

    for number, relay in enumerate(conversations_in_family(running), 1):
        assert "half2\r\n" in press(relay, "1))\n")
        assert re.findall(r"\[\d\]. +(\w+)", press(relay, "jobs\n")) == ["Stopped", "Running"]
        assert "31 113" in press(relay, "stty size\n")
        press(relay, "fg %1\n", "| cat")
        press(relay, f"{number}\n", f"total={40 + number}")
        press(relay, "\x03")
        assert "status=130" in press(relay, "echo status=$?\n")
        assert "status=143" in press(relay, "kill %2; wait $!; echo status=$?\n")


POSTGRES_START = """
    set -e
    PATH=$(echo /usr/lib/postgresql/*/bin):$PATH
    initdb --no-sync -D cluster
    pg_ctl -D cluster -l postgres.log -o '-k /tmp' start
    createdb -h /tmp
    pgbench -h /tmp --initialize --quiet
    psql -h /tmp -c 'CREATE TABLE orders(id int PRIMARY KEY)' -c 'CREATE EXTENSION amcheck'
"""
BOOKS_BALANCE = """
    SELECT (SELECT sum(abalance) FROM pgbench_accounts) = (SELECT sum(delta) FROM pgbench_history)
       AND (SELECT sum(bbalance) FROM pgbench_branches) = (SELECT sum(delta) FROM pgbench_history)
"""


def test_postgresql_commits_or_rolls_back_an_open_transaction(source):
    def query(sandbox, sql):
        return output_of(sandbox, f'psql -h /tmp -qAt -c "{sql}"').strip()

    def await_more_load(sandbox):
        def transactions():
            return int(query(sandbox, "SELECT count(*) FROM pgbench_history"))

        goal = transactions() + 20
        wait_until(lambda: transactions() >= goal, "pgbench's transactions")

    source.commands.run(POSTGRES_START, timeout=0)
    load = Conversation.start(
        source, "exec pgbench -h 127.0.0.1 --no-vacuum --client 2 --rate 200 --time 300"
    )
    await_more_load(source)
    client = Conversation.start(source, "psql -h 127.0.0.1 -At -v ON_ERROR_STOP=1")
    assert client.ask("BEGIN;") == "BEGIN"
    assert client.ask("INSERT INTO orders SELECT generate_series(1, 1000);") == "INSERT 0 1000"

    for number, each in enumerate(conversations_in_family(client)):
        sandbox, ending = each.sandbox, "COMMIT" if number % 2 else "ROLLBACK"
        await_more_load(sandbox)
        assert query(sandbox, "SELECT count(*) FROM orders") == "0"
        assert each.ask(f"DELETE FROM orders WHERE id <= {number};") == f"DELETE {number}"
        assert each.ask(f"{ending};") == ending
        assert sandbox.commands.kill(load.pid)
        assert output_of(sandbox, "grep -E 'ERROR|PANIC|WARNING|terminated' postgres.log || true") == ""

        # Recovery from a crash reads what reached the files.
        sandbox.commands.run(
            "/usr/lib/postgresql/*/bin/pg_ctl -D cluster -l postgres.log -m immediate restart"
        )
        assert query(sandbox, "SELECT count(*) FROM orders") == str(1000 - number if number % 2 else 0)
        assert query(sandbox, BOOKS_BALANCE) == "t"
        sandbox.commands.run("/usr/lib/postgresql/*/bin/pg_amcheck -h /tmp --heapallindexed -t 'public.*'")
        sandbox.kill()


UNITS = 40
MAKEFILE = """
objects := $(patsubst %.c,%.o,$(wildcard *.c))
program: $(objects) | release
\t@$(CC) -o $@ $^
release: $(objects)
\t@until [ -e $@ ]; do sleep 0.05; done
%.o: %.c
\t@$(CC) -O2 -c $< && echo $@ | tee -a compiled
"""


def test_a_parallel_make_compiles_each_file_once(source):
    project = {"Makefile": MAKEFILE}
    for unit in range(UNITS):
        rest = f"f{unit + 1}()" if unit + 1 < UNITS else "0"
        project[f"f{unit}.c"] = (
            f"#include <math.h>\nint f{unit + 1}(void);\nint f{unit}(void) {{ return {unit} + {rest}; }}"
        )
    project["main.c"] = '#include <stdio.h>\nint f0(void);\nint main(void) { printf("%d", f0()); }'
    source.files.write_files([{"path": f"project/{name}", "data": text} for name, text in project.items()])

    # The link waits for the file "release", so the build cannot end before the last fork.
    running = Conversation.start(source, "cd project && make -j2 2>&1; echo status=$?")
    assert running.line().endswith(".o")
    for each in conversations_in_family(running):
        each.sandbox.files.write("project/release", "")
        while (line := each.line()).endswith(".o"):
            pass
        assert line == "status=0"
        assert output_of(each.sandbox, "project/program") == str(sum(range(UNITS)))
        compiled = each.sandbox.files.read("project/compiled").split()
        assert sorted(compiled) == sorted(name[:-1] + "o" for name in project if name.endswith(".c"))
