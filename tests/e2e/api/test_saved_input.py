"""Bodies and settings as editors and shells leave them work, or name the cause."""

import json

import pytest

import wire
from building import new_name
from command_line import Client, coppice
from rpc import open_socket
from web import self_signed

KEY = "e2b_" + "ab" * 20
SAVED = {
    "mark": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n") + "\r\n",
    "blank lines": lambda text: f"\n{text} \n\n",
    "notepad": lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n",
}
every_way = pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)


@every_way
def test_a_body_means_the_same_on_every_surface(server, save):
    def saved(message):
        return save(json.dumps(message, indent=2, ensure_ascii=False))

    query = {"sql": "SELECT ?", "params": ["é"]}
    assert server.call("POST", "/v1/sql", saved(query).encode())["rows"] == [["é"]]
    with open_socket(server, f"?key={server.key}") as socket:
        socket.send(
            saved({"jsonrpc": "2.0", "id": 1, "method": "tree.subscribe", "params": {"root_id": "é"}})
        )
        assert '"é" was not found' in json.loads(socket.recv(60))["error"]["message"]
    body = saved({"templateID": "base"}).encode()
    sandbox = server.request("POST", "/v2/sandboxes", body, wire.api_key(server)).json()
    body = saved({"path": "/etc"}).encode()
    reply = server.request("POST", "/filesystem.Filesystem/Stat", body, wire.signed_for(sandbox))
    assert reply.json()["entry"]["name"] == "etc"
    assert "É" in Client(server)("sql", save("SELECT\nchar(201)"))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"sql": "SELECT 1"}'.encode("utf-16"), "expected UTF-8"),
        ('{"sql": "SELECT \'é\'"}'.encode("cp1252"), "invalid UTF-8"),
        (b'{"sql": "SELECT 1",\r\n}', "trailing comma"),
        (b'{"sql": "SELECT ?", "params": [1, ]}', "trailing comma"),
        (b'// why\n{"sql": "SELECT 1"}', "comment"),
        (b'{\n  # why\n  "sql": "SELECT 1"}', "comment"),
        (b"{'sql': 'SELECT 1'}", "quote"),
        (b'```json\n{"sql": "SELECT 1"}\n```', "quote"),
    ],
)
def test_what_is_almost_json_names_its_mistake(server, body, cause):
    reply = server.request("POST", "/v1/sql", body)
    assert (reply.status, cause in reply.json()["error"]) == (400, True), reply.body


@pytest.mark.parametrize(
    ("make", "most", "cause"),
    [
        (lambda n: b'{"x":' + b"[" * (n - 1) + b"]" * (n - 1) + b"}", 32, "nested more than 32"),
        (lambda n: b'{"x":[' + b"0," * (n - 2) + b"0]}", 20_000, "more than 20000 values"),
        (b'{"x":0}'.ljust, 1 << 20, "limit of 1 MiB"),
    ],
    ids=["depth", "values", "bytes"],
)
def test_json_is_read_up_to_each_limit_and_no_further(server, make, most, cause):
    assert '"sql" is required' in server.request("POST", "/v1/sql", make(most)).json()["error"]
    assert cause in server.request("POST", "/v1/sql", make(most + 1)).json()["error"]


def test_a_server_takes_its_settings_as_they_were_saved(scratch, start_server):
    save = SAVED["notepad"]
    certificate, key = self_signed(scratch, "own.test")
    for path in certificate, key:
        path.write_text(save(path.read_text()), newline="")
    settings = {"API_KEY": KEY, "DOMAIN": "own.test", "HOSTS": "a.test", "CPUS": "1", "POOL": "base=1"}
    settings |= {"TLS_CERT": str(certificate), "TLS_KEY": str(key), "ENGINE": "process", "EGRESS": "off"}
    server = start_server(env={f"COPPICE_{name}": save(value) for name, value in settings.items()})
    for host in "a.test", "api.own.test":
        assert server.request("GET", "/sandboxes", headers={"X-API-Key": KEY, "Host": host}).status == 200


@every_way
def test_a_client_takes_the_key_as_it_was_saved(server, tmp_path, save):
    assert coppice("ls", COPPICE_URL=save(server.url), COPPICE_API_KEY=save(server.key)).returncode == 0
    (tmp_path / "api-key").write_text(save(server.key), newline="")
    assert coppice("ls", "--data", tmp_path, "--url", server.url).returncode == 0


def test_a_key_file_in_utf_16_is_named(server, tmp_path):
    (tmp_path / "api-key").write_text(server.key, encoding="utf-16")
    assert "save it as UTF-8" in coppice("ls", "--data", tmp_path, "--url", server.url).stderr


@pytest.mark.parametrize(
    ("form", "cause"), [("\ufeff{}", "byte-order mark"), ("{}\r", "carriage return"), ('"{}"', "a quote")]
)
def test_a_key_that_was_pasted_with_something_else_is_named(server, form, cause):
    with wire.dial(server) as connection:
        headers = {"X-API-Key": form.format(server.key), "Connection": "close"}
        connection.sendall(wire.head("GET", "/sandboxes", headers))
        assert cause in wire.read_to_end(connection).decode()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_first_rule_of_dockerignore_is_never_lost(server, tmp_path, encoding):
    (tmp_path / "Dockerfile").write_text("FROM e2bdev/base\nCOPY . /app\nRUN ls -A /app\n")
    (tmp_path / ".dockerignore").write_text("password\r\n", encoding=encoding)
    (tmp_path / "password").write_text("hunter2")
    said = Client(server).run("template", "build", new_name(), tmp_path).stderr.decode()
    assert "password" not in said
    assert ("save it as UTF-8" if encoding == "utf-16" else "\n.dockerignore\n") in said
