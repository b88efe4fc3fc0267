"""The wire formats by hand, for tests that send what no SDK would."""

import json
import socket
import struct
from pathlib import Path

START = "/process.Process/Start"
STREAM_TYPE = {"Content-Type": "application/connect+json"}


def create(server, template="base", **fields):
    """A sandbox from E2B's control plane, with its tokens."""
    reply = server.request("POST", "/v2/sandboxes", {"templateID": template, **fields}, api_key(server))
    assert reply.status == 201, reply.body
    return reply.json()


def api_key(server):
    return {"X-API-Key": server.key}


def addressed_to(sandbox, port=49983):
    return {"E2b-Sandbox-Id": sandbox["sandboxID"], "E2b-Sandbox-Port": str(port)}


def signed_for(sandbox, port=49983):
    return addressed_to(sandbox, port) | {"X-Access-Token": sandbox["envdAccessToken"]}


def frame(message):
    text = json.dumps(message).encode()
    return struct.pack(">BI", 0, len(text)) + text


def frames(body):
    messages = []
    while body:
        end = 5 + struct.unpack(">I", body[1:5])[0]
        messages.append(json.loads(body[5:end]))
        body = body[end:]
    return messages


def shell(script):
    return frame({"process": {"cmd": "sh", "args": ["-c", script]}, "stdin": False})


def head(method, target, headers):
    lines = [
        f"{method} {target} HTTP/1.1",
        "Host: test",
        *(f"{name}: {value}" for name, value in headers.items()),
    ]
    return "\r\n".join([*lines, "", ""]).encode()


def dial(server):
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # what is sent is then there at once
    return connection


def read_to_end(connection):
    with connection.makefile("rb") as stream:
        return stream.read()


def is_sanitized(server):
    return "libasan" in Path(f"/proc/{server.pid}/maps").read_text()


def peak_memory_mib(server):
    """0 for a sanitized server, which holds on to what it frees. The plain build's run judges memory."""
    if is_sanitized(server):
        return 0
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024
