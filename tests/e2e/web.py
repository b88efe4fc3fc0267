"""A web server in a sandbox, and requests to it by host name."""

import http.client
import subprocess
from contextlib import closing
from pathlib import Path

from e2b import Sandbox

from harness import Reply
from wildcard import dial_tls
from wire import dial

PORT = 8000
PROGRAM = Path(__file__).parent / "programs/web_server.py"


def start_web_server(sandbox, *arguments):
    sandbox.files.write("/tmp/web_server.py", PROGRAM.read_text())
    command = f"python3 /tmp/web_server.py {' '.join(arguments or [str(PORT)])}"
    handle = sandbox.commands.run(command, background=True, timeout=0)
    assert "listening" in next(iter(handle))[0]
    handle.disconnect()
    return sandbox


def web_sandbox(**options):
    return start_web_server(Sandbox.create(**options))


def connect(server, tls=False):
    connection = http.client.HTTPConnection(server.address, timeout=60)
    connection.sock = dial_tls(server) if tls else dial(server)
    return closing(connection)


def exchange(connection, host, path="/", method="GET", body=None, headers=None):
    connection.request(method, path, body, {"Host": host, **(headers or {})})
    response = connection.getresponse()
    return Reply(response.status, response.headers, response.read())


def fetch(server, sandbox, path="/", *, port=PORT, tls=False, **options):
    with connect(server, tls) as connection:
        return exchange(connection, sandbox.get_host(port), path, **options)


def has_file(sandbox, path):
    return sandbox.commands.run(f"test -s {path} && echo yes; true").stdout == "yes\n"


def self_signed(folder, name):
    """The paths of a new certificate and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name}".split()
    command += ["-addext", f"subjectAltName=DNS:*.{name}", "-out", certificate, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return certificate, key
