"""Reaching the servers in a sandbox through getHost."""

import hashlib
import http.client
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from e2b import Sandbox
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect as connect_websocket

from support import fork_through_sdk, wait_until
from web import PORT, connect, exchange, fetch, has_file, self_signed, start_web_server, web_sandbox
from wildcard import dial_tls, trust
from wire import api_key, dial, head, peak_memory_mib, read_to_end

pytestmark = pytest.mark.any_engine

MIB = 1 << 20
BLOCK = bytes(range(256)) * 4096
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Key": "a" * 22 + "=="}
both_transports = pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])


@pytest.fixture(scope="module")
def site(server):
    sandbox = web_sandbox(timeout=3600)
    yield sandbox
    sandbox.kill()


def head_for(sandbox, method, target, headers=None):
    return head(method, target, headers or {}).replace(b"test", sandbox.get_host(PORT).encode(), 1)


def open_websocket(server, sandbox, tls=False, **options):
    sock = dial(server)
    if tls:
        options["ssl"] = trust(server)
    url = f"{'wss' if tls else 'ws'}://{sandbox.get_host(PORT)}/tunnel"
    return connect_websocket(url, sock=sock, max_size=None, **options)


def read_until(connection, marker):
    received = b""
    while marker not in received:
        piece = connection.recv(65536)
        assert piece, received
        received += piece
    return received


def send_until_blocked(connection, limit_mib):
    connection.settimeout(1)
    for sent_mib in range(limit_mib):
        try:
            connection.sendall(BLOCK)
        except TimeoutError:
            return sent_mib
    return limit_mib


@both_transports
def test_one_connection_reaches_siblings_that_listen_on_the_same_port(server, site, tls):
    family = [site, *fork_through_sdk(site, 3)]
    for sandbox in family:
        sandbox.files.write("/tmp/name", sandbox.sandbox_id)
    with connect(server, tls) as connection:
        first_socket = connection.sock
        for sandbox in family * 2:
            assert exchange(connection, sandbox.get_host(PORT), "/name").body.decode() == sandbox.sandbox_id
        assert exchange(connection, site.get_host(PORT).upper(), "/name").body.decode() == site.sandbox_id
        assert exchange(connection, server.address, "/health").status == 200
        assert connection.sock is first_socket


@both_transports
def test_a_request_arrives_as_it_was_sent(server, site, tls):
    target = "/a%2Fb//c/../d+e?x=%zz&y=%E9&" + "z&" * 200
    headers = {"X-Mine": "1", "Cookie": "a=b", "Connection": "X-Hop", "X-Hop": "1", "Upgrade": "h2c"}
    seen = fetch(server, site, target, method="PUT", body=b"data", headers=headers, tls=tls).json()
    assert (seen["method"], seen["target"]) == ("PUT", target)
    assert seen["sha256"] == hashlib.sha256(b"data").hexdigest()
    assert seen["headers"] == {
        "host": site.get_host(PORT),
        "accept-encoding": "identity",
        "x-mine": "1",
        "cookie": "a=b",
        "x-forwarded-host": site.get_host(PORT),
        "x-forwarded-proto": "https" if tls else "http",
        "content-length": "4",
        "connection": "close",
    }


@pytest.mark.parametrize(
    ("method", "raw", "status", "body"),
    [
        ("GET", b"HTTP/1.0 404 Nope\r\n\r\nuntil the end", 404, b"until the end"),
        (
            "GET",
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nab\r\n0\r\nT: 1\r\n\r\n",
            200,
            b"ab",
        ),
        (
            "GET",
            b"HTTP/1.1 103 Early\r\nLink: x\r\n\r\nHTTP/1.1 201 OK\r\nContent-Length: 1\r\n\r\na",
            201,
            b"a",
        ),
        ("GET", b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n", 200, b""),
        ("GET", b"HTTP/1.1 204 None\r\n\r\n", 204, b""),
        ("GET", b"HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n", 304, b""),
        ("HEAD", b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\n", 200, b""),
        ("HEAD", b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n", 200, b""),
        ("GET", b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\naHTTP/1.1 500 Second\r\n\r\n", 200, b"a"),
    ],
)
def test_every_framing_of_a_reply_leaves_the_connection_usable(server, site, method, raw, status, body):
    site.files.write("/tmp/raw", raw)
    with connect(server) as connection:
        first_socket = connection.sock
        for _ in range(2):
            reply = exchange(connection, site.get_host(PORT), "/raw", method)
            assert (reply.status, reply.body) == (status, body)
        assert exchange(connection, server.address, "/health").status == 200
        assert connection.sock is first_socket


def test_a_reply_keeps_its_headers_and_gains_none(server, site):
    headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("Location", "/x"), ("Content-Length", "0")]
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
    site.files.write("/tmp/raw", f"HTTP/1.1 302 Found\r\nKeep-Alive: 1\r\n{lines}\r\n")
    assert fetch(server, site, "/raw").headers.items() == headers


@pytest.mark.parametrize(
    "raw",
    [
        b"",
        b"SSH-2.0-OpenSSH\r\n",
        b"HTTP/1.1 200 OK\r\nHalf",
        b"HTTP/1.1 000 OK\r\n\r\n",
        b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: gzip\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nBig: " + b"x" * 40000 + b"\r\n\r\n",
        b"HTTP/1.1 100 Continue\r\n\r\n" * 17 + b"HTTP/1.1 200 OK\r\n\r\n",
    ],
    ids=lambda raw: raw[:40].decode(),
)
def test_a_reply_that_is_not_http_is_a_502(server, site, raw):
    site.files.write("/tmp/raw", raw)
    reply = fetch(server, site, "/raw")
    assert reply.status == 502
    assert "port 8000 gave no valid HTTP reply" in reply.json()["message"]


@pytest.mark.parametrize(
    "rest", [b"Content-Length: 9\r\n\r\nab", b"Transfer-Encoding: chunked\r\n\r\n2\r\nab\r\n"]
)
def test_a_reply_that_is_cut_short_does_not_look_whole(server, site, rest):
    site.files.write("/tmp/raw", b"HTTP/1.1 200 OK\r\n" + rest)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        fetch(server, site, "/raw")


@both_transports
def test_bodies_stream_both_ways_at_once(server, site, tls):
    with dial_tls(server) if tls else dial(server) as connection:
        connection.sendall(
            head_for(site, "POST", "/echo", {"Transfer-Encoding": "chunked", "Expect": "100-continue"})
        )
        assert read_until(connection, b"\r\n\r\n").startswith(b"HTTP/1.1 100 ")
        for word in b"first", b"again":
            connection.sendall(b"5\r\n%s\r\n" % word)
            read_until(connection, word)
        connection.sendall(b"0\r\n\r\n")
        read_until(connection, b"0\r\n\r\n")


@both_transports
def test_large_bodies_arrive_intact(server, site, tls):
    data = os.urandom(16 * MIB)
    for body in data, iter([data[:5], data[5:]]):
        seen = fetch(server, site, method="POST", body=body, tls=tls).json()
        assert seen["sha256"] == hashlib.sha256(data).hexdigest()
    assert fetch(server, site, "/blocks/16", tls=tls).body == BLOCK * 16


def test_a_slow_end_holds_the_other_back(private_server):
    sandbox = web_sandbox()
    before_mib = peak_memory_mib(private_server)
    with dial(private_server) as download, dial_tls(private_server) as upload, dial(private_server) as tunnel:
        download.sendall(head_for(sandbox, "GET", "/blocks/100000"))
        upload.sendall(head_for(sandbox, "POST", "/echo", {"Content-Length": 1 << 40}))
        tunnel.sendall(head_for(sandbox, "GET", "/tunnel", UPGRADE))
        read_until(tunnel, b"\r\n\r\n")
        assert send_until_blocked(upload, 256) < 256
        tunnel.settimeout(1)
        frame = b"\x82\xff" + len(BLOCK).to_bytes(8) + bytes(4) + BLOCK
        with pytest.raises(TimeoutError):
            for _ in range(256):
                tunnel.sendall(frame)
        assert fetch(private_server, sandbox).status == 200
        assert peak_memory_mib(private_server) < before_mib + 32
    wait_until(lambda: has_file(sandbox, "/tmp/abandoned"), "the server to see its client leave")


def test_a_reply_may_come_before_the_body_is_read(server, site):
    site.files.write("/tmp/raw", b"HTTP/1.1 413 Large\r\nContent-Length: 2\r\n\r\nno")
    with dial(server) as connection:
        connection.sendall(head_for(site, "POST", "/raw", {"Content-Length": 1 << 30}) + BLOCK)
        reply = read_to_end(connection)
    assert reply.startswith(b"HTTP/1.1 413 ")
    assert reply.endswith(b"no")


@both_transports
def test_a_websocket_carries_messages_of_any_size(server, site, tls):
    with open_websocket(server, site, tls, subprotocols=["chat"]) as websocket:
        assert websocket.subprotocol == "chat"
        for message in "héllo", os.urandom(4 * MIB), "":
            websocket.send(message)
            assert websocket.recv(60) == message
    assert websocket.close_code == 1000


def test_all_that_a_client_sent_before_leaving_is_delivered(server, site):
    data = os.urandom(8 * MIB)
    with dial(server) as connection:
        connection.sendall(head_for(site, "GET", "/tunnel/sink", UPGRADE) + data[:100])
        read_until(connection, b"\r\n\r\n")
        connection.sendall(data[100:])
    wait_until(lambda: has_file(site, "/tmp/sunk"))
    assert site.files.read("/tmp/sunk") == hashlib.sha256(data).hexdigest()


def test_bytes_that_come_with_the_handshakes_reply_are_delivered(server, site):
    site.files.write(
        "/tmp/raw", b"HTTP/1.1 101 Yes\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\nearly"
    )
    with dial(server) as connection:
        connection.sendall(head_for(site, "GET", "/raw", UPGRADE))
        assert read_until(connection, b"\r\n\r\nearly").startswith(b"HTTP/1.1 101 ")


@pytest.mark.parametrize(
    ("method", "target", "coding"), [("CONNECT", "a:1", ""), ("POST", "/", "gzip, chunked")]
)
def test_what_cannot_be_forwarded_is_refused(server, site, method, target, coding):
    headers = {"Connection": "close"} | ({"Transfer-Encoding": coding} if coding else {})
    with dial(server) as connection:
        connection.sendall(head_for(site, method, target, headers))
        assert read_to_end(connection).startswith(b"HTTP/1.1 501 ")


def test_a_refused_upgrade_is_an_ordinary_reply(server, site):
    with connect(server) as connection:
        seen = exchange(connection, site.get_host(PORT), headers=UPGRADE).json()
        assert seen["headers"]["upgrade"] == "websocket"
        assert exchange(connection, server.address, "/health").status == 200


@pytest.mark.microvm_core
def test_connections_stay_up_in_the_source_of_a_fork_and_are_reset_in_children(server):
    source = web_sandbox()
    with open_websocket(server, source) as websocket, connect(server) as connection:
        connection.request("GET", "/blocks/64", headers={"Host": source.get_host(PORT)})
        download = connection.getresponse()
        assert download.read(MIB) == BLOCK
        children = fork_through_sdk(source, 2)
        websocket.send("still here")
        assert websocket.recv(60) == "still here"
        assert download.read() == BLOCK * 63
        for child in children:
            wait_until(lambda c=child: has_file(c, "/tmp/reset") and has_file(c, "/tmp/abandoned"))
            assert fetch(server, child).status == 200
        assert not has_file(source, "/tmp/reset")


def test_no_request_is_lost_while_its_sandbox_is_forked(server, site):
    def ask(number):
        body = b"%d" % number * 1000
        return (
            fetch(server, site, method="POST", body=body).json()["sha256"] == hashlib.sha256(body).hexdigest()
        )

    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(ask, number) for number in range(400)]
        children = [child for _ in range(8) for child in fork_through_sdk(site, 1)]
        assert all(answer.result() for answer in answers)
    assert {fetch(server, child).status for child in children} == {200}


@pytest.mark.parametrize("end", [Sandbox.kill, Sandbox.pause])
def test_a_sandbox_that_ends_closes_its_connections_and_is_not_found(server, end):
    sandbox = web_sandbox()
    with open_websocket(server, sandbox) as websocket, connect(server) as connection:
        connection.request("GET", "/blocks/100000", headers={"Host": sandbox.get_host(PORT)})
        download = connection.getresponse()
        end(sandbox)
        with pytest.raises(ConnectionClosed):
            websocket.recv(60)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            download.read()
    reply = fetch(server, sandbox)
    assert (reply.status, reply.json()["code"], reply.json()["sandboxId"]) == (502, 502, sandbox.sandbox_id)
    assert reply.json()["message"].startswith("The sandbox was not found")
    sandbox.kill()


def test_a_closed_port_and_a_bad_one_are_named(server, site):
    assert fetch(server, site, port=8001).json() == {
        "code": 502,
        "message": "The sandbox is running but port is not open",
        "sandboxId": site.sandbox_id,
        "port": 8001,
    }
    for port in 0, 65536, 10**30:
        reply = fetch(server, site, port=port)
        assert (reply.status, "from 1 to 65535" in reply.json()["message"]) == (400, True)


@pytest.mark.parametrize(("port", "address"), [(8002, "127.0.0.1"), (8003, "::1")])
def test_a_server_on_either_loopback_address_is_reached(server, site, port, address):
    start_web_server(site, str(port), address)
    assert fetch(server, site, port=port).status == 200


def test_connections_to_one_sandbox_are_limited(server):
    sandbox = Sandbox.create()
    listen = "import socket; s=socket.create_server(('',8000),backlog=600); print(flush=True); input()"
    next(iter(sandbox.commands.run(f'python3 -c "{listen}"', background=True, stdin=True)))
    with ExitStack() as stack:
        for _ in range(512):
            connection = stack.enter_context(dial(server))
            connection.sendall(
                head_for(sandbox, "POST", "/", {"Content-Length": 1, "Expect": "100-continue"})
            )
            read_until(connection, b" 100 ")
        reply = fetch(server, sandbox)
        assert (reply.status, "512 connections" in reply.json()["message"]) == (429, True)
        assert sandbox.commands.run("echo fine").stdout == "fine\n"
    wait_until(lambda: fetch(server, sandbox, port=8001).status == 502, "the connections to be released")
    assert fork_through_sdk(sandbox, 1)


def test_traffic_resumes_a_sandbox_only_with_its_token(server):
    lifecycle = {"on_timeout": "pause", "auto_resume": True}
    sandbox = web_sandbox(lifecycle=lifecycle, network={"allow_public_traffic": False})
    sandbox.pause()
    assert fetch(server, sandbox).status == 403
    assert sandbox.get_info().state == "paused"
    token = {"E2B-Traffic-Access-Token": sandbox.traffic_access_token}
    with ThreadPoolExecutor(4) as pool:
        replies = pool.map(
            lambda _: fetch(server, sandbox, method="POST", body=b"x", headers=token), range(4)
        )
        assert [reply.status for reply in replies] == [200] * 4
    assert sandbox.get_info().state == "running"


def test_network_options_outlast_a_fork_a_pause_and_a_restart(private_server, tmp_path):
    network = {"allowPublicTraffic": False, "maskRequestHost": "app.test:${PORT}", "httpsPorts": [8443]}
    source = web_sandbox(
        network={
            "allow_public_traffic": False,
            "mask_request_host": "app.test:${PORT}",
            "https_ports": [8443],
        }
    )
    source.files.write("/tmp/pem", "".join(path.read_text() for path in self_signed(tmp_path, "app.test")))
    start_web_server(source, "8443", "127.0.0.1", "/tmp/pem")
    [child] = fork_through_sdk(source, 1)
    child.pause()
    private_server.restart()
    child = Sandbox.connect(child.sandbox_id)

    detail = private_server.request("GET", f"/sandboxes/{child.sandbox_id}", None, api_key(private_server))
    assert network.items() <= detail.json()["network"].items()
    for wrong in {}, {"E2B-Traffic-Access-Token": source.traffic_access_token}:
        assert fetch(private_server, child, headers=wrong).status == 403
    token = {"e2b-traffic-access-token": child.traffic_access_token}
    for port in PORT, 8443:
        seen = fetch(private_server, child, port=port, headers=token).json()["headers"]
        assert (seen["host"], seen["x-forwarded-host"]) == (f"app.test:{port}", child.get_host(port))


def test_a_server_that_speaks_https_is_reached_through_https_ports(server, tmp_path):
    sandbox = Sandbox.create(network={"https_ports": [PORT, 8001]})
    sandbox.files.write("/tmp/pem", "".join(path.read_text() for path in self_signed(tmp_path, "app.test")))
    start_web_server(sandbox, str(PORT), "127.0.0.1", "/tmp/pem")
    data = os.urandom(4 * MIB)
    assert (
        fetch(server, sandbox, method="POST", body=data).json()["sha256"] == hashlib.sha256(data).hexdigest()
    )
    assert fetch(server, sandbox, "/blocks/4").body == BLOCK * 4
    with open_websocket(server, sandbox) as websocket:
        websocket.send(data)
        assert websocket.recv(60) == data
    start_web_server(sandbox, "8001")
    assert "does not speak TLS" in fetch(server, sandbox, port=8001).json()["message"]


@pytest.mark.parametrize(
    "network",
    [
        {"allowPublicTraffic": "no"},
        {"maskRequestHost": "a\r\nX-Injected: 1"},
        {"maskRequestHost": "${HOST}"},
        {"maskRequestHost": "a" * 256},
        *({"httpsPorts": ports} for ports in (443, [0], [1.5], ["443"], [65536], [49983], [*range(1, 34)])),
    ],
    ids=lambda network: str(network)[:40],
)
def test_bad_network_options_are_refused_by_name(server, network):
    reply = server.request(
        "POST", "/v2/sandboxes", {"templateID": "base", "network": network}, api_key(server)
    )
    assert reply.status == 400
    assert next(iter(network)) in reply.json()["message"]


def test_the_servers_credentials_are_withheld_and_an_applications_are_not(server, site):
    ours = {
        "Authorization": f"Bearer {server.key}",
        "X-API-Key": server.key,
        "X-Access-Token": site._envd_access_token,
        "E2B-Traffic-Access-Token": site.traffic_access_token,
    }
    assert not {name.lower() for name in ours} & fetch(server, site, headers=ours).json()["headers"].keys()
    theirs = {"authorization": "Bearer mine", "x-api-key": "mine", "x-access-token": "mine"}
    assert theirs.items() <= fetch(server, site, headers=theirs).json()["headers"].items()


def test_a_sandboxs_origin_serves_nothing_of_the_servers(server, site):
    for path in "/", "/app.js", "/v1/sandboxes", "/sandboxes":
        headers = api_key(server) | {"E2b-Sandbox-Id": "other", "E2b-Sandbox-Port": "49983"}
        assert fetch(server, site, path, headers=headers).json()["target"] == path
    with connect(server) as connection:
        assert exchange(connection, "8000-gone.sbx.localhost").status == 502
        assert exchange(connection, "10-0-0-1.machines.localhost").status == 200


def test_content_addressed_by_headers_cannot_run_on_the_dashboards_origin(server, site):
    reply = server.request(
        "GET", "/app.js", None, {"E2b-Sandbox-Id": site.sandbox_id, "E2b-Sandbox-Port": "8000"}
    )
    assert reply.json()["target"] == "/app.js"
    assert reply.headers["Content-Security-Policy"] == "sandbox"
    assert "E2b-Sandbox-Id" in reply.headers["Vary"]
