"""Uploads, downloads and a command's output, against `cat` through a loopback socket into a file."""

import base64
import filecmp
import json
import os
import socket
import struct
import subprocess
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from bench.measure import Row, at_least, expect, interleave
from harness import Server, scratch_folder

MIB = 1 << 20
SIZE_MIB = 512
# The least speed, as a multiple of a baseline.
TARGETS = {
    "Upload": (0.5, "cat"),
    "Download": (0.5, "cat"),
    "Standard output": (0.1, "cat"),
    "Upload over a file": (0.5, "cat over a file"),
}


def speed(started: float) -> float:
    return SIZE_MIB / (time.perf_counter() - started)


def through_socket(source: Path, copy: Path) -> float:
    started = time.perf_counter()
    with socket.create_server(("127.0.0.1", 0)) as listener, copy.open("wb") as output:
        with socket.create_connection(listener.getsockname()) as sending, listener.accept()[0] as receiving:
            sender = subprocess.Popen(["cat", source], stdout=sending.fileno())
            receiver = subprocess.Popen(["cat"], stdin=receiving.fileno(), stdout=output)
        expect((sender.wait(), receiver.wait()), (0, 0), "the exit codes of cat")
    return speed(started)


def output_chunks(stream: Path) -> Iterator[bytes]:
    with stream.open("rb") as frames:
        while head := frames.read(5):
            event = json.loads(frames.read(struct.unpack(">BI", head)[1])).get("event", {})
            yield base64.b64decode(event.get("data", {}).get("stdout", ""))


class Client:
    """As in the baseline, `cat` moves the bytes. HTTP/1.0 keeps chunk marks out of a reply."""

    def __init__(self, server: Server) -> None:
        self.port = server.port
        sandbox = server.request(
            "POST", "/v2/sandboxes", {"templateID": "base"}, {"X-API-Key": server.key}
        ).json()
        self.id = sandbox["sandboxID"]
        self.access = f"E2b-Sandbox-Id: {self.id}\r\nX-Access-Token: {sandbox['envdAccessToken']}\r\n"

    def exchange(self, line: str, reply: Path, body: Path | None = None, kind: str = "octet-stream") -> float:
        length = body.stat().st_size if body else 0
        head = f"{line} HTTP/1.0\r\n{self.access}Content-Type: application/{kind}\r\nContent-Length: {length}"
        with reply.open("wb") as output:
            started = time.perf_counter()
            with socket.create_connection(("127.0.0.1", self.port)) as connection:
                connection.sendall(f"{head}\r\n\r\n".encode())
                if body:
                    subprocess.run(["cat", body], stdout=connection.fileno(), check=True)
                answer = b""
                while not answer.endswith(b"\r\n\r\n") and (byte := connection.recv(1)):
                    answer += byte
                expect(answer[:12], b"HTTP/1.1 200", line)
                subprocess.run(["cat"], stdin=connection.fileno(), stdout=output, check=True)
            return speed(started)


def run(server: Server, runs: int) -> list[Row]:
    with scratch_folder() as folder:
        source, copy, start = folder / "source", folder / "copy", folder / "start"
        checksum = 0
        with source.open("wb") as file:
            for _ in range(SIZE_MIB):
                file.write(block := os.urandom(MIB))
                checksum = zlib.crc32(block, checksum)
            os.fsync(file)
        message = json.dumps({"process": {"cmd": "cat", "args": ["file"]}, "stdin": False}).encode()
        start.write_bytes(struct.pack(">BI", 0, len(message)) + message)

        def check_copy() -> None:
            filecmp.clear_cache()
            expect(filecmp.cmp(source, copy, shallow=False), True, "the copy being equal")
            copy.unlink()

        def baseline() -> dict[str, float]:
            figures = {name: through_socket(source, copy) for name in ("cat", "cat over a file")}
            check_copy()
            return figures

        def product() -> dict[str, float]:
            client = Client(server)
            figures = {"Upload": client.exchange("POST /files?path=file", copy, source)}
            figures["Download"] = client.exchange("GET /files?path=file", copy)
            check_copy()
            figures["Standard output"] = client.exchange(
                "POST /process.Process/Start", copy, start, "connect+json"
            )
            printed = 0
            for chunk in output_chunks(copy):
                printed = zlib.crc32(chunk, printed)
            expect(printed, checksum, "the output's checksum")
            copy.unlink()
            figures["Upload over a file"] = client.exchange("POST /files?path=file", copy, source)
            server.kill_sandboxes()
            return figures

        samples = interleave([baseline, product], runs)
    rows = [Row(f"{SIZE_MIB} MiB by {name}", samples[name], "MiB/s") for name in ("cat", "cat over a file")]
    for name, (times, against) in TARGETS.items():
        rows.append(
            Row(name, samples[name], "MiB/s", *at_least(times, samples[name], samples[against], against))
        )
    return rows
