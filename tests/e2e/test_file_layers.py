"""A child's files are exactly its source's, however they came to be stored."""

import json
import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b_code_interpreter import Sandbox

from forking import SOURCES, Conversation, fork_one, output_of
from support import wait_until

MODE = "root" if os.geteuid() == 0 else "rootless"
SEEDS = range(int(os.environ.get("COPPICE_TEST_SEEDS", "2")))
MIB = 1 << 20


def start_churn(seed, mode=MODE):
    sandbox = Sandbox.create()
    sandbox.files.write("/churn.py", (SOURCES / "file_churn.py").read_text(), user="root")
    return Conversation.start(sandbox, f"exec python3 /churn.py {seed} {mode}", user="root")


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


def check_generations(seed, mode=MODE, branches=40):
    choices, churn, count = random.Random(seed), start_churn(seed, mode), 0
    for _ in range(branches):
        count += choices.choice([0, 1, 3, 10, 40])
        ask(churn, f"step {count}")
        child = churn.within(fork_one(churn.sandbox))
        found, expected = ask(child, "exact"), ask(churn, "exact")
        assert_same(found, expected)
        assert not [path for path, size in found["data"].items() if size > expected["data"][path]]
        if choices.random() < 0.4:
            child, churn = churn, child
        child.sandbox.kill()
    assert_same(ask(churn, f"step {count}"), ask(start_churn(seed, mode), f"step {count}"))


def check_branches_in_motion(seed, mode=MODE, branches=15):
    choices, churn, reference = random.Random(seed), start_churn(seed, mode), start_churn(seed, mode)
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


MANY_MAPPED_FILES = """
import time
os.mkdir('many'); mapped = []
for n in range(3000):
    with open(f'many/{n}', 'w+b', 0) as file:
        file.write(b'old')
        if n % 10 == 0:
            mapped.append(mmap.mmap(file.fileno(), 0)); mapped[-1][:] = b'old'
open('signal', 'w').close()
def finish(flood):
    while not os.path.getsize('signal'): time.sleep(0.001)
    for pages in mapped: pages[:] = b'new'; pages.close()
    for n in range(flood): os.mkdir(f'many/x{n}'); os.rmdir(f'many/x{n}')
    os.truncate('signal', 0)
"""


@pytest.mark.parametrize("flood", [0, 20_000], ids=["reported", "overflowing"])
def test_a_mapping_written_and_closed_while_copying_ahead_is_seen(private_server, flood):
    """Such a write leaves the change time alone. The server is stopped meanwhile, to keep the order sure."""
    server, source = private_server, Sandbox.create()
    held = python_in(source, MANY_MAPPED_FILES)
    held.say(f"print(); finish({flood})\n")
    held.line()
    (folder,) = (server.data_dir / "engine/sandboxes").glob(f"{source.sandbox_id}*")
    go_ahead = folder / "upper/home/user/signal"

    with ThreadPoolExecutor() as pool:
        forking = pool.submit(fork_one, source)
        while not (folder / "staging/300").exists():
            assert not forking.done()
        os.kill(server.pid, signal.SIGSTOP)
        try:
            go_ahead.write_text("go")
            wait_until(lambda: not go_ahead.stat().st_size, "the writes", timeout_s=60)
        finally:
            os.kill(server.pid, signal.SIGCONT)

    assert output_of(forking.result(), "cat many/*0") == "new" * 300


def test_a_branch_stores_only_what_changed(server):
    source = Sandbox.create()
    output_of(source, "mkdir data; for n in $(seq 20); do head -c 1M /dev/urandom > data/$n; done")
    assert branch(server, source)["stored_bytes"] >= 20 * MIB
    output_of(source, "echo more >> data/7; rm data/8")
    second = branch(server, source)

    assert MIB <= second["stored_bytes"] < 2 * MIB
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


def layer_count(sandbox):
    options = output_of(sandbox, "grep -om1 'lowerdir=[^,]*' /proc/self/mountinfo")
    return options.count(":")


@pytest.mark.parametrize("descend", [True, False])
def test_stacks_stay_short(server, descend):
    sandbox = Sandbox.create()
    for step in range(120):
        sandbox.files.write(f"steps/{step}", f"{step}\n")
        child = fork_one(sandbox)
        if descend:
            sandbox, child = child, sandbox
        child.kill()
    last = fork_one(sandbox)

    assert output_of(last, "sort -n steps/*").split() == [str(step) for step in range(120)]
    assert 0 < layer_count(last) <= 12


@pytest.mark.parametrize("files", [5, 1500], ids=["fully_buffered", "half_read"])
@pytest.mark.parametrize("generations", [0, 3])
def test_a_listing_in_progress_gives_each_name_once(server, files, generations):
    """However many layers hold the folder, and although the names read so far are deleted."""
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


def test_folders_nested_too_deep_are_refused(server):
    source = Sandbox.create()
    output_of(source, f"mkdir -p {'d/' * 300}")
    with pytest.raises(Exception, match="nested more than 256 deep"):
        fork_one(source)
    output_of(source, "rm -r d; echo fine > after")
    assert output_of(fork_one(source), "cat after") == "fine\n"


@pytest.fixture
def start_on_small_disk(server, scratch, start_server):
    """The disk is mounted in the server's own namespace. Returns the server, and its engine's folder."""
    if os.geteuid() != 0:
        pytest.skip("only root can mount a disk for the server")

    def start(size):
        engine = scratch / "data/engine"
        engine.mkdir(parents=True)
        mount = f'mount -t tmpfs -o size={size} small {engine} && exec "$@"'
        private = start_server(scratch / "data", prefix=["unshare", "--mount", "sh", "-c", mount, "sh"])
        return private, Path(f"/proc/{private.pid}/root{engine}")

    return start


def test_a_full_disk_fails_the_capture_and_leaves_nothing(start_on_small_disk):
    server, engine = start_on_small_disk("200m")
    source = Sandbox.create()
    output_of(source, "echo first > kept")
    branch(server, source)
    room = os.statvfs(engine).f_bavail * os.statvfs(engine).f_frsize
    output_of(source, f"echo second >> kept; head -c {room * 2 // 3} /dev/zero > large")
    before = {*engine.glob("objects/*"), *engine.glob("sandboxes/*/*")}

    with pytest.raises(Exception, match="No space left on device"):
        fork_one(source)

    assert {*engine.glob("objects/*"), *engine.glob("sandboxes/*/*")} <= before
    output_of(source, "rm large")
    assert output_of(fork_one(source), "ls; cat kept") == "kept\nfirst\nsecond\n"


def test_random_changes_survive_where_change_times_prove_nothing(start_on_small_disk):
    start_on_small_disk("600m")
    check_generations(seed=100, branches=15)
    check_branches_in_motion(seed=101, branches=10)
