"""What the dashboard's tests share. Its fixtures are a plugin, which conftest.py loads."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-quic"])


@pytest.fixture
def page(browser):
    """Fails the test if the page throws, breaks its content policy or reaches for another host."""
    faults = []
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or faults.append(sent.url))
        yield page
    assert faults == []


def visit(page, server, **fields):
    page.goto("about:blank")
    page.goto(server.dashboard_url + "".join(f"&{name}={value}" for name, value in fields.items()))
    expect(page.get_by_role("status")).to_have_text("Live")


def item(page, node_id):
    """A node as screen readers meet it."""
    return page.locator(f"[role=treeitem]#node-{node_id}")


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def link(scope, name):
    return scope.get_by_role("link", name=name, exact=True)


def panel(page):
    return page.get_by_role("complementary", name="Selected node")


def start(server, **metadata):
    return server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "metadata": metadata})[0]["id"]


def fork(server, source, n, **metadata):
    """The children in the tree's order, which is that in which they came up."""
    children = server.call("POST", f"/v1/sandboxes/{source}/fork", {"n": n, "metadata": metadata})
    ids = {child["id"] for child in children}
    return [node["id"] for node in server.call("GET", "/v1/tree")["nodes"] if node["id"] in ids]


def run(server, sandbox, script):
    return server.call("POST", f"/v1/sandboxes/{sandbox}/exec", {"args": ["bash", "-c", script]})["stdout"]


def kill(server, *sandboxes):
    for sandbox in sandboxes:
        server.call("DELETE", f"/v1/sandboxes/{sandbox}")


def cuttable_connection(page):
    """Relays the page's WebSocket. Returns a context in which the page cannot reach the server."""
    sockets, outage = [], []

    def relay(socket):
        if outage:
            socket.close()
        else:
            sockets.append((socket, socket.connect_to_server()))

    @contextmanager
    def cut():
        outage.append(True)
        for end in sockets.pop():
            end.close()
        expect(page.get_by_role("status")).to_have_text("Reconnecting")
        yield
        outage.clear()
        expect(page.get_by_role("status")).to_have_text("Live")

    page.route_web_socket("**/v1/ws*", relay)
    return cut
