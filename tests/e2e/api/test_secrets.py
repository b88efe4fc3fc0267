"""Keys and tokens open only what is theirs, and are written nowhere that others read."""

import os
import pty
import re
import select
import stat
import subprocess

import pytest
from e2b import Sandbox

import wire
from command_line import LOCAL
from harness import BINARY, wait_until
from rpc import Client

SECRET_FIELDS = ("envdAccessToken", "trafficAccessToken", "clientID")
DUMP_EVERYTHING = r"""
import contextlib, glob, sys
for process in glob.glob("/proc/[0-9]*"):
    with contextlib.suppress(OSError), open(f"{process}/mem", "rb", 0) as memory:
        for line in open(f"{process}/maps").readlines():
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            with contextlib.suppress(OSError, OverflowError):
                if "rw" in line.split()[1]:
                    memory.seek(start)
                    sys.stdout.buffer.write(memory.read(end - start))
"""


def control(server, sandbox, action, body):
    return server.request(
        "POST", f"/sandboxes/{sandbox['sandboxID']}/{action}", body, wire.api_key(server)
    ).json()


def doors_opened(server, sandbox, owner):
    """Which of the sandbox's doors the owner's secrets open."""
    traffic = {"E2B-Traffic-Access-Token": owner["trafficAccessToken"]}
    signed = Sandbox.connect(owner["sandboxID"]).download_url("/etc/passwd").removeprefix(server.url)
    doors = {
        "files": ("/files?path=/etc/passwd", wire.signed_for(owner) | wire.addressed_to(sandbox)),
        "signed URL": (signed, wire.addressed_to(sandbox)),
        "interpreter": ("/contexts", wire.addressed_to(sandbox, 49999) | traffic),
        "port": ("/", wire.addressed_to(sandbox, 8000) | traffic),
        "legacy": (
            "/file?path=/etc/passwd",
            {"Host": f"49982-{sandbox['sandboxID']}-{owner['clientID']}.sbx.localhost"},
        ),
    }
    statuses = {
        name: server.request("GET", path, headers=headers).status for name, (path, headers) in doors.items()
    }
    return {name for name, status in statuses.items() if status not in (401, 403)}


def test_a_sandboxs_secrets_open_no_relative(server):
    private = {"network": {"allowPublicTraffic": False}}
    parent = wire.create(server, **private)
    children = [row["sandbox"] for row in control(server, parent, "fork", {"count": 2})]
    restored = wire.create(server, control(server, parent, "snapshots", {})["snapshotID"], **private)
    family = [parent, *children, restored]

    assert len({member[field] for member in family for field in SECRET_FIELDS}) == 3 * len(family)
    for sandbox in family:
        for owner in family:
            assert len(doors_opened(server, sandbox, owner)) == (5 if owner is sandbox else 0)


def test_no_secret_reaches_a_log_a_sandbox_or_a_file_that_others_can_read(scratch, start_server):
    (scratch / "data").mkdir(0o755)
    server = start_server(scratch / "data", env={"COPPICE_API_KEY": "e2b_" + "5e" * 20})
    sandbox = wire.create(server, "python", envVars={"PASSWORD": "hunter2-of-the-user"})
    with Client(server) as client:
        view_key = client.call("session.info")["view_key"]
    signature = re.search(
        "signature=([^&]+)", Sandbox.connect(sandbox["sandboxID"]).download_url("/etc/passwd")
    )[1]
    assert len(doors_opened(server, sandbox, sandbox)) == 5
    mistyped = server.key[:-1] + "f"
    assert server.request("GET", f"/v1/ws?key={mistyped}", headers={"X-API-Key": mistyped}).status == 401
    assert server.request("GET", f"/nowhere?key={server.key}").status == 404

    [child] = (Sandbox.connect(row["sandbox"]["sandboxID"]) for row in control(server, sandbox, "fork", {}))
    child.files.write("/tmp/dump.py", DUMP_EVERYTHING)
    child.commands.run("python3 /tmp/dump.py > /tmp/dump", user="root")
    inside = bytes(child.files.read("/tmp/dump", format="bytes"))
    assert b"hunter2-of-the-user" in inside
    assert b"numpy" in inside
    server.stop()

    files = [path for path in server.data_dir.iterdir() if path.is_file()]
    written = server.log().encode() + b"".join(path.read_bytes() for path in files)
    assert sandbox["sandboxID"].encode() in written
    for secret in server.key[:-1], view_key, signature, *(sandbox[field] for field in SECRET_FIELDS):
        assert secret.encode() not in written
        assert secret.encode() not in inside
    assert "hunter2-of-the-user" not in server.log()
    assert [
        path.name for path in server.data_dir.iterdir() if stat.S_IMODE(path.stat().st_mode) & 0o077
    ] == []


@pytest.mark.usefixtures("server")  # which has built the image
def test_a_terminal_is_shown_the_key(scratch):
    terminal, device = pty.openpty()
    command = [BINARY, "serve", "--data", scratch / "data", "--listen", "127.0.0.1:0"]
    with open(terminal, "rb") as screen, subprocess.Popen(command, env=LOCAL, stdout=device) as process:
        os.close(device)
        try:
            wait_until(lambda: select.select([screen], [], [], 0)[0], "the address", 100)
            assert (
                screen.readline()
                .strip()
                .endswith(b"/#key=" + (scratch / "data/api-key").read_bytes().strip())
            )
        finally:
            process.terminate()
