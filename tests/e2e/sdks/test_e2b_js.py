"""Runs the JS SDK's tests on Node 22, where every request body is chunked."""

import subprocess
from pathlib import Path

from support import NODE_22


def test_js_sdk(server):
    script = Path(__file__).parents[1] / "e2b_sdk.test.js"
    run = subprocess.run([NODE_22, "--test", script], env=server.e2b_env, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "# pass 0" not in run.stdout
