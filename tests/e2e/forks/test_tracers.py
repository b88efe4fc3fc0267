"""gdb and strace check a program's every round, and are forked, paused and rolled back at random instants.

For a longer hunt: STRESS_SEEDS=1-50 make e2e ARGS='-k test_tracers'
"""

import random
import re
from pathlib import Path

import pytest
from e2b import Sandbox

from forking import SOURCES, Conversation, install, output_of, stress_seeds
from support import point_sdks_at, wait_until
from workloads import disturb

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")
GDB = "gdb -q -nx -iex 'set print thread-events off' -iex 'set print inferior-events off'"

# Each runs until the program exits, and leaves in $seen the number of the first worker's rounds.
GDB_SCRIPTS = {
    "running": """
        break _exit
        continue
        set $seen = rounds[0]
    """,
    "breakpoints": """
        set $counts = {0, 0, 0}
        break visit if $counts[worker]++ != round
        break _exit
        continue
        set $seen = $counts[0]
    """,
    "watchpoint": """
        watch watched if watched != ++$seen
        break _exit
        continue
    """,
    "stepping": """
        break visit if worker == 0
        break _exit
        continue
        while $_caller_is("visit", 0)
            set $seen += round == $seen ? 1 : 1000000
            set scheduler-locking on
            stepi 40
            set scheduler-locking off
            continue
        end
    """,
    "system calls": """
        catch syscall lseek
        condition $bpnum $edi == -1 && $rax == -38 && $rsi != $seen++
        break _exit
        continue
    """,
}


@pytest.fixture(scope="module")
def workspace(tool_server):
    """The tag of a snapshot that holds the program, with its symbols."""
    with pytest.MonkeyPatch.context() as patch:
        point_sdks_at(tool_server, patch)
        sandbox = Sandbox.create("base")
        for name in "debuggee.c", "busy.h", "scenario.h":
            sandbox.files.write(name, (SOURCES / name).read_text())
        sandbox.commands.run("gcc -D_GNU_SOURCE -g -o debuggee debuggee.c")
        return sandbox.create_snapshot().snapshot_id


@pytest.fixture
def sandbox(tool_server, workspace, monkeypatch):
    point_sdks_at(tool_server, monkeypatch)
    yield Sandbox.create(workspace)
    tool_server.kill_sandboxes()
    tool_server.check_log()


def is_working(running):
    try:
        assert running.ask("?") == "working"
    except AssertionError as failure:
        failure.add_note(output_of(running.sandbox, "tail log; true"))
        raise


def finish(running):
    """The number of each worker's rounds."""
    rounds = [int(word) for word in running.ask("finish").split()]
    assert running.handle.wait().exit_code == 0
    return rounds


def check_log(sandbox, rounds, from_the_start):
    log = sandbox.files.read("log")
    for worker, count in enumerate(rounds):
        seen = [int(number) for number in re.findall(rf"lseek\({-1 - worker}, (\d+)", log)]
        assert seen == list(range(0 if from_the_start else seen[0], count))
    assert set(re.findall(r"--- (\w+)", log)) == {"SIGCHLD"}
    assert not re.findall(r".*(?:sched_yield|pause\(|tuxcall|ENOSYS|EINTR).*", log)
    assert set(re.findall(r"(\d+) +\+\+\+ exited", log)) == set(re.findall(r"^\d+", log, re.MULTILINE))


@pytest.mark.parametrize("seed", stress_seeds("1"))
def test_strace_logs_each_call_once(tool_server, sandbox, seed):
    running = Conversation.start(sandbox, "exec strace -f -o log ./debuggee")
    running = disturb(tool_server, running, random.Random(seed), is_working)
    check_log(running.sandbox, finish(running), from_the_start=True)


@pytest.mark.skipif(YAMA.exists() and int(YAMA.read_text()) > 0, reason="Yama lets only ancestors attach")
@pytest.mark.parametrize("seed", stress_seeds("1"))
def test_strace_stays_attached_to_a_process_that_it_did_not_start(tool_server, sandbox, seed):
    running = Conversation.start(sandbox, "exec ./debuggee")
    is_working(running)
    tracer = Conversation.start(sandbox, f"exec strace -f -o log -p {running.pid} 2>&1")
    assert "attached" in tracer.line()
    running = disturb(tool_server, running, random.Random(seed), is_working)
    tracer = tracer.within(running.sandbox)
    rounds = finish(running)
    tracer.handle.wait()
    check_log(running.sandbox, rounds, from_the_start=False)


@pytest.mark.parametrize("seed", stress_seeds("1"))
@pytest.mark.parametrize("activity", ["pipes", "tcp", "events", "memory"])
def test_work_under_strace_keeps_its_results(tool_server, sandbox, activity, seed):
    install(sandbox, "busy")
    running = Conversation.start(sandbox, f"exec strace -f -o /dev/null ./busy {activity} {seed}")
    running = disturb(tool_server, running, random.Random(f"{activity} {seed}"), is_working)
    assert running.ask("f") == "finished"


@pytest.mark.parametrize("seed", stress_seeds("1"))
@pytest.mark.parametrize("script", GDB_SCRIPTS)
def test_gdb_sees_each_round_once(tool_server, sandbox, script, seed):
    start = "set $seen = 0\nbreak main\nrun >&3\n"
    end = 'printf "saw %d in %s\\n", $seen, $_caller_is("exit", 2) ? "exit" : "error"\ncontinue\n'
    sandbox.files.write("script", start + GDB_SCRIPTS[script] + end)
    running = Conversation.start(sandbox, f"exec {GDB} -batch -x script ./debuggee 3>&1 >log 2>&1")
    running = disturb(tool_server, running, random.Random(f"{script} {seed}"), is_working)
    rounds = finish(running)
    log = running.sandbox.files.read("log")
    assert f"saw {rounds[0]} in exit" in log
    assert "exited normally" in log
    assert "received signal" not in log


def answer_of(gdb, command):
    gdb.say(f"{command}\necho \\nend\\n\n")
    return "\n".join(iter(gdb.line, "end"))


def test_gdb_at_its_prompt_finds_the_threads_as_they_were(tool_server, sandbox):
    gdb = Conversation.start(sandbox, f"exec {GDB} -iex 'set prompt' ./debuggee 2>&1")
    answer_of(gdb, "break visit if worker == 0 && round >= 20\nrun < /dev/zero")
    look = "maintenance flush register-cache\nthread apply all -q info all-registers\nprint rounds"

    def view(each):
        # A child is given an interrupted sleep in another form.
        return re.sub(r"\$\d+|\nr[ad]x .*", "", answer_of(each, look))

    before = view(gdb)
    assert "rip" in before

    def is_unchanged(each):
        assert view(each) == before

    gdb = disturb(tool_server, gdb, random.Random(0), is_unchanged)
    assert "round=21" in answer_of(gdb, "continue")
    assert "= 21" in answer_of(gdb, "print (long) give_back((void *) round)")

    # The program that a debugger started dies with it.
    gdb.handle.kill()
    wait_until(lambda: "debuggee" not in output_of(gdb.sandbox, "cat /proc/[0-9]*/comm; true"))
