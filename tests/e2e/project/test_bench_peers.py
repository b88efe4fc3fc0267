"""The benchmark against gVisor and CRIU, which few machines have in working order."""

import os
import shutil

import pytest

from bench import baselines, peers
from bench.measure import BenchError

pytestmark = pytest.mark.skipif(os.geteuid() != 0, reason="runsc and CRIU restore only as root")


def test_absent_and_broken_peers_each_get_one_line(server, tmp_path, monkeypatch, capsys):
    for tool in "unshare", "mount", "ip":
        (tmp_path / tool).symlink_to(shutil.which(tool))
    (tmp_path / "criu").write_text("#!/bin/sh\necho Starting >&2\necho Error: odd vDSO >&2\nexit 1\n")
    (tmp_path / "criu").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))

    assert peers.run(server, 1) == []
    assert capsys.readouterr().err.splitlines() == [
        "peers: runsc is left out, as it is not on the PATH",
        "peers: criu is left out, as it does not work here: Error: odd vDSO",
    ]


@pytest.mark.parametrize("name", ["runsc", "criu"])
def test_a_real_peer_is_named_and_its_answers_are_checked(server, monkeypatch, name):
    monkeypatch.setattr(peers, "PROBE_RESTORES", 1)
    if not shutil.which(name):
        pytest.skip(f"{name} is not on the PATH")
    peer = peers.probe(name, baselines.find_image(server))
    assert peer.label().removeprefix(f"{name} ")[0] in "0123456789r"  # or release-DATE

    monkeypatch.setattr(peers, "CODE", "numpy.ones(1).tolist()")
    with pytest.raises(BenchError, match=r"got \['\[1.0\]'\]"):
        peer.restore_ms(1)
