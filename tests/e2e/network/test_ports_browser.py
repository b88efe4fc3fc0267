"""A sandbox's page in the same browser tab as the dashboard."""

import shutil

from playwright.sync_api import expect, sync_playwright

from web import PORT, web_sandbox

LOOK_AROUND = """async (dashboard) => ({
    stored: sessionStorage.length + localStorage.length + document.cookie.length,
    referrer: document.referrer,
    sent: await (await fetch("/v1/sandboxes")).text(),
    dashboard: await fetch(dashboard).then(() => "read", () => "refused"),
    echo: await new Promise((resolve) => {
        const socket = new WebSocket(`ws://${location.host}/tunnel`);
        socket.onopen = () => socket.send("hello");
        socket.onmessage = (message) => resolve(message.data);
        socket.onerror = () => resolve("failed");
    }),
})"""


def test_a_sandboxs_page_works_and_sees_nothing_of_the_dashboard(server):
    sandbox = web_sandbox()
    sandbox.files.write("/tmp/raw", "HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<h1>Inside</h1>")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(server.dashboard_url)
        expect(page.get_by_role("status").first).to_have_text("Live", timeout=30_000)
        assert server.key in page.evaluate("JSON.stringify(sessionStorage)")

        address = f"http://{sandbox.get_host(PORT)}/raw"
        page.evaluate("address => { location.href = address }", address)
        page.wait_for_url(address)
        assert page.inner_text("h1") == "Inside"
        seen = page.evaluate(LOOK_AROUND, server.url)
        sent = seen.pop("sent")
        assert '"target": "/v1/sandboxes"' in sent
        assert server.key not in sent
        assert seen == {"stored": 0, "referrer": "", "dashboard": "refused", "echo": "hello"}

        # A signed URL is on the dashboard's own address, so its file must never become a page.
        sandbox.files.write("/tmp/page.html", "<h1>From a file</h1>")
        with page.expect_download() as download:
            page.evaluate("address => { location.href = address }", sandbox.download_url("/tmp/page.html"))
        assert download.value.suggested_filename == "page.html"
        assert page.inner_text("h1") == "Inside"
