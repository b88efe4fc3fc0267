"""Answers each line, a Python expression over the helpers below, with its value or its error."""

import socket
import sys
import threading
import time

ECHO_PORT, FLOOD_PORT = 7, 19
WAIT_S = 20
kept = {}


def dial(host, kind=socket.SOCK_STREAM, port=ECHO_PORT):
    connection = socket.socket(type=kind)
    connection.settimeout(WAIT_S)
    connection.connect((host, port))
    return connection


def echo(connection):
    connection.send(b"hello")
    return connection.recv(100).decode()


def tcp(host, port=ECHO_PORT):
    with dial(host, port=port) as connection:
        return echo(connection)


def udp(host):
    with dial(host, socket.SOCK_DGRAM) as connection:
        return echo(connection)


def keep(name, host, kind=socket.SOCK_STREAM):
    kept[name] = dial(host, kind)
    return echo(kept[name])


def lookup(name):
    return sorted(socket.gethostbyname_ex(name)[2])


def query(encoded_names):
    """The code of the answer to a query for these names' addresses."""
    with dial("192.0.0.1", socket.SOCK_DGRAM, 53) as server:
        header = bytes([0, 1, 1, 0, 0, len(encoded_names)]) + bytes(6)
        server.send(header + b"".join(name + bytes([0, 1, 0, 1]) for name in encoded_names))
        return server.recv(4096)[3] & 15


def counter(table, name):
    with open("/proc/net/snmp") as file:
        names, values = (line.split() for line in file if line.startswith(f"{table}:"))
    return int(values[names.index(name)])


class Download(threading.Thread):
    """Reads the flood, and checks every byte."""

    def __init__(self, host):
        super().__init__(daemon=True)
        self.connection = dial(host, port=FLOOD_PORT)
        self.count, self.outcome = 0, "flowing"
        self.start()

    def run(self):
        pattern = bytes(range(256)) * 257
        try:
            while data := self.connection.recv(1 << 16):
                if not pattern.startswith(data, self.count % 256):
                    raise OSError("wrong bytes")
                self.count += len(data)
                time.sleep(0.001)
            self.outcome = "ended"
        except OSError as error:
            self.outcome = type(error).__name__

    def after(self, more_bytes):
        goal = self.count + more_bytes
        while self.is_alive() and self.count < goal:
            time.sleep(0.01)
        return self.outcome


for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except OSError as error:
        print(type(error).__name__, flush=True)
