"""A client of /v1/ws, for tests."""

import base64
import itertools
import json

from websockets.sync.client import connect


def open_socket(server, query="", **options):
    return connect(f"ws://{server.address}/v1/ws{query}", proxy=None, max_size=None, **options)


def encode(data):
    return base64.b64encode(data).decode()


def decode(params):
    return base64.b64decode(params["data"])


class Client:
    """Keeps the messages that arrive before they are asked for. A `slow` one reads nothing until then."""

    def __init__(self, server, key=None, slow=False):
        options = {"max_queue": 1, "ping_interval": None} if slow else {"max_queue": None}
        self.opening = open_socket(server, f"?key={key or server.key}", close_timeout=0.1, **options)
        self.ids = itertools.count(1)
        self.unread = []

    def __enter__(self):
        self.socket = self.opening.__enter__()
        return self

    def __exit__(self, *_):
        self.socket.close()

    def take(self, is_wanted):
        for index, message in enumerate(self.unread):
            if is_wanted(message):
                return self.unread.pop(index)
        while not is_wanted(message := json.loads(self.socket.recv(timeout=60))):
            self.unread.append(message)
        return message

    def send(self, method, **params):
        number = next(self.ids)
        self.socket.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}))
        return number

    def reply(self, number):
        return self.take(lambda message: message.get("id", "a notification") == number)

    def call(self, method, **params):
        reply = self.reply(self.send(method, **params))
        assert "result" in reply, reply
        return reply["result"]

    def error(self, method, **params):
        return self.reply(self.send(method, **params))["error"]

    def next(self, prefix, **matching):
        """The params, with the method, of the next such notification."""
        message = self.take(
            lambda message: (
                message.get("method", "").startswith(prefix) and matching.items() <= message["params"].items()
            )
        )
        return message["params"] | {"method": message["method"]}

    def until(self, prefix, is_last):
        events = [self.next(prefix)]
        while not is_last(events[-1]):
            events.append(self.next(prefix))
        return events

    def create(self, template="base", **params):
        return self.call("sandbox.create", snapshot_tag=template, **params)[0]["id"]

    def fork(self, sandbox_id, n=1):
        return [child["id"] for child in self.call("sandbox.fork", sandbox_id=sandbox_id, n=n)]

    def run(self, sandbox_id, script):
        result = self.call("sandbox.exec", sandbox_id=sandbox_id, args=["sh", "-c", script], timeout_secs=100)
        assert result["exit_code"] == 0, result["stderr"]
        return result["stdout"]

    def read(self, ending, prefix="output.", **matching):
        """Output, which must have no gap, until it holds `ending`."""
        output = bytearray()
        while ending not in output[-(1 << 17) :]:
            output += decode(self.next(prefix, **matching))
        return bytes(output)

    def finish(self, command):
        """The rest of a command's output, and its `command.exit`."""
        output = bytearray()
        while (event := self.next("command.", **command))["method"] == "command.output":
            output += decode(event)
        return bytes(output), event
