"""A VNC viewer (RFC 6143), just enough to read pixels from a desktop's stream."""

import struct
import subprocess
from contextlib import contextmanager

from websockets.sync.client import connect

from wire import dial

VERSION = b"RFB 003.008\n"
NO_PASSWORD, PASSWORD = 1, 2
BELL, CUT_TEXT = 2, 3


class Refused(Exception):
    pass


def answer_challenge(challenge, password):
    """DES, keyed with eight characters whose bits are reversed. Triple DES with one key equals it."""
    key = bytes(int(f"{byte:08b}"[::-1], 2) for byte in password.encode()[:8].ljust(8, b"\0"))
    command = ["openssl", "enc", "-des-ede3", "-nopad", "-K", key.hex() * 3]
    return subprocess.run(command, input=challenge, capture_output=True, check=True).stdout


class Viewer:
    def __init__(self, websocket, password):
        self.websocket, self.unread = websocket, b""
        assert self.read(len(VERSION)) == VERSION
        websocket.send(VERSION)
        self.log_in(password)
        websocket.send(b"\1")  # shares the screen with other viewers
        width, height, name_length = self.unpack(">HH16xI")
        self.read(name_length)
        self.size = width, height
        websocket.send(struct.pack(">4x4B3H3B3x", 32, 24, 0, 1, 255, 255, 255, 0, 8, 16))  # pixels as RGBX
        websocket.send(struct.pack(">BxHi", 2, 1, 0))  # and not compressed

    def read(self, count):
        while len(self.unread) < count:
            self.unread += self.websocket.recv(60)
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken

    def unpack(self, layout):
        return struct.unpack(layout, self.read(struct.calcsize(layout)))

    def log_in(self, password):
        kind = PASSWORD if password else NO_PASSWORD
        if kind not in self.read(*self.unpack("B")):
            raise Refused
        self.websocket.send(bytes([kind]))
        if password:
            self.websocket.send(answer_challenge(self.read(16), password))
        if self.unpack(">I") != (0,):
            raise Refused

    def pixel(self, x, y):
        self.websocket.send(struct.pack(">BB4H", 3, 0, x, y, 1, 1))
        while True:
            (kind,) = self.unpack("B")
            if kind == CUT_TEXT:
                self.read(*self.unpack(">3xI"))
            if kind in (BELL, CUT_TEXT):
                continue
            assert kind == 0, f"a message of type {kind} is not expected"
            colour = None
            for _ in range(*self.unpack(">xH")):
                left, top, width, height = self.unpack(">4H4x")
                pixels = self.read(4 * width * height)
                if left <= x < left + width and top <= y < top + height:
                    colour = struct.unpack_from("3B", pixels, 4 * ((y - top) * width + x - left))
            if colour:
                return colour


@contextmanager
def view(server, sandbox, password=None, port=6080):
    with connect(f"ws://{sandbox.get_host(port)}/websockify", sock=dial(server), max_size=None) as websocket:
        yield Viewer(websocket, password)
