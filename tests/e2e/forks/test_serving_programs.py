"""Browsers and servers check their own work, and are forked, paused and rolled back at random instants.

For a longer hunt: STRESS_SEEDS=1-50 make e2e ARGS='-k serving_programs'
"""

import random
import subprocess
import sys

import pytest
from e2b import Sandbox

from forking import fork_one, output_of, stress_seeds
from harness import REPOSITORY
from support import point_sdks_at
from workloads import WITH_BROWSERS, WITH_TOOLS, disturb, start_workload

pytestmark = pytest.mark.timeout(300)


@pytest.mark.parametrize("seed", stress_seeds("1"))
@pytest.mark.parametrize("program", WITH_BROWSERS | WITH_TOOLS)
def test_work_goes_on_through_forks_pauses_and_rollbacks(request, monkeypatch, program, seed):
    server = request.getfixturevalue("tool_server" if program in WITH_TOOLS else "browser_server")
    point_sdks_at(server, monkeypatch)
    running = disturb(server, start_workload(server, program), random.Random(f"{program} {seed}"))
    if "chromium" in program:  # Its own sandbox is on, and still is.
        nested = "cat $(pgrep -f type=[r]enderer | sed 's|.*|/proc/&/status|') | grep -c '^NSpid:.*\t1$'"
        assert int(output_of(running.sandbox, nested)) >= 3
    server.kill_sandboxes()


def test_rootless_podman_runs_a_container_and_the_sandbox_forks_afterwards(browser_server, monkeypatch):
    point_sdks_at(browser_server, monkeypatch)
    sandbox = Sandbox.create()
    sandbox.commands.run(
        "install -D /bin/busybox root/bin/busybox && tar -C root -c . | podman import - tiny"
    )
    run = "podman run --rm --user 5 {} localhost/tiny busybox sh -c 'echo $$; busybox id -u'"

    for each in sandbox, fork_one(sandbox):
        assert output_of(each, run.format("")) == output_of(each, run.format("--network none")) == "1\n5\n"


def test_the_browser_example_logs_in_once_and_forks_ten_ways(browser_server):
    browser_server.kill_sandboxes()
    env = {"COPPICE_URL": browser_server.url} | browser_server.e2b_env
    script = REPOSITORY / "docs/examples/browser_agent.py"
    run = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.splitlines() == [f"ada has item {n} in her cart, after 1 login" for n in range(10)]
