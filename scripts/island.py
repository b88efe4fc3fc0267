"""A host and its internet, as two network namespaces with no route out. Needs root.

    sandbox -- server's namespace (HOST) -- veth -- the outside's namespace (every other address here)

A socket stays in the namespace that it was made in, so the outside's servers are threads of this process.
"""

import ctypes
import os
import socket
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

CLONE_NEWNET = 0x40000000

HOST, PUBLIC, OTHER_PUBLIC, THIRD_PUBLIC = "203.0.113.1", "203.0.113.2", "198.51.100.7", "198.51.100.200"
PRIVATE_HOST = "10.9.0.5"
PRIVATE = ["10.9.0.1", "172.20.0.1", "192.168.7.1", "169.254.7.7", "100.100.7.7"]
NAME_SERVER = "10.53.0.1"

libc = ctypes.CDLL(None, use_errno=True)


def _check(result: int) -> None:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


@contextmanager
def _returning() -> Iterator[None]:
    with open("/proc/thread-self/ns/net") as original:
        try:
            yield
        finally:
            _check(libc.setns(original.fileno(), CLONE_NEWNET))


class Namespace:
    def __init__(self, stack: ExitStack) -> None:
        with _returning():
            _check(libc.unshare(CLONE_NEWNET))
            self.fd = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        stack.callback(os.close, self.fd)
        self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
        self.ip("link set lo up")

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Moves the calling thread."""
        with _returning():
            _check(libc.setns(self.fd, CLONE_NEWNET))
            yield

    def ip(self, *commands: str) -> None:
        with self.entered():
            subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def _in_background(function: Callable[..., object], *arguments: object) -> None:
    def run() -> None:
        with suppress(OSError):
            function(*arguments)

    threading.Thread(target=run, daemon=True).start()


def _shut(connection: socket.socket, how: int = socket.SHUT_RDWR) -> None:
    with suppress(OSError):
        connection.shutdown(how)


def copy_stream(source: socket.socket, target: socket.socket) -> None:
    try:
        while data := source.recv(1 << 16):
            target.sendall(data)
    finally:
        _shut(target, socket.SHUT_WR)


class Island(ExitStack):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.resolv_conf = folder / "resolv.conf"
        self.resolv_conf.write_text(f"nameserver {NAME_SERVER}\n")
        self.host, self.outside = Namespace(self), Namespace(self)
        self.host.ip(
            f"link add wire type veth peer name wire netns {self.outside.path}",
            f"address add {HOST}/24 dev wire",
            f"address add {PRIVATE_HOST}/32 dev wire",
            "link set wire up",
            f"route add default via {PUBLIC}",
        )
        self.outside.ip(
            f"address add {PUBLIC}/24 dev wire",
            "link set wire up",
            *(
                f"address add {each}/32 dev lo"
                for each in [OTHER_PUBLIC, THIRD_PUBLIC, NAME_SERVER, *PRIVATE]
            ),
        )

    def serve_streams(self, listener: socket.socket, handle: Callable[[socket.socket], object]) -> None:
        def handle_and_close(connection: socket.socket) -> None:
            with connection:
                handle(connection)

        def accept() -> None:
            while True:
                _in_background(handle_and_close, listener.accept()[0])

        self.enter_context(listener)
        self.callback(_shut, listener)
        _in_background(accept)

    def serve_tcp(
        self, namespace: Namespace, port: int, handle: Callable[[socket.socket], object], address: str = ""
    ) -> None:
        with namespace.entered():
            self.serve_streams(socket.create_server((address, port), backlog=1024), handle)

    def serve_udp(
        self, namespace: Namespace, address: str, port: int, answer: Callable[[bytes], bytes]
    ) -> None:
        with namespace.entered():
            server = self.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        server.bind((address, port))
        self.callback(_shut, server)

        def serve() -> None:
            while (received := server.recvfrom(1 << 16))[0]:
                server.sendto(answer(received[0]), received[1])

        _in_background(serve)

    def server_options(self, **env: str) -> dict[str, Any]:
        """For a Server in the host's namespace. The same port of the real loopback leads to it."""
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        address = listener.getsockname()

        def relay(client: socket.socket) -> None:
            with self.host.entered(), socket.create_connection(address) as server:
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                _in_background(copy_stream, client, server)
                copy_stream(server, client)

        self.serve_streams(listener, relay)
        use_resolver = f'mount --bind {self.resolv_conf} /etc/resolv.conf && exec "$@"'
        return {
            "listen": f"127.0.0.1:{address[1]}",
            "env": {"COPPICE_EGRESS": "on"} | env,
            "prefix": [
                "nsenter",
                f"--net={self.host.path}",
                "unshare",
                "--mount",
                "sh",
                "-c",
                use_resolver,
                "sh",
            ],
        }
