"""The server that the tests of ports reach inside a sandbox: web_server.py PORT [ADDRESS [PEM_FILE]]."""

import base64
import hashlib
import json
import socket
import ssl
import sys
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WEBSOCKET_GUID = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
BLOCK = bytes(range(256)) * 4096


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def pieces(self):
        if self.headers["Transfer-Encoding"]:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size + 2)[:-2]
        left = int(self.headers["Content-Length"] or 0)
        while left and (piece := self.rfile.read1(min(left, len(BLOCK)))):
            left -= len(piece)
            yield piece

    def serve(self):
        name, _, self.argument = self.path[1:].partition("/")
        getattr(self, f"serve_{name}", self.serve_report)()

    do_GET = do_POST = do_PUT = do_HEAD = do_DELETE = serve

    def serve_report(self):
        digest = hashlib.sha256()
        for piece in self.pieces():
            digest.update(piece)
        report = {"method": self.command, "target": self.path, "sha256": digest.hexdigest()}
        self.reply(json.dumps(report | {"headers": {k.lower(): v for k, v in self.headers.items()}}).encode())

    def serve_name(self):
        self.reply(Path("/tmp/name").read_bytes())

    def serve_raw(self):
        self.wfile.write(Path("/tmp/raw").read_bytes())

    def serve_blocks(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        try:
            for _ in range(int(self.argument)):
                self.wfile.write(BLOCK)
        except ConnectionError:
            Path("/tmp/abandoned").write_text("yes")

    def serve_echo(self):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
        for piece in self.pieces():
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def serve_tunnel(self):
        """Shakes hands as a WebSocket, then echoes frames without their masks."""
        accept = hashlib.sha1((self.headers["Sec-WebSocket-Key"] + WEBSOCKET_GUID).encode()).digest()
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(accept).decode())
        if protocol := self.headers["Sec-WebSocket-Protocol"]:
            self.send_header("Sec-WebSocket-Protocol", protocol)
        self.end_headers()
        self.close_connection = True
        try:
            if self.argument == "sink":
                Path("/tmp/sunk").write_text(hashlib.file_digest(self.rfile, "sha256").hexdigest())
            while self.echo_frame():
                pass
        except ConnectionResetError:
            Path("/tmp/reset").write_text("yes")

    def echo_frame(self):
        if not (start := self.rfile.read(2)):
            return False
        size = start[1] & 127
        long_size = self.rfile.read({126: 2, 127: 8}.get(size, 0))
        size = int.from_bytes(long_size) if long_size else size
        mask = (self.rfile.read(4) * (size // 4 + 1))[:size]
        payload = (int.from_bytes(self.rfile.read(size)) ^ int.from_bytes(mask)).to_bytes(size)
        self.wfile.write(bytes([start[0], start[1] & 127]) + long_size + payload)
        return start[0] & 15 != 8


class Server(ThreadingHTTPServer):
    request_queue_size = 1024


port, address, pem = [*sys.argv[1:], "", ""][:3]
Server.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
server = Server((address, int(port)), Handler)
if pem:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem)
    server.socket = context.wrap_socket(server.socket, server_side=True)
print("listening", flush=True)
with suppress(KeyboardInterrupt):
    server.serve_forever()
