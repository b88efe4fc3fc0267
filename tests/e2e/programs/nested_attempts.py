"""As root of nested user, mount and network namespaces: prints what each attempt gives."""

import ctypes
import errno
import fcntl
import socket
import struct

libc = ctypes.CDLL(None, use_errno=True)
RTM_NEWLINK, RTM_NEWADDR, RTM_NEWROUTE, RTM_NEWQDISC = 16, 20, 24, 36
MS_MGC_VAL = 0xC0ED0000


def call(*arguments):
    if libc.syscall(*arguments) < 0:
        raise OSError(ctypes.get_errno(), "")


def mount(kind, flags=0):
    call(165, b"x", b"/mnt", kind.encode(), ctypes.c_ulong(flags), None, 0)


def attribute(kind, value):
    return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def route(kind, body, addressed):
    """A message to an address is checked against the sender's rights alone, not its socket's."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as link:
        message = struct.pack("IHHII", 16 + len(body), kind, 0x405, 1, 0) + body
        link.sendto(message, (0, 0)) if addressed else link.send(message)
        if failure := struct.unpack_from("i", link.recv(4096), 16)[0]:
            raise OSError(-failure, "")


def on_socket(family, action):
    with socket.socket(family) as target:
        action(target)


QDISC = struct.pack("B3xiIII", 0, 1, 0x10000, 0xFFFFFFFF, 0)
CHANGES = {
    "qdisc": (RTM_NEWQDISC, QDISC + attribute(1, b"pfifo\0")),
    "qdisc_of_a_watched_size": (RTM_NEWQDISC, QDISC + bytes(4)),
    "link": (RTM_NEWLINK, bytes(16) + attribute(18, attribute(1, b"veth"))),
    "address": (RTM_NEWADDR, struct.pack("4BI", 2, 8, 0, 0, 1) + attribute(2, b"\n\0\0\1") * 2),
    "route": (RTM_NEWROUTE, struct.pack("8BI", 2, 0, 0, 0, 254, 3, 0, 6, 0)),
}
ATTEMPTS = {
    **{
        f"{name}{'_addressed' * addressed}": lambda change=change, addressed=addressed: route(
            *change, addressed
        )
        for name, change in CHANGES.items()
        for addressed in (False, True)
    },
    **{
        f"mount_{kind}": lambda kind=kind: mount(kind)
        for kind in ("tmpfs", "overlay", "ramfs", "fuse", "cgroup2", "sysfs", "binfmt_misc", "bpf", "ext4")
    },
    "mount_with_magic": lambda: mount("ramfs", MS_MGC_VAL),
    "fsopen": lambda: call(430, b"ramfs", 0, 0, 0, 0, 0),
    "nftables": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12),
    "xfrm": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 6),
    "generic_netlink": lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 16),
    "iptables": lambda: on_socket(socket.AF_INET, lambda s: s.setsockopt(0, 64, bytes(96))),
    "iptables_query": lambda: on_socket(socket.AF_INET, lambda s: s.getsockopt(0, 64, 84)),
    "ebtables": lambda: on_socket(socket.AF_INET, lambda s: s.setsockopt(0, 128, bytes(128))),
    "ip6tables": lambda: on_socket(socket.AF_INET6, lambda s: s.setsockopt(41, 64, bytes(96))),
    "tcp_repair": lambda: on_socket(socket.AF_INET, lambda s: s.setsockopt(6, 19, 1)),
    "bridge": lambda: on_socket(socket.AF_INET, lambda s: fcntl.ioctl(s, 0x89A0, b"br0".ljust(16, b"\0"))),
    "raw": lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, 1),
    "old_packet": lambda: socket.socket(socket.AF_INET, 10, 3),
    "packet": lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW),
    "device": lambda: call(133, b"/mnt/disk", 0o60600, 0x800),
    "loopback": lambda: route(RTM_NEWLINK, struct.pack("BxHiII", 0, 0, 1, 1, 1), True),
    "connect": lambda: (
        socket.create_connection((held := socket.create_server(("127.0.0.1", 0))).getsockname()) and held
    ),
    "interfaces": socket.if_nameindex,
}

for name, attempt in ATTEMPTS.items():
    try:
        attempt()
        print(name, "allowed")
    except OSError as failure:
        print(name, errno.errorcode[failure.errno])
