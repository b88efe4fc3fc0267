"""What a fork promises, through the official SDK."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
from e2b import Sandbox

from forking import Conversation, fork_one, install, output_of
from support import fork_through_sdk, wait_until

pytestmark = [pytest.mark.any_engine, pytest.mark.core]

SLOTS_IN_STOCK = 128


def test_a_counter_in_memory_continues_everywhere_then_diverges(server):
    parent = Sandbox.create()
    install(parent, "counter")
    counter = Conversation.start(parent, "exec ./counter")
    pid, value = map(int, counter.ask("5").split())

    counters = [counter] + [counter.within(child) for child in fork_through_sdk(parent, 10)]

    assert [each.ask("0") for each in counters] == [f"{pid} {value}"] * 11
    assert [each.ask(str(i)) for i, each in enumerate(counters)] == [f"{pid} {value + i}" for i in range(11)]


def test_100_children_write_one_path_and_each_reads_its_own(server):
    parent = Sandbox.create(timeout=3600)
    parent.files.write("note", "the parent's")
    snapshot = parent.create_snapshot().snapshot_id
    created = server.call("POST", "/v1/sandboxes", {"snapshot_tag": snapshot, "n": 100})
    children = [Sandbox.connect(child["id"]) for child in created]

    for i, child in enumerate(children):
        child.files.write("note", f"child {i}")

    assert [child.files.read("note") for child in children] == [f"child {i}" for i in range(100)]
    assert parent.files.read("note") == "the parent's"
    assert Sandbox.create(snapshot).files.read("note") == "the parent's"


@pytest.mark.microvm_core
def test_a_shell_waiting_on_a_pipeline_finishes_in_each(server):
    parent = Sandbox.create()
    script = "exec 3>&1; (seq 30000; echo half >&3; read n; seq $n) | sort -n | uniq | wc -l; echo end $?"
    pipeline = Conversation.start(parent, script)
    assert pipeline.line() == "half"

    for each, count in [(pipeline.within(fork_one(parent)), 40000), (pipeline, 50000)]:
        assert each.ask(str(count)) == str(count)
        assert each.line() == "end 0"


def test_a_great_grandchild_has_sudo_hard_links_and_renamed_folders(server):
    rename = "python3 -c 'import os, sys; os.rename(*sys.argv[1:])'"  # mv would fall back to copying
    sandbox = Sandbox.create()
    output_of(
        sandbox, "mkdir -p tree0/inner far; echo 0 > tree0/inner/a; ln tree0/inner/a far/b; touch doomed"
    )
    for level in (1, 2, 3):
        sandbox = fork_one(sandbox)
        output_of(sandbox, f"{rename} tree{level - 1} tree{level} && echo {level} >> tree{level}/inner/a")
        output_of(sandbox, f"sudo sh -c 'echo {level} >> /etc/levels'; rm -f doomed")
    output_of(sandbox, f"sudo {rename} /usr/share/perl5 /usr/share/moved")
    sandbox = fork_one(sandbox)

    assert output_of(sandbox, "ls; cat far/b; stat -c %h far/b") == "far\ntree3\n0\n1\n2\n3\n2\n"
    assert output_of(sandbox, "echo 4 >> far/b; tail -1 tree3/inner/a") == "4\n"
    assert output_of(sandbox, "sudo id -u; stat -c %U /etc/levels; cat /etc/levels") == "0\nroot\n1\n2\n3\n"
    assert output_of(sandbox, "test ! -e /usr/share/perl5 && ls /usr/share/moved") != ""


def test_a_write_survives_the_removal_of_the_name_it_used(server):
    parent = Sandbox.create()
    output_of(parent, "echo old > a; ln a b")
    child = fork_one(parent)
    output_of(child, "echo new > a; rm a")
    assert output_of(fork_one(child), "ls; cat b") == "b\nnew\n"


def test_files_keep_their_attributes(server):
    parent = Sandbox.create()
    prepare = """
        mkdir kept && cd kept && echo text > owned && chown 12:34 owned && chmod 4751 owned && mkfifo fifo
        ln -s 'no where' link && truncate -s 1G sparse && echo end >> sparse && touch $'odd\\n\\xff name'
        python3 -c 'import os; os.setxattr("owned", "user.colour", b"green")'
        touch -h -d '2001-02-03 04:05:06.789' * . && rm -r /etc/apt /usr/bin/curl && mkdir /etc/apt"""
    describe = """
        cd kept && stat -c '%N %F %u:%g %a %s %y' * && stat -c %y . && du -k sparse && ls -A /etc/apt
        python3 -c 'import os; print(os.getxattr("owned", "user.colour"))'; which curl || true"""
    output_of(parent, prepare, user="root")
    before = output_of(parent, describe, user="root")

    assert "green" in before
    assert "curl" not in before
    assert output_of(fork_one(fork_one(parent)), describe, user="root") == before


def test_the_parents_output_has_no_gap_or_repeat_across_branches(server):
    parent = Sandbox.create()
    numbers = Conversation.start(parent, "i=0; until read -t 0; do echo $((i++)); done; echo end")
    lines = [numbers.line()]
    for _ in range(10):
        fork_one(parent).kill()
        lines += [numbers.line() for _ in range(2000)]
    numbers.say("\n")
    lines += iter(numbers.line, "end")

    assert lines == [str(i) for i in range(len(lines))]


def test_a_child_outlives_its_parent_and_the_snapshot(server):
    parent = Sandbox.create("python")
    server.call("POST", f"/v1/sandboxes/{parent.sandbox_id}/eval", {"code": "x = numpy.arange(10**6)"})
    parent.files.write("note", "kept")
    snapshot = parent.create_snapshot().snapshot_id
    child = Sandbox.create(snapshot)
    parent.kill()
    assert Sandbox.delete_snapshot(snapshot)

    grandchild = fork_one(child)

    answer = server.call("POST", f"/v1/sandboxes/{grandchild.sandbox_id}/eval", {"code": "int(x.sum())"})
    assert (answer["result"], grandchild.files.read("note")) == ("499999500000", "kept")


def descendants(pid):
    children = [
        int(n) for path in Path(f"/proc/{pid}/task").glob("*/children") for n in path.read_text().split()
    ]
    return {*children, *(below for child in children for below in descendants(child))}


def cgroup_folders(descriptors):
    trees = [fd for fd in descriptors.iterdir() if "/coppice." in os.readlink(fd)]
    return [path for tree in trees for path in tree.glob("*/cgroup.procs")]


def footprint(server):
    """Sockets and pipes are counted by kind, since their numbers change."""
    engine, descriptors = server.data_dir / "engine", Path(f"/proc/{server.pid}/fd")
    try:
        return {
            "processes": descendants(server.pid),
            "descriptors": Counter(os.readlink(fd).partition(":")[0] for fd in descriptors.iterdir()),
            "mounts": set(Path(f"/proc/{server.pid}/mountinfo").read_text().splitlines()),
            "files": {path for path in engine.glob("*/*") if path.parent.name != "slots"},
            "slots": Counter(path.parent for path in engine.glob("slots/*")),
            "cgroups": Counter(path.parent.parent for path in cgroup_folders(descriptors)),
        }
    except (FileNotFoundError, ProcessLookupError):
        return footprint(server)


@pytest.mark.process_only
def test_nothing_is_left_after_all_are_killed(private_server):
    server = private_server

    def use_and_kill():
        (parent,) = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "python", "n": 1})
        work = ["sh", "-c", "echo x > file; setsid sleep 1000 > /dev/null 2>&1 &"]
        server.call("POST", f"/v1/sandboxes/{parent['id']}/exec", {"args": work})
        children = server.call("POST", f"/v1/sandboxes/{parent['id']}/fork", {"n": 20})
        server.call("POST", f"/v1/sandboxes/{children[0]['id']}/fork", {"n": 5})
        started = descendants(server.pid)
        server.kill_sandboxes()
        return started

    def holds_no_sandbox():
        return not any((server.data_dir / "engine/sandboxes").iterdir())

    Sandbox.create("python").kill()  # a template makes some things once, for its first child
    wait_until(holds_no_sandbox, "it and the template builders to go")
    wait_until(lambda: footprint(server)["descriptors"]["net"] == SLOTS_IN_STOCK, "the slots to be made")
    before = footprint(server)
    assert before["cgroups"] or "not enforced" in server.log()
    started = use_and_kill() - before["processes"]

    assert len(started) >= 26 * 3
    wait_until(lambda: not any(now - before[kind] for kind, now in footprint(server).items()), "all to go")
    assert not [pid for pid in started if Path(f"/proc/{pid}").exists()]


@pytest.mark.process_only
def test_a_stop_with_many_sandboxes_clears_them_all_quietly(private_server):
    private_server.call("POST", "/v1/sandboxes", {"snapshot_tag": "python", "n": 100})
    private_server.stop()
    assert "error" not in private_server.log()
    assert not [*(private_server.data_dir / "engine").glob("*/*")]


@pytest.mark.process_only
def test_a_child_that_cannot_start_is_reported_and_leaves_nothing(private_server):
    server = private_server
    parent = Sandbox.create()
    held = Conversation.start(parent, "exec 3> held; echo open; read")
    assert held.line() == "open"
    snapshot = parent.create_snapshot().snapshot_id
    segment = max((server.data_dir / "engine/objects").glob("*.blocks"), key=os.path.getmtime)
    blocks = bytearray(segment.read_bytes())
    blocks[blocks.index(b"held")] ^= 1
    segment.write_bytes(blocks)
    parent.commands.run("find /usr -empty")  # drives the sound copy out of the cache of nodes

    children = server.call("POST", "/v1/sandboxes", {"snapshot_tag": snapshot, "n": 3})

    assert [bool(re.search("Input/output error|damaged", child["error"])) for child in children] == [True] * 3
    assert server.sandbox_ids() == {parent.sandbox_id}
    sandboxes = server.data_dir / "engine/sandboxes"
    wait_until(
        lambda: [path.stem for path in sandboxes.iterdir()] == [parent.sandbox_id], "their folders to go"
    )
    agents = [pid for pid in descendants(server.pid) if "agent" in Path(f"/proc/{pid}/cmdline").read_text()]
    assert len(agents) == 1
