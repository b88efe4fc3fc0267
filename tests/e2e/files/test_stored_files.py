"""A child's files are exactly its source's, however they came to be stored."""

import json
import os
import random
import signal
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox

from forking import SOURCES, Conversation, fork_one, output_of
from storage import PRODUCT_DEFAULTS, name_of
from support import wait_until

SEEDS = range(int(os.environ.get("COPPICE_TEST_SEEDS", "2")))
MIB = 1 << 20


def start_churn(seed):
    sandbox = Sandbox.create()
    sandbox.files.write("/churn.py", (SOURCES / "file_churn.py").read_text(), user="root")
    return Conversation.start(sandbox, f"exec python3 /churn.py {seed}", user="root")


def ask(churn, command):
    return json.loads(churn.ask(command))


def assert_same(found, expected):
    assert found["failures"] == expected["failures"]
    one, other = found["tree"], expected["tree"]
    differing = [
        (path, one.get(path), other.get(path)) for path in one | other if one.get(path) != other.get(path)
    ]
    assert not differing, str(differing)
    assert found["count"] == expected["count"]


def branch(server, sandbox):
    return server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/branch", {})


def child_of(snapshot):
    return Sandbox.create(snapshot["tag"])


def python_in(sandbox, code):
    """Runs the code, then each line that it is asked, and answers with a line."""
    sandbox.files.write(
        "held.py", f"import mmap, os, sys\n{code}\nfor line in sys.stdin: exec(line); print()"
    )
    held = Conversation.start(sandbox, "exec python3 -u held.py")
    held.ask("")
    return held


def check_generations(seed, branches=40):
    choices, churn, count = random.Random(seed), start_churn(seed), 0
    for _ in range(branches):
        count += choices.choice([0, 1, 3, 10, 40])
        ask(churn, f"step {count}")
        child = churn.within(fork_one(churn.sandbox))
        found, expected = ask(child, "exact"), ask(churn, "exact")
        assert_same(found, expected)
        assert found["data"] == expected["data"]
        if choices.random() < 0.4:
            child, churn = churn, child
        child.sandbox.kill()
    assert_same(ask(churn, f"step {count}"), ask(start_churn(seed), f"step {count}"))


def check_branches_in_motion(seed, branches=15):
    choices, churn, reference = random.Random(seed), start_churn(seed), start_churn(seed)
    for _ in range(branches):
        assert churn.ask("run") == "running"
        child = churn.within(fork_one(churn.sandbox))
        outcomes = [ask(child, "step 0"), ask(churn, "step 0")]
        for outcome in sorted(outcomes, key=lambda each: each["count"]):
            assert_same(outcome, ask(reference, f"step {outcome['count']}"))
        if choices.random() < 0.4:
            child, churn = churn, child
        child.sandbox.kill()
        ask(churn, f"step {max(outcome['count'] for outcome in outcomes)}")


@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes_survive_generations_and_repeated_branches(server, seed):
    check_generations(seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_changes_survive_branches_in_their_midst(server, seed):
    check_branches_in_motion(seed)


@pytest.mark.parametrize("size", [4096, 4 * MIB])
@pytest.mark.parametrize("ending", ["pass", "pages.close()", "pages.close(); file.close()"])
def test_every_write_through_a_mapping_is_seen(server, size, ending):
    source = Sandbox.create()
    held = python_in(
        source, f"file = open('db', 'w+b'); file.truncate({size}); pages = mmap.mmap(file.fileno(), 0)"
    )
    for digit in "123":
        held.ask(f"pages[0] = ord('{digit}')")
        for _ in range(2):
            assert output_of(fork_one(source), "head -c1 db") == digit
    held.ask(f"pages[0] = ord('4'); {ending}")
    assert output_of(fork_one(source), "head -c1 db") == "4"


def test_a_snapshot_of_files_alone_has_what_was_written_through_a_mapping(server):
    source = Sandbox.create()
    held = python_in(
        source, "file = open('db', 'w+b'); file.truncate(9); pages = mmap.mmap(file.fileno(), 0)"
    )
    held.ask("pages[:3] = b'new'")
    snapshot = server.call("POST", f"/v1/sandboxes/{source.sandbox_id}/branch", {"memory": False})
    assert output_of(child_of(snapshot), "head -c3 db") == "new"


def test_a_private_mapping_keeps_its_own_pages_and_sees_later_writes_to_the_rest(server):
    source = Sandbox.create()
    held = python_in(source, "file = open('db', 'w+b', 0); file.write(b'a' * 8192)")
    held.ask("pages = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE); pages[0] = ord('p')")
    child = held.within(fork_one(fork_one(source)))
    show = "print(pages[0:1].decode() + pages[4096:4097].decode(), end='')"
    child.ask("os.pwrite(file.fileno(), b'b' * 8192, 0)")
    assert (child.ask(show), held.ask(show)) == ("pb", "pa")


@pytest.mark.parametrize("change", ["cp /bin/true own.so", "echo >> own.so", "fallocate -p -l 4096 own.so"])
def test_a_library_that_was_loaded_before_a_fork_cannot_be_changed_under_its_process(server, change):
    source = Sandbox.create()
    output_of(source, "cp /usr/lib/*/libz.so.1 own.so")
    held = python_in(source, "import ctypes; ctypes.CDLL('./own.so')")
    child = fork_one(source)

    assert "Text file busy" in output_of(child, f"({change}) 2>&1; cmp own.so /usr/lib/*/libz.so.1")
    held.within(child).say("os._exit(0)\n")
    wait_until(lambda: not output_of(child, "pgrep -f 'held[.]py'; true"), "the process to end")
    assert output_of(child, f"({change}) 2>&1") == ""


def test_a_branch_stores_only_what_changed(server):
    source = Sandbox.create()
    output_of(source, "mkdir data; for n in $(seq 20); do head -c 1M /dev/urandom > data/$n; done")
    assert branch(server, source)["stored_bytes"] >= 20 * MIB
    output_of(source, "echo more >> data/7; rm data/8")
    second = branch(server, source)

    assert 0 < second["stored_bytes"] < MIB // 4
    assert output_of(child_of(second), "cksum data/*") == output_of(source, "cksum data/*")


@pytest.mark.parametrize("holding", ["file", "mmap.mmap(file.fileno(), 0)"])
def test_an_idle_database_is_stored_once(server, holding):
    source = Sandbox.create()
    held = python_in(
        source, f"file = open('db', 'w+b', 0); file.write(os.urandom(32 << 20)); kept = {holding}"
    )
    first = branch(server, source)
    child = child_of(first)

    assert first["stored_bytes"] >= 32 * MIB
    assert [branch(server, each)["stored_bytes"] < 8 * MIB for each in (source, child, child)] == [True] * 3
    held.within(child).ask("kept.seek(5); kept.write(b'changed')")
    assert (
        output_of(fork_one(child), "cksum db")
        == output_of(child, "cksum db")
        != output_of(source, "cksum db")
    )


def segments_of(server, snapshot):
    names = (server.data_dir / "engine/snapshots" / snapshot["id"] / "uses").read_text().split()
    return [server.data_dir / "engine/objects" / name for name in names if name.endswith(".blocks")]


@pytest.mark.parametrize("descend", [True, False])
def test_segments_stay_few(server, descend):
    sandbox = Sandbox.create()
    for step in range(120):
        sandbox.files.write(f"steps/{step}", f"{step}\n")
        child = fork_one(sandbox)
        if descend:
            sandbox, child = child, sandbox
        child.kill()
    last = branch(server, sandbox)

    assert output_of(child_of(last), "sort -n steps/*").split() == [str(step) for step in range(120)]
    assert 0 < len(segments_of(server, last)) <= 24


def test_a_snapshot_does_not_keep_what_its_source_deleted(server):
    source = Sandbox.create()
    output_of(source, "head -c 40M /dev/urandom > large; head -c 1M /dev/urandom > small")
    child = fork_one(source)
    output_of(child, "rm large; head -c 20M /dev/urandom > synced; sync synced; rm synced")
    last = branch(server, child)

    assert sum(path.stat().st_blocks * 512 for path in segments_of(server, last)) < 3 * MIB
    assert output_of(child_of(last), "cksum small") == output_of(source, "cksum small")


@pytest.mark.parametrize("files", [5, 1500], ids=["fully_buffered", "half_read"])
@pytest.mark.parametrize("generations", [0, 3])
def test_a_listing_in_progress_gives_each_name_once(server, files, generations):
    """However many forks filled the folder, and although the names read so far are deleted."""
    source, names = Sandbox.create(), []
    for step in range(generations + 3):
        names += [f"{step}-{n}" for n in range(files)]
        output_of(source, f"mkdir -p many; cd many; seq -f {step}-%g 0 {files - 1} | xargs touch")
        child = fork_one(source)
        source = child if step < generations else source
    start = f"entries = os.scandir('many'); read = [next(entries).name for _ in range({files})]"
    held = python_in(source, f"{start}\nfor name in read: os.unlink('many/' + name)")

    for each in (held.within(fork_one(fork_one(source))), held):
        listed = each.ask("print(*read, *[entry.name for entry in entries], end='')")
        assert sorted(listed.split()) == sorted(names)


def test_the_root_folder_keeps_its_attributes(server):
    source = Sandbox.create()
    change = (
        'python3 -c \'import os; os.setxattr("/", "user.a", b"b")\'; chmod 775 /; chown :7 /; touch -d @5 /'
    )
    describe = "python3 -c 'import os; print(os.getxattr(\"/\", \"user.a\"))'; stat -c '%a %g %Y' /"
    output_of(source, change, user="root")
    assert output_of(fork_one(fork_one(source)), describe) == "b'b'\n775 7 5\n"


def test_folders_of_any_depth_are_forked(server):
    source = Sandbox.create()
    output_of(source, f"mkdir -p {'d/' * 1500}; cd {'d/' * 1500}; mkdir -p {'e/' * 1500}")
    assert output_of(fork_one(source), "find d | wc -l") == "3000\n"


def daemon_of(server):
    children = Path(f"/proc/{server.pid}/task").glob("*/children")
    (pid,) = {pid for each in children for pid in each.read_text().split() if name_of(pid) == "coppice-files"}
    return int(pid)


def test_a_server_gets_its_device_number_with_few_descriptors(server, start_server):
    frugal = start_server(prefix=["prlimit", "--nofile=512"])
    (number,) = set(os.listdir(f"/proc/{frugal.pid}/root{frugal.data_dir}/engine/mounts")) - {"sys"}
    assert int(number) > 512


COUNT_DURABLY = """
import itertools, os
for n in itertools.count():
    with open('draft', 'w') as file:
        file.write(f'{n}\\n' * 3000); file.flush(); os.fsync(file.fileno())
    os.rename('draft', 'count'); os.fsync(folder := os.open('.', 0)); os.close(folder)
    print(n, flush=True)
"""


@pytest.mark.parametrize("is_forked", [False, True])
def test_what_was_synced_outlasts_the_daemon(start_server, is_forked):
    """Killing it loses all that it has not committed, as a power cut would. The server ends with it."""
    server, sandbox = start_server(env=PRODUCT_DEFAULTS), Sandbox.create("base")
    sandbox.files.write("count.py", COUNT_DURABLY)
    counter = Conversation.start(sandbox, "exec python3 count.py")
    for n in range(50):
        assert counter.line() == str(n)
        if is_forked and n % 10 == 0:
            fork_one(sandbox).kill()
    acknowledged = int(sandbox.files.read("count").split()[0]) - 1
    os.kill(daemon_of(server), signal.SIGKILL)
    assert server.exits_within(30)
    assert "coppice-files, which serves the sandboxes' files, was killed" in server.log()
    server.kill()
    server.start()

    lines = Sandbox.create(f"recovered-{sandbox.sandbox_id}").files.read("count").split()
    assert lines == [lines[0]] * 3000
    assert int(lines[0]) >= acknowledged


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_no_mount_or_daemon_outlasts_the_server(private_server, ending):
    server = private_server
    output_of(fork_one(Sandbox.create()), "echo written > note")
    daemon = daemon_of(server)
    assert str(server.data_dir) not in Path("/proc/self/mountinfo").read_text()
    getattr(server, ending)()
    wait_until(lambda: not Path(f"/proc/{daemon}/fd/0").exists(), "the daemon to exit")
    assert not os.listdir(server.data_dir / "engine/mounts")


@pytest.fixture
def start_on_small_disk(server, scratch, start_server):
    """The disk is mounted in the server's own namespace. Returns the server, and its engine's folder."""
    if os.geteuid() != 0:
        pytest.skip("only root can mount a disk for the server")

    def start(size):
        engine = scratch / "data/engine"
        engine.mkdir(parents=True)
        mount = f'mount -t tmpfs -o size={size} small {engine} && exec "$@"'
        private = start_server(
            scratch / "data",
            env={"COPPICE_RESERVE_MIB": "0"},
            prefix=["unshare", "--mount", "sh", "-c", mount, "sh"],
        )
        return private, Path(f"/proc/{private.pid}/root{engine}")

    return start


def test_a_full_disk_fails_the_write_and_the_capture_and_loses_nothing(start_on_small_disk):
    server, engine = start_on_small_disk("200m")
    source = Sandbox.create()
    output_of(source, "echo first > kept")
    branch(server, source)
    output_of(source, "echo second >> kept")
    source.run_code("ballast = b'x' * (8 << 20)")
    with (engine / "foreign").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, os.statvfs(engine).f_bavail * os.statvfs(engine).f_frsize)
    before = {*engine.glob("objects/*")}

    assert "No space left on device" in output_of(source, "head -c 9M /dev/zero 2>&1 > large; sync kept")
    with pytest.raises(Exception, match="No space left on device"):
        fork_one(source)

    assert {*engine.glob("objects/*")} <= before
    (engine / "foreign").unlink()
    output_of(source, "rm -f large")
    assert output_of(fork_one(source), "ls; cat kept") == "kept\nfirst\nsecond\n"


def test_random_changes_survive_on_tmpfs(start_on_small_disk):
    start_on_small_disk("600m")
    check_generations(seed=100, branches=15)
    check_branches_in_motion(seed=101, branches=10)
