"""Helpers for the tests of template builds."""

import uuid
from urllib.parse import urlsplit

from e2b import Template

from harness import wait_until


def new_name():
    return f"test-{uuid.uuid4().hex[:12]}"


def build(template, name=None, **options):
    """Returns the SDK's description of the build, with the messages of its log as `log`."""
    log = []
    info = Template.build(
        template, name or new_name(), on_build_logs=lambda entry: log.append(entry.message), **options
    )
    info.log = log
    return info


def output(sandbox, command, **options):
    return sandbox.commands.run(command, **options).stdout.strip()


def control(server, method, path, body=None):
    return server.request(method, path, body, {"X-API-Key": server.key})


def announce(server, name=None):
    """Returns a build's path, below /v2 to start it and before /status to poll it."""
    made = control(server, "POST", "/v3/templates", {"name": name or new_name()}).json()
    return f"/templates/{made['templateID']}/builds/{made['buildID']}"


def upload_path(server, files_hash):
    address = urlsplit(control(server, "GET", f"/templates/any/files/{files_hash}").json()["url"])
    return f"{address.path}?{address.query}"


def build_directly(server, recipe, name=None):
    """Without an SDK. Returns the last status."""
    path = announce(server, name)
    assert control(server, "POST", f"/v2{path}", recipe).status == 202

    def ended():
        status = control(server, "GET", f"{path}/status").json()
        return status if status["status"] != "building" else None

    return wait_until(ended, "the build to end")
