"""Run as root. `make` leaves one of every kind of file in /odd; `list` prints all that they show."""

import hashlib
import os
import socket
import stat
import struct
import sys

ACL_RULES = [(1, 7, -1), (2, 5, 1234), (4, 5, -1), (8, 4, 4321), (16, 7, -1), (32, 0, -1)]
ACL = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in ACL_RULES)
BIND_CAPABILITY = struct.pack("<5I", 0x02000001, 1 << 10, 0, 0, 0)


def write(name, *pieces, size=None):
    with open(name, "wb") as file:
        for offset, data in pieces:
            file.seek(offset)
            file.write(data)
        file.truncate(size)


def make():
    os.mkdir("/odd")
    os.chdir("/odd")
    for name in b"plain", b"\xff\xfe not text\n", "é".encode(), b"n" * 255, b"setuid", b"capable":
        write(name, (0, name))
    write("empty")
    write("all holes", size=1 << 24)
    write("holes", (1 << 20, b"a"), (3 << 20, b"b" * 5000), size=1 << 23)
    write(b"\xff hole first" * 15, (1 << 20, b"end"))
    os.chown("setuid", 65535, 77)
    os.chmod("setuid", 0o6751)
    os.setxattr("capable", "security.capability", BIND_CAPABILITY)
    for name in b"user.a", b"user.\xff=%41 ", b"user.overlay.opaque":
        os.setxattr("plain", name, b"\0" + name)
    os.setxattr("plain", "user.empty", b"")
    os.symlink(b"/etc/\xff" + b"x" * 300, "link")
    os.mkfifo("fifo")
    socket.socket(socket.AF_UNIX).bind("socket")
    os.makedirs("guarded/inner")
    write("guarded/older")
    for name in "plain", "link", "fifo", "holes":
        os.link(name, f"guarded/{name}", follow_symlinks=False)
    os.setxattr("guarded", "system.posix_acl_default", ACL)
    os.setxattr("guarded", "system.posix_acl_access", ACL)
    os.utime("empty", ns=(0, 4_000_000_000_123_456_789))
    for _ in range(30):  # further than a path can reach
        os.mkdir("d" * 200)
        os.chdir("d" * 200)
    write("deep", (0, b"deep"))
    write("deep hole", (1 << 20, b"deep"))
    os.link("deep", "/odd/shallow")


def describe(name):
    status = os.lstat(name)
    facts = [name, status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns]
    names = sorted(os.listxattr(name, follow_symlinks=False))
    facts += [(each, os.getxattr(name, each, follow_symlinks=False)) for each in names]
    if stat.S_ISLNK(status.st_mode):
        facts.append(os.readlink(name))
    if stat.S_ISREG(status.st_mode):
        with open(name, "rb") as file:
            facts += [status.st_nlink, status.st_blocks < 100, hashlib.sha256(file.read()).hexdigest()]
    print(ascii(facts))
    if stat.S_ISDIR(status.st_mode):
        os.chdir(name)
        for inner in sorted(os.listdir()):
            describe(inner)
        os.chdir("..")


make() if sys.argv[1] == "make" else describe("/odd")
