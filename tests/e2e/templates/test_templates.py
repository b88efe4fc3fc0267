"""Template builds through the official SDK."""

import asyncio
import hashlib
import os
import socket
import sys
import tarfile
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import AsyncTemplate, BuildException, Sandbox, Template, wait_for_file, wait_for_port

from building import announce, build, build_directly, control, new_name, output, upload_path
from harness import fork_through_sdk, wait_until
from images import entry, hard_link, symlink, tar
from storage import engine_folder
from wildcard import run_client

pytestmark = pytest.mark.any_engine

STAMP = "cat /proc/sys/kernel/random/uuid >>"
COUNTER = """
import http.server, itertools, uuid
born, counts = uuid.uuid4().hex, itertools.count(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{born} {next(counts)}".encode())
http.server.HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""


@pytest.fixture
def context(tmp_path):
    (tmp_path / "src/deep").mkdir(parents=True)
    (tmp_path / "src/a.txt").write_text("a")
    (tmp_path / "src/deep/bé c.txt").write_text("b")
    (tmp_path / "src/link").symlink_to("a.txt")
    (tmp_path / "counter.py").write_text(COUNTER)
    return tmp_path


def counter_template(context):
    return (
        Template(file_context_path=context)
        .from_base_image()
        .copy("counter.py", "counter.py")
        .set_start_cmd("sleep 0.3; python3 counter.py", wait_for_port(8000))
    )


def labelled(label):
    return Template().from_base_image().set_envs({"LABEL": label})


def label_of(name):
    return output(Sandbox.create(name), "echo $LABEL")


def test_user_workdir_and_variables_become_the_defaults_of_all_descendants(server):
    template = (
        Template()
        .from_base_image()
        .set_envs({"APP": "/srv/app", "ODD": 'a "b" `c` $(d) \\$e \\ 5$'})
        .set_user("ada")
        .set_workdir("$APP")
        .set_workdir("work")
        .set_envs({"PATH": "$HOME/tools:$PATH"})
        .run_cmd("mkdir ~/tools && ln -s /bin/pwd ~/tools/where && where >ran")
        .run_cmd("whoami >/as-root", user="root")
    )
    info = build(template)
    first = Sandbox.create(info.name)
    assert first.get_info().template_id == info.template_id
    (child,) = fork_through_sdk(first, 1)
    first.pause()
    for sandbox in (child, first.connect()):
        assert output(sandbox, "whoami; where; cat ran /as-root").split() == [
            "ada",
            "/srv/app/work",
            "/srv/app/work",
            "root",
        ]
        assert output(sandbox, 'printf %s "$ODD"') == 'a "b" `c` $(d) $e \\ 5$'
        assert [each.path for each in sandbox.files.list("")] == ["/srv/app/work/ran"]
        assert sandbox.files.write("note", "x").path == "/home/ada/note"
        assert output(sandbox, "stat -c %U ~/note . /srv").split() == ["ada", "ada", "root"]
        assert output(sandbox, "whoami; pwd", user="user", cwd="/tmp").split() == ["user", "/tmp"]


def test_copy_follows_the_rules_for_files_folders_and_patterns(server, context):
    large = os.urandom(5 << 20)
    (context / "large").write_bytes(large)
    (context / "rootfs/bin").mkdir(parents=True)
    (context / "rootfs/bin/tool").write_text("t")
    template = (
        Template(file_context_path=context)
        .from_base_image()
        .copy("src", "tree")
        .copy("src/*.txt", "/matched")
        .copy("src/a.txt", "/new/renamed", user="root", mode=0o600)
        .copy("src/a.txt", "/slash/")
        .copy("src/a.txt", "/tmp")
        .copy("large", "large", gzip=False)
        .copy("rootfs", "/", user="root:user")
    )
    sandbox = Sandbox.create(build(template).name)
    assert output(sandbox, "cat tree/link tree/deep/* /matched/a.txt /slash/a.txt /tmp/a.txt") == "abaaa"
    assert output(sandbox, "readlink tree/link /bin; ls /matched").split() == ["a.txt", "usr/bin", "a.txt"]
    assert output(sandbox, "stat -c %U:%G /new/renamed tree tree/deep/* /usr/bin/tool").split() == [
        "root:root",
        "user:user",
        "user:user",
        "root:user",
    ]
    assert output(sandbox, "stat -c %a /new/renamed /tmp").split() == ["600", "1777"]
    assert output(sandbox, "sha256sum <large").split()[0] == hashlib.sha256(large).hexdigest()


def test_what_the_start_command_warmed_is_running_in_every_child(server, context):
    name = build(counter_template(context)).name
    first, second = (output(Sandbox.create(name), "curl -s localhost:8000") for _ in range(2))
    assert first == second
    assert first.endswith(" 1")


def test_a_template_starts_from_another_and_inherits_its_start_command(server, context):
    parent = build(counter_template(context)).name
    child = build(Template().from_template(parent).run_cmd("sed -i s/count.1./count\\(7\\)/ counter.py")).name
    control(server, "DELETE", f"/templates/{parent}")
    assert output(Sandbox.create(child), "curl -s localhost:8000").endswith(" 7")


def test_a_template_from_python_has_its_interpreter_running(server):
    sandbox = Sandbox.create(build(Template().from_template("python").set_workdir("/work")).name)
    assert output(sandbox, "readlink /proc/$(pgrep -o python)/cwd") == "/work"
    assert output(sandbox, "grep -c numpy /proc/$(pgrep -o python)/maps") != "0"


def test_steps_are_cached_until_they_or_an_earlier_one_change(server, context):
    def stamps(last="", skip_last=False, **options):
        template = Template(file_context_path=context).from_base_image().run_cmd(f"{STAMP}stamps #{context}")
        template = template.copy("src", "src").run_cmd(f"{STAMP}stamps")
        template = (template.skip_cache() if skip_last else template).run_cmd(f"{STAMP}stamps {last}")
        info = build(template, **options)
        return output(Sandbox.create(info.name), "cat stamps").split(), info.log

    def unchanged(**options):
        return [old == new for old, new in zip(first, stamps(**options)[0], strict=True)]

    first, _ = stamps()
    again, log = stamps()
    assert again == first
    assert "CACHED [2/4] COPY src src" in log
    assert unchanged(last="# edited") == [True, True, False]
    assert unchanged(skip_last=True) == [True, True, False]
    (context / "src/a.txt").write_text("edited")
    assert unchanged() == [True, False, False]
    assert unchanged(skip_cache=True) == [False, False, False]


def test_the_log_arrives_while_a_step_runs(private_server):
    server = private_server
    path = announce(server)
    step = {"type": "RUN", "args": ["seq 3; printf 'bad \\xff\\n' >&2; sleep 600"]}
    control(server, "POST", f"/v2{path}", {"steps": [step]})

    def complete():
        status = control(server, "GET", f"{path}/status?logsOffset=2").json()
        return status if len(status["logEntries"]) >= 4 else None

    status = wait_until(complete)
    assert status["status"] == "building"
    assert sorted(line["message"] for line in status["logEntries"]) == ["1", "2", "3", "bad \ufffd"]


def test_a_flood_of_output_is_cut_and_a_background_process_does_not_hold_a_step(server):
    log = build(
        Template().from_base_image().run_cmd("sleep 600 & yes $(seq 900) | head -c 5M"), skip_cache=True
    ).log
    assert "The log is full, so further output is left out" in log
    assert sum(map(len, log)) < 3 << 20


@pytest.mark.parametrize(
    ("extend", "message"),
    [
        (lambda t: t.run_cmd("echo oops >&2; exit 3"), r"\[2/2\] RUN echo oops.*: exit status 3: oops"),
        (lambda t: t.run_cmd("true", user="nobody9"), r"\[2/2\] RUN true: unknown user 'nobody9'"),
        (lambda t: t.set_workdir("/etc/passwd/x"), r"\[2/2\] WORKDIR /etc/passwd/x: exit status 1: mkdir"),
        (lambda t: t.set_user("a b"), r"\[2/2\] USER a b: .*cannot name a user"),
        (lambda t: t.set_envs({"A=B": "c"}), r"\[2/2\] ENV A=B: .*cannot name an environment variable"),
        (
            lambda t: t.set_start_cmd("echo no port; exit 4", wait_for_file("/never")),
            r"\[finalize\]: the start command failed: exit status 4: no port",
        ),
    ],
)
def test_a_failed_step_names_itself_and_leaves_the_old_template(server, extend, message):
    old, fresh = build(labelled("old")).name, new_name()
    roots = server.sql("SELECT id FROM nodes WHERE kind = 'template'")
    for name in (old, fresh):
        with pytest.raises(BuildException, match=message):
            build(extend(labelled("new")), name)
    assert not Template.exists(fresh)
    assert server.sql("SELECT id FROM nodes WHERE kind = 'template'") == roots
    wait_until(lambda: not list(engine_folder(server).glob("sandboxes/b*")), "the builders to go")
    assert label_of(old) == "old"


def test_tags_move_between_builds_and_a_build_goes_with_its_last(server):
    name = new_name()
    one, two = build(labelled("one"), f"{name}:v1"), build(labelled("two"), name, tags=["v2", "default"])
    assert one.template_id == two.template_id
    assert Template.assign_tags(f"{name}:v1", ["stable"]).build_id == one.build_id
    assert {tag.tag: tag.build_id for tag in Template.get_tags(one.template_id)} == {
        "v1": one.build_id,
        "stable": one.build_id,
        "v2": two.build_id,
        "default": two.build_id,
    }
    names = [name, f"{name}:stable", two.template_id, f"{name}:{one.build_id}"]
    assert [label_of(each) for each in names] == ["two", "one", "two", "one"]

    survivor = Sandbox.create(f"{name}:v1")
    Template.assign_tags(name, "stable")
    Template.remove_tags(name, "v1")
    assert label_of(f"{name}:stable") == "two"
    assert not Template.exists(f"{name}:{one.build_id}")
    assert output(fork_through_sdk(survivor, 1)[0], "echo $LABEL") == "one"
    assert control(server, "DELETE", f"/templates/{name}").status == 204
    assert not Template.exists(name)


def test_an_upload_stays_on_tls_if_the_client_came_by_it(server, context):
    client = """
import httpx, os
from e2b import Template
Template.build(Template(file_context_path=".").from_base_image().copy("src", "src", force_upload=True), "tls")
address = f"https://api.{os.environ['E2B_DOMAIN']}/templates/any/files/aa"
print(httpx.get(address, headers={"X-API-Key": os.environ["E2B_API_KEY"]}).json()["url"])
"""
    assert run_client(server, sys.executable, "-c", client, cwd=context).startswith("https://api.")


def test_the_async_sdk_builds_too(server):
    template = AsyncTemplate().from_base_image().set_envs({"LABEL": "async"})
    assert label_of(asyncio.run(AsyncTemplate.build(template, new_name())).name) == "async"


def test_templates_and_cached_steps_outlast_a_crash(private_server, context):
    info = build(counter_template(context), "kept", tags=["default", "v1"])
    before = output(Sandbox.create("kept"), "curl -s localhost:8000")
    Template.build_in_background(Template().from_base_image().run_cmd("sleep 600"), "unfinished")
    private_server.kill()
    private_server.start()

    sandbox = Sandbox.create("kept:v1")
    assert output(sandbox, "curl -s localhost:8000") == before
    assert Template.get_build_status(info).status.value == "ready"
    assert not Template.exists("unfinished")
    root = "SELECT kind, name, parent_id FROM nodes WHERE id = (SELECT root_id FROM nodes WHERE id = ?)"
    assert wait_until(lambda: private_server.sql(root, sandbox.sandbox_id)) == [("template", "kept", None)]
    assert "CACHED [1/1] COPY counter.py counter.py" in build(counter_template(context)).log


@pytest.mark.process_only
def test_a_damaged_cache_is_rebuilt_and_a_running_build_does_not_delay_a_stop(private_server):
    build(labelled("cached"))
    slow = Template.build_in_background(Template().from_base_image().run_cmd("echo busy; sleep 600"), "slow")
    wait_until(lambda: "busy" in [entry.message for entry in Template.get_build_status(slow).log_entries])
    private_server.stop()
    for marker in (private_server.data_dir / "builds/steps").iterdir():
        (private_server.data_dir / "engine/snapshots" / marker.suffix[1:] / "state").write_text("damaged")
    private_server.start()
    info = build(labelled("cached"))
    assert any("cannot be used" in line for line in info.log)
    assert label_of(info.name) == "cached"


@pytest.mark.parametrize(
    ("archive", "message"),
    [
        (tar(entry("../escaped", b"x")), "could leave the archive's root"),
        (tar(symlink("out", "/etc"), entry("out/escaped", b"x")), "written through the link 'out'"),
        (tar(hard_link("stolen", "../../etc/shadow")), "could leave the archive's root"),
        (tar(symlink("out", "/etc"), hard_link("stolen", "out/shadow")), "through the link 'out'"),
        (tar(entry("disk", type=tarfile.BLKTYPE)), "only files, folders and links"),
        (entry("bomb", size=9 << 30)[0].tobuf(), "exceed the limit of 8 GiB"),
        (tar(entry("cut", b"x" * 5000))[:2000], "Truncated"),
        (b"not an archive" * 100, "read the archive"),
    ],
    ids=["dots", "symlink", "hard link", "both links", "device", "size", "cut short", "garbage"],
)
def test_a_bad_archive_fails_its_step(server, archive, message):
    files_hash = uuid.uuid4().hex
    assert server.request("PUT", upload_path(server, files_hash), archive, {}).status == 200
    status = build_directly(
        server, {"steps": [{"type": "COPY", "args": [".", "/app"], "filesHash": files_hash}]}
    )
    assert status["reason"]["step"] == "1"
    assert message in status["reason"]["message"]


def test_an_upload_that_breaks_off_leaves_nothing(server):
    uploads = server.data_dir / "builds/uploads"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        head = f"PUT {upload_path(server, 'bb01')} HTTP/1.1\r\nHost: x\r\nContent-Length: 99\r\n\r\n"
        connection.sendall(f"{head}half".encode())
        wait_until(lambda: list(uploads.glob("u*")), "the draft")
    wait_until(lambda: not list(uploads.glob("u*")), "the draft to go")
    assert control(server, "GET", "/templates/any/files/bb01").json()["present"] is False


def test_a_full_cache_drops_what_was_used_longest_ago(scratch, start_server):
    uploads = scratch / "data/builds/uploads"
    uploads.mkdir(parents=True)
    for number in range(2048):
        path = uploads / f"{number:x}.u{number:020}"
        path.touch()
        os.utime(path, (number, number))
    server = start_server(scratch / "data")
    assert control(server, "GET", "/templates/any/files/0").json()["present"]
    assert server.request("PUT", upload_path(server, "ffff"), b"new", {}).status == 200
    present = [control(server, "GET", f"/templates/any/files/{name}").json()["present"] for name in "012"]
    assert present == [True, False, True]
    wait_until(lambda: not list(uploads.glob("1.*")), "the file to go")


def test_builds_of_one_name_may_run_at_once(server):
    name = new_name()
    template = labelled("same").run_cmd(f"{STAMP}stamp #{name}")
    with ThreadPoolExecutor() as pool:
        builds = list(pool.map(lambda skip: build(template, name, skip_cache=skip), [False, True] * 3))
    (tag,) = Template.get_tags(name)
    assert tag.build_id in [each.build_id for each in builds]
    assert label_of(name) == "same"


def test_an_upload_needs_the_address_that_was_signed_for_it(server):
    signed = upload_path(server, "aa01")
    for path in (
        signed.replace("aa01", "aa02", 1),
        signed.replace("expires=", "expires=9"),
        signed.split("?")[0],
    ):
        assert server.request("PUT", path, b"x", {}).status == 401
    assert control(server, "GET", "/templates/any/files/aa02").json()["present"] is False
    assert control(server, "GET", "/templates/any/files/..%2Flock").status == 400


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"steps": [{"type": "VOLUME", "args": ["/v"]}]}, "must be RUN, COPY"),
        ({"steps": [{"type": "ENV", "args": ["A", "1", "B"]}]}, "step 1: ENV takes names and values"),
        ({"steps": [{"type": "RUN"}]}, "step 1: RUN takes a command"),
        ({"steps": [{"type": "COPY", "args": ["a", "b"]}]}, "hexadecimal"),
        ({"steps": [{"type": "COPY", "args": ["a", "b", "", "u+q"], "filesHash": "a"}]}, "octal"),
        ({"steps": [{"type": "RUN", "args": ["true"]}] * 257}, "at most 256 steps"),
        ({"fromImage": "e2bdev/base", "fromTemplate": "base"}, "not from both"),
        ({"fromImage": "e2bdev/base", "fromImageRegistry": {"type": "aws"}}, "not supported"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_cause(server, recipe, message):
    reply = control(server, "POST", f"/v2{announce(server)}", recipe)
    assert reply.status in (400, 413)
    assert message in reply.json()["message"]


def test_a_name_must_be_well_formed_and_free(server):
    taken = new_name()
    Sandbox.create().create_snapshot(name=taken)
    for name, status in [
        ("base", 400),
        ("python:v2", 400),
        ("a b", 400),
        ("a:", 400),
        (":a", 400),
        (taken, 409),
    ]:
        assert control(server, "POST", "/v3/templates", {"name": name}).status == status, name
    assert control(server, "DELETE", "/templates/base").status == 400
    assert control(server, "DELETE", f"/templates/{taken}").status == 204
    with pytest.raises(BuildException, match=r"\[base\] FROM missing: there is no such template"):
        build(Template().from_template("missing"))
