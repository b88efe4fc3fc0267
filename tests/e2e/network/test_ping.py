"""Echoes, on loopback and through the gateway. All that they reach is in namespaces with no route out."""

import os
import re
from pathlib import Path

import pytest
from e2b import Sandbox, Template

from building import build
from forking import Conversation, fork_one, output_of
from island import HOST, OTHER_PUBLIC, PRIVATE, PUBLIC, Island

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can move between network namespaces")

GATEWAY = "192.0.0.1"


@pytest.fixture
def go_online(server, scratch, start_server):
    """The shared server has built the image, which cannot be done from here."""
    with Island(scratch) as island:

        def start(groups="0 2147483647", **variables):
            with island.host.entered():
                Path("/proc/sys/net/ipv4/ping_group_range").write_text(groups)
            options = island.server_options()
            start_server(**options | {"env": options["env"] | variables})

        yield start


def reached(sandbox, hosts):
    """Those that answer. The others must be refused."""
    said = {host: output_of(sandbox, f"ping -n -c 1 -W 20 {host} || true") for host in hosts}
    assert all("1 received" in text or "Packet filtered" in text for text in said.values()), said
    return [host for host in hosts if "1 received" in said[host]]


def check_that_a_running_ping_is_carried(source, host):
    """What was printed before a fork is not printed again, so a child's replies are its own."""

    def next_reply(conversation):
        while not (found := re.search(r"bytes from .* icmp_seq=(\d+)", conversation.line())):
            pass
        return int(found[1])

    running = Conversation.start(source, f"exec ping -n -i 0.02 -c 3000 {host}")
    before = next_reply(running)
    carried = running.within(fork_one(fork_one(source)))
    assert before < next_reply(carried) < next_reply(carried)
    assert before < next_reply(running)


@pytest.mark.parametrize("user", ["user", "root", "nobody"])
def test_any_user_pings_loopback(server, user):
    assert "1 received" in output_of(Sandbox.create("base"), "ping -c 1 127.0.0.1", user=user)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_running_ping_is_carried(server, host):
    check_that_a_running_ping_is_carried(Sandbox.create("base"), host)


@pytest.mark.parametrize(
    ("family", "protocol", "host", "request_type"),
    [("INET", "ICMP", "127.0.0.1", 8), ("INET6", "ICMPV6", "::1", 128)],
)
def test_a_connected_socket_is_carried_without_its_unread_reply(server, family, protocol, host, request_type):
    script = f"""
import socket
echoes = socket.socket(socket.AF_{family}, socket.SOCK_DGRAM, socket.IPPROTO_{protocol})
echoes.connect(("{host}", 0))
echoes.send(bytes([{request_type}]) + bytes(7) + b"before")
print(echoes.getsockname())
input()
echoes.send(bytes([{request_type}]) + bytes(7) + b"after")
print(echoes.getsockname(), echoes.recv(99)[8:].decode())
"""
    source = Sandbox.create("base")
    running = Conversation.start(source, f"exec python3 -uc '{script}'")
    name = running.line()
    assert running.within(fork_one(source)).ask("") == f"{name} after"
    assert running.ask("") == f"{name} before"


def test_a_ping_that_demands_a_capability_works_in_a_built_template(server):
    template = Template().from_template("base").run_cmd("setcap cap_net_raw+ep /bin/ping", user="root")
    assert "1 received" in output_of(Sandbox.create(build(template).name), "ping -c 1 127.0.0.1")


@needs_root
def test_echoes_obey_the_operator_and_the_sandboxs_rules(go_online):
    go_online(COPPICE_EGRESS_ALLOW=PRIVATE[1], COPPICE_EGRESS_DENY=OTHER_PUBLIC)
    hosts = [GATEWAY, PUBLIC, OTHER_PUBLIC, HOST, *PRIVATE]
    sandbox = Sandbox.create("base")
    assert reached(sandbox, hosts) == [GATEWAY, PUBLIC, PRIVATE[1]]
    check_that_a_running_ping_is_carried(sandbox, PUBLIC)
    sandbox.update_network({"deny_out": [PUBLIC]})
    assert reached(fork_one(sandbox), hosts) == reached(sandbox, hosts) == [GATEWAY, PRIVATE[1]]
    assert reached(Sandbox.create("base", allow_internet_access=False), hosts) == [GATEWAY]


@needs_root
def test_a_host_without_ping_sockets_refuses_at_once(go_online):
    go_online(groups="1 0")
    assert reached(Sandbox.create("base"), [GATEWAY, PUBLIC]) == [GATEWAY]
