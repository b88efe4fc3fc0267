"""A web page cannot drive the server, whether under its own name or by pointing that name at the server."""

import shutil
import subprocess

import pytest
from playwright.sync_api import sync_playwright

import wire
from harness import BINARY
from web import PORT, web_sandbox

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "a" * 22 + "==",
}
TRY_THE_SERVER = """async ([url, key]) => {
    const body = '{"snapshot_tag": "base"}';
    await fetch(`${url}/v1/sandboxes`, {method: "POST", mode: "no-cors", body}).catch(() => {});
    return {
        rest: await fetch(`${url}/v1/tree`, {headers: {Authorization: `Bearer ${key}`}})
            .then((reply) => reply.status, () => "blocked"),
        socket: await new Promise((resolve) => {
            const socket = new WebSocket(`${url.replace("http", "ws")}/v1/ws?key=${key}`);
            socket.onopen = () => resolve("open");
            socket.onerror = () => resolve("refused");
        }),
    };
}"""


@pytest.fixture(scope="module")
def site(server):
    sandbox = web_sandbox()
    yield sandbox
    sandbox.kill()


@pytest.fixture
def surfaces(server, site):
    """A request that succeeds on each surface: its target, its headers and the first label of its host."""
    connect = f"/sandboxes/{site.sandbox_id}/connect"
    sandbox = server.request("POST", connect, {"timeout": 300}, wire.api_key(server)).json()
    bearer = {"Authorization": f"Bearer {server.key}"}
    return {
        "dashboard": ("/", {}, "api"),
        "health": ("/health", {}, "api"),
        "native": ("/v1/tree", bearer, "api"),
        "metrics": ("/metrics", bearer, "api"),
        "socket": ("/v1/ws", bearer | UPGRADE, "api"),
        "control plane": ("/v2/sandboxes", wire.api_key(server), "api"),
        "daemon": ("/health", {}, f"49983-{site.sandbox_id}"),
        "interpreter": ("/contexts", wire.signed_for(sandbox, 49999), "api"),
        "signed file": (site.download_url("/etc/passwd").removeprefix(server.url), {}, "api"),
        "legacy": ("/file?path=/etc/passwd", {}, "49982-{sandboxID}-{clientID}".format(**sandbox)),
        "port by name": ("/", {}, f"{PORT}-{site.sandbox_id}"),
        "port by header": ("/", wire.addressed_to(sandbox, PORT), "api"),
    }


def open_surfaces(server, surfaces, domain, cause="", **more):
    """The names of those that answer. The others must give 403, and the cause."""
    answered = set()
    for name, (target, headers, label) in surfaces.items():
        reply = server.request("GET", target, headers=headers | more | {"Host": f"{label}.{domain}"})
        if reply.status in (101, 200, 204):
            answered.add(name)
        else:
            assert (reply.status, cause in reply.json()["message"]) == (403, True), name
    return answered


def answers_to(server, host):
    return server.request("GET", "/health", headers={"Host": host}).status == 200


def test_no_surface_answers_to_a_strangers_name(server, surfaces):
    assert open_surfaces(server, surfaces, "sbx.localhost") == set(surfaces)
    assert open_surfaces(server, surfaces, "stranger.test:7862", "stranger.test: add it to --hosts") == set()


@pytest.mark.parametrize(
    "origin",
    ["http://stranger.test", "null", "", "http://8000-other.sbx.localhost", "http://api.sbx.localhost:1"],
)
def test_only_what_is_meant_for_other_sites_takes_their_origin(server, surfaces, origin):
    answered = open_surfaces(server, surfaces, "sbx.localhost", "Origin", Origin=origin)
    assert answered == {"signed file", "legacy", "port by name", "port by header"}


def test_names_that_no_stranger_can_own_need_no_setting(server):
    for host in (
        "127.0.0.1",
        "192.0.2.7:80",
        "[::1]:7862",
        "LocalHost:1",
        "localhost.",
        "a.localhost",
        "coppice:7862",
    ):
        assert answers_to(server, host), host
        own_page = {"Host": host, "Origin": f"https://{host}"}
        assert server.request("GET", "/health", headers=own_page).status == 200
    for host in (
        "localhost.a.test",
        "a.notlocalhost",
        "127.0.0.1.a.test",
        "a.test.",
        "a.test:1.localhost",
        "1.2.3",
    ):
        assert not answers_to(server, host), host


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (b"Host: localhost\r\nhost: a.test", b"more than one Host"),
        (b'Host: a"b.localhost', b"neither a name"),
    ],
)
def test_a_malformed_host_is_named(server, lines, cause):
    with wire.dial(server) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n%s\r\n\r\n" % lines)
        reply = wire.read_to_end(connection)
    assert reply.startswith(b"HTTP/1.1 400 ")
    assert cause in reply


def test_the_operator_adds_names(start_server):
    server = start_server(env={"COPPICE_HOSTS": "One.test, *.lab.test", "COPPICE_DOMAIN": "sbx.own.test:443"})
    served = ["one.test:8443", "a.lab.test", "a.b.LAB.test", "sbx.own.test", "api.sbx.own.test", "localhost"]
    others = ["a.one.test", "lab.test", "alab.test", "own.test", "asbx.own.test"]
    assert [host for host in served + others if answers_to(server, host)] == served

    server.env["COPPICE_HOSTS"] = "*"
    server.restart()
    assert all(answers_to(server, host) for host in others)
    assert server.request("GET", "/health", headers={"Origin": "http://a.test"}).status == 403


@pytest.mark.parametrize("entry", ["https://a.test", "a.test:443", "a.*.test", ".a.test", "*."])
def test_a_mistake_in_the_names_is_refused(scratch, entry):
    command = [BINARY, "serve", "--data", scratch, "--listen", "127.0.0.1:0", "--hosts", f"b.test,{entry}"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert (done.returncode, f'not "{entry}"' in done.stderr) == (2, True)


def test_a_page_in_a_browser_gets_nowhere_even_with_the_key(server, site):
    site.files.write("/tmp/raw", "HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<h1>Inside</h1>")
    rebound = f"http://stranger.test:{server.port}"
    flags = ["--host-resolver-rules=MAP stranger.test 127.0.0.1", "--no-proxy-server"]
    before = server.sandbox_ids()
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()

        def tried_from(address, target):
            page.goto(address)
            return page.evaluate(TRY_THE_SERVER, [target, server.key])

        assert tried_from(f"{server.url}/health", server.url) == {"rest": 200, "socket": "open"}
        assert tried_from(f"{rebound}/health", rebound) == {"rest": 403, "socket": "refused"}
        other_site = f"http://{site.get_host(PORT)}/raw"
        assert tried_from(other_site, server.url) == {"rest": "blocked", "socket": "refused"}
    assert server.sandbox_ids() == before
