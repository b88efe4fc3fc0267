"""The servers of an island's internet: DNS, echoes, and HTTP with a package index, an apt source and git."""

import hashlib
import io
import json
import socket
import struct
import subprocess
import tarfile
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler

from island import HOST, NAME_SERVER, OTHER_PUBLIC, PRIVATE, PUBLIC, THIRD_PUBLIC, Island, copy_stream

ECHO_PORT, FLOOD_PORT = 7, 19
LOCAL_NAME_SERVER = "127.0.0.53"
MANY = [f"198.51.100.{n}" for n in range(10, 110)]
ADDRESSES = {
    "files.test": [PUBLIC],
    "other.test": [OTHER_PUBLIC],
    "deep.cdn.wild.test": [THIRD_PUBLIC],
    "wild.test": [OTHER_PUBLIC],
    "inside.test": [PRIVATE[0]],
    "host.test": [HOST],
    "many.test": MANY,
}
ALIASES = {"alias.test": "other.test"}
TYPE_A, TYPE_CNAME = 1, 5


def encode_name(name):
    return b"".join(bytes([len(label)]) + label.encode() for label in name.split(".")) + b"\0"


def record(name, kind, data):
    return encode_name(name) + struct.pack("!HHIH", kind, 1, 60, len(data)) + data


class QuietFiles(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


class Internet(Island):
    def __init__(self, folder):
        super().__init__(folder)
        self.asked = []  # every name that reached a name server
        self.web = folder / "web"
        self.web.mkdir()
        files = partial(QuietFiles, directory=self.web)
        self.serve_tcp(self.outside, 80, lambda connection: files(connection, ("", 0), None))
        self.serve_tcp(self.outside, FLOOD_PORT, self.flood)
        for namespace, address in (self.outside, NAME_SERVER), (self.host, LOCAL_NAME_SERVER):
            self.serve_udp(namespace, address, 53, partial(self.resolve, limit=1200))
            self.serve_tcp(namespace, 53, self.resolve_stream, address)
            self.serve_tcp(namespace, ECHO_PORT, lambda connection: copy_stream(connection, connection))
        for address in PUBLIC, OTHER_PUBLIC, THIRD_PUBLIC, *PRIVATE:
            self.serve_udp(self.outside, address, ECHO_PORT, bytes)
        self.serve_udp(self.host, "", ECHO_PORT, bytes)

    @staticmethod
    def flood(connection):
        """Until the client goes, or for 4 GiB."""
        for _ in range(1 << 16):
            connection.sendall(bytes(range(256)) * 256)

    def resolve(self, query, limit):
        labels, reader = [], io.BytesIO(query[12:])
        while label := reader.read(reader.read(1)[0]):
            labels.append(label.decode().lower())
        name, question = ".".join(labels), query[12 : 12 + reader.tell() + 4]
        self.asked.append(name)
        target = ALIASES.get(name, name)
        answers = [record(name, TYPE_CNAME, encode_name(target))] if target != name else []
        if struct.unpack("!H", question[-4:-2])[0] == TYPE_A:
            answers += [record(target, TYPE_A, socket.inet_aton(each)) for each in ADDRESSES.get(target, [])]
        flags = 0x8180 if target in ADDRESSES else 0x8183
        if sum(map(len, answers)) > limit:
            flags, answers = flags | 0x200, []
        return query[:2] + struct.pack("!5H", flags, 1, len(answers), 0, 0) + question + b"".join(answers)

    def resolve_stream(self, connection):
        with connection.makefile("rb") as stream:
            while size := stream.read(2):
                answer = self.resolve(stream.read(int.from_bytes(size)), limit=65000)
                connection.sendall(len(answer).to_bytes(2) + answer)

    def publish_wheel(self):
        """`greeting`, under /simple."""
        (folder := self.web / "simple/greeting").mkdir(parents=True, exist_ok=True)
        with zipfile.ZipFile(folder / "greeting-1.0-py3-none-any.whl", "w") as wheel:
            wheel.writestr("greeting.py", "TEXT = 'from pip'\n")
            wheel.writestr(
                "greeting-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: greeting\nVersion: 1.0\n"
            )
            wheel.writestr("greeting-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
            wheel.writestr("greeting-1.0.dist-info/RECORD", "")

    def publish_node_modules(self, folder, names):
        """Those packages and scopes of an installed tree, under /npm."""
        for manifest in (
            path
            for name in names
            for path in (folder / name).glob("*/package.json" if "@" in name else "package.json")
        ):
            package = json.loads(manifest.read_text())
            listing = self.web / "npm" / package["name"]
            listing.parent.mkdir(parents=True, exist_ok=True)
            with tarfile.open(f"{listing}.tgz", "w:gz", compresslevel=1) as archive:
                archive.add(manifest.parent, "package")
            package["dist"] = {"tarball": f"http://files.test/npm/{package['name']}.tgz"}
            versions = {
                "dist-tags": {"latest": package["version"]},
                "versions": {package["version"]: package},
            }
            listing.write_text(json.dumps({"name": package["name"], **versions}))

    def publish_deb(self):
        """`greeting`, under /debian."""
        tree, package = self.web / "debian/tree", self.web / "debian/greeting.deb"
        control = (
            "Package: greeting\nVersion: 1.0\nArchitecture: all\nMaintainer: none\nDescription: A test\n"
        )
        for path, text in {"DEBIAN/control": control, "usr/share/greeting": "from apt\n"}.items():
            (tree / path).parent.mkdir(parents=True, exist_ok=True)
            (tree / path).write_text(text)
        subprocess.run(["dpkg-deb", "--build", tree, package], check=True, capture_output=True)
        size, digest = package.stat().st_size, hashlib.sha256(package.read_bytes()).hexdigest()
        (package.parent / "Packages").write_text(
            f"{control}Filename: ./greeting.deb\nSize: {size}\nSHA256: {digest}\n"
        )

    def publish_repository(self):
        """/project/.git"""
        (project := self.web / "project").mkdir(exist_ok=True)
        (project / "README").write_text("from git\n")
        git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@files.test"]
        for command in "init", "add README", "commit --allow-empty -m Start", "update-server-info":
            subprocess.run([*git, *command.split()], check=True, capture_output=True)
