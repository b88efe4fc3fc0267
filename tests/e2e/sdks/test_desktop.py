"""The desktop template, through the e2b-desktop SDK."""

import io
import subprocess
from pathlib import Path

import pytest
from e2b import CommandExitException
from e2b_desktop import Sandbox
from PIL import Image
from websockets.exceptions import ConnectionClosed

import rfb
from forking import fork_one, output_of
from harness import prefetch
from support import NODE_22, fork_through_sdk, wait_until
from web import fetch

SIZE = (1000, 700)
MIDDLE = (500, 400)
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def colour_of(desktop):
    return Image.open(io.BytesIO(desktop.screenshot())).convert("RGB").getpixel(MIDDLE)


def wait_for_colour(desktop, colour):
    wait_until(lambda: colour_of(desktop) == colour, f"the screen to show {colour}", 60)


def wait_for_stream(viewer, colour):
    wait_until(lambda: viewer.pixel(*MIDDLE) == colour, f"the stream to show {colour}")


def wait_for_window(desktop, title):
    """Until one with this in its title has the keyboard."""

    def focused():
        try:
            window = desktop.get_current_window_id()
            return title in desktop.get_window_title(window) and window
        except CommandExitException:
            return None

    return wait_until(focused, f"the window {title}", 60)


def text_of(desktop, path):
    return wait_until(lambda: output_of(desktop, f"cat {path} 2>/dev/null; true"), path)


def enter(desktop, text):
    desktop.write(text, delay_in_ms=5)
    desktop.press("enter")


def open_terminal(desktop):
    """In its shell, `paint RRGGBB` colours the window."""
    desktop.files.write(".bash_aliases", r"""paint() { printf '\e]11;#%s\a' "$1"; }""")
    desktop.launch("xfce4-terminal")
    return wait_for_window(desktop, "user@")


@pytest.fixture(scope="module", autouse=True)
def image():
    """Its first build takes longer than a request may wait."""
    prefetch("desktop")


@pytest.fixture(scope="module")
def session(server):
    """Starting Xfce takes seconds, so most tests get a fork of this one."""
    desktop = Sandbox.create(resolution=SIZE, timeout=900)
    open_terminal(desktop)
    yield desktop
    desktop.kill()


@pytest.fixture
def desktop(server, session):
    return fork_one(session)


def test_the_screen_has_the_size_that_was_asked_for(desktop):
    assert desktop.get_screen_size() == SIZE
    assert Image.open(io.BytesIO(b"".join(desktop.screenshot("stream")))).size == SIZE


def test_a_program_gets_the_mouse(desktop):
    desktop.commands.run("xev -geometry 1000x700 -event button >events", background=True)
    wait_for_window(desktop, "Event Tester")
    desktop.left_click(300, 300)
    desktop.middle_click()
    desktop.right_click()
    desktop.scroll("up")
    desktop.scroll("down", 2)
    desktop.double_click()
    desktop.drag((310, 320), (400, 420))
    assert desktop.get_cursor_position() == (400, 420)
    wait_until(lambda: "root:(400,420)" in desktop.files.read("events"), "the drag's end")
    pressed = output_of(desktop, r"grep -A2 ^ButtonPress events | grep -oP 'button \K\d'")
    assert pressed.split() == list("123455111")


def test_an_editor_gets_text_in_any_script(desktop):
    text = "Grüße, Émile\n\tЖизнь 你好 🌳"
    desktop.files.write("note.txt", "old text")
    desktop.open("note.txt")
    window = wait_for_window(desktop, "note.txt - Mousepad")
    assert window in desktop.get_application_windows("mousepad")
    desktop.press(["ctrl", "a"])
    desktop.write(text)
    desktop.press(["ctrl", "s"])
    wait_until(lambda: desktop.files.read("note.txt") not in ("old text", ""), "the editor to save")
    assert desktop.files.read("note.txt") == text


def test_a_folder_opens_in_the_file_manager(desktop):
    desktop.open("/usr/share")
    assert wait_for_window(desktop, "share") in desktop.get_application_windows("thunar")


def test_an_opened_program_is_out_of_reach_of_its_commands_timeout(desktop):
    desktop.files.write("note.txt", "text")
    desktop.open("note.txt")
    window = wait_for_window(desktop, "Mousepad")
    wait_until(lambda: "xdg-open" not in str(desktop.commands.list()), "the command to end")
    assert window in desktop.get_application_windows("mousepad")


def test_firefox_opens_on_the_page_and_goes_on_in_a_child(server, desktop):
    page = "<title>Ready</title><body bgcolor=red onclick=document.bgColor='blue' style=height:100vh>"
    desktop.files.write("page.html", page)
    desktop.commands.run("python3 -m http.server 8000", background=True, timeout=0).disconnect()
    wait_until(lambda: fetch(server, desktop).status == 200, "the web server")
    desktop.open("http://localhost:8000/page.html")
    wait_for_window(desktop, "Ready")
    wait_for_colour(desktop, RED)
    child = fork_one(desktop)
    child.left_click(400, 300)
    wait_for_colour(child, BLUE)
    assert colour_of(desktop) == RED


def test_a_streaming_session_forks_into_two_that_go_their_own_ways(server):
    source = Sandbox.create(resolution=SIZE)
    open_terminal(source)
    source.stream.start()
    assert b"noVNC" in fetch(server, source, "/vnc.html", port=6080).body
    source.write("echo >choice ", delay_in_ms=5)

    with rfb.view(server, source) as watcher:
        assert watcher.size == SIZE
        first, second = fork_through_sdk(source, 2)
        ways = [(first, RED), (Sandbox.connect(second.sandbox_id), GREEN), (source, BLUE)]
        for desktop, colour in ways:
            enter(desktop, f"{desktop.sandbox_id}; paint {bytes(colour).hex()}")
        wait_for_stream(watcher, BLUE)

    for desktop, colour in ways:
        assert text_of(desktop, "choice") == f"{desktop.sandbox_id}\n"
        wait_for_colour(desktop, colour)
        with rfb.view(server, desktop) as viewer:
            wait_for_stream(viewer, colour)


def test_a_stream_keeps_its_password_across_a_pause_and_can_be_restarted(server):
    desktop = Sandbox.create(display=":7", dpi=120)
    open_terminal(desktop)
    assert "Xft.dpi:\t120" in output_of(desktop, "xrdb -query")
    desktop.stream.start(require_auth=True)
    password = desktop.stream.get_auth_key()
    desktop.write("paint ", delay_in_ms=5)
    with rfb.view(server, desktop, password) as viewer:
        desktop.pause()
        with pytest.raises(ConnectionClosed):
            viewer.read(1)
    desktop.connect()

    enter(desktop, "00ff00")
    for wrong in None, "wrong":
        with pytest.raises(rfb.Refused), rfb.view(server, desktop, wrong):
            pass
    with rfb.view(server, desktop, password) as viewer:
        wait_for_stream(viewer, GREEN)

    desktop.stream.stop()
    desktop.stream.start(port=6081, require_auth=True)
    with rfb.view(server, desktop, desktop.stream.get_auth_key(), port=6081) as viewer:
        wait_for_stream(viewer, GREEN)


def test_the_js_sdk_clicks_types_looks_and_streams(server):
    command = [NODE_22, Path(__file__).parents[1] / "clients/desktop.js"]
    sandbox_id, *seen = subprocess.check_output(command, env=server.e2b_env, text=True).split()
    assert seen == ["typed", "200", "150", "800", "600"]
    with rfb.view(server, Sandbox.connect(sandbox_id)) as viewer:
        assert viewer.size == (800, 600)


def test_a_child_starts_a_stream_with_commands(server, desktop):
    assert not hasattr(desktop, "stream"), "the SDK has changed: update docs/desktop.md"
    desktop.commands.run("x11vnc -bg -forever -shared -nopw 2>/dev/null")
    desktop.commands.run("/opt/noVNC/utils/novnc_proxy --listen 6080", background=True, timeout=0)
    wait_until(lambda: fetch(server, desktop, port=6080).status == 200, "noVNC")
    with rfb.view(server, desktop) as viewer:
        assert viewer.size == SIZE
