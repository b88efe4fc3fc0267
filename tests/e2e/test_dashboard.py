"""The dashboard in headless Chromium, against the real server."""

import shlex
import shutil
from itertools import combinations

import pytest
from e2b import Sandbox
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


def sign_in(page, server):
    page.goto(server.dashboard_url)
    expect(page.get_by_role("status")).to_have_text("Live")


def node(page, node_id):
    return page.locator(f'.node[data-id="{node_id}"]')


def screen(page):
    return page.locator("#terminal .xterm-rows")


def test_the_tree_grows_and_changes_live(page, private_server):
    sign_in(page, private_server)
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    assert private_server.key not in page.url

    parent = Sandbox.create()
    expect(node(page, parent.sandbox_id)).to_have_attribute("data-look", "running")
    expect(page.get_by_text("No sandboxes yet")).to_be_hidden()

    doomed, spared = parent.fork(count=2)
    expect(page.locator("#totals")).to_contain_text("1 snapshot · 3 running")
    assert (
        node(page, spared.sandbox_id).bounding_box()["x"] > node(page, parent.sandbox_id).bounding_box()["x"]
    )

    doomed.kill()
    expect(node(page, doomed.sandbox_id)).to_have_attribute("data-look", "ended")
    shapes = [node(page, each.sandbox_id).locator("path").get_attribute("d") for each in (doomed, spared)]
    assert shapes[0] != shapes[1]

    spared.pause()
    expect(node(page, spared.sandbox_id)).to_have_attribute("data-look", "paused")
    expect(page.locator("#totals")).to_contain_text("1 running · 1 paused")
    spared.connect()
    expect(node(page, spared.sandbox_id)).to_have_attribute("data-look", "running")


def test_selecting_a_sandbox_shows_its_earlier_and_live_output_alone(page, server):
    first, second = Sandbox.create(), Sandbox.create()
    first.commands.run("echo earlier-in-first")
    second.commands.run("echo only-in-second")
    sign_in(page, server)

    node(page, first.sandbox_id).dispatch_event("click")
    expect(screen(page)).to_contain_text("earlier-in-first")
    first.commands.run("echo live-in-first ✓")
    expect(screen(page)).to_contain_text("live-in-first ✓")

    node(page, second.sandbox_id).press("Enter")
    expect(screen(page)).to_have_text("only-in-second")
    page.go_back()
    expect(screen(page)).to_contain_text("live-in-first")
    assert screen(page).inner_text().split() == ["earlier-in-first", "live-in-first", "✓"]


def test_markup_in_metadata_and_output_stays_text(page, server):
    sandbox = Sandbox.create(metadata={"name": MARKUP, MARKUP: "value"})
    sandbox.commands.run(f"echo {shlex.quote(MARKUP)}")
    page.goto(f"{server.dashboard_url}&node={sandbox.sandbox_id}")
    expect(page.locator("#facts dd", has_text=MARKUP)).to_be_visible()
    expect(page.locator("#facts dt", has_text=MARKUP)).to_be_visible()
    expect(screen(page)).to_contain_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)


def test_markup_in_a_name_stays_text(page, server):
    """The APIs refuse such a name, so it is put in on the way to the page."""

    def rename_base(route):
        route.connect_to_server().on_message(lambda text: route.send(text.replace('"base"', f'"{MARKUP}"')))

    page.route_web_socket("**/v1/ws*", rename_base)
    sign_in(page, server)
    page.locator('.node[data-look="template"]', has_text=MARKUP).press("Enter")
    expect(page.locator("#title")).to_have_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)


def test_a_hundred_siblings_fit_on_screen_and_each_can_be_clicked(page, private_server):
    sign_in(page, private_server)
    children = private_server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": 100})
    expect(page.locator(".brood")).to_have_text("100 running")

    shapes = page.locator('.node[data-look="running"] path')
    boxes = shapes.evaluate_all("all => all.map(shape => shape.getBoundingClientRect().toJSON())")
    view = page.locator("#tree").evaluate("tree => tree.getBoundingClientRect().toJSON()")
    assert len(boxes) == 100
    for box in boxes:
        assert box["width"] >= 10
        assert view["left"] < box["left"] < box["right"] < view["right"]
        assert view["top"] < box["top"] < box["bottom"] < view["bottom"]
    for a, b in combinations(boxes, 2):
        assert abs(a["x"] - b["x"]) > a["width"] or abs(a["y"] - b["y"]) > a["height"]

    node(page, children[57]["id"]).click()
    expect(page.locator("#details")).to_contain_text(children[57]["id"])


def test_the_view_pans_zooms_and_fits_again(page, server):
    sign_in(page, server)
    shape = page.locator('.node[data-look="template"] path').first
    expect(shape).to_be_visible()
    fitted = shape.bounding_box()

    page.mouse.move(10, 80)
    page.mouse.down()
    page.mouse.move(110, 80)
    page.mouse.up()
    assert shape.bounding_box()["x"] == pytest.approx(fitted["x"] + 100, abs=1)
    page.mouse.wheel(0, -300)
    page.wait_for_function(
        "([shape, width]) => shape.getBoundingClientRect().width > 1.2 * width",
        arg=[shape.element_handle(), fitted["width"]],
    )
    page.get_by_role("button", name="Fit").click()
    assert shape.bounding_box() == pytest.approx(fitted, abs=1)


def test_the_page_reconnects_after_a_restart(page, private_server):
    before = Sandbox.create()
    sign_in(page, private_server)
    expect(node(page, before.sandbox_id)).to_have_attribute("data-look", "running")

    private_server.stop()
    expect(page.get_by_role("status")).to_have_text("Reconnecting")
    private_server.start()
    after = Sandbox.create()
    expect(node(page, after.sandbox_id)).to_have_attribute("data-look", "running")
    expect(node(page, before.sandbox_id)).to_have_attribute("data-look", "ended")
    expect(page.get_by_role("status")).to_have_text("Live")


@pytest.mark.parametrize("fragment", ["", "#key=e2b_0bad"])
def test_without_the_key_the_page_says_how_to_sign_in(page, server, fragment):
    page.goto(f"{server.url}/{fragment}")
    expect(page.get_by_text("This page needs the server's key")).to_be_visible()
    expect(page.locator(".node")).to_have_count(0)

    sign_in(page, server)
    expect(page.locator(".node").first).to_be_attached()
