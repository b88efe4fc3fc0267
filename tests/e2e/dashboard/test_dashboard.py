"""What surrounds the dashboard's views, in headless Chromium against the real server."""

import re
import shlex
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from browsing import MARKUP, button, cuttable_connection, fork, item, link, panel, run, start, visit

VIEWS = {"": "[role=tree]", "compare": ".wall .line", "timeline": ".lane", "sql": "td"}


def test_the_empty_page_shows_code_that_grows_a_tree(page, private_server):
    visit(page, private_server)
    expect(page.get_by_text("No sandboxes yet")).to_be_visible()
    assert private_server.key not in page.url

    snippet = page.get_by_role("figure", name="Python").locator("pre").inner_text()
    subprocess.run([sys.executable, "-c", shlex.split(snippet)[-1]], check=True)
    expect(page.get_by_role("list", name="Sandboxes")).to_have_text("6 running")
    expect(page.get_by_text("No sandboxes yet")).to_be_hidden()


def test_the_demo_button_runs_a_search_whose_scores_show_in_the_tree(page, private_server):
    visit(page, private_server)
    button(page, "Run the demo").click()
    page.get_by_role("searchbox").fill("demo=solved")
    expect(page.locator(".search")).to_have_text("1 match", timeout=120_000)

    page.get_by_role("searchbox").fill("passed=true")
    page.keyboard.press("Enter")
    expect(panel(page).get_by_title("Score")).to_contain_text("✓")
    expect(panel(page).locator(".inherited").first).to_be_attached()
    assert page.get_by_role("treeitem", name="score").count() > 5


@pytest.mark.parametrize("fragment", ["", "#key=e2b_0bad", "#key=ключ"])
def test_without_the_key_the_page_says_how_to_sign_in(page, server, fragment):
    page.goto(f"{server.url}/{fragment}")
    expect(page.get_by_text("This page needs the server's key")).to_be_visible()
    expect(page.get_by_role("treeitem")).to_have_count(0)

    page.goto(server.dashboard_url)
    expect(page.get_by_role("status")).to_have_text("Live")


def test_a_view_only_link_shows_every_view_and_offers_no_action(page, server):
    parent = start(server)
    fork(server, parent, 2)
    visit(page, server, node=parent)
    expect(button(page, "Fork")).to_be_visible()
    button(page, "View-only link").click()
    address = page.get_by_role("textbox", name="Link").input_value()
    assert server.key not in address

    watcher = page.context.new_page()
    watcher.goto(address)
    expect(watcher.get_by_text("View only")).to_be_visible()
    run(server, parent, "echo for the class; touch notes")
    expect(panel(watcher)).to_contain_text("for the class")
    expect(panel(watcher).get_by_label("Memory")).to_contain_text("iB private")
    expect(watcher.get_by_role("button", name=re.compile("Fork|Kill|Pause|demo|link"))).to_have_count(0)
    expect(link(watcher, "Terminal")).to_have_count(0)
    link(watcher, "Files").click()
    expect(panel(watcher)).to_contain_text("/home/user/notes")
    link(watcher, "Compare").click()
    expect(watcher.locator(".wall .tile")).to_have_count(2)
    expect(watcher.get_by_role("textbox", name="Command")).to_have_count(0)
    link(watcher, "Timeline").click()
    expect(watcher.locator(".lane")).to_have_count(3)
    link(watcher, "SQL").click()
    expect(link(watcher, re.compile(parent)).first).to_be_visible()


def test_the_page_reconnects_after_a_restart(page, private_server):
    before = start(private_server)
    visit(page, private_server, node=before)
    expect(item(page, before)).to_have_attribute("data-look", "running")

    private_server.stop()
    expect(page.get_by_role("status")).to_have_text("Reconnecting")
    expect(page.get_by_text("The server is out of reach")).to_be_visible()
    private_server.start()
    expect(item(page, start(private_server))).to_have_attribute("data-look", "running")
    expect(panel(page)).to_contain_text("the server stopped")
    expect(page.get_by_role("status")).to_have_text("Live")


def test_a_lost_connection_neither_loses_nor_repeats_output(page, server):
    sandbox = start(server)
    cut = cuttable_connection(page)
    visit(page, server, node=sandbox)
    run(server, sandbox, "echo before")
    expect(panel(page).locator(".line")).to_have_text(["before"])
    with cut():
        run(server, sandbox, "echo during")
        (child,) = fork(server, sandbox, 1)
    run(server, sandbox, "echo after")
    expect(panel(page).locator(".line")).to_have_text(["before", "during", "after"])
    expect(item(page, child)).to_be_attached()


def test_every_view_has_an_address_and_a_key(page, server):
    parent = start(server)
    run(server, fork(server, parent, 2)[0], "echo hello")
    visit(page, server, node=parent)
    for key, landmark in list(zip("1234", VIEWS.values(), strict=True))[::-1]:
        page.keyboard.press(key)
        expect(page.locator(landmark).first).to_be_visible()
        page.reload()
        expect(page.locator(landmark).first).to_be_visible()
    page.go_back()
    expect(link(page, "Compare")).to_have_attribute("aria-current", "page")

    page.keyboard.press("?")
    expect(page.get_by_role("dialog", name="Keyboard shortcuts")).to_be_visible()
    page.keyboard.press("Escape")
    expect(page.get_by_role("dialog")).to_have_count(0)


def test_a_senseless_address_breaks_nothing(page, server):
    visit(page, server, view="nope", node="nobody", tab="x", open="..", pins="a.b", t="soon")
    expect(panel(page)).to_contain_text("no such node")
    for name in ("Compare", "Timeline", "SQL"):
        link(page, name).click()
        expect(page).to_have_title(f"{name} · Coppice")


def test_a_link_is_not_undone_by_a_keystroke_just_before_it(page, server):
    start(server)
    visit(page, server)
    page.get_by_role("searchbox").evaluate("""search => {
        const due = [], schedule = window.setTimeout;
        window.setTimeout = (callback) => due.push(callback);
        search.value = "x";
        search.dispatchEvent(new Event("input", { bubbles: true }));
        window.setTimeout = schedule;
        location.hash = "view=sql";
        for (const callback of due) callback();
    }""")
    expect(page).to_have_title("SQL · Coppice")


def test_the_theme_follows_the_system_until_it_is_chosen(page, server):
    def expect_ground(dark):
        corner = "document.querySelector('canvas')?.getContext('2d').getImageData(0, 0, 1, 1).data[1]"
        page.wait_for_function(f"() => {corner} > 0 && {corner} {'<' if dark else '>'} 128")
        expect(page.locator("html")).to_have_css("color-scheme", "dark" if dark else "light")

    start(server)
    visit(page, server)
    expect_ground(dark=False)
    page.emulate_media(color_scheme="dark")
    expect_ground(dark=True)
    button(page, "Switch theme").click()
    expect_ground(dark=False)
    page.reload()
    expect_ground(dark=False)


def test_a_narrow_window_keeps_every_control_in_reach(page, server):
    parent = start(server, name="a long name " * 10)
    run(server, fork(server, parent, 3)[0], "seq -s, 200")
    page.set_viewport_size({"width": 380, "height": 740})
    for view, landmark in VIEWS.items():
        visit(page, server, view=view, node=parent)
        expect(page.locator(landmark).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 380
        controls = page.locator("button:visible, input:visible, select:visible, nav a")
        beyond = controls.evaluate_all(
            "all => all.filter(each => !each.closest('.sql aside'))"
            ".filter(each => each.getBoundingClientRect().right > 380).map(each => each.outerHTML)"
        )
        assert beyond == []


def test_markup_stays_text_in_every_view(page, server):
    parent = start(server, name=MARKUP, **{MARKUP: "value"})
    (child,) = fork(server, parent, 1, name=f"{MARKUP} 2")
    quoted = shlex.quote(MARKUP)
    run(server, child, f"echo {quoted} | tee {shlex.quote(MARKUP.replace('/', ''))}")
    places = [
        ({"node": child}, ["h2", ".line", "[role=treeitem]", ".figures"]),
        ({"node": child, "tab": "commands"}, [".commands"]),
        ({"node": parent, "tab": "details"}, ["dt", ".metadata dd"]),
        ({"view": "compare", "of": parent, "pins": child}, ["option", ".wall .line", ".pinned header"]),
        ({"view": "timeline", "root": parent}, [".lane title", "option"]),
        ({"view": "sql"}, ["td"]),
    ]
    for fields, selectors in places:
        visit(page, server, **fields)
        for selector in selectors:
            expect(page.locator(selector, has_text=MARKUP).first).to_be_attached()
        expect(page.locator("img, b")).to_have_count(0)

    visit(page, server, node=child, tab="files")
    page.get_by_role("link", name="<img src=x").filter(has_text="added").click()
    expect(page.locator(".diff")).to_contain_text(MARKUP)
    expect(page.locator("img, b")).to_have_count(0)
