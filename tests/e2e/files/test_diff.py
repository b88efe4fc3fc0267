"""A sandbox's changed files and its usage."""

import json
import os
import random
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

from lineage.test_lineage import create, post
from lineage.test_sql import query
from storage import stored
from support import wait_until

pytestmark = pytest.mark.any_engine

# What the sandbox itself sees below /tmp/work, to hold the diff against.
SURVEY = """
import hashlib, json, os, stat
found = {}
for folder, folders, files in os.walk("/tmp/work"):
    for path in (os.path.join(folder, name) for name in folders + files):
        mode = os.lstat(path).st_mode
        body = open(path, "rb").read() if stat.S_ISREG(mode) else b""
        found[path] = [mode, os.readlink(path) if stat.S_ISLNK(mode) else hashlib.md5(body).hexdigest()]
print(json.dumps(found))
"""
EDITS = [
    "echo {n} > {a}",
    "echo {n} >> {a}",
    "mkdir -p {a} && echo {n} > {a}/x",
    "rm -rf {a}",
    "rm -rf {a}; mkdir {a}",
    "mv -T {a} {b}",
    "mv -T {a} {b}",
    "chmod 750 {a}",
    "ln -sfnT nowhere{n} {a}",
    "touch -h {a}",
]


def shell(server, sandbox, script, **options):
    reply = post(server, sandbox, "exec", args=["sh", "-ec", script], **options)
    assert reply["exit_code"] == 0, reply
    return reply["stdout"]


def child_after(server, script):
    """A fork whose parent is gone, so that nothing else keeps the parent's files."""
    parent = create(server)
    shell(server, parent, f"mkdir /tmp/work; cd /tmp/work; {script}")
    child = post(server, parent, "fork")[0]["id"]
    server.call("DELETE", f"/v1/sandboxes/{parent}")
    return child


def diff(server, sandbox):
    return server.call("GET", f"/v1/sandboxes/{sandbox}/diff")


def changes(server, sandbox):
    reply = diff(server, sandbox)
    assert not reply["truncated"]
    return {change["path"]: change["change"] for change in reply["changes"]}


def request_file(server, sandbox, path):
    return server.request("GET", f"/v1/sandboxes/{sandbox}/diff?path={quote(path)}")


def file_diff(server, sandbox, name):
    return request_file(server, sandbox, f"/tmp/work/{name}").json()


def check_random_edits(server, seed, rounds):
    chance = random.Random(seed)

    def place():
        return "/".join(chance.choices("abc", k=chance.randint(1, 3)))

    def edits():
        steps = (chance.choice(EDITS).format(n=chance.randrange(3), a=place(), b=place()) for _ in range(20))
        return "; ".join(f"({step}) 2>/dev/null || true" for step in steps)

    def survey():
        return json.loads(post(server, sandbox, "exec", args=["python3", "-c", SURVEY])["stdout"])

    def expected():
        now = survey()
        return {
            path: "added" if path not in start else "deleted" if path not in now else "modified"
            for path in start | now
            if start.get(path) != now.get(path)
        }

    sandbox = child_after(server, f"mkdir -p a/a a/b b/a c; echo old | tee a/a/a a/c b/a/c c/b; {edits()}")
    start = survey()
    assert changes(server, sandbox) == {}
    for turn in range(rounds):
        shell(server, sandbox, edits(), cwd="/tmp/work")
        wanted = expected()
        assert changes(server, sandbox) == wanted
        if turn % 4 == 3:
            snapshot = post(server, sandbox, "branch")["id"]
            shell(server, sandbox, edits(), cwd="/tmp/work")
            post(server, sandbox, "rollback", snapshot_tag=snapshot)
            server.call("DELETE", f"/v1/snapshots/{snapshot}")
        elif turn % 4:
            post(server, sandbox, "pause")
            assert changes(server, sandbox) == wanted
            post(server, sandbox, "resume")
        assert changes(server, sandbox) == wanted


@pytest.mark.parametrize("seed", range(2))
def test_the_diff_matches_the_sandbox_through_edits_pauses_and_rollbacks(server, seed):
    check_random_edits(server, seed, rounds=12)


def test_changes_come_in_order_with_their_type_and_size(server):
    sandbox = child_after(server, "mkdir old; echo 1 | tee old/in same edited mode")
    script = "rm -r old; echo 1 > same; echo 2 > edited; chmod +x mode; ln -s /etc link; mkfifo pipe"
    shell(server, sandbox, script, cwd="/tmp/work")
    assert [tuple(change.values()) for change in diff(server, sandbox)["changes"]] == [
        ("/tmp/work/edited", "modified", "file", 2),
        ("/tmp/work/link", "added", "symlink", 4),
        ("/tmp/work/mode", "modified", "file", 2),
        ("/tmp/work/old", "deleted", "directory", 0),
        ("/tmp/work/old/in", "deleted", "file", 2),
        ("/tmp/work/pipe", "added", "other", 0),
    ]


@pytest.mark.skipif(os.geteuid() != 0, reason="in rootless mode the write changes only one name")
@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ("echo 2 > one", dict.fromkeys(["one", "two", "a/b/three"], "modified")),
        ("chmod 600 two", dict.fromkeys(["one", "two", "a/b/three"], "modified")),
        ("echo 2 > one; rm one", {"one": "deleted", "two": "modified", "a/b/three": "modified"}),
        ("echo 2 > new; mv new one", {"one": "modified"}),
        ("ln one new", {"new": "added"}),
        ("rm two", {"two": "deleted"}),
    ],
)
def test_a_change_shows_under_all_of_a_files_names(server, edit, expected):
    sandbox = child_after(
        server, "mkdir -p a/b; echo 1 | tee one a/other; ln one two; ln one a/b/three; ln a/other a/twin"
    )
    shell(server, sandbox, edit, cwd="/tmp/work")
    diff = f"/v1/sandboxes/{sandbox}/diff"
    wait_until(lambda: not server.call("GET", diff)["truncated"], "the image's folders to be cached", 100)
    for _ in "before a fork", "after it":
        assert changes(server, sandbox) == {f"/tmp/work/{name}": kind for name, kind in expected.items()}
        assert ("\n+2\n" in file_diff(server, sandbox, "a/b/three")["diff"]) == edit.startswith(
            "echo 2 > one"
        )
        post(server, sandbox, "fork")


def test_diffs_and_measurements_survive_a_sandbox_that_keeps_changing(server):
    def watch(path):
        statuses = set()
        while not done.is_set():
            statuses.add(server.request("GET", f"/v1/sandboxes/{sandbox}/{path}").status)
        return statuses

    sandbox, done = child_after(server, "mkdir a; seq 1000 > a/b"), threading.Event()
    churn = "while :; do rm -rf a; mkdir -p a/c; seq 999 > a/b; mv a/c a/d; rm -r a; mkfifo a; done"
    shell(server, sandbox, f"({churn}) </dev/null >/dev/null 2>&1 &", cwd="/tmp/work")
    with ThreadPoolExecutor() as pool:
        watchers = [pool.submit(watch, path) for path in ("diff", "diff?path=/tmp/work/a/b", "usage")]
        try:
            for action in ["pause", "resume"] * 3 + ["pause"]:
                post(server, sandbox, action)
        finally:
            done.set()
    listed, single, measured = (watcher.result() for watcher in watchers)
    assert listed == single == {200}
    assert measured <= {200, 409}


def test_text_diffs_apply_to_the_parents_files(server, tmp_path):
    before = "seq 100 > long; echo bye > gone; printf 'a\\r\\nb' > 'é \"x\"'; : > empty"
    after = "sed -i s/^5/five/ long; rm gone; echo hi > new; printf 'a\\r\\nc' > 'é \"x\"'; echo 1 > empty"
    sandbox = child_after(server, before)
    shell(server, sandbox, after, cwd="/tmp/work")
    patched, wanted = tmp_path / "patched", tmp_path / "wanted"
    for folder, script in ((patched, before), (wanted, f"{before}; {after}")):
        folder.mkdir()
        subprocess.run(["sh", "-ec", script], cwd=folder, check=True)
    for path in changes(server, sandbox):
        text = request_file(server, sandbox, path).json()["diff"]
        subprocess.run(["patch", "-s", "--binary", "-p3"], input=text.encode(), cwd=patched, check=True)
    assert subprocess.run(["diff", "-r", patched, wanted], check=False).returncode == 0
    assert file_diff(server, sandbox, "new") == {
        "path": "/tmp/work/new",
        "change": "added",
        "binary": False,
        "truncated": False,
        "diff": "--- /dev/null\n+++ b/tmp/work/new\n@@ -0,0 +1 @@\n+hi\n",
    }


def test_what_has_no_text_diff_says_why(server):
    sandbox = child_after(server, "echo 1 | tee same mode")
    script = (
        r"printf 'a\0' > nul; printf '\351' > latin; seq 300000 > large; truncate -s 1T huge; chmod +x mode"
    )
    shell(server, sandbox, f"{script}; mkdir folder; mkfifo pipe", cwd="/tmp/work")
    for name, outcome in {
        "nul": ("added", True, False),
        "latin": ("added", True, False),
        "large": ("added", False, True),
        "huge": ("added", True, True),
        "folder": ("added", False, False),
        "pipe": ("added", False, False),
        "mode": ("modified", False, False),
        "same": ("unchanged", False, False),
    }.items():
        reply = file_diff(server, sandbox, name)
        assert (reply["change"], reply["binary"], reply["truncated"], reply["diff"]) == (*outcome, ""), name


def test_no_link_or_path_leads_to_the_host(server, tmp_path):
    (tmp_path / "note").write_text("only on the host")
    sandbox = child_after(server, "true")
    shell(server, sandbox, f"ln -s {tmp_path} folder; ln -s {tmp_path}/note file", cwd="/tmp/work")
    assert set(changes(server, sandbox)) == {"/tmp/work/folder", "/tmp/work/file"}
    assert f"\n+{tmp_path}/note\n" in file_diff(server, sandbox, "file")["diff"]
    for path in ("/tmp/work/folder/note", f"{tmp_path}/note"):
        assert request_file(server, sandbox, path).status == 404
    for path in ("/..", "/../work", "/tmp/../tmp", "/.", "tmp", "", "/", "/" + "x" * 300, "/x" * 3000):
        assert request_file(server, sandbox, path).status == 400, path
    assert server.request("GET", f"/v1/sandboxes/{sandbox}/diff?file=/tmp").status == 400
    assert server.request("GET", "/v1/sandboxes/nothing/diff").status == 404


def test_too_many_or_too_deep_changes_are_marked(server):
    wide, deep = create(server), create(server)
    shell(server, wide, "seq 10001 | xargs touch")
    reply = diff(server, wide)
    assert (len(reply["changes"]), reply["truncated"]) == (10_000, True)
    shell(server, deep, f"mkdir -p {'d/' * 1100}; touch last")
    reply = diff(server, deep)
    assert (reply["changes"][-1]["path"], reply["truncated"]) == ("/home/user/last", True)


@pytest.mark.process_only
def test_a_paused_sandbox_has_its_diff_after_a_restart_and_leaves_nothing_behind(private_server):
    server = private_server
    sandbox, crashed = child_after(server, "echo one > note"), child_after(server, "echo 1 > other")
    for turn in range(6):
        shell(server, sandbox, f"echo {turn} > /tmp/work/note")
        post(server, sandbox, "pause")
        post(server, sandbox, "resume")
    post(server, sandbox, "pause")
    post(server, crashed, "pause")
    post(server, crashed, "resume")
    server.kill()
    server.start()

    assert stored(server, "baselines") == {sandbox}
    assert file_diff(server, sandbox, "note")["diff"].endswith("\n-one\n+5\n")
    assert server.request("GET", f"/v1/sandboxes/{sandbox}/usage").status == 409
    server.call("DELETE", f"/v1/sandboxes/{sandbox}")
    server.stop()
    assert stored(server, "baselines") == stored(server, "objects") == set()


@pytest.mark.process_only
def test_usage_tells_private_from_shared_and_reaches_the_lineage(server):
    def usage(sandbox):
        return server.call("GET", f"/v1/sandboxes/{sandbox}/usage")

    parent = create(server, "python")
    post(server, parent, "eval", code="ballast = numpy.ones(64 << 20, 'u1')")
    child = post(server, parent, "fork", n=2)[0]["id"]
    fresh = usage(child)
    assert fresh["private_bytes"] < 16 << 20 < 64 << 20 < fresh["shared_bytes"]
    code = """import subprocess, time
ballast += 1
open('/tmp/large', 'wb').write(bytes(8 << 20))
sleeper = subprocess.Popen(['sleep', '100'])
end = time.process_time() + 0.2
while time.process_time() < end: pass"""
    post(server, child, "eval", code=code)
    used = usage(child)
    assert used["shared_bytes"] < 64 << 20 < used["private_bytes"]
    assert 8 << 20 <= used["disk_bytes"] - fresh["disk_bytes"] < 9 << 20
    assert used["processes"] == fresh["processes"] + 1 == 3
    assert used["cpu_ms"] >= fresh["cpu_ms"] + 150

    server.call("DELETE", f"/v1/sandboxes/{child}")
    sql = "SELECT private_bytes > 64 << 20, cpu_ms >= 150, lifetime_ms >= 200 FROM nodes WHERE id = ?"
    assert query(server, sql, [child])["rows"] == [[1, 1, 1]]
    sql = "SELECT 1 FROM nodes WHERE id = ? AND private_bytes + shared_bytes > 64 << 20 AND measured_at"
    wait_until(lambda: server.sql(sql, parent), "a round to measure the parent, unasked")
