"""A browser logs in once, and ten forks of it each go their own way with the page still open.

coppice serve --packages chromium,python3-websocket
eval "$(coppice env)"; pip install e2b-code-interpreter; python browser_agent.py
"""

import os

from e2b_code_interpreter import Sandbox

# Without `coppice env` this stops here, before the SDK can turn to E2B's cloud.
os.environ["COPPICE_URL"]

# It runs in the sandbox, so each fork has a copy of the shop too.
SHOP = """
import secrets
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

sessions, cart = {}, []

class Shop(BaseHTTPRequestHandler):
    def do_GET(self):
        action, _, value = self.path.partition("?name=")
        self.send_response(200)
        if action == "/login":
            sessions[cookie := f"session={secrets.token_hex()}"] = value
            self.send_header("Set-Cookie", cookie)
        else:
            cookie = self.headers["Cookie"]
        self.end_headers()
        if action == "/add" and cookie in sessions:
            cart.append(value)
        if cookie in sessions:
            page = f"{sessions[cookie]} has item {'+'.join(cart)} in her cart, after {len(sessions)} login"
        else:
            page = "Who are you?"
        form = f"<form action={'/add' if cookie in sessions else '/login'}><input name=name></form>"
        self.wfile.write(f"<!doctype html><p>{page}</p>{form}".encode())

ThreadingHTTPServer(("127.0.0.1", 8000), Shop).serve_forever()
"""

# The smallest of DevTools clients. Playwright forks just as well.
DRIVER = """
import json, time, urllib.request, websocket

targets = json.load(urllib.request.urlopen("http://127.0.0.1:9222/json"))
[tab] = [each for each in targets if each["type"] == "page"]
devtools = websocket.create_connection(tab["webSocketDebuggerUrl"], suppress_origin=True)

def call(method, **params):
    devtools.send(json.dumps({"id": 1, "method": method, "params": params}))
    return json.loads(devtools.recv()).get("result", {}).get("result", {}).get("value")

def text_at(url_end):
    loaded = f"document.readyState == 'complete' && location.href.endsWith({json.dumps(url_end)})"
    while not (text := call("Runtime.evaluate", expression=f"{loaded} && document.body.innerText.trim()")):
        time.sleep(0.01)
    return text

def submit(text):
    script = f"document.forms[0].name.value = {json.dumps(text)}; document.forms[0].submit()"
    call("Runtime.evaluate", expression=script)
    return text_at(f"?name={text}")

call("Page.navigate", url="http://127.0.0.1:8000/")
text_at(":8000/")
"""


def run(sandbox, code):
    execution = sandbox.run_code(code)
    if execution.error:
        raise RuntimeError(execution.error.traceback)
    return "".join(execution.logs.stdout)


parent = Sandbox.create("python")
parent.files.write("shop.py", SHOP)
parent.commands.run("python3 shop.py 2>/dev/null", background=True)
parent.commands.run(
    "chromium --headless --remote-debugging-port=9222 about:blank 2>/dev/null", background=True
)
parent.commands.run(
    "until curl -s 127.0.0.1:8000 && curl -s 127.0.0.1:9222/json | grep '\"page\"'; do sleep 0.1; done"
)
run(parent, DRIVER)
run(parent, "submit('ada')")

for item, child in enumerate(parent.fork(count=10)):
    if isinstance(child, Exception):  # the SDK returns a child's failure in its place
        raise child
    print(run(child, f"print(submit('{item}'))"), end="")
    child.kill()
parent.kill()
