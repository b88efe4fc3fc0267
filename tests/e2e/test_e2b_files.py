"""Reading and writing files through the unmodified Python SDK."""

import io
import os

import pytest
from e2b import FileNotFoundException, InvalidArgumentException, Sandbox, SandboxException


@pytest.fixture
def sandbox(server):
    return Sandbox.create()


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


def test_failures_become_the_sdks_exceptions(sandbox):
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("missing")
    with pytest.raises(InvalidArgumentException):
        sandbox.files.write("/etc", "x")


@pytest.mark.parametrize("option", [{"gzip": True}, {"metadata": {"a": "b"}}], ids=["gzip", "metadata"])
def test_unsupported_option_writes_nothing(sandbox, option):
    with pytest.raises(SandboxException, match="not supported"):
        sandbox.files.write("file", "text", **option)
    with pytest.raises(FileNotFoundException):
        sandbox.files.read("file")
