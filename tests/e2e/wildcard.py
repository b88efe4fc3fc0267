"""Clients that reach the server as they reach E2B: by wildcard names, over TLS."""

import functools
import os
import socket
import ssl
import subprocess
import tempfile
from pathlib import Path

LIBRARY_FOLDER = tempfile.TemporaryDirectory(prefix="coppice-names-")


@functools.cache
def resolver():
    """The variables with which a process resolves *.localhost and *.test to loopback, and no other name."""
    library = Path(LIBRARY_FOLDER.name) / "wildcard_names.so"
    source = Path(__file__).parent / "programs/wildcard_names.c"
    library.parent.chmod(0o755)  # some clients run as another user
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", library, source], check=True)
    return {"LD_PRELOAD": str(library)}


def tls_env(server):
    """The whole environment of a shell that has run eval "$(coppice env --tls)", with that resolver."""
    script = 'variables=$("$0" env --tls --data "$1") && eval "$variables" && exec env -0'
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    output = subprocess.check_output(["sh", "-c", script, server.binary, server.data_dir], env=env, text=True)
    return dict(entry.split("=", 1) for entry in output.split("\0") if entry) | resolver()


def run_client(server, *command, **options):
    """Runs a program in that environment, and returns its stdout. It must succeed."""
    done = subprocess.run(
        command, env=tls_env(server), capture_output=True, text=True, check=False, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def trust(server):
    """A strict context that trusts the server's own authority alone."""
    context = ssl.create_default_context(cafile=(server.data_dir / "tls-issuer").read_text().strip())
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


def dial_tls(server, host="api.sbx.localhost", context=None):
    """A verified connection from this process. An end of input without TLS's own close is an error."""
    plain = socket.create_connection(("127.0.0.1", server.port), timeout=60)
    with plain:
        return (context or trust(server)).wrap_socket(
            plain, server_hostname=host.partition(":")[0], suppress_ragged_eofs=False
        )
