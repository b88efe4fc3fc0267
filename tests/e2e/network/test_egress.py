"""The outbound network. The server and all that sandboxes reach are in namespaces with no route out."""

import hashlib
import os
import signal
import socket
import sqlite3
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from e2b import Sandbox, SandboxException, Template

from building import build
from forking import Conversation, fork_one, output_of
from harness import Server, fork_through_sdk, scratch_folder, wait_until
from internet import LOCAL_NAME_SERVER, MANY, Internet, encode_name
from island import HOST, NAME_SERVER, OTHER_PUBLIC, PRIVATE, PRIVATE_HOST, PUBLIC, THIRD_PUBLIC
from isolation.test_rootless import start_as_ordinary_user  # noqa: F401
from storage import name_of
from support import point_sdks_at

pytestmark = [
    pytest.mark.any_engine,
    pytest.mark.skipif(os.geteuid() != 0, reason="only root can move between network namespaces"),
]

ALL = "0.0.0.0/0"
REFUSED, RESET, UNKNOWN = "ConnectionRefusedError", "ConnectionResetError", "gaierror"
DNS_REFUSED = 5
DIAL = (Path(__file__).parents[1] / "programs/dial.py").read_text()


@pytest.fixture(scope="module")
def internet(server):
    """The shared server has built the image, which cannot be done from here."""
    with scratch_folder() as folder, Internet(folder) as island:
        yield island


@pytest.fixture(scope="module")
def island_server(internet):
    with scratch_folder() as folder, Server(folder / "data", **internet.server_options()) as shared:
        yield shared


@pytest.fixture
def online(island_server, monkeypatch):
    point_sdks_at(island_server, monkeypatch)
    earlier_log = island_server.log()
    yield island_server
    print(island_server.log().removeprefix(earlier_log), end="")
    island_server.kill_sandboxes()


def start_dialler(**options):
    sandbox = Sandbox.create("base", **options)
    sandbox.files.write("dial.py", DIAL)
    dialler = Conversation.start(sandbox, "exec python3 dial.py")
    return sandbox, dialler


def reached(dialler, hosts):
    """Those that answer. TCP and UDP must agree, and the others must refuse at once."""
    answers = {host: {dialler.ask(f"{kind}({host!r})") for kind in ("tcp", "udp")} for host in hosts}
    assert all(each in ({"hello"}, {REFUSED}, {UNKNOWN}) for each in answers.values()), answers
    return [host for host in hosts if answers[host] == {"hello"}]


def children_of(pid):
    return [
        int(child)
        for task in Path(f"/proc/{pid}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]


def starter_of(server):
    [starter] = [pid for pid in children_of(server.pid) if name_of(pid) == "coppice-egress"]
    return starter


def gateways_of(server):
    return children_of(starter_of(server))


def check_tools(internet):
    internet.publish_wheel()
    internet.publish_deb()
    internet.publish_repository()
    sandbox = Sandbox.create("base")
    output_of(sandbox, "pip install --index-url http://files.test/simple --trusted-host files.test greeting")
    output_of(
        sandbox,
        "echo 'deb [trusted=yes] http://files.test/debian ./' | sudo tee /etc/apt/sources.list && "
        "sudo apt-get update && sudo apt-get install -y greeting && git clone http://files.test/project/.git",
    )
    results = "python3 -c 'import greeting; print(greeting.TEXT)'; cat /usr/share/greeting project/README"
    assert output_of(fork_one(sandbox), results) == "from pip\nfrom apt\nfrom git\n"


def test_pip_apt_and_git_work(online, internet):
    check_tools(internet)


def test_they_work_for_an_ordinary_user_too(internet, scratch, start_as_ordinary_user):  # noqa: F811
    """With the device as distributions set it up, which this host may not."""
    os.mknod(scratch / "tun", stat.S_IFCHR, os.stat("/dev/net/tun").st_rdev)
    (scratch / "tun").chmod(0o666)
    options = internet.server_options()
    options["prefix"] += ["sh", "-c", f'mount --bind {scratch}/tun /dev/net/tun && exec "$@"', "sh"]
    start_as_ordinary_user(prefix=options["prefix"], listen=options["listen"], **options["env"])
    check_tools(internet)
    assert reached(start_dialler()[1], [PUBLIC, HOST, *PRIVATE]) == [PUBLIC]


def test_a_template_build_has_the_network(online, internet):
    (internet.web / "note").write_text("fetched\n")
    built = build(Template().from_template("base").run_cmd("curl -fsSO http://files.test/note"))
    assert output_of(Sandbox.create(built.name), "cat note") == "fetched\n"


def test_large_transfers_arrive_whole_in_both_directions(online, internet):
    data = os.urandom(32 << 20)
    (internet.web / "large").write_bytes(data)
    send_back = (
        f"import socket, sys, threading; s = socket.create_connection(('{PUBLIC}', 7)); "
        "threading.Thread(target=lambda: (s.sendall(open('large', 'rb').read()), s.shutdown(1))).start(); "
        "sys.stdout.buffer.write(s.makefile('rb').read())"
    )
    output = output_of(
        Sandbox.create("base"), f'curl -sSO files.test/large && python3 -c "{send_back}" | sha256sum'
    )
    assert output.split()[0] == hashlib.sha256(data).hexdigest()


def test_a_gateway_starts_with_the_first_packet_loses_none_and_ends_with_its_sandbox(online):
    wait_until(lambda: not gateways_of(online))
    source, dialler = start_dialler()
    children = fork_through_sdk(source, 3)
    assert dialler.ask("time.sleep(1.5) or socket.gethostbyname('localhost')") == "127.0.0.1"
    assert gateways_of(online) == []

    child = dialler.within(children[0])
    assert child.ask(f"tcp({PUBLIC!r}), counter('Tcp', 'RetransSegs')") == "('hello', 0)"
    assert len(gateways_of(online)) == 1
    children[0].kill()
    wait_until(lambda: not gateways_of(online), "the gateway to end")


def test_many_children_go_out_at_once(online):
    children = fork_through_sdk(Sandbox.create("base"), 40)
    command = "exec 3<>/dev/tcp/files.test/7; echo $E2B_SANDBOX_ID >&3; head -1 <&3"
    with ThreadPoolExecutor(len(children)) as pool:
        answers = list(pool.map(lambda child: output_of(child, command).strip(), children))
    assert answers == [child.sandbox_id for child in children]


def test_a_gateway_is_confined_and_replaced_when_it_dies(online):
    wait_until(lambda: not gateways_of(online))
    _, dialler = start_dialler(network={"deny_out": [OTHER_PUBLIC]})
    for victim in (lambda: gateways_of(online)[0]), (lambda: starter_of(online)):
        assert reached(dialler, [PUBLIC, OTHER_PUBLIC]) == [PUBLIC]
        [gateway] = gateways_of(online)
        status = dict(line.split(":\t") for line in Path(f"/proc/{gateway}/status").read_text().splitlines())
        assert (status["Seccomp"], status["NoNewPrivs"], int(status["CapEff"], 16)) == ("2", "1", 0)
        assert "0" not in status["Uid"].split()
        os.kill(victim(), signal.SIGKILL)
    wait_until(lambda: not Path(f"/proc/{gateway}/fd/0").exists())
    assert reached(dialler, [PUBLIC, OTHER_PUBLIC]) == [PUBLIC]
    assert "lost its outbound connections" in online.log()


def test_the_host_and_private_ranges_are_closed_whatever_the_sandbox_allows(online, internet):
    closed = [HOST, PRIVATE_HOST, "192.0.0.1", *PRIVATE, "inside.test", "host.test"]
    for network in {}, {"allow_out": [ALL, HOST, *PRIVATE, "inside.test", "host.test"]}:
        _, dialler = start_dialler(network=network)
        assert reached(dialler, [PUBLIC, *closed]) == [PUBLIC]
        assert dialler.ask(f"tcp('192.0.0.1', {online.port})") == REFUSED
        assert dialler.ask(f"tcp({NAME_SERVER!r}, 53)") == REFUSED

    internet.host.ip("address add 203.0.113.77/24 dev wire")
    assert reached(dialler, ["203.0.113.77"]) == []


def test_a_sandbox_cannot_reach_another(online):
    (_, listening), (_, dialler) = start_dialler(), start_dialler()
    assert (
        listening.ask(f"kept.update(server=socket.create_server(('', 8000))) or tcp({PUBLIC!r})") == "hello"
    )
    address = listening.ask(f"dial({PUBLIC!r}).getsockname()[0]")
    assert listening.ask(f"bool(dial({address!r}, port=8000))") == "True"
    assert {dialler.ask(f"tcp({host!r}, 8000)") for host in (address, "192.0.0.1", HOST)} == {REFUSED}


def test_the_operator_opens_and_closes_ranges(internet, start_server):
    settings = {"COPPICE_EGRESS_ALLOW": f"10.0.0.0/8,{HOST}", "COPPICE_EGRESS_DENY": "198.51.100.0/25"}
    start_server(**internet.server_options(**settings))
    hosts = [PUBLIC, THIRD_PUBLIC, HOST, *PRIVATE, PRIVATE_HOST, OTHER_PUBLIC]
    sandbox, dialler = start_dialler(network={"allow_out": [OTHER_PUBLIC]})
    assert reached(dialler, hosts) == [PUBLIC, THIRD_PUBLIC, HOST, PRIVATE[0]]
    sandbox.update_network({"allow_internet_access": False})
    assert reached(dialler, hosts) == []


def test_names_resolve_through_the_hosts_own_servers(online, internet):
    """Also one on its loopback, after one that is down, and for an answer that needs TCP."""
    usual = internet.resolv_conf.read_text()
    try:
        for servers in usual, f"nameserver 127.0.0.54\nnameserver {LOCAL_NAME_SERVER}\n":
            internet.resolv_conf.write_text(servers)
            _, dialler = start_dialler()
            assert dialler.ask("lookup('alias.test')") == str([OTHER_PUBLIC])
            assert dialler.ask("lookup('many.test')") == str(sorted(MANY))
            assert dialler.ask("lookup('missing.test')") == UNKNOWN
    finally:
        internet.resolv_conf.write_text(usual)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"allow_internet_access": False}, []),
        ({"network": {"deny_out": [ALL, "::/0"]}}, []),
        ({"network": {"deny_out": [PUBLIC]}}, [OTHER_PUBLIC, THIRD_PUBLIC, "other.test"]),
        ({"network": {"deny_out": ["198.51.100.0/24"], "allow_out": [THIRD_PUBLIC]}}, [PUBLIC, THIRD_PUBLIC]),
        ({"allow_internet_access": False, "network": {"allow_out": [OTHER_PUBLIC]}}, [OTHER_PUBLIC]),
    ],
)
def test_rules_given_at_creation_hold(online, options, expected):
    _, dialler = start_dialler(**options)
    assert reached(dialler, [PUBLIC, OTHER_PUBLIC, THIRD_PUBLIC, "other.test"]) == expected


def test_allowed_domains_are_reached_and_no_other_name_leaves(online, internet):
    _, dialler = start_dialler(network={"deny_out": [ALL], "allow_out": ["Alias.test", "*.wild.test"]})
    internet.asked.clear()
    hosts = ["alias.test", "deep.cdn.wild.test", "wild.test", "files.test", "secret.notwild.test", PUBLIC]
    assert reached(dialler, hosts) == ["alias.test", "deep.cdn.wild.test"]
    assert dialler.ask("tcp('192.0.0.1', 53)") == REFUSED
    assert set(internet.asked) == {"alias.test", "deep.cdn.wild.test"}


def test_a_query_that_only_looks_like_an_allowed_one_is_refused(online, internet):
    _, dialler = start_dialler(network={"deny_out": [ALL], "allow_out": ["*.wild.test"]})
    internet.asked.clear()
    allowed, other = encode_name("deep.cdn.wild.test"), encode_name("other.test")
    dot_in_a_label, loop = b"\x06a.wild" + encode_name("test"), b"\xc0\x0c"
    for names in [dot_in_a_label], [allowed, other], [loop], [allowed[:-3]], []:
        assert dialler.ask(f"query({names!r})") == str(DNS_REFUSED), names
    assert dialler.ask(f"query({[allowed]!r})") == "0"
    assert internet.asked == ["deep.cdn.wild.test"]


def test_a_child_may_use_an_address_that_its_source_looked_up(online):
    source, dialler = start_dialler(network={"deny_out": [ALL], "allow_out": ["other.test"]})
    assert dialler.ask("lookup('other.test')") == str([OTHER_PUBLIC])
    assert reached(dialler.within(fork_one(source)), [OTHER_PUBLIC, PUBLIC]) == [OTHER_PUBLIC]


def test_an_update_replaces_the_rules_and_resets_only_what_they_forbid(online):
    sandbox, dialler = start_dialler()
    for name, host in (
        ("cut", OTHER_PUBLIC),
        ("idle", OTHER_PUBLIC),
        ("address", THIRD_PUBLIC),
        ("name", "files.test"),
    ):
        assert dialler.ask(f"keep({name!r}, {host!r})") == "hello"
    assert dialler.ask(f"keep('udp', {OTHER_PUBLIC!r}, socket.SOCK_DGRAM)") == "hello"
    assert dialler.ask(f"(download := Download({OTHER_PUBLIC!r})).after(1 << 20)") == "flowing"

    network = {"deny_out": [ALL], "allow_out": [THIRD_PUBLIC, "files.test"]}
    sandbox.update_network(network)
    answers = [dialler.ask(f"echo(kept[{name!r}])") for name in ("cut", "udp", "address", "name")]
    assert answers == [RESET, REFUSED, "hello", "hello"]
    assert dialler.ask("kept['idle'].recv(1)") == dialler.ask("download.after(64 << 20)") == RESET
    assert network.items() <= sandbox.get_info().network.items()

    sandbox.update_network({})
    assert reached(dialler, [OTHER_PUBLIC]) == [OTHER_PUBLIC]


def test_connections_stay_up_in_the_source_and_are_reset_in_children(online):
    source, dialler = start_dialler()
    assert dialler.ask(f"keep('tcp', {PUBLIC!r}), keep('udp', {PUBLIC!r}, socket.SOCK_DGRAM)") == str(
        ("hello",) * 2
    )
    assert dialler.ask(f"(download := Download({PUBLIC!r})).after(1 << 20)") == "flowing"
    for _ in range(5):
        assert (
            dialler.ask("kept['udp'].send(b'unread'), kept['udp'].recv(6, socket.MSG_PEEK)")
            == "(6, b'unread')"
        )
        child = dialler.within(fork_one(source))
        assert child.ask("kept['udp'].recv(6)") == dialler.ask("kept['udp'].recv(6)") == "b'unread'"
        assert child.ask("kept['tcp'].recv(1)") == child.ask("download.after(64 << 20)") == RESET
        assert child.ask("tcp('files.test')") == child.ask("echo(kept['udp'])") == "hello"
        assert dialler.ask("echo(kept['tcp']), download.after(1 << 20)") == "('hello', 'flowing')"


def test_a_connection_to_its_own_address_is_inside_the_sandbox(online):
    """Also once the kernel has forgotten an end that was closed."""
    source, dialler = start_dialler()
    dialler.ask("(server := socket.create_server(('', 8000)))")
    for pair in "whole", "half":
        dialler.ask(f"({pair} := (dial('192.0.0.2', port=8000), server.accept()[0]))")
    dialler.ask(
        "half[1].setsockopt(socket.SOL_TCP, socket.TCP_LINGER2, 1), half[1].send(b'last'), half[1].close()"
    )
    wait_until(lambda: dialler.ask("len(open('/proc/net/tcp').readlines()[1:])") == "4", "that end to go")
    child = dialler.within(fork_one(source))
    assert child.ask("whole[1].send(b'hi'), whole[0].recv(9)") == "(2, b'hi')"
    assert (
        child.ask("half[0].recv(9), half[0].getsockopt(socket.SOL_SOCKET, socket.SO_ERROR), half[0].recv(9)")
        == "(b'last', 0, b'')"
    )


def test_a_handshake_under_way_goes_on_in_a_child_and_ends_with_an_update(online, internet):
    silent = "198.51.100.99"
    internet.outside.ip(f"route add blackhole {silent}")
    source, dialler = start_dialler()
    dialler.ask("(waiting := socket.socket()).setblocking(False)")
    assert dialler.ask(f"waiting.connect(({silent!r}, 7))") == "BlockingIOError"
    child = dialler.within(fork_one(source))
    source.update_network({"deny_out": [silent]})
    assert dialler.ask("waiting.settimeout(WAIT_S) or echo(waiting)") == REFUSED
    internet.outside.ip(f"address add {silent}/32 dev lo")
    assert child.ask("waiting.settimeout(WAIT_S) or echo(waiting)") == "hello"


def test_rules_survive_a_fork_a_rollback_a_pause_and_a_restart(internet, start_server):
    private = start_server(**internet.server_options())
    hosts = [PUBLIC, "other.test", THIRD_PUBLIC]
    source, dialler = start_dialler()
    snapshot = source.create_snapshot()
    source.update_network({"allow_internet_access": False, "allow_out": [PUBLIC, "other.test"]})
    private.call(
        "POST", f"/v1/sandboxes/{source.sandbox_id}/rollback", {"snapshot_tag": snapshot.snapshot_id}
    )
    child = fork_one(source)
    source.update_network({"deny_out": [PUBLIC]})
    assert reached(dialler.within(child), hosts) == hosts[:2]

    source.pause()
    child.pause()
    reply = private.request("PUT", f"/sandboxes/{child.sandbox_id}/network", {}, {"X-API-Key": private.key})
    assert (reply.status, "paused" in reply.json()["message"]) == (409, True)
    private.restart()
    assert child.get_info().allow_internet_access is False
    assert reached(dialler.within(child.connect()), hosts) == hosts[:2]
    assert reached(dialler.within(source.connect()), hosts) == hosts[1:]


COUNTER = """
import itertools, socket, sys, time
out = socket.socket(type=socket.SOCK_DGRAM)
for number in itertools.count():
    out.sendto(b"%d" % number, (sys.argv[1], 9))
    time.sleep(0.002)
"""


def test_nothing_is_sent_twice_across_a_pause_and_a_failed_one_leaves_the_way_open(internet, online):
    heard = []
    internet.serve_udp(internet.outside, PUBLIC, 9, lambda number: heard.append(int(number)) or b"ok")

    def hear_more():
        count = len(heard)
        wait_until(lambda: len(heard) > count + 20)

    sandbox = Sandbox.create("base")
    sandbox.files.write("counter.py", COUNTER)
    sandbox.commands.run(f"python3 counter.py {PUBLIC}", background=True, timeout=0)
    hear_more()
    for _ in range(3):
        sandbox.pause()
        sandbox.connect()
        hear_more()
    assert len(heard) == len(set(heard))

    with closing(sqlite3.connect(online.data_dir / "lineage.db")) as rival:
        rival.execute("BEGIN IMMEDIATE")
        with pytest.raises(SandboxException, match="locked"):
            sandbox.pause()
    hear_more()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        ({"denyOut": ["files.test"]}, '"denyOut" is invalid: "files.test" is not an address or a range'),
        ({"allowOut": ["203.0.113.0/33"]}, '"203.0.113.0/33" is not an address, a range or a domain name'),
        ({"allowOut": ["a.test,b.test"]}, "one destination in each entry"),
        ({"allowOut": [""]}, "one destination in each entry"),
        ({"denyOut": [PUBLIC] * 1025}, "more than 1024 entries"),
        ({"denyOut": PUBLIC}, "be an array"),
        ({"rules": {"files.test": []}}, '"rules" is not supported'),
        ({"egressProxy": {"address": "files.test:1080"}}, '"egressProxy" is not supported'),
        ({"dnsServers": []}, '"dnsServers" is not supported'),
    ],
)
def test_bad_rules_are_refused_and_change_nothing(online, network, message):
    sandbox, key = Sandbox.create("base", network={"deny_out": [ALL]}), {"X-API-Key": online.key}
    for reply in (
        online.request("POST", "/sandboxes", {"templateID": "base", "network": network}, key),
        online.request("PUT", f"/sandboxes/{sandbox.sandbox_id}/network", network, key),
    ):
        assert reply.status == 400
        assert message in reply.json()["message"]
    assert sandbox.get_info().network["deny_out"] == [ALL]


def test_with_egress_off_there_is_only_loopback(internet, start_server, pytestconfig):
    start_server(**internet.server_options(COPPICE_EGRESS="off"))
    sandbox, dialler = start_dialler()
    cards = ["eth0"] if pytestconfig.getoption("engine") == "microvm" else []  # A machine's stays, down.
    assert dialler.ask("[name for _, name in socket.if_nameindex()]") == str(["lo", *cards])
    assert (dialler.ask(f"tcp({PUBLIC!r})"), dialler.ask("lookup('files.test')")) == ("OSError", UNKNOWN)
    assert sandbox.get_info().allow_internet_access is False


@pytest.mark.process_only
def test_a_missing_device_is_named_with_its_remedy(internet, start_server):
    def start(setting):
        options = internet.server_options(COPPICE_EGRESS=setting)
        options["prefix"] += ["sh", "-c", 'mount -t tmpfs none /dev/net && exec "$@"', "sh"]
        return start_server(**options)

    with pytest.raises(Exception, match=r"/dev/net/tun.*--egress off"):
        start("on")
    assert "no outbound network: open /dev/net/tun" in start("").log()
    assert Sandbox.create("base").get_info().allow_internet_access is False


def test_root_cannot_reach_a_server_that_listens_on_every_address(internet, start_server):
    options = internet.server_options()
    server = start_server(**options | {"listen": options["listen"].replace("127.0.0.1", "0.0.0.0")})
    with internet.host.entered():
        socket.create_connection((HOST, server.port), timeout=60).close()
    sandbox = Sandbox.create("base", network={"allow_out": [ALL, HOST, PRIVATE_HOST]})
    sandbox.files.write("/tmp/dial.py", DIAL)
    dialler = Conversation.start(sandbox, "exec python3 /tmp/dial.py", user="root")
    assert reached(dialler, [PUBLIC]) == [PUBLIC]
    for host in HOST, PRIVATE_HOST, "192.0.0.1", "127.0.0.1", "0.0.0.0", "host.test":
        assert dialler.ask(f"tcp({host!r}, {server.port})") == REFUSED, host


@pytest.mark.process_only
def test_an_adopted_sandbox_has_its_way_out_and_its_latest_rules(internet, start_server):
    server = start_server(**internet.server_options())
    sandbox, dialler = start_dialler()
    assert reached(dialler, [PUBLIC, OTHER_PUBLIC]) == [PUBLIC, OTHER_PUBLIC]
    sandbox.update_network({"deny_out": [OTHER_PUBLIC]})
    server.crash()
    server.start()
    assert reached(dialler.within(sandbox), [PUBLIC, OTHER_PUBLIC]) == [PUBLIC]
