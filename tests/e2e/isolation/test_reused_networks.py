"""A network namespace serves a second sandbox only if the first left no trace in it."""

import os

import pytest

from harness import wait_until
from island import Island
from storage import stored

TRACES = {
    "a lingering connection": "s = create_server(('127.0.0.1', 0)); create_connection(s.getsockname())",
    "a datagram": "socket(AF_INET, SOCK_DGRAM).sendto(b'x', ('127.0.0.1', 9))",
    "an IPv6 datagram": "socket(AF_INET6, SOCK_DGRAM).sendto(b'x', ('::1', 9))",
    "a packet for the outside": "socket().connect_ex(('10.9.9.9', 9))",
    "a flow label": """
request = inet_pton(AF_INET6, '::1') + struct.pack('!I', 7) + struct.pack('BBHHHI', 0, 255, 1, 60, 60, 0)
socket(AF_INET6, SOCK_DGRAM).setsockopt(IPPROTO_IPV6, 32, request)
""",
}
MORE_THAN_THE_STOCK = 130


def networks_of(server, count):
    children = server.call("POST", "/v1/sandboxes", {"snapshot_tag": "base", "n": count})
    return {child["id"]: os.open(f"/proc/{child['pid']}/ns/net", os.O_RDONLY) for child in children}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can open a sandbox's namespace")
@pytest.mark.parametrize("egress", ["off", "on"])
def test_only_a_network_without_traces_is_used_again(server, scratch, start_server, egress):
    """The shared server has built the image, which cannot be done from an island."""
    with Island(scratch) as island:
        isolated = start_server(**island.server_options(COPPICE_EGRESS=egress))
        check_reuse(isolated)
        isolated.stop()


def check_reuse(server):
    # Held open, so that their numbers are not given to new ones.
    first = networks_of(server, len(TRACES) + 10)
    marked = dict(zip(first, TRACES, strict=False))
    for sandbox, trace in marked.items():
        args = ["python3", "-c", f"import struct; from socket import *\n{TRACES[trace]}"]
        ran = server.call("POST", f"/v1/sandboxes/{sandbox}/exec", {"args": args})
        assert ran["exit_code"] == 0, ran
    owners = {os.fstat(fd).st_ino: sandbox for sandbox, fd in first.items()}

    others = networks_of(server, MORE_THAN_THE_STOCK)
    server.kill_sandboxes(keep=set(others))
    wait_until(lambda: len(stored(server, "sandboxes")) == len(others), "the first ones to go")
    later = networks_of(server, MORE_THAN_THE_STOCK)
    reused = {owners.get(os.fstat(fd).st_ino) for fd in later.values()} - {None}
    for fd in (*first.values(), *others.values(), *later.values()):
        os.close(fd)

    assert reused
    assert not [marked[sandbox] for sandbox in reused & marked.keys()]
