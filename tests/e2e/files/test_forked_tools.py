"""Real tools, forked at seeded points of their work, give what an undisturbed run gives.

For a longer hunt: STRESS_SEEDS=1-50 make e2e ARGS='-k forked_tools'
"""

import random
import shlex
from functools import cache

import pytest
from e2b import Sandbox

from forking import SOURCES, Conversation, fork_one, output_of, stress_seeds
from support import point_sdks_at

GENERATIONS = 3
# What a tool can write beyond the point that has been read: into the pipe, and into its own buffer.
SLACK_BYTES = 3 * 4096


def tree(top):
    """A command that describes it. Equal link counts and contents show that hard links were kept."""
    return f"find {top} -printf '%p %y %m %n %l\\n' | sort; find {top} -type f -exec md5sum {{}} + | sort"


# The command, which writes as it goes, and another that shows its result.
TOOLS = {
    "find": ("find /usr/share /usr/include /usr/lib/python3 tree", "cat output"),
    "find_xdev": ("find /usr -xdev", "md5sum output"),
    "rm": ("rm -rfv tree", "sort output; ls"),
    "cp": ("cp -av tree copy", f"sort output; {tree('copy')}"),
    "grep": ("grep -r needle tree", "cat output"),
    "tar": ("tar c tree", "tar tvf output; md5sum output"),
    "rsync": ("rsync -aH --out-format=%n tree/ copy", f"sort output; {tree('copy')}"),
    # Its scan, which finds the hard links, is otherwise over before it writes much.
    "rsync_scanning": ("rsync -aH --debug=flist2 tree/ copy", tree("copy")),
    "make": ("make -C project -j2", "sort output; project/program; make -C project --question"),
    "dpkg": (
        "sudo dpkg --debug=10 --force-unsafe-io --install sample.deb",
        f"dpkg --status sample; dpkg --verify sample; {tree('/opt/sample')}",
    ),
    "npm": ("cd app && npm ci --loglevel=silly --timing", tree("app/node_modules")),
}


@pytest.fixture(scope="module")
def workspace(tool_server):
    """The tag of a snapshot that holds the tools' input."""
    with pytest.MonkeyPatch.context() as patch:
        point_sdks_at(tool_server, patch)
        sandbox = Sandbox.create("base")
        for name in "make_workspace.py", "paced.py":
            sandbox.files.write(name, (SOURCES / name).read_text())
        sandbox.commands.run("python3 make_workspace.py", timeout=0)
        return sandbox.create_snapshot().snapshot_id


@pytest.fixture(autouse=True)
def use_tool_server(tool_server, monkeypatch):
    point_sdks_at(tool_server, monkeypatch)
    yield
    tool_server.kill_sandboxes()
    tool_server.check_log()


def start(workspace, tool):
    return Conversation.start(
        Sandbox.create(workspace), f"exec python3 paced.py {shlex.quote(TOOLS[tool][0])}"
    )


def finish(running, tool):
    """Returns how much the tool wrote, and the lines of its result."""
    status, size = map(int, running.ask("finish").split())
    assert status == 0, output_of(running.sandbox, "tail -c 2000 output | strings")
    return size, output_of(running.sandbox, f"set -e; {TOOLS[tool][1]}").splitlines()


@cache
def undisturbed(workspace, tool):
    return finish(start(workspace, tool), tool)


@pytest.mark.parametrize("seed", stress_seeds("1"))
@pytest.mark.parametrize("tool", TOOLS)
def test_a_forked_tool_gives_what_an_undisturbed_one_gives(workspace, tool, seed):
    size, expected = undisturbed(workspace, tool)
    assert expected
    chance = random.Random(f"{tool} {seed}")
    # A log's length varies a little, so the last tenth is left out.
    points = sorted(chance.sample(range(1, size * 9 // 10 - SLACK_BYTES), GENERATIONS))

    running = original = start(workspace, tool)
    for point, next_point in zip(points, [*points[1:], points[-1]], strict=True):
        assert running.ask(f"{point} {min(chance.randint(point, next_point), point + 200_000)}") == "reached"
        running = running.within(fork_one(running.sandbox))
        assert running.ask("state") == "running"
    assert finish(running, tool)[1] == expected
    assert finish(original, tool)[1] == expected
