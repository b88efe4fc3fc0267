"""What programs rely on in files that they had before a fork, a pause or a rollback."""

import os

import pytest
from e2b_code_interpreter import Sandbox

from forking import Conversation, fork_one, output_of
from small_disk import serve_on_small_disk
from storage import PRODUCT_DEFAULTS, roll_back
from support import point_sdks_at


@pytest.fixture(params=["fork", "pause", "rollback"])
def carry(request, server):
    """Takes a sandbox through one of these, and returns the sandbox that goes on."""

    def go_through(sandbox):
        if request.param == "fork":
            return fork_one(sandbox)
        if request.param == "pause":
            sandbox.pause()
            return sandbox.connect()
        snapshot = sandbox.create_snapshot()
        assert roll_back(server, sandbox, snapshot).status == 200
        Sandbox.delete_snapshot(snapshot.snapshot_id)
        return sandbox

    return go_through


def evaluate(sandbox, code):
    execution = sandbox.run_code(code)
    assert not execution.error, execution.error.traceback
    return execution.text


@pytest.mark.parametrize("opened", ["before", "after"])
def test_a_numpy_reader_sees_what_a_later_mapping_writes(carry, opened):
    open_reader = "reader = numpy.load('table.npy', mmap_mode='r'); float(reader[5000])"
    sandbox = Sandbox.create()
    evaluate(sandbox, "numpy.save('table.npy', numpy.zeros(10_000))")
    if opened == "before":
        assert evaluate(sandbox, open_reader) == "0.0"
    sandbox = carry(sandbox)
    if opened == "after":
        assert evaluate(sandbox, open_reader) == "0.0"
    evaluate(sandbox, "writer = numpy.load('table.npy', mmap_mode='r+'); writer[5000] = 7")
    assert evaluate(sandbox, "float(reader[5000])") == "7.0"


@pytest.mark.parametrize("opened", ["before", "after"])
def test_a_mapped_sqlite_reader_sees_a_later_commit(carry, opened):
    def write(script):
        evaluate(sandbox, f"writer = sqlite3.connect('db'); writer.executescript({script!r}); writer.close()")

    def open_reader():
        evaluate(sandbox, "reader = sqlite3.connect('file:db?mode=ro', uri=True)")
        assert evaluate(sandbox, "reader.execute('PRAGMA mmap_size = 1000000').fetchall()") == "[(1000000,)]"
        assert evaluate(sandbox, read) == "[(0,)]"

    read = "reader.execute('SELECT value FROM t').fetchall()"
    sandbox = Sandbox.create()
    evaluate(sandbox, "import sqlite3")
    write("CREATE TABLE t(value); INSERT INTO t VALUES (0)")
    if opened == "before":
        open_reader()
    sandbox = carry(sandbox)
    if opened == "after":
        open_reader()
    write("UPDATE t SET value = 7")
    assert evaluate(sandbox, read) == "[(7,)]"


def test_a_private_mapping_follows_its_file_except_in_pages_that_it_wrote(carry):
    sandbox = Sandbox.create()
    evaluate(sandbox, "numpy.save('table.npy', numpy.zeros(10_000))")
    evaluate(sandbox, "private = numpy.load('table.npy', mmap_mode='c'); private[0] = 1; private.sum()")
    sandbox = carry(sandbox)
    evaluate(sandbox, "numpy.load('table.npy', mmap_mode='r+')[:] = 7")
    assert evaluate(sandbox, "private[[0, 1, 5000]].tolist()") == "[1.0, 0.0, 7.0]"


CHECKOUT = """
    set -e
    git init -q checkout && cd checkout
    echo old >file && touch -d '1 hour ago' file && git add file
    git -c user.name=test -c user.email=test@localhost commit -qm 'Add a file'
    printf '%s\\n' '--- a/file' '+++ b/file' '@@ -1 +1 @@' -old +new >../change.patch
"""


def test_git_applies_a_patch_to_the_index_of_a_clean_checkout(carry):
    sandbox = Sandbox.create("base")
    sandbox.commands.run(CHECKOUT)
    script = "cd checkout && git apply --index ../change.patch && git status --porcelain && git show :file"
    assert output_of(carry(sandbox), script) == "M  file\nnew\n"


@pytest.mark.parametrize("options", ["", "---disable-inotify"], ids=["as_it_chooses", "polling"])
def test_tail_repeats_no_line(carry, options):
    sandbox = Sandbox.create("base")
    sandbox.files.write("log", "line 0\n")
    # It checks the name's identity at every idle poll, and says on stderr if that has changed.
    command = f"exec tail -F {options} --sleep-interval=0.01 --max-unchanged-stats=0 log 2>&1"
    tail = Conversation.start(sandbox, command)
    assert tail.line() == "line 0"
    tail = tail.within(carry(sandbox))
    for number in range(1, 4):
        tail.sandbox.commands.run(f"echo line {number} >>log")
        assert tail.line() == f"line {number}"
    tail.sandbox.commands.run("mv log log.old; echo rotated >log")
    while (line := tail.line()).startswith("tail: "):
        pass
    assert line == "rotated"


WATCHER = """
import os, pathlib

def scan():
    paths = [*pathlib.Path("watched").rglob("*"), *pathlib.Path("/usr/share/git-core").rglob("*")]
    facts = lambda s: (s.st_dev, s.st_ino, s.st_nlink, s.st_size, s.st_mtime_ns, s.st_ctime_ns)
    return {str(path): facts(path.lstat()) for path in paths}

def changed():
    return sorted({path for path, _ in scan().items() ^ known.items()})

known = scan()
"""


def test_a_polling_watcher_sees_only_real_changes(carry):
    sandbox = Sandbox.create()
    sandbox.commands.run("mkdir -p watched/folder; cd watched; touch a b folder/c; ln a folder/d; ln -s a e")
    evaluate(sandbox, WATCHER)
    sandbox = carry(sandbox)
    assert evaluate(sandbox, "changed()") == "[]"
    sandbox.commands.run("echo more >>watched/a")
    assert evaluate(sandbox, "changed()") == "['watched/a', 'watched/folder/d']"


@pytest.fixture
def small_disk(monkeypatch):
    with serve_on_small_disk(1024, PRODUCT_DEFAULTS) as server:
        point_sdks_at(server, monkeypatch)
        yield server


def test_fsync_puts_a_files_bytes_on_the_disk(small_disk):
    """The disk's image has only what its file system has written out, as after a power cut."""
    sandbox, data = Sandbox.create("base"), os.urandom(64)
    sandbox.files.write("file", data)
    sandbox.commands.run("sync file")
    with open(small_disk.data_dir.with_name("image"), "rb") as image:
        assert any(data in chunk for chunk in iter(lambda: image.read(1 << 22), b""))


def test_children_that_hold_a_large_file_open_leave_the_disk_and_a_bystander_alone(small_disk):
    children, large_mib = 100, 64  # a copy for each would fill the disk six times
    bystander = Conversation.start(
        Sandbox.create("base"), "head -c 32M /dev/urandom >own && echo ready && cat"
    )
    assert bystander.line() == "ready"
    source = Sandbox.create("base")
    script = f"""
        head -c {large_mib}M /dev/urandom >large && sync large && exec 3<>large && echo ready
        while read -r word; do printf %s "$word" >&3 && sync large && head -c ${{#word}} large && echo; done
    """
    writer = Conversation.start(source, script)
    assert writer.line() == "ready"
    free_mib = small_disk.free_mib()

    made = small_disk.call("POST", f"/v1/sandboxes/{source.sandbox_id}/fork", {"n": children})
    assert [child["error"] for child in made if "id" not in child] == []
    for child in made:
        assert writer.within(Sandbox.connect(child["id"])).ask(child["id"]) == child["id"]

    assert free_mib - small_disk.free_mib() <= 2 * children
    assert len(small_disk.sandbox_ids()) == children + 2
    assert bystander.ask("alive") == "alive"
    assert output_of(bystander.sandbox, "cp own copy && sync copy && cmp own copy && echo same") == "same\n"


def test_files_are_served_while_every_processor_is_taken(server):
    """The thread that follows a busy caller has the lowest priority, and must not be left to starve."""
    busy, bystander = Sandbox.create(), Sandbox.create()
    hogs = (
        "for _ in $(seq $((2 * $(nproc)))); do timeout 100 sh -c 'while :; do :; done' & done >/dev/null 2>&1"
    )
    churn = "mkdir many && cd many && seq 3000 | xargs touch && ls | wc -l"
    assert output_of(busy, f"(sleep 0.02; {hogs}) & {churn}") == output_of(bystander, churn) == "3000\n"
