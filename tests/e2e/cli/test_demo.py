"""The demo, run as `make demo` runs it."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest
from e2b import Sandbox

from harness import e2b_variables
from support import REPOSITORY, wait_until

DEMO = [sys.executable, REPOSITORY / "scripts/demo.py"]


@pytest.mark.usefixtures("server")  # which has built the image
def test_the_demo_grows_a_tree_and_stays_up_until_interrupted(tmp_path, monkeypatch):
    log = tmp_path / "log"
    with log.open("w") as output:
        env = os.environ | {"COPPICE_LISTEN": "127.0.0.1:0"}
        demo = subprocess.Popen(DEMO, env=env, stdout=output, stderr=output, start_new_session=True)
    try:
        wait_until(lambda: "Ctrl-C" in log.read_text() or demo.poll() is not None, "the demo", 100)
        text = log.read_text()
        assert demo.poll() is None, text
        assert re.search(r"Fork it into 100 children +\d+ ms", text)
        assert re.search(r"Fork its [\d,]+ files and \d+ MiB into 5 children +\d+ ms", text)

        counts = re.findall(r"(before|source|branch) +token (\w+) count (\d+) in (\w+)", text)
        assert len({token for _, token, _, _ in counts}) == 1
        last = {place: (int(count), sandbox) for place, _, count, sandbox in counts}
        assert min(last["source"][0], last["branch"][0]) > last["before"][0]
        assert last["before"][1] == last["source"][1] != last["branch"][1]

        url, key = re.search(r"Watch the tree: (\S+)/#key=(\w+)", text).groups()
        for name, value in e2b_variables(url, key).items():
            monkeypatch.setenv(name, value)
        pages, running = Sandbox.list(), []
        while pages.has_next:
            running += pages.next_items()
        assert len(running) == 108
        attempts = "git -C coppice diff --cached 2>/dev/null | grep -o 'attempt-[0-9]*' || true"
        newest = sorted(running, key=lambda each: each.started_at)[-6:]
        patches = [Sandbox.connect(each.sandbox_id).commands.run(attempts).stdout for each in newest]
        assert sorted(patches) == ["", *(f"attempt-{number}\n" for number in range(5))]
        assert Sandbox.connect(last["branch"][1]).commands.run("pgrep -cf 'counter[.]py'").stdout != "0\n"

        os.killpg(demo.pid, signal.SIGINT)
        assert demo.wait(60) == 0, log.read_text()
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])))
    finally:
        demo.terminate()
        demo.wait()


def test_the_demo_names_a_busy_port_and_the_way_round():
    with socket.create_server(("127.0.0.1", 0)) as occupant:
        address = f"127.0.0.1:{occupant.getsockname()[1]}"
        env = os.environ | {"COPPICE_LISTEN": address}
        result = subprocess.run(DEMO, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"cannot listen on {address}" in result.stderr
    assert "COPPICE_LISTEN" in result.stderr
