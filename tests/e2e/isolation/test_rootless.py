"""An ordinary user with a subordinate ID range can serve, fork and branch."""

import os
import re
import shutil
import stat

import pytest
from e2b import SandboxException, Template
from e2b_code_interpreter import Sandbox

from building import build
from files.test_diff import check_random_edits
from files.test_stored_files import check_branches_in_motion, check_generations
from forking import Conversation, carried_scenarios, fork_one, install, output_of, start_scenario
from images import Image, busybox_layer
from isolation.test_nesting import start_counting
from support import BINARY, NOBODY
from web import fetch, start_web_server

pytestmark = pytest.mark.any_engine


@pytest.fixture
def start_as_ordinary_user(ordinary_cache, scratch, start_server):
    """Under root, becomes `nobody`, with ID ranges and a /dev/fuse of a private mount namespace."""

    def start(
        id_ranges="nobody:200000:65536\n", prefix=(), listen="127.0.0.1:0", fuse_mode=0o666, **variables
    ):
        if os.geteuid() != 0:
            return start_server(env=variables)
        home = scratch / "home"
        home.mkdir()
        (scratch / "ranges").write_text(id_ranges)
        for path in (scratch, home):
            os.chown(path, NOBODY, NOBODY)
        os.mknod(scratch / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
        (scratch / "fuse").chmod(fuse_mode)
        become_nobody = (
            f"mount --bind {scratch}/fuse /dev/fuse && "
            f"mount --bind {scratch}/ranges /etc/subuid && mount --bind {scratch}/ranges /etc/subgid && "
            f'exec setpriv --reuid {NOBODY} --regid {NOBODY} --clear-groups "$@"'
        )
        return start_server(
            home / "data",
            listen=listen,
            binary=shutil.copy(BINARY, scratch),
            env={"COPPICE_CACHE": str(ordinary_cache)} | variables,
            prefix=[*prefix, "unshare", "--mount", "sh", "-c", become_nobody, "sh"],
        )

    return start


def test_an_ordinary_user_forks_a_live_sandbox(start_as_ordinary_user):
    server = start_as_ordinary_user()
    parent = Sandbox.create("python")
    parent.run_code("kept = numpy.arange(5)")
    install(parent, "counter")
    counter = Conversation.start(parent, "exec ./counter")
    before = counter.ask("1")

    grandchild = fork_one(fork_one(parent))

    assert (server.data_dir / "lineage.db").stat().st_uid != 0
    assert counter.within(grandchild).ask("0") == before
    assert grandchild.run_code("kept.tolist()").text == "[0, 1, 2, 3, 4]"
    assert output_of(grandchild, "sudo id -u") == "0\n"
    assert fetch(server, start_web_server(grandchild), tls=True).status == 200


def refusal_without_root(server, program, scenario):
    if program == "carried_seccomp":
        return "only to a server that runs as root"
    running_tracee = re.search("^blocked.*not_seized|^computing|one_loop|only_the_main_thread", scenario)
    if program == "carried_tracers" and running_tracee and "not enforced by cgroups" in server.log():
        return "no cgroup v2 freezer"
    return None


@pytest.mark.process_only
@pytest.mark.timeout(900)
def test_an_ordinary_user_carries_every_kind_of_state(start_as_ordinary_user):
    server = start_as_ordinary_user()
    failures = {}
    for program, scenario in carried_scenarios():
        source = Sandbox.create("base")
        try:
            running = start_scenario(source, program, scenario)
            if refusal := refusal_without_root(server, program, scenario):
                with pytest.raises(SandboxException, match=refusal):
                    fork_one(source)
                assert running.ask("") == "passed"
            else:
                grandchild = fork_one(fork_one(source))
                assert running.ask("") == running.within(grandchild).ask("") == "passed"
        except (AssertionError, SandboxException) as failure:
            failures[scenario] = str(failure)
        server.kill_sandboxes()
    assert not failures, "\n".join(map(str, failures.items()))


@pytest.mark.process_only
def test_an_ordinary_user_carries_a_bubblewrapped_command(start_as_ordinary_user):
    start_as_ordinary_user()
    running = start_counting(Sandbox.create("base"), "agent")
    identity = running.ask("")
    assert running.within(fork_one(fork_one(running.sandbox))).ask("") == identity


def test_an_ordinary_user_pauses_and_resumes_across_a_restart(start_as_ordinary_user):
    server = start_as_ordinary_user()
    sandbox = Sandbox.create("python")
    sandbox.run_code("kept = open('note', 'w').write('written')")
    sandbox.pause()
    server.restart()

    assert sandbox.connect().run_code("kept").text == "7"
    sandbox.pause(mode="filesystem")
    assert sandbox.connect().files.read("note") == "written"


def test_a_missing_id_range_is_named_with_its_remedy(start_as_ordinary_user):
    if os.geteuid() != 0:
        pytest.skip("only root can take the ranges away")
    with pytest.raises(Exception, match=r"/etc/subuid gives nobody no range.*usermod --add-subuids"):
        start_as_ordinary_user(id_ranges="")


def test_a_closed_fuse_device_is_named_with_its_remedy(start_as_ordinary_user):
    if os.geteuid() != 0:
        pytest.skip("only root can close it")
    with pytest.raises(Exception, match=r"/dev/fuse cannot be opened.*chmod 666"):
        start_as_ordinary_user(fuse_mode=0o600)


@pytest.mark.process_only
@pytest.mark.parametrize(
    ("restriction", "remedy"),
    [
        ("exec setpriv --bounding-set -sys_admin", "lacks CAP_SYS_ADMIN.*; run it as full root"),
        (
            "exec unshare -r sh -c 'echo 0 > /proc/sys/user/max_net_namespaces; exec \"$@\"' sh",
            "user.max_net_",
        ),
    ],
)
def test_a_missing_privilege_is_named_at_start_up(start_server, restriction, remedy):
    if os.geteuid() != 0:
        pytest.skip("only root has these privileges to lose")
    with pytest.raises(Exception, match=remedy):
        start_server(prefix=["sh", "-c", f'{restriction} "$@"', "sh"])


@pytest.mark.process_only
def test_an_ordinary_user_keeps_random_changes_to_files(start_as_ordinary_user):
    start_as_ordinary_user()
    check_generations(seed=200, branches=20)
    check_branches_in_motion(seed=201, branches=8)


def test_an_ordinary_user_has_diffs_usage_and_sql(start_as_ordinary_user):
    server = start_as_ordinary_user()
    check_random_edits(server, seed=202, rounds=4)
    [sandbox] = server.sandbox_ids()
    assert server.call("GET", f"/v1/sandboxes/{sandbox}/usage")["private_bytes"] > 0
    sql = "SELECT id FROM nodes WHERE state = 'running' AND measured_at"
    assert server.call("POST", "/v1/sql", {"sql": sql})["rows"] == [[sandbox]]


def test_an_ordinary_user_builds_a_template_from_an_image(start_as_ordinary_user, scratch):
    Image(busybox_layer()).save(scratch / "image.tar")
    (scratch / "copied").write_text("copied\n")
    start_as_ordinary_user(COPPICE_ARCHIVES=str(scratch), HOME=str(scratch / "home"))
    template = Template(file_context_path=scratch).from_image("oci-archive:image.tar").copy("copied", "./")
    sandbox = Sandbox.create(build(template.run_cmd("id -un >>copied")).name)
    assert output_of(fork_one(sandbox), "cat copied") == "copied\nuser\n"


def test_an_ordinary_user_serves_files(start_as_ordinary_user):
    start_as_ordinary_user()
    source = Sandbox.create("base")
    source.files.write("w/file", "old")
    child = fork_one(source)
    watcher = child.files.watch_dir("w")
    for size in (17_000_000, 3):
        child.files.write("w/file", bytes(size), metadata={"size": str(size)})
        info = fork_one(child).files.get_info("w/file")
        assert (info.size, info.owner, info.metadata) == (size, "user", {"size": str(size)})
    assert "write" in {event.type.value for event in watcher.get_new_events()}
    child.files.remove("w")
    assert (child.files.exists("w"), source.files.read("w/file")) == (False, "old")
