"""The dashboard's Compare, Timeline and SQL views."""

import json
import re

from playwright.sync_api import expect

from browsing import button, fork, item, kill, link, panel, run, start, visit
from support import REPOSITORY, wait_until


def test_pinned_siblings_stand_side_by_side(page, server):
    parent = start(server)
    left, _, right = children = fork(server, parent, 3)
    for child in children:
        run(server, child, f"echo I am {child}; touch file-of-{child}")
    visit(page, server, node=left)
    button(page, "Pin to compare").click()
    link(page, "Compare").click()
    button(page.locator(".wall .tile", has_text=right), "Pin to compare").click()

    columns = page.locator(".pinned .tile")
    expect(columns).to_contain_text([f"I am {left}", f"I am {right}"])
    first, second = (column.bounding_box() for column in columns.all())
    assert first["y"] == second["y"]
    assert first["x"] + first["width"] <= second["x"]
    link(page, "Files").click()
    page.reload()
    expect(columns).to_contain_text([f"file-of-{left}", f"file-of-{right}"])

    # The wall and the pin shared a subscription, which must outlast the pin.
    link(page, "Output").click()
    link(page, "Unpin all").click()
    run(server, left, "echo still followed")
    expect(page.locator(".wall")).to_contain_text("still followed")


def test_one_command_runs_in_every_child_and_results_group_by_outcome(page, server):
    parent = start(server)
    children = fork(server, parent, 60)
    for child, script in zip(children, ["echo broken >&2; exit 3"] * 2 + ["echo unusual"], strict=False):
        run(server, child, f"echo '{script}' > test.sh")
    kill(server, children[3])
    visit(page, server, view="compare", of=parent)
    page.get_by_role("textbox", name="Command").fill("if [ -e test.sh ]; then sh test.sh; else echo fine; fi")
    button(page, "Run in 59 forks").click()

    passed, failed = (page.get_by_role("article", name=name) for name in ("exit 0", "exit 3"))
    expect(passed.locator("header")).to_contain_text("57 forks")
    expect(passed.locator(".line")).to_have_text(["fine", "unusual"])
    expect(failed.locator(".stderr")).to_have_text("broken")
    expect(failed.get_by_role("link")).to_have_text([child[:7] for child in children[:2]])

    tiles = page.locator(".wall .tile")
    expect(tiles).to_have_count(60)
    expect(tiles.first).to_contain_text("broken")
    tiles.last.scroll_into_view_if_needed()
    expect(tiles.last).to_contain_text("fine")


def test_the_scrubber_replays_a_finished_tree_after_a_restart(page, private_server):
    server = private_server
    parent = start(server)
    run(server, parent, "echo thinking; sleep 0.05")
    first, second = fork(server, parent, 2)
    run(server, parent, "sleep 0.05")
    server.call("POST", f"/v1/sandboxes/{first}/pause", {})
    run(server, parent, "sleep 0.05; echo concluded")
    kill(server, first, second, parent)
    server.restart()

    def expect_at(event, node_id, looks):
        ((moment,),) = server.sql(
            f"SELECT min(occurred_at) FROM events WHERE node_id = ? AND {event}", node_id
        )
        ((began,),) = server.sql("SELECT created_at FROM nodes WHERE id = ?", parent)
        visit(page, server, view="timeline", root=parent, t=moment - began + 0.02)
        expect(page.locator(".census")).to_have_text(looks)

    expect_at("kind = 'command_started'", parent, "1 running")
    expect(item(page, first)).to_have_count(0)
    expect_at("kind = 'node_added'", second, "3 running")
    expect_at("state = 'paused'", first, "2 running, 1 paused")
    expect(page.locator(".lane")).to_have_count(3)
    expect(page.locator(".fork-point")).to_have_count(1)
    expect(page.locator(f'.lane[data-id="{first}"] .pause')).to_have_count(1)
    fork_point, life = page.locator(".fork-point"), page.locator(f'.lane[data-id="{second}"] .life')
    assert fork_point.bounding_box()["x"] < life.bounding_box()["x"]

    def expect_line_of_parent(text):
        page.locator(".ring").hover(force=True)
        expect(page.get_by_role("tooltip")).to_contain_text(text)

    page.get_by_role("tree").press("Home")
    page.get_by_role("slider").fill("0")
    expect(page.locator(".census")).to_contain_text("1 running")
    expect_line_of_parent("running")
    button(page, "Play").click()
    expect(page.locator(".census")).to_contain_text("3 ended")
    expect_line_of_parent("concluded")
    page.locator(f'.lane[data-id="{second}"] text').click()
    expect(panel(page)).to_contain_text("killed")


def test_every_ready_made_query_runs_and_finds_rows(page, server):
    parent = start(server)
    _, last = fork(server, parent, 2, score="1")
    wait_until(lambda: server.sql("SELECT 1 FROM nodes WHERE id = ?", last), "the lineage")
    visit(page, server, view="sql")
    examples = sorted((REPOSITORY / "db/examples").glob("*.sql"))
    assert examples
    for example in examples:
        sql = example.read_text()
        with page.expect_response(
            lambda reply, sql=sql: json.dumps(sql) in (reply.request.post_data or "")
        ) as ran:
            page.get_by_role("button", name=re.match("-- ([^:\n]+)", sql)[1]).click()
        columns, rows = (ran.value.json()[field] for field in ("columns", "rows"))
        assert rows, example.name
        expect(page.get_by_role("textbox", name="Query")).to_have_value(sql)
        expect(page.locator("th")).to_have_text(columns)
        expect(page.locator("tbody tr")).to_have_count(len(rows))


def test_the_console_binds_parameters_links_nodes_and_shows_errors(page, server):
    sandbox = start(server)
    wait_until(lambda: server.sql("SELECT 1 FROM nodes WHERE id = ?", sandbox), "the lineage")
    visit(page, server, view="sql")
    editor = page.get_by_role("textbox", name="Query")
    editor.fill("DELETE FROM node")
    editor.press("Control+Enter")
    expect(page.get_by_role("alert")).to_be_visible()
    expect(page.locator("table")).to_have_count(0)

    editor.fill("SELECT id, 'notanodebutlooksit', ':not', NULL FROM nodes WHERE id = :who AND depth < :most")
    page.get_by_label(":who").fill(sandbox)
    page.get_by_label(":most").fill("2")
    button(page, "Run").click()
    page.reload()
    expect(page.locator("td")).to_have_text([sandbox, "notanodebutlooksit", ":not", "NULL"])
    page.locator("td a").click()
    expect(item(page, sandbox)).to_have_attribute("aria-selected", "true")


def test_a_node_that_has_left_the_live_tree_comes_back_from_the_database(page, private_server):
    """Ended nodes leave the tree once their metadata takes 16 MiB."""
    server = private_server
    old = start(server, name="long gone")
    run(server, old, "echo last words")
    kill(server, old)
    source = start(server)
    for _ in range(3):
        kill(server, *fork(server, source, 30, ballast="x" * 250_000))
    assert old not in {node["id"] for node in server.call("GET", "/v1/tree")["nodes"]}

    visit(page, server, node=old)
    expect(item(page, old)).to_contain_text("long gone")
    expect(panel(page)).to_contain_text("last words")
