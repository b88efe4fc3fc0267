"""What the last release stored as layers opens whole, wherever its conversion is cut short."""

import os
import random
import time

import pytest
from e2b_code_interpreter import Sandbox

from bundles import export, send
from forking import SOURCES, fork_one, output_of
from harness import RELEASED_BINARY, Server, ServerError, scratch_folder, wait_until
from lifecycle.test_transfer import on
from storage import PRODUCT_DEFAULTS, stored

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="the released build renames folders only as root")

LOOK = (
    "python3 odd_files.py list; ls -AR /etc/apt /moved* /etc/issue*; "
    "stat -c '%n %h' many/1*; cat many/* | cksum"
)
CHANGES = [
    "rm -r /etc/issue /etc/apt; mkdir /etc/apt many; touch /etc/apt/new; python3 odd_files.py make",
    "mv /usr/share/misc /moved; for n in $(seq 3000); do echo $n > many/$n; done; ln many/1 many/1b",
    "mv /moved /moved2; mv /etc/default /moved2/inner; echo more >> many/1; rm many/2*",
]
DATABASE = """
import os, sqlite3
db = sqlite3.connect('db', isolation_level=None); db.execute('CREATE TABLE t (n)')
gone = open('gone', 'w+'); gone.write('kept'); gone.flush(); os.unlink('gone')
"""
USE_DATABASE = """
db.execute('INSERT INTO t VALUES (1)'); gone.seek(0)
(sqlite3.connect('db').execute('SELECT count(*) FROM t').fetchone()[0], gone.read())
"""


def look(sandbox):
    return output_of(sandbox, f"({LOOK}) 2>&1", user="root", cwd="/home/user")


@pytest.fixture
def released():
    """A data folder with snapshots that share layers, a pause, and the remains of a crash."""
    with scratch_folder() as home:
        with Server(home / "data", binary=RELEASED_BINARY, env=PRODUCT_DEFAULTS) as server:
            sandbox, noted = Sandbox.create("python", timeout=3600, **on(server)), {"files": {}}
            sandbox.files.write("odd_files.py", (SOURCES / "odd_files.py").read_text())
            sandbox.run_code(DATABASE)
            for number, change in enumerate(CHANGES):
                sandbox.commands.run(change, user="root", cwd="/home/user")
                server.call("POST", f"/v1/sandboxes/{sandbox.sandbox_id}/branch", {"tag": f"step{number}"})
                sandbox = Sandbox.create(f"step{number}", timeout=3600, **on(server))
                noted["files"][f"step{number}"] = look(sandbox)
            noted["export"] = export(server, "step2", "?image=false")
            paused = fork_one(sandbox)
            paused.files.write("note", "paused")
            paused.pause()
            output_of(
                sandbox, "echo late >> many/3; rm many/4; mv /moved2 /moved3", user="root", cwd="/home/user"
            )
            noted["files"][f"recovered-{sandbox.sandbox_id}"] = look(sandbox)
            noted["paused"] = paused.sandbox_id
            wait_until(lambda: server.sql("SELECT 1 FROM nodes WHERE state = 'paused'"))
            server.kill()
        yield home / "data", noted


@pytest.fixture
def upgraded(released):
    """Not yet started."""
    server = Server(released[0], env=PRODUCT_DEFAULTS)
    yield server
    server.stop()


def layers_of(server):
    return {name for name in stored(server, "objects") if name.endswith(".layer")}


def assert_whole(server, noted):
    for tag, files in noted["files"].items():
        assert look(Sandbox.create(tag, **on(server))) == files, tag
    changes = server.call("GET", f"/v1/sandboxes/{noted['paused']}/diff")["changes"]
    assert [(change["path"], change["change"]) for change in changes] == [("/home/user/note", "added")]
    for sandbox in Sandbox.connect(noted["paused"], **on(server)), Sandbox.create("step2", **on(server)):
        assert fork_one(sandbox).run_code(USE_DATABASE).text == "(1, 'kept')"


def test_snapshots_pauses_remains_and_exports_open_whole(upgraded, released):
    noted = released[1]
    upgraded.start()
    segments = (upgraded.data_dir / "engine/objects").glob("*.blocks")
    assert sum(path.stat().st_blocks * 512 > 8 << 20 for path in segments) == 1, "shared layers stay shared"
    assert_whole(upgraded, noted)
    assert send(upgraded, noted["export"], "imported").status == 201
    imported = Sandbox.create("imported", **on(upgraded))
    assert (look(imported), imported.run_code(USE_DATABASE).text) == (noted["files"]["step2"], "(1, 'kept')")

    for snapshot in upgraded.call("GET", "/v1/snapshots"):
        if (snapshot["tag"] or "").startswith("recovered-"):
            upgraded.call("DELETE", f"/v1/snapshots/{snapshot['id']}")
    wait_until(lambda: not layers_of(upgraded), "the layers to go")


def test_a_conversion_survives_being_killed_again_and_again(upgraded, released):
    choices, cut_short = random.Random(3), 0
    for _ in range(25):
        seen = len(upgraded.log())
        upgraded.launch()
        wait_until(lambda seen=seen: any(word in upgraded.log()[seen:] for word in ("converting", "ready")))
        time.sleep(choices.random() ** 2 * 0.2)
        upgraded.kill()
        if "converting" not in upgraded.log()[seen:]:
            break
        cut_short += 1
    assert cut_short > 1
    upgraded.start()
    assert_whole(upgraded, released[1])


def test_a_damaged_layer_is_named_and_left_as_it_is(upgraded):
    (damaged,) = (upgraded.data_dir / "engine/objects").glob("*/home/user/many/500")
    damaged.write_text("501\n")
    upgraded.start()
    with pytest.raises(ServerError, match="layer is truncated or damaged"):
        upgraded.call("POST", "/v1/sandboxes", {"snapshot_tag": "step1"})
    assert Sandbox.create("step0", **on(upgraded)).files.exists("odd_files.py")

    damaged.write_text("500\n")
    assert Sandbox.create("step1", **on(upgraded)).files.read("many/500") == "500\n"
