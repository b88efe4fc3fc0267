"""The newest SDK's routes and fields, read through its own generated client where it has no method."""

import importlib
import os
import re
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import e2b.api.client.api
import pytest
from e2b import BuildException, Sandbox, SandboxException, Template
from e2b.api.client import AuthenticatedClient, models

from building import announce, build, control, new_name, output
from forking import fork_one
from storage import edit_lineage
from support import wait_until
from web import connect, exchange, fetch
from wildcard import run_client
from wire import create, signed_for

GENERATED = Path(e2b.api.client.api.__file__).parent
PYTHON_1 = Path(sys.prefix).parent / "clients/python-1.11/bin/python"
pytestmark = [pytest.mark.core, pytest.mark.usefixtures("server")]


def ask(server, operation, *arguments, **options):
    module = next(GENERATED.glob(f"*/{operation}.py"))
    call = importlib.import_module(f"{e2b.api.client.api.__name__}.{module.parent.name}.{operation}")
    with AuthenticatedClient(server.url, server.key, prefix="", auth_header_name="X-API-Key") as client:
        reply = call.sync_detailed(*arguments, client=client, **options)
    assert reply.status_code < 300, reply.content
    return reply.parsed


def test_every_route_of_the_sdk_is_served_but_for_volumes_and_secrets(server):
    found = (
        re.search(r'"method": "(\w+)",\s*"url": f?"(.*?)"', each.read_text())
        for each in GENERATED.glob("*/*.py")
    )
    routes = [(each[1].upper(), re.sub("{.*?}", "gone", each[2])) for each in found if each]
    assert len(routes) > 50
    replies = {route: control(server, *route) for route in routes}
    missing = [
        path
        for (_, path), reply in replies.items()
        if reply.status in (405, 501) or b"unknown route" in reply.body
    ]
    assert {path.split("/")[1] for path in missing} == {"volumes", "secrets"}


def test_an_unknown_field_is_ignored_unless_it_is_a_known_one_misspelled(server):
    sandbox = create(server, later=1, network={"later": [True]})
    listing = server.request(
        "POST", "/filesystem.Filesystem/ListDir", {"path": "/", "later": 1}, signed_for(sandbox)
    )
    assert listing.status == 200
    for fields in {"allowInternetAccess": False}, {"network": {"deny_out": ["0.0.0.0/0"]}}:
        reply = control(server, "POST", "/v2/sandboxes", {"templateID": "base", **fields})
        assert reply.status == 400 and "is not a known field; " in reply.json()["message"]


def test_templates_and_their_builds_are_listed_in_every_state(server):
    name = new_name()
    first = build(Template().from_base_image(), f"{name}:old", cpu_count=1, max_cpu_count=1)
    assert Template.get_info(name).default_build is None
    second = build(Template().from_base_image(), name, memory_mb=256, max_memory_mb=512)
    with pytest.raises(BuildException):
        build(Template().from_base_image().run_cmd("false"), name)
    announce(server, name)

    info = Template.get_info(first.template_id)
    assert (info.names, info.build_status, info.default_build.build_id) == (
        [name],
        "waiting",
        second.build_id,
    )
    assert info.default_build.max_memory_mb == 512
    pages = Template.list_builds(name, limit=3)
    builds = pages.next_items() + pages.next_items()
    assert [(each.status, each.tags) for each in builds] == [
        ("waiting", []),
        ("error", []),
        ("ready", ["default"]),
        ("ready", ["old"]),
    ]
    assert not pages.has_next
    for filters in {"tags": ["old", "none"]}, {"statuses": ["ready", "building"], "tags": ["old"]}:
        assert [each.build_id for each in Template.list_builds(name, **filters).next_items()] == [
            first.build_id
        ]

    pages, listed = Template.list(limit=2), []
    while pages.has_next:
        listed += [(each.names[0], each.is_default) for each in pages.next_items()]
    assert listed[0] == (name, False) and listed.count(("base", True)) == 1
    assert {each.names[0] for each in ask(server, "get_default_templates")} == {
        each for each, is_stock in listed if is_stock
    }
    assert len(ask(server, "get_templates_template_id", name).builds) == 4
    with pytest.raises(SandboxException, match="at most 512 MiB"):
        Sandbox.create(name, memory_mb=640)
    with pytest.raises(SandboxException, match="at most 1 processors"):
        Sandbox.create(f"{name}:old", cpu_count=2)


def test_tags_are_counted_found_and_grouped(server):
    name = new_name()
    made = build(Template().from_base_image(), name, tags=["b", "a", "ab"])
    assert ask(server, "get_templates_template_id_tags_count", name).total == 3
    assert [ask(server, "get_templates_template_id_tags_exists", name, tag=tag).exists for tag in "ac"] == [
        True,
        False,
    ]
    [assignment] = ask(server, "get_templates_template_id_tags_tag_assignments", name, "ab").data
    assert str(assignment.build_id) == made.build_id
    options = {"search": "a", "tags_limit": 1, "sort": models.GetTemplatesTemplateIDTagsGroupsSort.NAME_DESC}
    page = ask(server, "get_templates_template_id_tags_groups", name, **options)
    last = ask(server, "get_templates_template_id_tags_groups", name, tags_cursor=page.next_cursor, **options)
    assert ([each.tag for each in page.tags + last.tags], last.next_cursor) == (["ab", "a"], None)


def test_a_builds_log_is_read_in_either_direction_and_by_level(server):
    made = build(Template().from_base_image().run_cmd("seq 3"), min_free_disk_mb=1, skip_cache=True)

    def messages(**options):
        reply = ask(
            server,
            "get_templates_template_id_builds_build_id_logs",
            made.template_id,
            made.build_id,
            **options,
        )
        return [each.message for each in reply.logs]

    assert {"1", "2", "3"} <= set(messages())
    assert messages(direction=models.LogsDirection.BACKWARD, limit=2) == messages()[:-3:-1]
    assert [message[:11] for message in messages(level=models.LogLevel.WARN)] == ["A disk size"]
    assert messages(cursor=2**50) == []


def test_a_record_outlasts_its_sandbox(server):
    sandbox = Sandbox.create()
    running = ask(server, "get_unstable_sandboxes_sandbox_id_record", sandbox.sandbox_id)
    sandbox.kill()
    ended = ask(server, "get_unstable_sandboxes_sandbox_id_record", sandbox.sandbox_id)
    assert (running.template_id, running.started_at) == (ended.template_id, ended.started_at)
    assert not running.stopped_at and ended.stopped_at >= ended.started_at


def test_a_paused_sandbox_is_kept_as_long_as_its_retention_says(private_server):
    def hours_left(sandbox):
        expires_at = ask(private_server, "get_sandboxes_sandbox_id", sandbox.sandbox_id).expires_at
        return expires_at and round((expires_at - datetime.now(UTC)) / timedelta(hours=1))

    made = create(private_server, pausedRetentionSeconds=3600)
    sandbox = Sandbox.connect(made["sandboxID"])
    longer, lasting = fork_one(sandbox), fork_one(sandbox)
    lasting.set_paused_retention(None)
    assert hours_left(sandbox) is None
    for each in sandbox, longer, lasting:
        each.pause()
    longer.set_paused_retention(7200)
    assert [hours_left(each) for each in (sandbox, longer, lasting)] == [1, 2, None]

    private_server.stop()
    aging = "UPDATE node SET resumption = json_set(resumption, '$.expires_at_ms', 1) WHERE id = ?"
    edit_lineage(private_server, aging, sandbox.sandbox_id)
    private_server.start()
    wait_until(lambda: sandbox.sandbox_id not in private_server.sandbox_ids())
    assert [hours_left(each) for each in (longer, lasting)] == [2, None]
    assert hours_left(longer.connect()) is None
    longer.pause()
    assert hours_left(longer) == 2


@pytest.mark.parametrize("exposes", [True, False])
def test_servers_on_loopback_alone_can_be_hidden(server, exposes):
    sandbox = Sandbox.connect(create(server, network={"exposeLocalhostPorts": exposes})["sandboxID"])
    hosts = {8001: "127.0.0.1", 8002: "::1", 8003: "0.0.0.0", 8004: "::"}
    for port, host in hosts.items():
        running = sandbox.commands.run(
            f"python3 -um http.server -b {host} {port} 2>/dev/null", background=True
        )
        next(iter(running))
    child = fork_one(sandbox)
    child.pause()
    for each in sandbox, child.connect():
        hidden = 200 if exposes else 502
        assert [fetch(server, each, port=port).status for port in hosts] == [hidden, hidden, 200, 200]


def test_envd_gives_the_environment_and_the_usage(server):
    sandbox = create(server, envVars={"A": "é"})
    env = server.request("GET", "/envs", None, signed_for(sandbox)).json()
    assert (env["A"], env["E2B_SANDBOX_ID"]) == ("é", sandbox["sandboxID"])
    usage = server.request("GET", "/metrics", None, signed_for(sandbox)).json()
    assert 0 < usage["mem_used"] < usage["mem_total"] == usage["mem_total_mib"] << 20
    for path in "/envs", "/metrics":
        assert server.request("GET", path, None, signed_for(sandbox) | {"X-Access-Token": "no"}).status == 401


def compose(server, made, sources, destination):
    body = {"source_paths": sources, "destination": destination}
    return server.request("POST", "/files/compose", body, signed_for(made))


@pytest.mark.parametrize("destination", ["parts/new/whole", "parts/1", "link/2"])
def test_composing_joins_files_and_removes_them(server, destination):
    made = create(server)
    sandbox = Sandbox.connect(made["sandboxID"])
    parts = {"parts/1": os.urandom(9_000_000), "parts/2": b"", "parts/3": b"end"}
    sandbox.files.write_files([{"path": path, "data": data} for path, data in parts.items()])
    sandbox.commands.run("ln -s parts link")
    assert compose(server, made, list(parts), destination).json()["path"] == f"/home/user/{destination}"
    assert sandbox.files.read(destination, format="bytes") == b"".join(parts.values())
    assert output(sandbox, "find parts -type f -user user | wc -l; find parts -type f | wc -l") == "1\n1"


@pytest.mark.parametrize(
    ("sources", "destination", "status"),
    [
        (["a", "gone"], "b", 404),
        (["a", "/etc"], "b", 400),
        (["a"], "/etc", 400),
        ([], "b", 400),
        (["a"], "/proc/b", 403),
    ],
)
def test_a_composition_that_fails_changes_nothing(server, sources, destination, status):
    made = create(server)
    sandbox = Sandbox.connect(made["sandboxID"])
    sandbox.files.write("a", "kept")
    assert compose(server, made, sources, destination).status == status
    assert output(sandbox, "ls; cat a") == "a\nkept"


FIRST_GENERATION = """
from e2b_code_interpreter import Sandbox
sandbox = Sandbox("python")
sandbox.run_code("x = 41")
[listed] = [each.sandbox_id for each in Sandbox.list() if each.sandbox_id == sandbox.sandbox_id]
again = Sandbox.connect(listed)
print(again.run_code("x + 1").text, again.commands.run("echo ok").stdout, sandbox.sandbox_id)
print(again.run_code("2", context=again.create_code_context()).text, Sandbox(secure=True).sandbox_id)
"""


@pytest.mark.slow
def test_the_interpreters_first_sdk_works_and_its_secret_stays_one(server):
    value, ok, secret_id, in_context, secure_id = run_client(server, PYTHON_1, "-c", FIRST_GENERATION).split()
    assert (value, ok, in_context, "-" in secure_id) == ("42", "ok", "2", False)
    plain_id, _, secret = secret_id.partition("-")
    with connect(server) as connection:
        for label in plain_id, f"{plain_id}-{'0' * 32}", f"{secure_id}-{secret}":
            assert exchange(connection, f"49999-{label}.sbx.localhost", "/contexts").status == 401
    assert output(Sandbox.connect(secret_id), "echo $E2B_SANDBOX_ID") == plain_id
    trail = str(server.call("POST", "/v1/audit", {"sql": "SELECT * FROM audit"})["rows"])
    assert plain_id in trail and secret not in trail
