"""The dashboard's panel for one node."""

import re

from e2b import Sandbox
from playwright.sync_api import expect

from browsing import button, cuttable_connection, fork, item, kill, link, panel, run, start, visit


def confirm(page, name):
    button(page.get_by_role("dialog"), name).click()


def test_inherited_output_is_marked_off_from_a_nodes_own(page, server):
    grandparent = start(server, name="elder")
    run(server, grandparent, "echo from the grandparent")
    (parent,) = fork(server, grandparent, 1, name="middle")
    run(server, parent, "echo from the parent")
    child, sibling = fork(server, parent, 2)
    for other in (grandparent, parent, sibling):
        run(server, other, "echo after the fork")
    run(server, child, "echo its own")

    visit(page, server, node=child)
    inherited = page.locator(".inherited")
    expect(inherited.locator("h3")).to_contain_text(["elder", "middle"])
    expect(inherited.locator(".line")).to_have_text(["from the grandparent", "from the parent"])
    run(server, child, "echo live ✓")
    expect(page.locator(".own .line")).to_have_text(["its own", "live ✓"])

    inherited.get_by_role("link", name="middle").click()
    expect(page.locator(".own .line")).to_have_text(["from the parent", "after the fork"])
    page.go_back()
    expect(page.locator(".own .line")).to_have_text(["its own", "live ✓"])


def test_output_keeps_its_colours_and_streams_and_drops_other_controls(page, server):
    sandbox = start(server)
    visit(page, server, node=sandbox)
    # Each command is a chunk of its own, so these split a colour, a character and a line.
    for text in [r"plain \e[3", r"1mred\nstill \xe2\x9c", r"\x93\e[0m\n\n", r"10%%\r", r"100%%\r\n"]:
        run(server, sandbox, f"printf '{text}'")
    run(server, sandbox, r"printf '\e[2J\e]8;;http://x/\aclick\e]8;;\a \e[38;2;1;2;3mexact\e[m\n'")
    run(server, sandbox, "echo complaint >&2")

    log = page.locator(".own")
    expect(log.locator(".line")).to_have_text(
        ["plain red", "still ✓", "", "100%", "click exact", "complaint"]
    )
    expect(log.locator(".stderr")).to_have_text("complaint")
    for text, colour in [("red", "192, 53, 43"), ("still ✓", "192, 53, 43"), ("exact", "1, 2, 3")]:
        expect(log.get_by_text(text, exact=True)).to_have_css("color", f"rgb({colour})")
    expect(log.locator("a")).to_have_count(0)


def test_a_flood_of_output_shows_its_end_and_stays_bounded(page, server):
    sandbox = start(server)
    visit(page, server, node=sandbox)
    run(server, sandbox, "head -c 300000 /dev/zero | tr '\\0' x; seq 50000")
    expect(panel(page).get_by_text("50000", exact=True)).to_be_in_viewport()
    assert page.locator(".own .line").count() <= 2001


def test_commands_show_their_exit_codes_and_durations_live(page, server):
    sandbox = Sandbox.create()
    run(server, sandbox.sandbox_id, "exit 3")
    visit(page, server, node=sandbox.sandbox_id, tab="commands")
    sleeper = sandbox.commands.run("sleep 600", background=True)
    rows = page.locator(".commands li")
    expect(rows.locator("code")).to_have_text(["sleep 600", "exit 3"])
    expect(rows.locator(".badge")).to_have_text(["running", "exit 3"])
    sleeper.kill()
    expect(rows.locator(".badge")).to_have_text(["signal 9", "exit 3"])
    expect(rows.last).to_contain_text(re.compile(r"\d m?s$"))


def test_the_terminal_is_a_real_shell_that_outlasts_its_tab_the_connection_and_a_pause(page, server):
    def enter(line, printed):
        page.locator(".screen").click()
        page.keyboard.type(f"{line}\n")
        expect(page.locator(".xterm-rows")).to_contain_text(printed)

    sandbox = start(server)
    cut = cuttable_connection(page)
    visit(page, server, node=sandbox, tab="terminal")
    enter("kept=$((6 * 7)); stty size > before; tty", "/dev/pts/")
    page.set_viewport_size({"width": 1900, "height": 900})
    link(page, "Details").click()
    link(page, "Terminal").click()
    enter("stty size > after; echo é$kept", "é42")
    before, after = (int(run(server, sandbox, f"cat {name}").split()[1]) for name in ("before", "after"))
    assert after > before

    with cut():
        pass
    enter("echo again-$kept", "again-42")
    button(page, "Pause").click()
    expect(page.get_by_text("Resume it to use a terminal")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_text("Paused")
    button(page, "Resume").click()
    enter("echo resumed-$kept", "resumed-42")
    enter("exit", "exit")
    button(page, "New shell").click()
    enter("echo fresh-${kept:-shell}", "fresh-shell")
    page.keyboard.press("Shift+Escape")
    page.keyboard.press("4")
    expect(page).to_have_title("SQL · Coppice")


def test_files_changed_since_the_parent_show_with_their_diffs(page, server):
    parent = start(server)
    run(server, parent, r"printf 'one\ntwo\n' > 'a & b.txt'; touch doomed untouched")
    (child,) = fork(server, parent, 1)
    run(server, child, r"sed -i s/two/three/ 'a & b.txt'; rm doomed; printf '\0\1' > blob")
    visit(page, server, node=child, tab="files")
    for name in ("modified /home/user/a & b.txt", "deleted /home/user/doomed", "added /home/user/blob"):
        expect(page.get_by_role("link", name=name)).to_be_visible()
    expect(panel(page)).not_to_contain_text("untouched")

    page.get_by_role("link", name="blob").click()
    expect(page.locator(".diff")).to_have_text("Not a text file.")
    page.get_by_role("link", name="a & b.txt").click()
    page.reload()
    expect(page.locator(".diff .deleted")).to_have_text("-two")
    expect(page.locator(".diff .added")).to_have_text("+three")


def test_the_panel_gives_memory_timings_and_why_it_ended(page, server):
    (child,) = fork(server, start(server), 1)
    visit(page, server, node=child)
    expect(page.locator(".figures")).to_contain_text(
        re.compile(r"Forked in[\d.]+ m?sSource paused[<\d. ]+ m?s")
    )
    server.call("POST", f"/v1/sandboxes/{child}/eval", {"code": "ballast = b'x' * (200 << 20)"})
    expect(panel(page).get_by_label("Memory")).to_contain_text(
        re.compile(r"^2\d\d\.\d MiB private.*B shared")
    )
    kill(server, child)
    expect(panel(page)).to_contain_text(re.compile("Ended after .*: killed"))


def test_the_buttons_snapshot_roll_back_pause_and_resume(page, server):
    sandbox = start(server)
    run(server, sandbox, "echo old > note")
    visit(page, server, node=sandbox)
    for name, outcome in [("not a tag", "tag"), (f"kept-{sandbox}", "Snapshot saved")]:
        button(page, "Snapshot").click()
        page.get_by_role("textbox", name="Name").fill(name)
        confirm(page, "Snapshot")
        expect(page.get_by_role("alert")).to_contain_text(outcome)

    run(server, sandbox, "echo new > note")
    button(page, "Roll back").click()
    confirm(page, "Roll back")
    expect(page.get_by_role("alert")).to_have_text("Rolled back")
    assert run(server, sandbox, "cat note") == "old\n"

    for name, state in [("Pause", "paused"), ("Resume", "running")]:
        button(page, name).click()
        expect(page.get_by_role("alert")).to_have_text(f"{name}d")
        expect(item(page, sandbox)).to_have_attribute("data-look", state)
        assert server.call("GET", f"/v1/sandboxes/{sandbox}")["state"] == state
    server.call("DELETE", f"/v1/snapshots/kept-{sandbox}")


def test_the_buttons_fork_and_kill_a_node_or_its_subtree(page, private_server):
    parent, bystander = start(private_server), start(private_server)
    visit(page, private_server, node=parent)
    totals = page.get_by_role("list", name="Sandboxes").get_by_role("listitem")
    page.get_by_label("Number of forks").fill("4")
    button(page, "Fork").click()
    expect(totals).to_have_text(["6 running"])

    button(page, "Kill").click()
    confirm(page, "Cancel")
    assert parent in private_server.sandbox_ids()
    button(page, "Kill").click()
    confirm(page, "Kill")
    expect(totals).to_have_text(["5 running", "1 ended"])
    button(page, "Kill subtree").click()
    expect(page.get_by_role("dialog")).to_contain_text("Kill 4 sandboxes?")
    confirm(page, "Kill")
    expect(totals).to_have_text(["1 running", "5 ended"])
    assert private_server.sandbox_ids() == {bystander}

    panel(page).get_by_role("link", name="base").click()
    expect(panel(page).get_by_role("heading", name="base")).to_be_visible()
    button(page, "Fork").click()
    expect(totals).to_have_text(["4 running", "5 ended"])
