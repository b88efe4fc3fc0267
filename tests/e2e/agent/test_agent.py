"""Commands and files, as the agent runs them, and what a branch does to them."""

import hashlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import CommandExitException, Sandbox

from support import fork_through_sdk, wait_until

pytestmark = pytest.mark.core


@pytest.fixture
def sandbox(server):
    return Sandbox.create("base")


@pytest.fixture
def execute(server, sandbox):
    def run(*args, **options):
        return server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/exec", {"args": args, **options})

    return run


def wait_for_file(sandbox, path):
    sandbox.commands.run(f"until [ -e {path} ]; do sleep 0.02; done")


def test_a_command_inherits_nothing_from_the_agent(execute):
    status = execute("cat", "/proc/self/status")["stdout"]
    assert "SigBlk:\t0000000000000000" in status
    assert "SigIgn:\t0000000000000000" in status
    assert execute("ls", "/proc/self/fd")["stdout"].split() == ["0", "1", "2", "3"]  # 3 is the listing
    assert execute("sh", "-c", "ulimit -n")["stdout"] == "1024\n"
    stat = execute("cat", "/proc/self/stat")["stdout"].split()
    assert stat[0] == stat[4] == stat[5], "it leads its own group and session"
    names = {line.partition("=")[0] for line in execute("env")["stdout"].splitlines()}
    names -= {"OPENSSL_CONF", "NODE_OPTIONS", "BUN_INSPECT_PRELOAD"}  # the hooks for random generators
    names -= {"OMP_NUM_THREADS", "GOMAXPROCS"}  # on a host with more processors than a sandbox has
    assert names == {"PATH", "HOME", "USER", "LOGNAME", "E2B_SANDBOX", "E2B_SANDBOX_ID", "E2B_TEMPLATE_ID"}


def test_users_get_their_groups_and_can_reopen_their_streams(execute):
    execute("sh", "-c", "echo 'club:x:4242:nobody,user' >> /etc/group", user="root")
    assert "club" in execute("id", "-nG")["stdout"].split()
    assert execute("sh", "-c", "echo out > /dev/stdout")["stdout"] == "out\n"
    assert execute("pwd", user="nobody")["stdout"] == "/\n"


def test_a_program_that_cannot_run_says_why(execute):
    missing = execute("no-such-program")
    assert missing["exit_code"] == 127
    assert "no-such-program: No such file" in missing["stderr"]
    assert execute("/etc/passwd")["exit_code"] == 126


def test_root_can_neither_kill_nor_read_the_agent(execute):
    result = execute(
        "sh", "-c", "kill -KILL 1; kill -STOP 1; kill -TERM 1; head -c1 /proc/1/mem", user="root"
    )
    assert "Permission denied" in result["stderr"]
    assert execute("echo", "alive")["stdout"] == "alive\n"


def test_orphans_are_reaped(execute):
    orphan = execute("sh", "-c", "sleep 0.05 >/dev/null 2>&1 & echo $!")["stdout"].strip()
    wait_until(lambda: execute("test", "-e", f"/proc/{orphan}")["exit_code"] == 1)


def test_the_end_waits_for_a_background_writer_until_the_deadline(execute):
    assert execute("sh", "-c", "(sleep 0.2; echo late) & echo early")["stdout"] == "early\nlate\n"
    result = execute("sh", "-c", "sleep 600 & echo early", timeout_secs=1)
    assert (result["stdout"], result["exit_code"], result["timed_out"]) == ("early\n", 0, True)


def test_input_and_output_larger_than_any_buffer_arrive_whole(sandbox):
    text = "".join(f"{number}\n" for number in range(400_000))
    command = sandbox.commands.run(f"head -c {len(text)} > in; cat in", background=True, stdin=True)
    sandbox.commands.send_stdin(command.pid, text)
    assert command.wait().stdout == text


def test_a_reader_that_stalls_holds_back_only_its_own_command(sandbox):
    stalled = sandbox.commands.run("head -c 500M /dev/zero; touch finished", background=True)

    sandbox.commands.run("until pgrep -x head; do sleep 0.02; done")

    def bytes_written():
        return sandbox.commands.run("grep wchar /proc/$(pgrep -x head)/io").stdout

    def has_stalled():
        before = bytes_written()
        time.sleep(0.2)
        return bytes_written() == before and int(before.split()[1])

    assert wait_until(has_stalled) < 100 << 20
    stalled.disconnect()


def test_a_large_file_makes_the_round_trip(sandbox):
    data = random.Random(1).randbytes(20 << 20)
    assert sandbox.files.write("~/new/../deep/./er//file", data).path == "/home/user/deep/er/file"
    digest = hashlib.sha256(data).hexdigest()
    assert sandbox.commands.run("sha256sum deep/er/file").stdout.split()[0] == digest
    assert hashlib.sha256(sandbox.files.read("deep/er/file", format="bytes")).hexdigest() == digest
    owners = sandbox.commands.run("stat -c '%U %a' deep deep/er/file").stdout
    assert owners == "user 755\nuser 644\n"


@pytest.mark.parametrize("path", ["fifo", "/dev/zero"])
def test_special_files_are_refused_instead_of_hanging(sandbox, path):
    sandbox.commands.run("mkfifo fifo")
    with pytest.raises(Exception, match="not a regular file"):
        sandbox.files.read(path)
    with pytest.raises(Exception, match="not a regular file"):
        sandbox.files.write(path, "x")


def test_a_child_lists_and_drives_an_inherited_command(sandbox):
    script = 'read line; echo "$line $MARK" > heard; exit 3'
    command = sandbox.commands.run(script, background=True, stdin=True, envs={"MARK": "m"}, cwd="/tmp")
    [child] = fork_through_sdk(sandbox, 1)
    assert child.commands.list() == sandbox.commands.list()
    assert [process.pid for process in child.commands.list()] == [command.pid]

    for each, word in ((child, "child"), (sandbox, "source")):
        watcher = each.commands.connect(command.pid)
        each.commands.send_stdin(command.pid, f"{word}\n")
        with pytest.raises(CommandExitException) as ending:
            watcher.wait()
        assert ending.value.exit_code == 3
        assert each.files.read("/tmp/heard") == f"{word} m\n"


def test_a_command_that_has_exited_keeps_its_status_in_a_child(sandbox):
    script = "(until [ -e go ]; do sleep 0.02; done; echo late) & exit 7"
    command = sandbox.commands.run(script, background=True)
    sandbox.commands.run(f"while [ -e /proc/{command.pid} ]; do sleep 0.02; done")
    [child] = fork_through_sdk(sandbox, 1)
    watcher = child.commands.connect(command.pid)
    child.files.write("go", "")
    with pytest.raises(CommandExitException) as ending:
        watcher.wait()
    assert (ending.value.exit_code, ending.value.stdout) == (7, "late\n")


def test_a_deadline_carries_into_a_child(server, sandbox):
    sandbox.commands.run("touch started; exec sleep 600", background=True, timeout=5)
    wait_for_file(sandbox, "started")
    [child] = fork_through_sdk(sandbox, 1)
    query = "SELECT signal FROM commands WHERE sandbox_id = ? AND inherited AND signal IS NOT NULL"
    assert wait_until(lambda: server.sql(query, child.sandbox_id)) == [(9,)]


def test_requests_and_branches_that_race_all_succeed(server, sandbox, execute):
    def fork(_):
        [child] = server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/fork", {})
        args = ["printenv", "E2B_SANDBOX_ID"]
        answer = server.call("POST", f"/v1/sandboxes/{child['id']}/exec", {"args": args})
        return answer["stdout"] == f"{child['id']}\n"

    with ThreadPoolExecutor(4) as forkers, ThreadPoolExecutor(4) as runners:
        forks = forkers.map(fork, range(20))
        echoes = runners.map(lambda number: execute("echo", str(number))["stdout"], range(200))
        assert list(echoes) == [f"{number}\n" for number in range(200)]
        assert all(forks)
