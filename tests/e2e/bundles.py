"""Takes exported snapshots apart, and puts edited ones together with a correct checksum."""

import hashlib
import io
import struct
import subprocess
import tarfile

SEAL_BYTES = 40


def export(server, tag, query=""):
    reply = server.request("GET", f"/v1/snapshots/{tag}/export{query}")
    assert reply.status == 200, reply.body
    return reply.body


def send(server, bundle, tag=None):
    return server.request("POST", "/v1/snapshots/import" + (f"?tag={tag}" if tag else ""), bundle)


def zstd(data, *flags):
    return subprocess.run(["zstd", "-qc", *flags], input=data, capture_output=True, check=True).stdout


def entries_of(bundle):
    """As images.entry makes them. Sparse files come out filled."""
    with tarfile.open(fileobj=io.BytesIO(zstd(bundle, "-d"))) as archive:
        entries = [(info, archive.extractfile(info).read() if info.isreg() else b"") for info in archive]
    for info, _ in entries:
        info.pax_headers = {key: value for key, value in info.pax_headers.items() if "xattr" in key}
    return entries


def sealed(tar):
    compressed = zstd(tar, "-1")
    return compressed + struct.pack("<II", 0x184D2A5C, 32) + hashlib.sha256(compressed).digest()
