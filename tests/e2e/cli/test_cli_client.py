"""The subcommands that talk to a server, other than those that run a command."""

import json
import re
import select
import socket
import socketserver
import ssl
import subprocess
import threading
import unicodedata
from contextlib import contextmanager, suppress

import pytest

from command_line import Client, Terminal, coppice
from support import BINARY, REPOSITORY, wait_until
from wire import dial

# A title, a cleared screen, the clipboard, 8-bit controls, a forged row and reversed text.
STEERING = "\x1b]0;x\x07\x1b[2J\x1b]52;c;eA==\x07\x9b2J\x7f\x08\nforged\u202e"
NO_SUCH_ID = "i" + "0" * 20


@pytest.fixture
def cli(server):
    return Client(server)


def test_the_server_is_found_through_variables_or_its_data_folder(server):
    data = str(server.data_dir)
    nowhere = "http://127.0.0.1:1"
    for arguments, variables in [
        ([], {"COPPICE_DATA": data}),
        (["--data", data], {"COPPICE_URL": nowhere}),
        ([], {"COPPICE_DATA": data, "COPPICE_URL": f"http://localhost:{server.port}/"}),
        (["--url", server.url], {"COPPICE_URL": nowhere, "COPPICE_API_KEY": server.key}),
        ([], {"COPPICE_DATA": data, "http_proxy": nowhere}),
    ]:
        run = coppice("ls", "--snapshots", *arguments, **variables)
        assert (run.returncode, "python" in run.stdout) == (0, True), run.stderr


def test_a_server_on_ipv6_is_reached(start_server):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this host has no IPv6 loopback")
    assert Client(start_server(listen="[::1]:0"))("run", "base", "echo", "hi") == "hi"


@contextmanager
def listening(handle):
    """Gives a loopback port, and calls `handle` with each connection to it."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), lambda connection, *_: handle(connection)) as mock:
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        try:
            yield mock.server_address[1]
        finally:
            mock.shutdown()


def test_a_proxy_may_add_tls_and_a_path(cli, server, tmp_path):
    pem = tmp_path / "localhost.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run([*request.split(), "-keyout", pem, "-out", pem], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)

    def relay(connection):
        with suppress(OSError), tls.wrap_socket(connection, server_side=True) as outer, dial(server) as inner:
            inner.sendall(outer.recv(65536).replace(b" /under/here/", b" /", 1))
            while data := (source := select.select([outer, inner], [], [])[0][0]).recv(65536):
                (inner if source is outer else outer).sendall(data)

    with listening(relay) as port:
        cli.env["COPPICE_URL"] = f"https://localhost:{port}/under/here"
        assert cli.run("ls").returncode == 3, "an unknown certificate was trusted"
        cli.env["SSL_CERT_FILE"] = str(pem)
        assert cli("run", "base", "seq", "50000").split() == [str(n + 1) for n in range(50000)]


@pytest.mark.parametrize(
    ("reply", "status", "cause"),
    [
        (b"200 OK\r\nContent-Length: 9\r\n\r\n[]", 3, "lost the connection"),
        (b"200 OK\r\nContent-Length: 6\r\n\r\n<html>", 1, "not JSON"),
        (b"302 Found\r\nLocation: /login\r\nContent-Length: 2\r\n\r\n{}", 3, "status 302"),
        (b'503 Wait\r\nContent-Length: 21\r\n\r\n{"error":"not ready"}', 3, "not ready"),
    ],
)
def test_a_strange_reply_is_named(reply, status, cause):
    with listening(lambda client: (client.recv(65536), client.sendall(b"HTTP/1.1 " + reply))) as port:
        run = coppice("ls", COPPICE_URL=f"http://127.0.0.1:{port}", COPPICE_API_KEY="key")
    assert (run.returncode, run.stdout, cause in run.stderr) == (status, "", True), run.stderr


def test_the_data_folders_key_is_not_sent_to_another_host(server):
    command = ["unshare", "--map-root-user", "--net", BINARY, "ls", "--url", "http://192.0.2.1:1"]
    run = subprocess.run([*command, "--data", server.data_dir], env={"PATH": "/usr/bin"}, capture_output=True)
    assert (run.returncode, b"set COPPICE_API_KEY" in run.stderr) == (4, True), run.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["ls"],
        ["tree"],
        ["demo"],
        ["sql", "SELECT 1"],
        *([c, "base"] for c in ["fork", "branch", "logs", "diff", "kill"]),
    ],
    ids=lambda arguments: arguments[0],
)
def test_the_status_says_why_the_server_was_not_reached(cli, arguments):
    for variables, status, cause in [
        ({}, 3, "no server is running"),
        (cli.env | {"COPPICE_URL": "http://127.0.0.1:1"}, 3, "no answer from http://127.0.0.1:1"),
        (cli.env | {"COPPICE_API_KEY": "wrong"}, 4, "key"),
    ]:
        run = coppice(*arguments, **variables)
        assert (run.returncode, run.stdout, cause in run.stderr) == (status, "", True), run.stderr


@pytest.mark.parametrize("command", ["tree", "fork", "branch", "logs", "diff", "kill"])
def test_what_does_not_exist_is_status_5(cli, command):
    for name in NO_SUCH_ID, "nothing", "", "../snapshots/python", "a b\r\nHost: x":
        run = cli.run(command, name)
        assert (run.returncode, run.stdout) == (5, b""), run.stderr


def test_fork_branch_ls_tree_and_kill(cli, server):
    root = cli("run", "base", "--metadata", "job=two words", "--timeout", "600")
    first, second = cli("fork", "-n", "2", root[:12], "-m", "job=x").split()
    tag = f"kept-{root}"
    assert cli("branch", first, tag) == tag
    [third] = [child["id"] for child in cli.json("fork", tag)]
    snapshot = cli.json("branch", "--files-only", second)
    assert (snapshot["branched_from"], snapshot["memory_bytes"]) == (second, 0)
    server.call("DELETE", f"/v1/snapshots/{snapshot['id']}")

    assert re.search(rf'^{root} +running +base +\d+s +job="two words"$', cli("ls"), re.MULTILINE)
    assert re.search(rf"^s\w+ +{tag} +{first} ", cli("ls", "--snapshots"), re.MULTILINE)
    assert cli.json("ls") == server.call("GET", "/v1/sandboxes")
    assert server.call("GET", f"/v1/sandboxes/{root}")["ends_at_unix"]
    assert cli.run("branch", first, tag).returncode == 1
    assert b"IDs begin with" in cli.run("kill", "i").stderr

    assert cli("kill", second) == ""
    kept = next(each["id"] for each in cli.json("ls", "-s") if each["tag"] == tag)
    lines = cli("tree", root).splitlines()
    assert lines[0] == f'{root}  running  job="two words"'
    assert {re.sub(r"[│├└]", " ", line).split("  job")[0] for line in lines[1:]} == {
        f" ─ {first}  running",
        f"    ─ {kept}  snapshot {tag} ready",
        f"       ─ {third}  running",
        f" ─ {second}  ended    (killed) job=x",
    }
    assert second not in cli("tree", "--live", root)
    assert [node["id"] for node in cli.json("tree", tag)["nodes"]] == [kept, third]

    run = cli.run("kill", "--json", second, third)
    assert (run.returncode, json.loads(run.stdout)) == (5, {"killed": 1})
    assert cli.json("kill", "--subtree", root) == {"killed": 2}
    assert not server.sandbox_ids() & {root, first, second, third}
    server.call("DELETE", f"/v1/snapshots/{tag}")


def test_sql_prints_aligned_and_exact_values(cli):
    query = "SELECT ? AS a, typeof(?) AS b, ? AS c "
    query += "UNION ALL SELECT '日本語', NULL, 'x' || char(0) || '\\u0000\"1'"
    assert cli("sql", query, "9007199", "007", "--", "-1.5").splitlines() == [
        "a        b     c",
        "9007199  text  -1.5",
        '日本語   NULL  x\ufffd\\u0000"1',
    ]
    large = "SELECT 9007199254740993 AS n"
    assert cli("sql", "-", input=large.encode()) == "n\n9007199254740993"
    assert cli.json("sql", large)["rows"] == [[9007199254740993]]
    assert cli("sql", "-", input=f"SELECT 1 AS n /* {'x' * 90_000} */".encode()) == "n\n1"

    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"
    assert b"cut short" in cli.run("sql", endless).stderr
    run = cli.run("sql", "SELECT nothing_here")
    assert (run.returncode, b"nothing_here" in run.stderr) == (1, True)


def test_diff_lists_changes_and_prints_a_patch_that_applies(cli, tmp_path):
    parent = cli("run", "base")
    cli("exec", parent, "sh", "-c", "seq 3 >'a b&c%.txt'; touch gone")
    child = cli("fork", parent)
    cli("exec", child, "sh", "-c", "echo 4 >>'a b&c%.txt'; rm gone; printf '\\0' >blob")

    rows = {tuple(re.split(r"  +", line)) for line in cli("diff", child).splitlines()}
    assert rows >= {
        ("modified", "8 B", "/home/user/a b&c%.txt"),
        ("deleted", "file", "/home/user/gone"),
        ("added", "1 B", "/home/user/blob"),
    }
    assert len(cli.json("diff", child)["changes"]) == len(rows)
    patch = cli("diff", child, "/home/user/a b&c%.txt")
    everything = cli.run("diff", "--patch", child)
    assert patch in everything.stdout.decode()
    assert b"blob: a binary file differs" in everything.stderr
    assert cli.json("diff", child, "/home/user/blob")[0]["binary"]

    (tmp_path / "copy").write_text("1\n2\n3\n")
    subprocess.run(["patch", tmp_path / "copy"], input=patch + "\n", text=True, check=True)
    assert (tmp_path / "copy").read_text() == "1\n2\n3\n4\n"


def test_logs_prints_what_was_written_and_follows_to_the_end(cli):
    sandbox = cli("run", "base")
    assert cli("logs", sandbox) == ""
    cli.run("exec", sandbox, "sh", "-c", r"printf 'a\377\303'; sleep 0.1; printf '\251\n'; echo b >&2")
    run = cli.run("logs", sandbox)
    assert (run.stdout, run.stderr) == (b"a\xff\xc3\xa9\n", b"b\n")
    chunks = [json.loads(line) for line in cli("logs", "--json", sandbox).splitlines()]
    assert "".join(chunk["text"] for chunk in chunks if chunk["stream"] == "stdout") == "a\ufffdé\n"

    with cli.start("logs", "-f", sandbox) as follower:
        assert follower.stdout.readline() == run.stdout
        numbers = cli.run("exec", sandbox, "seq", "200000").stdout
        cli("kill", sandbox)
        assert (follower.stdout.read(), follower.wait()) == (numbers, 0)
    afterwards = cli.run("logs", "-f", sandbox)
    assert afterwards.returncode == 0
    assert afterwards.stdout == run.stdout + numbers or b"output is missing" in afterwards.stderr


def test_logs_ends_though_the_sandbox_floods(cli):
    sandbox = cli("run", "base")
    with cli.start("exec", "--json", sandbox, "yes") as flood:
        wait_until(lambda: cli("logs", sandbox))
        with cli.start("logs", sandbox) as slow:
            wait_until(lambda: not slow.stdout.read(1 << 20), "the end of the logs")
        assert (slow.returncode, flood.poll()) == (0, None)
        cli("kill", sandbox)


def test_nothing_from_a_sandbox_steers_the_terminal(cli, server):
    sandbox = cli("run", "base", "-m", f"k{STEERING.replace('=', '')}={STEERING}")
    server.call("PATCH", f"/v1/nodes/{sandbox}", {"metadata": {"deep": {STEERING: [STEERING]}}})
    script = 'printf %s "$1" | tee "./$1"; printf "\\233\\033"; sleep 0.1; printf "[2J\\033[31mred"'
    cli.run("exec", sandbox, "sh", "-c", script, "sh", STEERING)

    for arguments in [
        ["ls"],
        ["tree", sandbox],
        ["diff", sandbox],
        ["diff", "--patch", sandbox],
        ["logs", sandbox],
        ["sql", f'SELECT text AS "{STEERING}" FROM output WHERE sandbox_id = ?', sandbox],
        ["sql", f"SELECT `{STEERING}`"],
        ["kill", STEERING],
    ]:
        for flags in [], ["--json"]:
            with Terminal(cli, *arguments, *flags) as terminal:
                terminal.status()
            shown = terminal.screen.decode()
            assert "]0;x" in shown, arguments
            if arguments[0] == "logs" and not flags:
                assert shown.endswith("\x1b[31mred\x1b[0m")
                shown = shown.removesuffix("\x1b[31mred\x1b[0m")
            unsafe = {c for c in shown if unicodedata.category(c) in ("Cc", "Cf")}
            assert unsafe <= set("\r\n\t"), arguments
            if arguments[0] != "logs" and "--patch" not in arguments:
                assert "\nforged" not in shown


def test_output_that_cannot_be_written_is_a_failure(cli):
    with open("/dev/full", "w") as full:
        for arguments, status in (["ls"], 1), (["--help"], 1), (["run", "base", "echo", "hi"], 125):
            run = subprocess.run([BINARY, *arguments], env=cli.env, stdout=full, stderr=subprocess.PIPE)
            assert (run.returncode, b"No space left" in run.stderr) == (status, True), run.stderr


def test_demo_narrates_the_search_and_its_advice_works(cli, server):
    before = server.sandbox_ids()
    story = cli("demo", "--step-ms", "100")
    assert f"Watch the tree: {server.dashboard_url}" in story
    assert story.count("A dead end") == 1
    assert re.search(r"─ i\w+ +running +20/20 .* every test passes", story)
    show, _, kill = (line.split()[1:] for line in story.splitlines()[-3:])
    assert "+    return (cents * percent + 50) // 100" in cli(*show)
    cli(*kill)
    assert server.sandbox_ids() == before

    root, *others = cli.json("demo", "--step-ms", "0")["nodes"]
    assert [node["id"] for node in others if node["metadata"].get("passed")] == [root["metadata"]["winner"]]


def test_the_tutorial_prints_what_it_says(private_server):
    """A block of output follows its commands. In it, … stands for anything."""
    blocks = re.findall(r"```(sh|text)\n(.*?)```", (REPOSITORY / "docs/tutorial.md").read_text(), re.DOTALL)
    script = "".join(text for kind, text in blocks if kind == "sh")
    env = {"PATH": f"{BINARY.parent}:/usr/bin", "COPPICE_DATA": str(private_server.data_dir)}
    run = subprocess.run(
        ["bash", "-e"], input=script, env=env, cwd=REPOSITORY, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    expected = "…".join(text for kind, text in blocks if kind == "text")
    assert re.search(".*?".join(map(re.escape, expected.split("…"))), run.stdout, re.DOTALL), run.stdout
    assert private_server.sandbox_ids() == set()
