"""The dashboard's frame rate at 2,000 nodes, all unfolded, in headless Chromium without a GPU."""

import shutil
import statistics
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from bench.client import post_all
from bench.measure import Row, Target, expect, interleave
from harness import Server

NODES = 2000
MIN_FRAMES_PER_S = 30
FAN_OUTS = (4, 3, 5, 100, 4, 6, 3, 300, 5, 4, 20, 4)
PRINTERS = 50
GESTURE_MS = 3000
GESTURES = {
    "still": "Frames a second with nothing moving",
    "pan-whole": "Panning the whole tree",
    "pan-text": "Panning at the smallest scale that shows all text",
    "zoom": "Zooming between the whole tree and full size",
}
DRIVER = (Path(__file__).parent / "programs/gestures.js").read_text()


def grow_tree(server: Server, nodes: int) -> list[str]:
    """Grows a search until the tree has this many nodes, and returns the last sandboxes, which still run.
    Each sandbox prints a line; most are then killed, so that the host is not what gets measured."""

    def fork(path: str, body: dict[str, object]) -> list[str]:
        ids = [child["id"] for child in server.call("POST", path, body)]
        post_all(
            server,
            [f"/v1/sandboxes/{each}/exec" for each in ids],
            {"args": ["cat", "/run/coppice/sandbox-id"]},
        )
        return ids

    frontier = fork("/v1/sandboxes", {"snapshot_tag": "base"})
    missing = nodes - len(server.call("GET", "/v1/tree")["nodes"])
    for round_ in range(nodes):
        wanted = FAN_OUTS[round_ % len(FAN_OUTS)]
        if missing <= wanted + PRINTERS:
            break
        source = frontier.pop(0)
        children = fork(f"/v1/sandboxes/{source}/fork", {"n": wanted})
        missing -= wanted + 1
        frontier += children[:2]
        for ended in [source, *children[2:]]:
            server.call("DELETE", f"/v1/sandboxes/{ended}")
    return fork(f"/v1/sandboxes/{frontier[0]}/fork", {"n": missing - 1})


def frame_rate(page: Page, gesture: str) -> float:
    page.get_by_role("button", name="Fit").click()
    frames, moves, elapsed_ms = page.evaluate("([name, ms]) => perform(name, ms)", [gesture, GESTURE_MS])
    # A frame in which the picture did not move is not counted, however fast it came.
    return float(1000 * (frames if gesture == "still" else moves) / elapsed_ms)


def run(server: Server, runs: int) -> list[Row]:
    running = grow_tree(server, NODES)
    printer = (
        "import threading, time\ndef tell():\n while True: print(time.time(), flush=True); time.sleep(0.5)\n"
    )
    start = printer + "threading.Thread(target=tell, daemon=True).start()"
    post_all(server, [f"/v1/sandboxes/{each}/eval" for each in running[:PRINTERS]], {"code": start})

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1920, "height": 1080})
        page.add_init_script(DRIVER)
        page.goto(f"{server.dashboard_url}&open=all&node={running[0]}&tab=details")
        page.get_by_role("button", name="Fold all", exact=True).wait_for()
        page.add_style_tag(content=".panel { display: none }")  # the tree gets the whole window
        expect(page.locator("[role=treeitem]").count(), NODES, "nodes on the page")
        samples = interleave([lambda: {name: frame_rate(page, name) for name in GESTURES}], runs)

    rows = [Row(GESTURES["still"], samples["still"], "fps")]
    for name, label in list(GESTURES.items())[1:]:
        rate = statistics.median(samples[name])
        note = f"{rate / statistics.median(samples['still']):.2f}x still"
        target = Target(f">= {MIN_FRAMES_PER_S} fps", rate >= MIN_FRAMES_PER_S)
        rows.append(Row(label, samples[name], "fps", note, [target]))
    return rows
