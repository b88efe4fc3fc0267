"""The dashboard's tree. It is a canvas, so these read its outline, its selection ring and its pixels."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

from browsing import button, fork, item, panel, run, start, visit
from support import NODE_22, REPOSITORY, wait_until

PIXELS = """({x, y, width, height}) => {
  const canvas = document.querySelector('canvas');
  const {left, top} = canvas.getBoundingClientRect();
  return [...canvas.getContext('2d').getImageData(x - left, y - top, width, height).data];
}"""


def ring(page):
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
    return page.locator(".ring").bounding_box()


def place_of(page, node_id):
    page.evaluate("id => location.hash = location.hash.replace(/node=\\w+/, `node=${id}`)", node_id)
    expect_selected(page, node_id)
    return ring(page)


def middle(box):
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def expect_selected(page, node_id):
    expect(page.get_by_role("tree")).to_have_attribute("aria-activedescendant", f"node-{node_id}")


def ink(page, x, y, width, height):
    """The painted pixels of an area, without their colour."""
    data = page.evaluate(PIXELS, {"x": x, "y": y, "width": width, "height": height})
    return {index // 4 for index in range(0, len(data), 4) if min(data[index : index + 3]) < 200}


def test_the_tree_grows_live_and_shows_each_state_by_shape(page, private_server):
    parent = start(private_server)
    visit(page, private_server, node=parent)
    (child,) = fork(private_server, parent, 1)
    expect(item(page, child)).to_have_attribute("aria-level", "4")
    assert place_of(page, parent)["x"] < place_of(page, child)["x"]

    shapes = []
    for look, method, path in [
        ("paused", "POST", "/pause"),
        ("running", "POST", "/resume"),
        ("ended", "DELETE", ""),
    ]:
        private_server.call(method, f"/v1/sandboxes/{child}{path}", {} if path else None)
        expect(item(page, child)).to_have_attribute("data-look", look)
        card = ring(page)
        shapes.append(ink(page, card["x"] + 10, card["y"] + 10, 20, 20))
    assert all(len(shape) > 40 and len(shape ^ shapes[index - 1]) > 10 for index, shape in enumerate(shapes))


def test_a_node_shows_its_latest_line_and_glows_while_it_prints(page, private_server):
    sandbox = start(private_server)
    visit(page, private_server, node=sandbox, tab="details")
    expect_selected(page, sandbox)
    card = ring(page)
    halo = {"x": card["x"] + 10, "y": card["y"] + 10, "width": 20, "height": 20}
    line_end = (card["x"] + card["width"] / 2, card["y"] + card["height"] - 24, 60, 14)
    at_rest = page.evaluate(PIXELS, halo)
    assert not ink(page, *line_end)

    def glows():
        run(private_server, sandbox, r"printf 'first\n\e[32mthe latest line of output\e[0m\n'")
        return page.evaluate(PIXELS, halo) != at_rest

    wait_until(glows, "the glow")
    wait_until(lambda: page.evaluate(PIXELS, halo) == at_rest, "the glow to fade")
    assert ink(page, *line_end)
    page.mouse.move(*middle(card))
    expect(page.get_by_role("tooltip").locator("code")).to_have_text("the latest line of output")


def test_a_big_fan_out_folds_into_counts_and_unfolds(page, private_server):
    parent = start(private_server)
    children = fork(private_server, parent, 100)
    for child in children[:3]:
        os.kill(private_server.call("GET", f"/v1/sandboxes/{child}")["pid"], signal.SIGKILL)
    visit(page, private_server, node=parent)
    expect(item(page, children[57])).to_contain_text("100 forks: 97 running, 3 failed")

    first, chosen, last = (place_of(page, children[index]) for index in (0, 57, 99))
    assert 15 < chosen["width"] < 30
    assert page.get_by_role("tree").bounding_box()["width"] > last["x"] + last["width"]
    page.mouse.click(*middle(chosen))
    expect_selected(page, children[57])

    page.mouse.click(first["x"] + 40, first["y"] - 12)
    expect(button(page, "Fold all")).to_be_visible()
    assert ring(page)["width"] > 60
    page.reload()
    button(page, "Fold all").click()
    expect(button(page, "Unfold all")).to_be_visible()


def test_the_layout_never_overlaps(tmp_path):
    source, bundle = Path(__file__).parents[1] / "dashboard_layout.test.js", tmp_path / "layout.test.cjs"
    esbuild = REPOSITORY / "web/node_modules/.bin/esbuild"
    subprocess.run([esbuild, source, "--bundle", "--platform=node", f"--outfile={bundle}"], check=True)
    subprocess.run([NODE_22, "--test", bundle], check=True)


def test_the_view_pans_zooms_and_fits_again(page, private_server):
    sandbox = start(private_server)
    visit(page, private_server, node=sandbox)
    expect_selected(page, sandbox)
    fitted = ring(page)

    page.mouse.move(20, 200)
    page.mouse.down()
    page.mouse.move(120, 250)
    page.mouse.up()
    panned = ring(page)
    assert (panned["x"], panned["y"]) == pytest.approx((fitted["x"] + 100, fitted["y"] + 50), abs=1)

    page.mouse.move(*middle(panned))
    page.mouse.wheel(0, -300)
    wait_until(lambda: ring(page)["width"] > 1.2 * fitted["width"], "the zoom")
    assert middle(ring(page)) == pytest.approx(middle(panned), abs=2)
    button(page, "Fit").click()
    assert ring(page) == pytest.approx(fitted, abs=1)
    page.get_by_role("tree").press("-")
    assert ring(page)["width"] < 0.8 * fitted["width"]


def test_the_keyboard_walks_the_tree(page, server):
    parent = start(server)
    children = fork(server, parent, 10)
    visit(page, server, node=parent)
    tree = page.get_by_role("tree")
    for keys, node_id in [("Right Right", children[0]), ("Down Down Up", children[1]), ("Left Left", parent)]:
        for key in keys.split():
            tree.press(f"Arrow{key}")
        expect_selected(page, node_id)

    tree.press("ArrowRight")
    branch_point = page.get_by_role("treeitem", selected=True)
    expect(branch_point).to_have_attribute("aria-expanded", "false")
    tree.press("Enter")
    expect(branch_point).to_have_attribute("aria-expanded", "true")
    tree.press("Escape")
    expect(panel(page)).to_have_count(0)


def test_search_finds_nodes_by_id_metadata_and_output(page, server):
    first, second = fork(server, start(server), 2, approach="Beam-Search")
    run(server, second, "echo needle in the output")
    visit(page, server)
    expect(item(page, second)).to_be_attached()
    page.keyboard.press("/")
    box = page.get_by_role("searchbox")
    expect(box).to_be_focused()
    for text, found in [
        ("beam-search", [first, second, first]),
        ("NEEDLE running", [second]),
        (first[:9], [first]),
    ]:
        box.fill(text)
        expect(page.locator(".search")).to_contain_text(re.compile(f"{len(set(found))}( match|$)"))
        for node_id in found:
            box.press("Enter")
            expect_selected(page, node_id)
    box.fill("nothing-is-called-this")
    expect(page.locator(".search")).to_have_text("0 matches")
