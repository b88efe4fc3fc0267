"""Files and folders through the unmodified Python SDK."""

import io
import os
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from e2b import FileNotFoundException, FileType, InvalidArgumentException, Sandbox, SandboxException

from forking import fork_one, output_of

pytestmark = [pytest.mark.any_engine, pytest.mark.core]


@pytest.fixture
def sandbox(server):
    return Sandbox.create()


@pytest.mark.microvm_core
@pytest.mark.parametrize("size", [0, 1, 5_000_000])
@pytest.mark.parametrize("wrap", [bytes, io.BytesIO], ids=["multipart", "stream"])
def test_bytes_come_back_unchanged(sandbox, size, wrap):
    data = os.urandom(size)
    sandbox.files.write("data", b"longer, and to be replaced")
    sandbox.files.write("data", wrap(data))
    assert sandbox.files.read("data", format="bytes") == data


def test_write_makes_parents_and_gives_the_file_to_the_user(sandbox):
    written = sandbox.files.write("a/b c/é&+%.txt", "text")
    assert (written.name, written.path) == ("é&+%.txt", "/home/user/a/b c/é&+%.txt")
    assert sandbox.files.write("~/own", "", user="root").path == "/root/own"
    assert sandbox.commands.run(
        "stat -c %U a a/*/* /root/own", user="root", cwd="/home/user"
    ).stdout.split() == [
        "user",
        "user",
        "root",
    ]


def test_batch_writes_every_file(sandbox):
    files = {
        f"/tmp/batch/{name}": os.urandom(size)
        for name, size in [("big", 2_000_000), ("é; x", 0), ("a\\b", 9)]
    }
    written = sandbox.files.write_files([{"path": path, "data": data} for path, data in files.items()])
    assert [entry.path for entry in written] == list(files)
    assert {path: sandbox.files.read(path, format="bytes") for path in files} == files


@pytest.mark.parametrize("name", ['a "b".txt', '"', "two\nlines", "a\r\nb", "100%", "a%20b", "%2", "a\\"])
def test_a_batch_keeps_names_that_a_form_escapes(sandbox, name):
    sandbox.files.write_files([{"path": f"batch/{each}", "data": each} for each in (name, "plain")])
    assert {entry.name for entry in sandbox.files.list("batch")} == {name, "plain"}
    sandbox.files.remove("batch")


def test_failures_become_the_sdks_exceptions(sandbox):
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("missing")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.write("/etc", "x")


@pytest.mark.parametrize("data", [b"", b"text " * 4_000_000, os.urandom(1_000_000)], ids=len)
def test_gzip_works_both_ways(sandbox, data):
    sandbox.files.write("file", data, gzip=True)
    assert sandbox.files.get_info("file").size == len(data)
    assert sandbox.files.read("file", format="bytes", gzip=True) == data


@pytest.mark.parametrize("size", [10, 17_000_000], ids=["overwritten", "replaced"])
def test_metadata_follows_a_file_until_the_next_write(sandbox, size):
    written = sandbox.files.write("a/file", bytes(size), metadata={"Author": "me, too", "empty": ""})
    expected = {"author": "me, too", "empty": ""}
    assert written.metadata == sandbox.files.rename("a/file", "a/moved").metadata == expected
    assert [entry.metadata for entry in fork_one(sandbox).files.list("a")] == [expected]
    sandbox.files.write("a/moved", bytes(size), metadata={"next": "1"})
    assert sandbox.files.get_info("a/moved").metadata == {"next": "1"}
    sandbox.files.write("a/moved", bytes(size))
    assert not sandbox.files.get_info("a/moved").metadata


@pytest.mark.parametrize("metadata", [{"a": "x" * 5000}, {"k" * 300: "x"}], ids=["value", "key"])
def test_oversized_metadata_leaves_the_file_alone(sandbox, metadata):
    sandbox.files.write("file", "old")
    with pytest.raises(InvalidArgumentException, match="metadata"):
        sandbox.files.write("file", "new", metadata=metadata)
    assert sandbox.files.read("file") == "old"


def test_info_describes_files_folders_and_links(sandbox):
    sandbox.commands.run(
        "printf abc >file; chmod 640 file; chown user:4242 file; touch -d @1700000000.25 file;"
        "ln -s file link; ln -s nowhere dangling",
        user="root",
        cwd="/home/user",
    )
    info = sandbox.files.get_info("file")
    assert (info.name, info.path, info.type, info.size) == ("file", "/home/user/file", FileType.FILE, 3)
    assert (info.mode, info.permissions, info.owner, info.group) == (0o640, "-rw-r-----", "user", "4242")
    assert info.modified_time == datetime.fromtimestamp(1700000000.25, UTC)
    link = sandbox.files.get_info("link")
    assert (link.symlink_target, link.mode, link.permissions) == ("/home/user/file", 0o640, "Lrwxrwxrwx")
    assert sandbox.files.get_info("dangling").symlink_target == "nowhere"
    assert sandbox.files.get_info("/tmp").permissions == "dtrwxrwxrwx"
    assert sandbox.files.get_info("/").type == FileType.DIR
    assert [sandbox.files.exists(path) for path in ("file", "missing", "file/below")] == [True, False, False]


def test_list_is_sorted_and_depth_first_and_follows_only_its_root(sandbox):
    sandbox.commands.run(
        "mkdir -p t/b/c/d t/a; touch t/a/z t/B t/$'new\\nline'; ln -s b t/link; ln -s t root"
    )

    def listed(depth):
        entries = sandbox.files.list("root", depth=depth)
        return [entry.path.removeprefix("/home/user/root/") for entry in entries]

    assert listed(1) == ["B", "a", "b", "link", "new\nline"]
    assert listed(2) == ["B", "a", "a/z", "b", "b/c", "link", "new\nline"]
    assert listed(99) == ["B", "a", "a/z", "b", "b/c", "b/c/d", "link", "new\nline"]
    assert sandbox.files.list("t/b/c/d") == []
    assert "1" in [entry.name for entry in sandbox.files.list("/proc", depth=2)]
    with pytest.raises(FileNotFoundException):
        sandbox.files.list("missing")
    with pytest.raises(InvalidArgumentException, match="not a directory"):
        sandbox.files.list("t/B")


def test_long_listing_is_whole_and_one_over_the_limit_is_refused(sandbox):
    sandbox.commands.run("mkdir many; cd many; seq -w 10000 | xargs touch; touch $'\\xff'")
    names = [entry.name for entry in sandbox.files.list("many")]
    assert names == [f"{number:05}" for number in range(1, 10001)] + ["\ufffd"]
    deep = "/".join(["d" * 250] * 15)
    sandbox.files.rename("many", deep)
    with pytest.raises(SandboxException, match="limit of 32 MiB"):
        sandbox.files.list(deep)


def test_folders_are_made_moved_and_removed(sandbox):
    files = sandbox.files
    assert (files.make_dir("a/b/c"), files.make_dir("a/b/c")) == (True, False)
    files.write("a/b/file", "text")
    assert files.rename("a/b", "x/y/z").path == "/home/user/x/y/z"
    assert output_of(sandbox, "stat -c %U a x x/y x/y/z/c; cat x/y/z/file").split() == ["user"] * 4 + ["text"]
    for refused in (
        lambda: files.make_dir("x/y/z/file"),
        lambda: files.rename("x", "x/new/inside"),
        lambda: files.rename("a", "x"),
        lambda: files.remove("/"),
        lambda: files.remove(""),
    ):
        with pytest.raises(InvalidArgumentException):
            refused()
    with pytest.raises(FileNotFoundException):
        files.rename("missing", "new/name")

    sandbox.commands.run("ln -s ~/x a/link")
    for path in ("a", "missing", "x/y/z/file/below"):
        files.remove(path)
    assert output_of(sandbox, "ls; ls x x/y/z").split() == ["x", "x:", "y", "x/y/z:", "c", "file"]


def test_inherited_folders_are_moved_and_removed(sandbox):
    sandbox.files.write_files([{"path": f"{folder}/deep/file", "data": folder} for folder in "ab"])
    child = fork_one(sandbox)
    child.files.rename("a", "c")
    child.files.remove("b")
    assert output_of(fork_one(child), "ls; cat c/deep/file") == "c\na"
    assert output_of(sandbox, "ls") == "a\nb\n"


def test_commands_start_while_the_agents_threads_are_busy(sandbox):
    """A new process must not inherit a lock that one of those threads held."""
    with ThreadPoolExecutor(4) as pool:
        listings = [pool.submit(sandbox.files.list, "/usr/share", depth=2) for _ in range(12)]
        while True:
            assert output_of(sandbox, "id -un") == "user\n"
            if all(listing.done() for listing in listings):
                break
    assert len({len(listing.result()) for listing in listings}) == 1
