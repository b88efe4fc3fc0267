"""Small OCI images made from BusyBox, which has no glibc, and a registry that serves them on loopback."""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

MANIFEST_TYPE = "application/vnd.oci.image.manifest.v1+json"
APPLETS = "sh cat chmod chown cp id ln ls mkdir rm sleep stat tar httpd wget readlink"


def entry(name, content=b"", **attributes):
    info = tarfile.TarInfo(name)
    info.size, info.mode = len(content), 0o755
    for key, value in attributes.items():
        setattr(info, key, value)
    return info, content


def folder(name):
    return entry(name, type=tarfile.DIRTYPE)


def symlink(name, target):
    return entry(name, type=tarfile.SYMTYPE, linkname=str(target))


def hard_link(name, target):
    return entry(name, type=tarfile.LNKTYPE, linkname=str(target))


def tar(*entries):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for info, content in entries:
            archive.addfile(info, io.BytesIO(content) if content else None)
    return packed.getvalue()


def busybox_layer():
    applets = [symlink(f"bin/{name}", "busybox") for name in APPLETS.split()]
    return tar(folder("bin"), entry("bin/busybox", Path("/bin/busybox").read_bytes()), *applets)


def digest(blob):
    return f"sha256:{hashlib.sha256(blob).hexdigest()}"


class Image:
    def __init__(self, *layers, architecture="amd64", **config):
        self.blobs = {}
        root = {"type": "layers", "diff_ids": [digest(layer) for layer in layers]}
        document = {"architecture": architecture, "os": "linux", "config": config, "rootfs": root}
        manifest = {
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": self.add("config.v1+json", json.dumps(document).encode()),
            "layers": [self.add("layer.v1.tar+gzip", gzip.compress(layer, 1)) for layer in layers],
        }
        self.manifest = json.dumps(manifest).encode()

    def add(self, kind, blob):
        self.blobs[digest(blob)] = blob
        return {"mediaType": f"application/vnd.oci.image.{kind}", "digest": digest(blob), "size": len(blob)}

    def save(self, path):
        """As an oci-archive."""
        index = {"schemaVersion": 2, "manifests": [self.add("manifest.v1+json", self.manifest)]}
        path.write_bytes(
            tar(
                entry("oci-layout", b'{"imageLayoutVersion": "1.0.0"}'),
                entry("index.json", json.dumps(index).encode()),
                *[entry(f"blobs/{name.replace(':', '/')}", blob) for name, blob in self.blobs.items()],
            )
        )


class Registry(ThreadingHTTPServer):
    """The pulling half of the distribution protocol. A name that starts with "private" needs ada:secret."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RegistryHandler)
        self.images = {}
        self.requests = []
        self.address = f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def publish(self, name, image):
        self.images[name] = image
        return f"{self.address}/{name}:latest"

    def configure(self, home):
        """Lets skopeo use plain HTTP here, and sends Docker Hub's names here too, so no test can reach it."""
        path = home / ".config/containers/registries.conf"
        path.parent.mkdir(parents=True)
        rows = [
            f'[[registry]]\nprefix = "{prefix}"\nlocation = "{self.address}"\ninsecure = true\n'
            for prefix in (self.address, "docker.io")
        ]
        path.write_text("".join(rows))


class RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        name, _, reference = self.path.removeprefix("/v2/").rpartition("/")
        name, _, kind = name.rpartition("/")
        image = self.server.images.get(name)
        signed_in = self.headers["Authorization"] == f"Basic {base64.b64encode(b'ada:secret').decode()}"
        if self.path == "/v2/" or (name.startswith("private") and not signed_in):
            self.reply(401, b'{"errors": [{"code": "UNAUTHORIZED", "message": "sign in first"}]}')
        elif not image:
            self.reply(404, b'{"errors": [{"code": "MANIFEST_UNKNOWN", "message": "manifest unknown"}]}')
        else:
            self.reply(200, image.manifest if kind == "manifests" else image.blobs[reference])

    def reply(self, status, body):
        self.send_response(status)
        self.send_header("Content-Type", MANIFEST_TYPE if status == 200 else "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("WWW-Authenticate", 'Basic realm="tests"')
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
