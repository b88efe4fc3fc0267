"""TLS and wildcard names."""

import ssl
import subprocess
import sys
from pathlib import Path

import pytest

from support import BINARY, NODE_22
from web import connect, exchange, self_signed
from wildcard import dial_tls, run_client, tls_env, trust
from wire import dial, head, read_to_end

PYTHON_CLIENT = """
import asyncio, urllib.request
from e2b import AsyncSandbox
from e2b_code_interpreter import Sandbox

sandbox = Sandbox.create("python")
sandbox.files.write("index.html", "page")
next(iter(sandbox.commands.run("python3 -um http.server 8000", background=True)))
page = urllib.request.urlopen(f"https://{sandbox.get_host(8000)}")
print(page.read().decode(), sandbox.run_code("6 * 7").text)

async def main():
    print(await (await AsyncSandbox.connect(sandbox.sandbox_id)).files.read("index.html"))

asyncio.run(main())
"""
JS_CLIENT = """
import { Sandbox } from "@e2b/code-interpreter";

const sandbox = await Sandbox.create("python");
await sandbox.files.write("index.html", "page");
const command = "python3 -um http.server 8000";
await new Promise((onStdout) => sandbox.commands.run(command, { background: true, onStdout }));
const page = await fetch(`https://${sandbox.getHost(8000)}`);
console.log(await page.text(), (await sandbox.runCode("6 * 7")).text);
console.log(await sandbox.files.read("index.html"));
process.exit();
"""


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-c", PYTHON_CLIENT], [NODE_22, "--input-type=module", "-e", JS_CLIENT]],
    ids=["python", "js"],
)
def test_the_sdks_need_only_the_variables(server, command):
    assert run_client(server, *command, cwd=Path(__file__).parents[1]) == "page 42\npage\n"


def test_env_drops_the_plain_urls_and_keeps_earlier_trust(server, tmp_path, monkeypatch):
    earlier, key = self_signed(tmp_path, "office.test")
    earlier.write_text(earlier.read_text() + key.read_text())
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", str(earlier))
    env = tls_env(server)
    assert {name for name in env if name.startswith("E2B_")} == {"E2B_DOMAIN", "E2B_API_KEY"}
    assert env["E2B_DOMAIN"] == f"sbx.localhost:{server.port}"

    bundle = Path(env["SSL_CERT_FILE"]).read_text()
    assert earlier.read_text().removesuffix(key.read_text()) in bundle
    assert "PRIVATE" not in bundle
    assert bundle.count("BEGIN") > 50, "the system's authorities"
    monkeypatch.setenv("NODE_EXTRA_CA_CERTS", env["NODE_EXTRA_CA_CERTS"])
    assert Path(tls_env(server)["SSL_CERT_FILE"]).read_text() == bundle


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
@pytest.mark.parametrize("host", ["api.sbx.localhost", "localhost", "127.0.0.1"])
def test_the_port_speaks_http_1_over_tls_and_closes_in_good_order(server, host, version):
    context = trust(server)
    context.maximum_version = version
    context.set_alpn_protocols(["h2", "http/1.1"])
    with dial_tls(server, host, context) as connection:
        assert connection.selected_alpn_protocol() == "http/1.1"
        connection.sendall(head("GET", "/app.js", {"Connection": "close"}))
        assert read_to_end(connection).endswith(server.request("GET", "/app.js").body)


def test_a_broken_handshake_ends_only_its_connection(server):
    with dial(server) as connection:
        connection.sendall(b"\x16\x03\x01\x00\x05\x01\x00\x00\x01x")
        assert read_to_end(connection).startswith(b"\x15"), "an alert"
    with pytest.raises(ssl.SSLCertVerificationError):
        dial_tls(server, context=ssl.create_default_context())
    with connect(server, tls=True) as connection:
        assert exchange(connection, "localhost", "/health").status == 200


def test_the_authority_cannot_vouch_for_other_names(server, tmp_path):
    folder = server.data_dir / "tls/sbx.localhost"
    assert (folder / "authority.key").stat().st_mode & 0o077 == 0
    for name, verdict in ("sbx.localhost", "OK"), ("other.test", "permitted subtree violation"):
        unsigned, _ = self_signed(tmp_path, name)
        script = (
            'openssl req -x509 -key "$2" -subj /CN=x -addext "subjectAltName=DNS:$3"'
            ' -CA "$1.pem" -CAkey "$1.key" | openssl verify -CAfile "$1.pem" 2>&1'
        )
        arguments = [folder / "authority", unsigned.with_suffix(".key"), f"a.{name}"]
        assert (
            verdict
            in subprocess.run(["sh", "-c", script, "", *arguments], capture_output=True, text=True).stdout
        )


def test_the_authority_outlasts_a_restart_and_given_files_replace_it(start_server, tmp_path):
    server = start_server(env={"COPPICE_DOMAIN": "boxes.test:443"})
    assert tls_env(server)["E2B_DOMAIN"] == "boxes.test"
    context = trust(server)
    server.restart()
    dial_tls(server, "api.boxes.test", context).close()

    certificate, key = self_signed(tmp_path, "given.test")
    server.env = {
        "COPPICE_DOMAIN": "given.test",
        "COPPICE_TLS_CERT": str(certificate),
        "COPPICE_TLS_KEY": str(key),
    }
    server.restart()
    dial_tls(server, "api.given.test", ssl.create_default_context(cafile=certificate)).close()
    script = "import os, urllib.request as r; print(r.urlopen(f'https://api.{os.environ[\"E2B_DOMAIN\"]}/health').status)"
    assert run_client(server, sys.executable, "-c", script) == "200\n"


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        *(
            (["--domain", name], "--domain must be")
            for name in ("localhost", "a..b", "a.b,DNS:c", "1.2.3.4", "a.b:0")
        ),
        (["--tls-cert", "one.test.crt"], "go together"),
        (["--tls-cert", "missing", "--tls-key", "one.test.key"], "missing: No such file"),
        (["--tls-cert", "one.test.key", "--tls-key", "one.test.key"], "certificates in one.test.key"),
        (["--tls-cert", "one.test.crt", "--tls-key", "two.test.key"], "two.test.key: key values mismatch"),
    ],
)
def test_bad_settings_stop_the_server_with_their_cause(scratch, flags, complaint):
    for name in "one.test", "two.test":
        self_signed(scratch, name)
    command = [BINARY, "serve", "--data", scratch / "data", "--listen", "127.0.0.1:0", *flags]
    done = subprocess.run(command, cwd=scratch, capture_output=True, text=True, timeout=60)
    assert done.returncode != 0
    assert complaint in done.stderr
