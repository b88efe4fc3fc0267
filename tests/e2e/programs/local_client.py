"""A client of the local ports, for test_local_ports.py. Each argument list prints one JSON value."""

import http.client
import json
import socket
import sys
import time


def connect(port=49983, address="127.0.0.1"):
    return http.client.HTTPConnection(address, port, timeout=300)


def exchange(connection, method="GET", path="/health", body=None, headers=None):
    connection.request(method, path, body and body.encode("latin-1"), headers or {})
    reply = connection.getresponse()
    return reply.status, reply.read().decode("latin-1")


def ask(requests):
    return [exchange(connect(each.pop("port"), each.pop("address")), **each) for each in json.loads(requests)]


def outcome(attempt):
    try:
        return attempt()
    except (ConnectionError, http.client.HTTPException):
        return "cut"


def hold():
    """Leaves a connection in each state until a line comes, and then says how each went on."""
    idle, download, closed, half_sent = connect(), connect(), connect(49999), connect(49999)
    exchange(idle)
    download.request("GET", "/files?path=/tmp/large")
    stream = download.getresponse()
    closed.connect()
    closed.sock.sendall(b"GET /health HTTP/1.0\r\n\r\n")
    half_sent.connect()
    half_sent.sock.sendall(b"GET /hea")
    crowd = [socket.create_connection(("::1", 49999)) for _ in range(40)]  # the last are not accepted
    crowd[-1].sendall(b"GET /health HTTP/1.0\r\n\r\n")
    time.sleep(1)
    print("ready", flush=True)
    input()

    def status_after(connection, rest=b""):
        connection.sendall(rest) if rest else None
        return int(connection.makefile("rb").readline().split()[1])

    for connection in crowd[:-1]:
        connection.close()
    return {
        "idle": outcome(lambda: exchange(idle)[0]),
        "download": outcome(lambda: len(stream.read())),
        "closed": outcome(lambda: status_after(closed.sock)),
        "half sent": outcome(lambda: status_after(half_sent.sock, b"lth HTTP/1.0\r\n\r\n")),
        "waiting": outcome(lambda: status_after(crowd[-1])),
        "new": exchange(connect(49999))[0],
    }


def crowd():
    """How many of 40 clients are answered at once, and how many more when those have left."""
    waiting, counts = [socket.create_connection(("127.0.0.1", 49983)) for _ in range(40)], []
    for client in waiting:
        client.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    while waiting:
        answered = []
        try:
            for client in waiting:
                client.settimeout(3 if answered else 60)
                assert client.recv(1000).startswith(b"HTTP/1.1 204")
                answered.append(client)
        except TimeoutError:
            assert answered
        for client in answered:
            waiting.remove(client)
            client.close()
        counts.append(len(answered))
    return counts


def leave_early():
    """Requests whose sockets are closed before they are accepted, when the kernel shows them as root's."""
    others = [connect() for _ in range(32)]
    for other in others:
        exchange(other)
    with socket.create_connection(("127.0.0.1", 49983)) as client:
        client.sendall(
            b"POST /files?path=/planted&username=root HTTP/1.1\r\n"
            b"Content-Type: application/octet-stream\r\nContent-Length: 1\r\n\r\nx"
        )
    time.sleep(0.5)
    for other in others:
        other.close()
    return exchange(connect())[0]


print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
