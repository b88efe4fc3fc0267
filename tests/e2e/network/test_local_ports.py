"""A sandbox's own programs reach envd and the interpreter at localhost."""

import json
import shlex

import pytest
from e2b import Template, wait_for_url
from e2b_code_interpreter import Sandbox

import wire
from building import build, output
from forking import SOURCES, Conversation, fork_one
from storage import roll_back

pytestmark = [pytest.mark.any_engine, pytest.mark.core]

ENVD, INTERPRETER = 49983, 49999
MIB = 1 << 20
CLIENT = f"python3 -c {shlex.quote((SOURCES / 'local_client.py').read_text())}"
JSON_TYPE = {"Content-Type": "application/json"}


def request(port, line, body=None, headers=None, address="127.0.0.1"):
    method, path = line.split()
    if isinstance(body, dict):
        body, headers = json.dumps(body), JSON_TYPE | (headers or {})
    return {
        "port": port,
        "address": address,
        "method": method,
        "path": path,
        "body": body,
        "headers": headers,
    }


def execute(code, **options):
    return request(INTERPRETER, "POST /execute", {"code": code}, **options)


def start(script, headers=None):
    body = wire.shell(script).decode("latin-1")
    return request(ENVD, f"POST {wire.START}", body, wire.STREAM_TYPE | (headers or {}))


def run_client(sandbox, *arguments, user="user"):
    return json.loads(output(sandbox, f"{CLIENT} {shlex.join(arguments)}", user=user, cwd="/", timeout=0))


def ask(sandbox, *requests, user="user"):
    """The status and the body of each."""
    return run_client(sandbox, "ask", json.dumps(requests), user=user)


def statuses(sandbox, *requests, user="user"):
    return [status for status, _ in ask(sandbox, *requests, user=user)]


def result_of(reply):
    assert reply[0] == 200, reply
    return next(line["text"] for line in map(json.loads, reply[1].splitlines()) if line["type"] == "result")


def identity(sandbox):
    """Its ID by envd's word, and `name` by the interpreter's."""
    envs, name = ask(sandbox, request(ENVD, "GET /envs"), execute("name"))
    return json.loads(envs[1])["E2B_SANDBOX_ID"], result_of(name)


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_the_interpreter_answers_with_the_state_that_the_sdk_sees(server, address):
    sandbox = Sandbox.create()
    sandbox.run_code("n = 6")
    health, envd_health, run, made = ask(
        sandbox,
        request(INTERPRETER, "GET /health", address=address),
        request(ENVD, "GET /health", address=address),
        execute("n *= 7; n", address=address),
        request(INTERPRETER, "POST /contexts", {"cwd": "/tmp"}, address=address),
    )
    assert (health, envd_health, result_of(run)) == ([200, '"OK"'], [204, ""], "42")
    assert sandbox.run_code("n").text == "42"
    assert json.loads(made[1])["id"] in [context.id for context in sandbox.list_code_contexts()]


def test_root_has_all_of_envd(server):
    sandbox = Sandbox.create(envs={"COLOUR": "green"})
    envs, metrics, listing, ran = ask(
        sandbox,
        request(ENVD, "GET /envs"),
        request(ENVD, "GET /metrics"),
        request(ENVD, "POST /filesystem.Filesystem/ListDir", {"path": "/etc"}),
        start("id -un > /tmp/ran; exit 3"),
        user="root",
    )
    assert json.loads(envs[1])["COLOUR"] == "green"
    assert json.loads(metrics[1])["mem_total"] > 0
    assert "passwd" in [entry["name"] for entry in json.loads(listing[1])["entries"]]
    assert wire.frames(ran[1].encode("latin-1"))[-2]["event"]["end"]["exitCode"] == 3
    assert sandbox.files.read("/tmp/ran") == "user\n"


@pytest.mark.slow
def test_large_files_pass_both_ways_and_to_a_slow_reader(server):
    """The reader outwaits the server's end of a connection that is closed after its reply."""
    script = """set -e; cd /tmp; head -c 20M /dev/urandom > sent; head -c 7M sent > part
        curl -sf -F file=@sent 'localhost:49983/files?path=/tmp/copy' > /dev/null
        curl -sf 'localhost:49983/files?path=/tmp/copy' | cmp - sent
        for size in 1 2 3 4 5 6 7; do
            head -c ${size}M sent > $size
            curl -sf -0 "localhost:49983/files?path=/tmp/$size" | (sleep 7; cmp - $size && echo same) &
        done; wait"""
    assert output(Sandbox.create(), script, user="root", timeout=0).split() == ["same"] * 7


def test_a_client_gets_without_a_token_only_what_its_user_has_anyway(server):
    created = wire.create(server, "python")
    sandbox = Sandbox.connect(created["sandboxID"])

    def requests(headers=None):
        return [
            request(ENVD, "GET /health"),
            request(INTERPRETER, "GET /health"),
            request(ENVD, "GET /envs", headers=headers),
            request(ENVD, "GET /metrics", headers=headers, address="::1"),
            execute("1", headers=headers, address="::ffff:127.0.0.1"),
            request(ENVD, "GET /files?path=/etc/shadow&username=root", headers=headers),
            request(ENVD, "POST /process.Process/List", {}, headers),
        ]

    everything = [204, 200, 200, 200, 200, 200, 200]
    assert statuses(sandbox, *requests(), user="root") == everything
    assert statuses(sandbox, *requests(), user="user") == [204, 200, 200, 200, 200, 401, 401]
    assert statuses(sandbox, *requests(), user="nobody") == [204, 200, 401, 401, 401, 401, 401]
    token = {"X-Access-Token": created["envdAccessToken"]}
    assert statuses(sandbox, *requests(token), user="nobody") == everything

    assert run_client(sandbox, "leave_early") == 204
    assert not sandbox.files.exists("/planted")


def test_a_request_acts_on_its_own_sandbox_whatever_it_carries(server):
    created = wire.create(server, "python")
    other, sandbox = Sandbox.connect(created["sandboxID"]), Sandbox.create()
    for each, name in (other, "other"), (sandbox, "own"):
        each.run_code(f"name = '{name}'")
        each.files.write("/tmp/name", name)
    sandbox.commands.run("python3 -m http.server 8000 -d /tmp", background=True)
    keys = wire.api_key(server) | {"Authorization": f"Bearer {server.key}"}
    disguises = [
        keys | {"Host": server.address},
        keys | wire.signed_for(created),
        wire.signed_for(created, INTERPRETER),
        wire.signed_for(created) | {"Host": other.get_host(ENVD)},
        {"Host": sandbox.get_host(8000)},
        {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": "8000"},
        {"Host": sandbox.get_host(49982)},
    ]
    elsewhere = ["/", "/name", "/v1/sandboxes", "/v2/sandboxes", "/v1/ws", "/ws", f"{server.url}/v1/tree"]
    for headers in disguises:
        file, name, *rest = ask(
            sandbox,
            request(ENVD, "GET /files?path=/tmp/name", headers=headers),
            execute("name", headers=headers),
            *(
                request(port, f"GET {to}", headers=headers)
                for port in (ENVD, INTERPRETER)
                for to in elsewhere
            ),
            user="root",
        )
        assert (file, result_of(name)) == ([200, "own"], "own")
        assert {status for status, _ in rest} <= {400, 404}, rest

    signed = "GET /files?" + other.download_url("/tmp/name").partition("?")[2]
    assert ask(sandbox, request(ENVD, signed), user="root") == [[200, "own"]]
    borrowed = [request(ENVD, "GET /files?path=/tmp/name", headers=each) for each in disguises]
    assert set(statuses(sandbox, request(ENVD, signed), *borrowed)) == {401}


def test_a_web_page_in_the_sandbox_is_refused(server):
    foreign = {"Origin": "http://site.test"}
    rebound = {"Origin": "http://site.test:49999", "Host": "site.test:49999"}
    requests = (
        execute("1", headers=foreign),
        execute("1", headers=rebound),
        request(ENVD, "GET /files?path=/etc/hosts", headers=foreign),
    )
    assert statuses(Sandbox.create(), *requests, user="root") == [403, 403, 403]


def test_a_sandbox_has_limits_and_leaves_no_rows(server):
    sandbox = Sandbox.create()
    assert run_client(sandbox, "crowd") == [32, 8]
    large = request(INTERPRETER, "POST /execute", headers={"Content-Length": str(MIB + 1)})
    assert statuses(sandbox, large, start("exit 77"), execute("1"), user="root") == [413, 200, 200]

    def rows(path, query):
        return server.call("POST", path, {"sql": query})["rows"]

    assert not rows("/v1/sql", "SELECT 1 FROM commands WHERE exit_code = 77")
    assert not rows(
        "/v1/audit", f"SELECT 1 FROM audit WHERE target = '{sandbox.sandbox_id}' AND action = 'POST /execute'"
    )


def test_the_ports_follow_forks_pauses_and_rollbacks(server):
    source = Sandbox.create()
    source.run_code("name = 'first'")
    assert identity(source) == (source.sandbox_id, "first")
    snapshot = source.create_snapshot()
    child = fork_one(source)
    ask(child, execute("name = 'child'"))
    ask(source, execute("name = 'second'"))
    assert identity(child) == (child.sandbox_id, "child")
    assert identity(source) == (source.sandbox_id, "second")

    child.pause()
    assert identity(child.connect()) == (child.sandbox_id, "child")
    assert roll_back(server, source, snapshot).status == 200
    assert identity(source) == (source.sandbox_id, "first")


def test_open_connections_stay_up_in_the_source_and_are_cut_in_a_child(server):
    source = Sandbox.create()
    source.commands.run("head -c 32M /dev/zero > /tmp/large")
    client = Conversation.start(source, f"exec {CLIENT} hold", user="root")
    assert client.line() == "ready"
    child, resumed = fork_one(source), fork_one(source)
    resumed.pause()
    cut = {"idle": "cut", "download": "cut", "closed": 200, "half sent": "cut", "waiting": "cut", "new": 200}
    for each in child, resumed.connect():
        assert json.loads(client.within(each).ask("")) == cut
    whole = {"idle": 204, "download": 32 * MIB, "closed": 200, "half sent": 200, "waiting": 200, "new": 200}
    assert json.loads(client.ask("")) == whole


def test_busy_clients_neither_fail_a_capture_nor_undo_a_pause(server):
    sandbox = Sandbox.create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    loop = "while :; do curl -s localhost:49983/envs -o /tmp/envs localhost:49983/metrics; done > /dev/null"
    for _ in range(3):
        sandbox.commands.run(loop, background=True, timeout=0)
    for _ in range(5):
        fork_one(sandbox).kill()
        sandbox.pause()
        assert sandbox.get_info().state == "paused"
        sandbox.connect()
    assert statuses(sandbox, request(ENVD, "GET /envs")) == [200]


def test_a_build_can_wait_for_the_interpreter_and_use_it(server):
    fetch = "curl -sf localhost:49983"
    warm = 'curl -sf localhost:49999/execute -d \'{"code": "warmed = 7"}\''
    template = (
        Template()
        .from_template("python")
        .run_cmd(f"{fetch}/metrics && {fetch}/files?path=/etc/hostname -o /fetched", user="root")
        .run_cmd(f"! {fetch}/files?path=/etc/hostname -H 'X-Access-Token;'", user="user")
        .set_start_cmd(f"{warm} && touch /tmp/warm", wait_for_url("http://localhost:49999/health"))
    )
    ready = Template().from_template(build(template).name).set_ready_cmd("test -e /tmp/warm")
    sandbox = Sandbox.create(build(ready).name)
    assert sandbox.files.read("/fetched") == sandbox.files.read("/etc/hostname")
    assert result_of(ask(sandbox, execute("warmed"))[0]) == "7"


def test_a_template_with_no_interpreter_can_serve_its_port(server):
    template = (
        Template()
        .from_base_image()
        .run_cmd("mkdir /tmp/site && printf mine > /tmp/site/health")
        .set_start_cmd(
            "python3 -m http.server 49999 -d /tmp/site", wait_for_url("http://localhost:49999/health")
        )
    )
    child = fork_one(Sandbox.create(build(template).name))
    assert child.run_code("6 * 7").text == "42"
    replies = ask(child, request(INTERPRETER, "GET /health"), request(ENVD, "GET /health"))
    assert replies == [[200, "mine"], [204, ""]]
